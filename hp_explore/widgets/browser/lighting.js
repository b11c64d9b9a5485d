// Pointing at a device lights its shards in every picture; pointing at a shard, its devices.

// `selector` lists stride:size:position for each axis that the set is fixed on.
function holds(selector, place) {
  return selector.split(" ").every((term) => {
    const [stride, size, position] = term.split(":").map(Number);
    return !term || Math.floor(place / stride) % size === position;
  });
}

function light(root, pointed) {
  for (const mark of root.querySelectorAll("[data-lit]")) delete mark.dataset.lit;
  root.classList.toggle("hpx-lighting", Boolean(pointed));
  if (!pointed) return;
  const { device, on } = pointed.dataset;
  for (const chip of root.querySelectorAll("[data-device]")) {
    const place = chip.dataset.device;
    if (device === undefined ? holds(on, Number(place)) : place === device) chip.dataset.lit = "";
  }
  for (const shard of root.querySelectorAll("[data-on]")) {
    const lit = device === undefined ? shard === pointed : holds(shard.dataset.on, Number(device));
    if (lit) shard.dataset.lit = "";
  }
}

function listenForLighting(root) {
  let pointed = null;
  const point = (element) => {
    if (element !== pointed) light(root, (pointed = element));
  };
  root.addEventListener("pointerover", (e) => point(e.target.closest("[data-device], [data-on]")));
  root.addEventListener("pointerleave", () => point(null));
  root.addEventListener("focusout", (e) => e.target.matches("[data-devices]") && point(null));
  root.addEventListener("keydown", (event) => {
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (!step || !event.target.matches("[data-devices]")) return;
    event.preventDefault();
    const chips = [...event.target.querySelectorAll("[data-device]")];
    chips.sort((one, other) => one.dataset.device - other.dataset.device);
    point(chips.at((chips.indexOf(pointed) + step) % chips.length));
  });
  return () => point(null);
}
