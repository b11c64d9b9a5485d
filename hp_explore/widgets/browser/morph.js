// Turns the page into new HTML by changing only what differs, so that focus, scrolling, open
// menus and half-typed text survive a paint.

function morph(target, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  morphChildren(target, template.content);
}

function identity(node) {
  return `${node.nodeName} ${node.getAttribute?.("data-key") ?? ""}`;
}

function morphChildren(target, source) {
  let [cursor, next] = [target.firstChild, source.firstChild];
  while (cursor && next && identity(cursor) === identity(next)) {
    if (!cursor.isEqualNode(next)) morphNode(cursor, next);
    [cursor, next] = [cursor.nextSibling, next.nextSibling];
  }
  if (cursor || next) rearrange(target, siblingsFrom(cursor), siblingsFrom(next));
}

function siblingsFrom(first) {
  const nodes = [];
  for (let node = first; node; node = node.nextSibling) nodes.push(node);
  return nodes;
}

// `olds` are the last children of `target`.
function rearrange(target, olds, wanted) {
  const before = olds.length ? olds[0].previousSibling : target.lastChild;
  const spare = Map.groupBy(olds, identity);
  const pairs = wanted.map((fresh) => [spare.get(identity(fresh))?.shift(), fresh]);
  // Removing first leaves the others in place: moving an element would take its focus.
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let cursor = before ? before.nextSibling : target.firstChild;
  for (const [old, fresh] of pairs) {
    const node = old ?? fresh;
    if (node === cursor) cursor = cursor.nextSibling;
    else target.insertBefore(node, cursor);
    if (old && !old.isEqualNode(fresh)) morphNode(old, fresh);
  }
}

function morphNode(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (fresh.hasAttribute("data-waiting")) {
    // Its content is being worked out, and the last one holds its place.
    old.toggleAttribute("data-waiting", true);
    return;
  }
  const isChart = fresh.hasAttribute("data-figure");
  const isField = old.nodeName === "INPUT" || old.nodeName === "TEXTAREA";
  const written = old.defaultValue;
  // What the browser has set: a drawn chart's class, and whether and where a menu is open.
  const isDrawn = isChart && "figure" in old.dataset;
  const kept = isDrawn ? ["class"] : old.nodeName === "DETAILS" ? ["open", "style"] : [];
  if (isChart && old.dataset.figure === fresh.dataset.figure && "drawn" in old.dataset) {
    fresh.dataset.drawn = "";
  }
  for (const name of old.getAttributeNames()) {
    if (!kept.includes(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const name of fresh.getAttributeNames()) {
    const value = fresh.getAttribute(name);
    if (!kept.includes(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (!isDrawn) morphChildren(old, fresh);
  const isTyping = old.typing && old.matches(":focus");
  if (isField && old.defaultValue !== written && !isTyping) resetControl(old);
  if (old.nodeName === "SELECT" || old.type === "checkbox") resetControl(old);
}

// Shows what Python last wrote, in place of what the user left there.
function resetControl(control) {
  if (control.nodeName === "SELECT") {
    for (const option of control.options) option.selected = option.defaultSelected;
  } else if (control.type === "checkbox" || control.type === "radio") {
    control.checked = control.defaultChecked;
  } else if (control.value !== control.defaultValue) {
    control.value = control.defaultValue;
  }
  control.typing = false;
}
