// The explorer's frame. Python draws each slot; this puts them on the page and sends actions back.

const MILLISECONDS_BEFORE_A_STILL = 1500;
// A shorter wait is not shown, which spares the eye and the browser.
const MILLISECONDS_BEFORE_SLOW = 300;

function frame() {
  const slots = {};
  const slot = (name) => (slots[name] = element("div", `hpx-slot-${name}`));
  const left = element("div", "hpx-left", slot("mesh"), slot("side"));
  const body = element("div", "hpx-body", left, slot("tensors"), slot("why"), slot("tabs"));
  const parts = [slot("toolbar"), slot("banner"), slot("page"), body, slot("status")];
  const root = element("div", "hpx hpx-live", ...parts);
  Object.assign(root, { role: "group", ariaLabel: "Sharding explorer", tabIndex: -1 });
  slots.status.role = "status";
  return { root, slots };
}

// Scrolls the element's own box only; `scrollIntoView` would move the notebook too.
function reveal(root, mark) {
  let box = mark.parentElement;
  const scrolls = () => /auto|scroll/.test(getComputedStyle(box).overflowY);
  while (box !== root && !scrolls()) box = box.parentElement;
  const [inner, outer] = [mark, box].map((one) => one.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom - 30) {
    box.scrollTop += inner.top - outer.top - outer.height / 5;
  }
  if (inner.left < outer.left || inner.left > outer.right - 40) {
    box.scrollLeft += inner.left - outer.left - outer.width / 3;
  }
}

class View {
  constructor(model) {
    Object.assign(this, frame(), { model, painted: {}, revealed: new Set(), asked: null });
    const act = this.act.bind(this);
    this.charts = new Charts(this.root, model, act);
    this.stopListening = listenToControls(this.root, act);
    this.unlight = listenForLighting(this.root);
  }

  act(control, action, more = {}, buffers = []) {
    // A button that is left from the last plan may mean something else in this one.
    if (control.closest("[data-waiting]") && !control.matches(`form, ${FIELDS}`)) return;
    const [name, given] = JSON.parse(action);
    const place = control.closest("[data-place]")?.dataset.place ?? "";
    // A form that is overtaken, as by Cancel, goes back to what is on screen with the next answer.
    this.refused = [...(this.refused ?? []), ...(this.asked?.control.elements ?? [])];
    this.asked = { id: Math.random().toString(36), control };
    this.root.ariaBusy = "true";
    const message = { kind: "act", id: this.asked.id, name, place, given: { ...given, ...more } };
    this.send(message, buffers);
    this.showWaiting();
  }

  // After a long wait a bar shows, and stale content fades and becomes inert.
  showWaiting() {
    const { root } = this;
    if (root.ariaBusy !== "true" && !root.hasAttribute("data-working")) {
      this.slowTimer = clearTimeout(this.slowTimer);
      root.classList.remove("hpx-slow");
    } else if (root.classList.contains("hpx-slow")) {
      for (const stale of root.querySelectorAll("[data-waiting]")) stale.inert = true;
    } else {
      this.slowTimer ??= setTimeout(() => {
        root.classList.add("hpx-slow");
        this.showWaiting();
      }, MILLISECONDS_BEFORE_SLOW);
    }
  }

  send(message, buffers) {
    try {
      this.model.send(message, undefined, buffers);
    } catch {
      this.root.ariaBusy = "false";
      this.showProblem({ text: "The kernel is gone or has restarted. Run the cell again." });
    }
  }

