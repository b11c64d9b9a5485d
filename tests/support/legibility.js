// Every text under `root` that is cut off, sticks out of its box, or lies on another text.
(root) => {
  const SLACK = 1.5;
  const faults = [];
  const texts = [];
  const outside = (box, frame, sides) => ({
    x: box.left < frame.left - SLACK || box.right > frame.right + SLACK,
    y: box.top < frame.top - SLACK || box.bottom > frame.bottom + SLACK,
  })[sides];

  function inView(line, element, words) {
    // Letters fill only the middle of their line.
    const [top, bottom] = [line.top + line.height * 0.2, line.bottom - line.height * 0.2];
    const box = { left: line.left, right: line.right, top, bottom };
    const shape = element.closest(".hpx-wb-node, .hpx-wb-tag")?.querySelector("rect:last-of-type");
    if (shape && outside(box, shape.getBoundingClientRect(), "x")) faults.push(`sticks out: ${words}`);
    for (let around = element; root.contains(around); around = around.parentElement) {
      const style = getComputedStyle(around);
      if (style.display === "contents") continue;
      const frame = around.getBoundingClientRect();
      const isBox = around === root || around.matches("button, .hpx-card, .hpx-wb-card, .hpx-panel");
      for (const [sides, overflow] of [["x", style.overflowX], ["y", style.overflowY]]) {
        if (!outside(box, frame, sides) || (overflow === "visible" && !isBox)) continue;
        const scrollsDown = sides === "y" && /auto|scroll/.test(overflow);
        const isSpeltOutInATip = style.textOverflow === "ellipsis" && around.closest("[title]");
        if (!scrollsDown && !isSpeltOutInATip) faults.push(`cut off: ${words}`);
        const [low, high] = sides === "x" ? ["left", "right"] : ["top", "bottom"];
        box[low] = Math.max(box[low], frame[low]);
        box[high] = Math.min(box[high], frame[high]);
        if (box[high] <= box[low]) return null;
      }
    }
    return box;
  }

  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    const [element, words] = [node.parentElement, node.data.trim()];
    // In a scatter plot, a point covers the number of the point under it.
    const isHidden = element.closest("title, option, style, .hpx-unseen, .scatterlayer");
    if (!words || isHidden || !element.checkVisibility()) continue;
    const range = document.createRange();
    range.setStart(node, node.data.indexOf(words));
    range.setEnd(node, node.data.indexOf(words) + words.length);
    for (const line of range.getClientRects()) {
      const box = line.width && inView(line, element, words);
      if (box) texts.push({ node, box, words, floats: getComputedStyle(element).position === "sticky" });
    }
  }
  texts.forEach((one, index) => {
    for (const other of texts.slice(0, index)) {
      const shared = (low, high) =>
        Math.min(one.box[high], other.box[high]) - Math.max(one.box[low], other.box[low]);
      const overlap = shared("left", "right") > SLACK && shared("top", "bottom") > SLACK;
      const counts = one.node !== other.node && !one.floats && !other.floats;
      if (overlap && counts) faults.push(`overlap: ${one.words} | ${other.words}`);
    }
  });
  return [...new Set(faults)];
}
