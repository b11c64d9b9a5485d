// Arrow keys in the module tree: up and down between rows, right and left to open and close.

function moveInTree(event) {
  const tree = event.target.closest(".hpx-wb-tree");
  const row = event.target.closest(".hpx-wb-row");
  if (!tree) return;
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const turns = { ArrowLeft: "true", ArrowRight: "false" }[event.key];
  if (step) {
    const stops = [...tree.querySelectorAll("input, .hpx-wb-name")];
    stops[stops.indexOf(event.target) + step]?.focus();
    event.preventDefault();
  } else if (turns && row?.ariaExpanded === turns) {
    row.querySelector(".hpx-wb-twist").click();
    event.preventDefault();
  }
}

// A listener that is there already is not added again.
afterPaint((root) => root.addEventListener("keydown", moveInTree));
