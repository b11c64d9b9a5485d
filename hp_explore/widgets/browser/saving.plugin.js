// Pointing at a picture offers it as an SVG file, with the colours that it has on screen.

const PAINT = ["fill", "stroke", "color", "opacity", "fill-opacity", "stroke-opacity"];
const SHAPE = ["stroke-width", "stroke-dasharray", "font-family", "font-size", "font-weight"];

function standalone(picture) {
  const copy = picture.cloneNode(true);
  const [originals, copies] = [picture, copy].map((svg) => [svg, ...svg.querySelectorAll("*")]);
  originals.forEach((original, index) => {
    const style = getComputedStyle(original);
    for (const name of [...PAINT, ...SHAPE]) {
      copies[index].setAttribute(name, style.getPropertyValue(name));
    }
  });
  copy.style.background = getComputedStyle(picture.closest(".hpx")).backgroundColor;
  return new XMLSerializer().serializeToString(copy);
}

function withdrawOffer({ currentTarget: root }) {
  root.querySelector(":scope > .hpx-save")?.remove();
}

function offerPicture({ target, currentTarget: root }) {
  if (target.matches(".hpx-save")) return;
  withdrawOffer({ currentTarget: root });
  let picture = target.closest("svg");
  while (picture?.ownerSVGElement) picture = picture.ownerSVGElement;
  if (!picture) return;
  const [inner, outer] = [picture, root].map((one) => one.getBoundingClientRect());
  const save = element("button", "hpx-save", "SVG");
  Object.assign(save, { title: "Save this picture", ariaLabel: "Save this picture as SVG" });
  save.style.left = `${Math.min(inner.right, outer.right) - outer.left}px`;
  save.style.top = `${inner.top - outer.top - 12}px`;
  const chart = picture.closest(".hpx-chart");
  const name = ((chart ?? picture).ariaLabel || "picture").replace(/[^\p{L}\p{N}]+/gu, "-");
  // A chart is several layers of SVG, which plotly itself puts together.
  save.onclick = chart
    ? () => window.hpExplorePlotly.downloadImage(chart, { format: "svg", filename: name })
    : () => download(`${name.slice(0, 60)}.svg`, [standalone(picture)]);
  root.append(save);
}

afterPaint((root) => {
  root.addEventListener("pointerover", offerPicture);
  root.addEventListener("pointerleave", withdrawOffer);
});
