// The explorer's frame. Python draws each slot; this puts them on the page and sends actions back.

const MILLISECONDS_BEFORE_A_STILL = 1500;
const MILLISECONDS_BEFORE_A_POLL = 1000;
// A shorter wait is not shown, which spares the eye and the browser.
const MILLISECONDS_BEFORE_SLOW = 300;

function frame() {
  const slots = {};
  const slot = (name) => (slots[name] = element("div", `hpx-slot-${name}`));
  const left = element("div", "hpx-left", slot("side"), slot("flow"), slot("mesh"));
  const results = element("div", "hpx-results", slot("why"), slot("tabs"));
  const body = element("div", "hpx-body", left, slot("tensors"), results);
  const parts = [slot("toolbar"), slot("status"), slot("banner"), slot("page"), body];
  const root = element("div", "hpx hpx-live hpx-explorer", ...parts);
  Object.assign(root, { role: "group", ariaLabel: "Sharding explorer", tabIndex: -1 });
  slots.status.ariaLive = "polite";
  return { root, slots };
}

// Scrolls the element's own box only; `scrollIntoView` would move the notebook too.
function reveal(root, mark) {
  let box = mark.parentElement;
  const scrolls = () => /auto|scroll/.test(getComputedStyle(box).overflowY);
  while (box !== root && !scrolls()) box = box.parentElement;
  const [inner, outer] = [mark, box].map((one) => one.getBoundingClientRect());
  if (box === root) return;
  // What follows a line of code or a step belongs to the same change, so it goes near the top.
  const isFirstOfSome = mark.matches(".hpx-line, .hpx-step");
  const above = mark.matches(".hpx-step") ? 0 : isFirstOfSome ? parseFloat(getComputedStyle(mark).lineHeight) : outer.height / 4;
  if (isFirstOfSome || inner.top < outer.top || inner.bottom > outer.bottom) {
    box.scrollTop += inner.top - outer.top - above;
  }
  if (inner.left < outer.left || inner.left > outer.right - 40) {
    box.scrollLeft += inner.left - outer.left - outer.width / 3;
  }
}

class View {
  constructor(model) {
    Object.assign(this, frame(), { model, painted: {}, revealed: new Map(), asked: null });
    const act = this.act.bind(this);
    this.connection = new Connection(model, this.root);
    this.stillStyle = element("style", "");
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
    const message = { kind: "act", id: this.asked.id, name, place, given: { ...given, ...more } };
    this.connection.ask(message, buffers);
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

  paint() {
    const { paints, answered, working, problem, edition } = this.model.get("_pulse");
    const hadFocus = this.root.contains(focusedIn(this.root));
    for (const [name, slot] of Object.entries(this.slots)) {
      const html = this.model.get(`_${name}`);
      if (html === this.painted[name]) continue;
      if (name === "tensors") this.unlight();
      morph(slot, (this.painted[name] = html));
    }
    // The style sheet reads these, since a `:has()` on the root would slow every frame.
    this.root.classList.toggle("hpx-with-side", Boolean(this.painted.side));
    this.root.classList.toggle("hpx-on-a-page", Boolean(this.painted.page));
    this.root.dataset.side = this.slots.side.querySelector("[data-side]")?.dataset.side ?? "";
    this.root.dataset.tab = this.slots.tabs.querySelector(".hpx-tab")?.dataset.key ?? "";
    this.root.toggleAttribute("data-working", working);
    if (answered === this.asked?.id) {
      this.connection.answered();
      // A form's answer may come from a job, and its text must stay until then.
      if (problem || !working || !this.asked.control.matches("form:not(.hpx-menu *)")) this.answered(problem);
    }
    this.showProblem(problem);
    this.showWaiting();
    // Undo by keyboard goes on working when the focused control is gone or disabled.
    const focused = focusedIn(this.root);
    if (hadFocus && (!this.root.contains(focused) || focused.disabled)) {
      this.root.focus({ preventScroll: true });
    }
    this.revealNewMarks();
    this.charts.draw();
    const send = (name, given = {}) => this.act(this.root, JSON.stringify([name, given]));
    for (const hook of paintHooks) hook(this.root, send);
    if (edition !== this.edition) this.askForStill(edition);
    // Colab delivers what a background job paints only in answer to a message.
    clearTimeout(this.pollTimer);
    const poll = () => this.connection.send({ kind: "poll", paints });
    if (working) this.pollTimer = setTimeout(poll, MILLISECONDS_BEFORE_A_POLL);
  }

  // A mark is scrolled to once, when it comes into sight or its value changes.
  revealNewMarks() {
    const marks = [...this.root.querySelectorAll("[data-reveal]")].filter((m) => m.checkVisibility());
    for (const mark of marks) {
      if (this.revealed.get(mark) !== mark.dataset.reveal) reveal(this.root, mark);
    }
    this.revealed = new Map(marks.map((mark) => [mark, mark.dataset.reveal]));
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
    // A traceback needs more room than there is beside a control.
    ((!problem.report && home) || this.slots.status).insertAdjacentHTML("beforeend", problem.html);
    for (const field of this.refused ?? []) field.ariaInvalid = "true";
  }

  // The still picture is for a notebook without a kernel, and shows once this view is gone. If it
  // does not follow an edit, as after a reload of the page, only its note of that shows.
  askForStill(edition) {
    const still = `[data-still="${this.model.get("_comm_id")}"]`;
    const warn = () => {
      if (this.connection.isLost || this.root.ariaBusy === "true") return;
      this.stillStyle.textContent = `${still}[data-edition="${edition}"], ${still} > * { display: none }
        ${still} > .hpx-outdated { display: block !important }`;
    };
    const ask = () => {
      this.connection.send({ kind: "still" });
      this.stillTimer = setTimeout(warn, 2 * MILLISECONDS_BEFORE_A_STILL);
    };
    clearTimeout(this.stillTimer);
    this.edition = edition;
    this.stillStyle.textContent = `${still} { display: none }`;
    this.stillTimer = setTimeout(ask, MILLISECONDS_BEFORE_A_STILL);
  }

  close() {
    [this.stillTimer, this.slowTimer, this.pollTimer].forEach((timer) => clearTimeout(timer));
    this.stopListening();
    this.connection.close();
    this.charts.close();
  }
}

export default {
  initialize({ model }) {
    recoverFromSlowLoading(model);
    model.on("msg:custom", (message, buffers) => {
      if (message.kind === "download") download(message.filename, buffers);
    });
  },

  render({ model, el }) {
    const view = new View(model);
    el.append(view.stillStyle, view.root);
    // The first paint comes before the notebook shows the view, and so can scroll nothing.
    const resizing = new ResizeObserver(() => view.revealNewMarks());
    resizing.observe(view.root);
    const stopPainting = paintOnChange(model, "_pulse", () => view.paint());
    view.paint();
    view.act(view.root, '["watch", {}]');
    return () => {
      resizing.disconnect();
      stopPainting();
      view.close();
    };
  },
};
