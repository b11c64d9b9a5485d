// Turns the page into new HTML by changing only what differs, so that focus, scrolling, open
// menus and half-typed text survive a paint.

function morph(target, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  morphChildren(target, template.content);
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function morphChildren(target, source) {
  const spare = Map.groupBy(target.childNodes, identity);
  const pairs = [...source.childNodes].map((fresh) => [spare.get(identity(fresh))?.shift(), fresh]);
  // Removing first leaves the others in place: moving an element would take its focus.
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let cursor = target.firstChild;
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
  if ("waiting" in fresh.dataset) {
    // Its content is being worked out. The last one holds its place, faded and out of reach.
    old.dataset.waiting = "";
    old.inert = true;
    return;
  }
  const isChart = "figure" in fresh.dataset;
  const isField = old.matches("input, textarea");
  const written = old.defaultValue;
  const kept = isChart && "figure" in old.dataset ? "class" : old.nodeName === "DETAILS" && "open";
  if (isChart && old.dataset.figure === fresh.dataset.figure && "drawn" in old.dataset) {
    fresh.dataset.drawn = "";
  }
  for (const { name } of [...old.attributes]) {
    if (name !== kept && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== kept && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (kept !== "class") morphChildren(old, fresh);
  const isTyping = old.typing && old === document.activeElement;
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
