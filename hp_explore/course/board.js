// A small widget of the course: one piece of HTML that Python draws, and actions sent back.

export default {
  initialize({ model }) {
    recoverFromSlowLoading(model);
  },

  render({ model, el }) {
    const root = element("div", "hpx hpx-live hpx-cell hpx-board");
    const connection = new Connection(model, root);
    const act = (control, action, more = {}) => {
      const [name, given] = JSON.parse(action);
      root.classList.add("hpx-slow");
      connection.ask({ name, given: { ...given, ...more } });
    };
    const stopListening = listenToControls(root, act);
    listenForLighting(root);
    const paint = () => {
      connection.answered();
      morph(root, model.get("_html"));
      root.classList.remove("hpx-slow");
      for (const hook of paintHooks) hook(root);
    };
    const stopPainting = paintOnChange(model, "_paints", paint);
    el.append(root);
    paint();
    return () => {
      stopPainting();
      stopListening();
      connection.close();
    };
  },
};