  paint() {
    const { answered, working, problem, edition } = this.model.get("_pulse");
    const hadFocus = this.root.contains(document.activeElement);
    for (const [name, slot] of Object.entries(this.slots)) {
      const html = this.model.get(`_${name}`);
      if (html === this.painted[name]) continue;
      if (name === "tensors") this.unlight();
      morph(slot, (this.painted[name] = html));
    }
    this.root.classList.toggle("hpx-with-side", Boolean(this.painted.side));
    this.root.toggleAttribute("data-working", working);
    if (answered === this.asked?.id) {
      this.root.ariaBusy = "false";
      // A form's answer may come from a job, and its text must stay until then.
      if (problem || !working || !this.asked.control.matches("form:not(.hpx-menu *)")) this.answered(problem);
    }
    this.showProblem(problem);
    this.showWaiting();
    // Undo by keyboard goes on working when the focused control is gone or disabled.
    const focused = document.activeElement;
    if (hadFocus && (!this.root.contains(focused) || focused.disabled)) {
      this.root.focus({ preventScroll: true });
    }
    const marks = new Set(this.root.querySelectorAll("[data-reveal]"));
    for (const mark of marks) if (!this.revealed.has(mark)) reveal(this.root, mark);
    this.revealed = marks;
    this.charts.draw();
    const send = (name, given = {}) => this.act(this.root, JSON.stringify([name, given]));
    for (const hook of paintHooks) hook(this.root, send);
    if (edition !== this.edition) this.askForStill(edition);
  }

  // Refused text stays in its field to be corrected. Any other shows what Python made of it.
  answered(problem) {
    const { control } = this.asked;
    const fields = control.matches("form") ? [...control.elements] : [control];
    for (const field of new Set([...(this.refused ?? []), ...fields])) {
      const stays = field.typing || "live" in field.dataset || (problem && fields.includes(field));
      if (field.matches(FIELDS) && field.type !== "file" && !stays) resetControl(field);
      if (field.matches("select, [type=checkbox]")) resetControl(field);
      field.ariaInvalid = null;
    }
    this.refused = problem ? fields.filter((field) => field.matches("input, textarea")) : [];
    const menu = control.matches("form, [type=file]") && control.closest(".hpx-menu");
    if (menu && !problem) menu.open = false;
    this.asked = null;
  }

  showProblem(problem) {
    this.root.querySelector(".hpx-problem[data-key=raised]")?.remove();
    if (!problem) return;
    const places = [...this.root.querySelectorAll("[data-place]")];
    const home = places.find((one) => one.dataset.place === problem.place && one.checkVisibility());
    if (problem.html) {
      // A traceback needs more room than there is beside a control.
      ((!problem.report && home) || this.slots.banner).insertAdjacentHTML("beforeend", problem.html);
    } else {
      const message = element("p", "hpx-problem", problem.text);
      message.role = "alert";
      message.dataset.key = "raised";
      this.slots.banner.append(message);
    }
    for (const field of this.refused ?? []) field.ariaInvalid = "true";
  }

  askForStill(edition) {
    clearTimeout(this.stillTimer);
    this.edition = edition;
    const ask = () => this.send({ kind: "still" });
    this.stillTimer = setTimeout(ask, MILLISECONDS_BEFORE_A_STILL);
  }

  close() {
    clearTimeout(this.stillTimer);
    clearTimeout(this.slowTimer);
    this.stopListening();
    this.charts.close();
  }
}

export default {
  initialize({ model }) {
    model.on("msg:custom", (message, buffers) => {
      if (message.kind === "download") download(message.filename, buffers);
    });
  },

  render({ model, el }) {
    const view = new View(model);
    // The still picture is for a notebook without a kernel; it shows again once this view is gone.
    const hiding = element("style", "", `[data-still="${model.get("_still")}"] { display: none }`);
    el.append(hiding, view.root);
    const paint = () => view.paint();
    model.on("change:_pulse", paint);
    paint();
    view.act(view.root, '["watch", {}]');
    // Where a widget took 2 s to load, anywidget drops all that the kernel sends to it.
    const first = view.asked;
    const text = "The kernel has not answered. If no cell is running, run this one again.";
    const timer = setTimeout(() => view.asked === first && view.showProblem({ text }), 10_000);
    return () => {
      clearTimeout(timer);
      model.off("change:_pulse", paint);
      view.close();
    };
  },
};
