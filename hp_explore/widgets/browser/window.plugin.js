// The button that gives a widget the whole window. As a popover, the widget lies over everything,
// and yet keeps its place in the document, with its theme and its listeners.

function fillWindow(root, fills) {
  // Its place keeps its height, so that the notebook under it does not scroll.
  root.parentElement.style.minHeight = fills ? `${root.offsetHeight}px` : "";
  root.popover = fills ? "manual" : null;
  if (fills) root.showPopover();
  markWindowButton(root);
}

function markWindowButton(root) {
  root.querySelector("[data-window]")?.setAttribute("aria-pressed", Boolean(root.popover));
}

function toggleWindow({ target, currentTarget: root }) {
  if (target.closest("[data-window]")) fillWindow(root, !root.popover);
}

// Escape first closes a menu or takes back refused text.
function leaveWindow({ key, target, currentTarget: root }) {
  if (key !== "Escape" || !root.popover || target.matches(FIELDS)) return;
  if (!root.querySelector(".hpx-menu[open], [data-key=raised]")) fillWindow(root, false);
}

afterPaint((root) => {
  markWindowButton(root);
  root.addEventListener("click", toggleWindow);
  root.addEventListener("keydown", leaveWindow, true);
});
