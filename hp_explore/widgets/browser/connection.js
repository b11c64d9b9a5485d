// A view's messages to the kernel, and what it says when the kernel is gone or silent.

const MILLISECONDS_BEFORE_SILENT = 10_000;
const GONE = "The kernel has stopped or restarted. Run the notebook's cells again to use this.";
const SILENT = "The kernel has not answered. If no cell is running, run this one again.";

class Connection {
  constructor(model, root) {
    Object.assign(this, { model, root });
    // Only JupyterLab and Notebook offer the kernel. Elsewhere, the next click finds out.
    this.statuses = model.widget_manager?.kernel?.statusChanged;
    this.follow = (_, status) => /restarting|terminating|dead/.test(status) && this.lose();
    this.statuses?.connect(this.follow);
  }

  send(message, buffers) {
    if (this.isLost) return this.lose();
    try {
      this.model.send(message, undefined, buffers);
    } catch {
      this.lose();
    }
  }

  // Sends a message whose answer is a paint, at which the view calls `answered`.
  ask(message, buffers) {
    this.root.ariaBusy = "true";
    this.timer ??= setTimeout(() => this.say(SILENT), MILLISECONDS_BEFORE_SILENT);
    this.send(message, buffers);
  }

  answered() {
    this.timer = clearTimeout(this.timer);
    this.root.ariaBusy = "false";
    this.message?.remove();
  }

  lose() {
    this.answered();
    this.isLost = true;
    this.root.classList.remove("hpx-slow");
    this.root.removeAttribute("data-working");
    // A player has no such control, and goes on working.
    if (this.root.querySelector("[data-do]")) this.say(GONE);
  }

  say(text) {
    this.message?.remove();
    this.message = Object.assign(element("p", "hpx-problem hpx-lost", text), { role: "alert" });
    this.root.prepend(this.message);
  }

  close() {
    clearTimeout(this.timer);
    this.statuses?.disconnect(this.follow);
  }
}

// Calls `paint` after each update that changes `trait`, and returns a function that stops this.
// marimo reports each trait of an update as it sets it, so the paint waits for the others.
function paintOnChange(model, trait, paint) {
  const changed = () => queueMicrotask(paint);
  model.on(`change:${trait}`, changed);
  return () => model.off(`change:${trait}`, changed);
}

// Where a widget took 2 s to load, anywidget refuses every message from the kernel for good. This
// then hands them to ipywidgets' own handler, and asks for the state that was missed.
async function recoverFromSlowLoading(model) {
  try {
    const widget = await model.widget_manager.get_model(model.get("_comm_id"));
    await widget._handle_comm_msg({ content: { data: { method: "" } } }).catch(() => {
      const base = Object.getPrototypeOf(Object.getPrototypeOf(widget));
      widget.comm.on_msg((message) => base._handle_comm_msg.call(widget, message));
      widget.comm.send({ method: "request_state" }, {});
    });
  } catch {
    // A front end without ipywidgets' manager, such as marimo, has no such limit either.
  }
}
