// What the explorer, the course's widgets and the plugins share.

const paintHooks = [];

// For a `*.plugin.js`: call `hook(root, send)` after every paint. `send(action, arguments)` acts.
function afterPaint(hook) {
  paintHooks.push(hook);
}

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children);
  return made;
}

// In a shadow root, as under marimo, the document knows only that the root's host has the focus.
function focusedIn(node) {
  return node.getRootNode().activeElement;
}

function download(filename, content) {
  const href = URL.createObjectURL(new Blob(content));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
