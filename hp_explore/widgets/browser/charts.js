// Plotly figures. The library comes from the kernel, once for the page and only when it is needed.

function loadPlotly(model) {
  return new Promise((resolve) => {
    const take = (message, buffers) => {
      if (message.kind !== "plotly") return;
      model.off("msg:custom", take);
      const script = document.createElement("script");
      script.src = URL.createObjectURL(new Blob(buffers, { type: "text/javascript" }));
      script.onload = () => {
        URL.revokeObjectURL(script.src);
        script.remove();
        resolve((window.hpExplorePlotly = window.Plotly));
      };
      document.head.append(script);
    };
    model.on("msg:custom", take);
    model.send({ kind: "plotly" });
  });
}

function themed(layout, chart) {
  const { color, fontFamily, borderColor, outlineColor } = getComputedStyle(chart);
  const axis = { gridcolor: borderColor, linecolor: borderColor, zerolinecolor: borderColor };
  const flat = { ...axis, automargin: true };
  const theme = {
    font: { color, family: fontFamily, size: 12 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    hoverlabel: { bgcolor: outlineColor, font: { color } },
    xaxis: flat,
    yaxis: flat,
    scene: { xaxis: axis, yaxis: axis, zaxis: axis },
  };
  return { uirevision: "kept", ...layout, autosize: true, template: { layout: theme } };
}

// A trace with `meta.labels` shows those that have room in their bars, so zooming shows more.
function fitLabels(chart) {
  const digitWidth = 7;
  const update = { x: [], y: [], text: [] };
  const traces = [];
  chart.data.forEach((trace, index) => {
    if (!trace.meta?.labels) return;
    const [from, to] = chart.layout[trace.xaxis.replace("x", "xaxis")].range;
    const [left, right] = chart.layout[trace.xaxis.replace("x", "xaxis")].domain;
    const pixels = ((chart.offsetWidth - 100) * (right - left)) / (to - from);
    const fitting = trace.meta.labels
      .map(([start, end, y, text]) => [Math.max(start, from), Math.min(end, to), y, text])
      .filter(([start, end, , text]) => (end - start) * pixels >= digitWidth * text.length);
    update.x.push(fitting.map(([start, end]) => (start + end) / 2));
    update.y.push(fitting.map((label) => label[2]));
    update.text.push(fitting.map((label) => label[3]));
    traces.push(index);
  });
  if (traces.length) return window.hpExplorePlotly.restyle(chart, update, traces);
}

class Charts {
  constructor(root, model, act) {
    Object.assign(this, { root, model, act, drawn: new Map() });
    this.sizes = new ResizeObserver((entries) => {
      for (const { target } of entries) {
        if (target.offsetWidth) window.hpExplorePlotly.relayout(target, { autosize: true });
      }
    });
    this.themes = new MutationObserver(() => this.draw());
    this.themes.observe(document.body, { attributeFilter: ["data-jp-theme-name", "class"] });
  }

  async draw() {
    for (const chart of this.drawn.keys()) {
      if (!this.root.contains(chart) || !chart.dataset.figure) this.forget(chart);
    }
    if (!this.root.querySelector("[data-figure]")) return;
    const Plotly = window.hpExplorePlotly ?? (await (this.loading ??= loadPlotly(this.model)));
    for (const chart of this.root.querySelectorAll("[data-figure]")) {
      const wanted = getComputedStyle(chart).color + chart.dataset.figure;
      const isNew = !this.drawn.has(chart);
      if (this.drawn.get(chart) === wanted) continue;
      this.drawn.set(chart, wanted);
      const { data, layout } = JSON.parse(chart.dataset.figure);
      await Plotly.react(chart, data, themed(layout, chart), { displayModeBar: false });
      if (!isNew && this.drawn.has(chart)) await fitLabels(chart);
      if (isNew && this.drawn.has(chart)) this.listen(chart);
      chart.dataset.drawn = "";
    }
  }

  listen(chart) {
    this.sizes.observe(chart);
    chart.on("plotly_click", ({ points: [point] }) => {
      if (chart.dataset.pick && point.customdata != null) {
        this.act(chart, chart.dataset.pick, { value: point.customdata });
      }
    });
    chart.on("plotly_hover", ({ points: [point] }) => {
      if (point.data.meta === "devices") {
        light(this.root, { dataset: { device: String(point.customdata) } });
      }
    });
    chart.on("plotly_relayout", () => fitLabels(chart));
    chart.on("plotly_unhover", () => light(this.root, null));
  }

  forget(chart) {
    this.sizes.unobserve(chart);
    this.drawn.delete(chart);
    if (!this.root.contains(chart)) window.hpExplorePlotly.purge(chart);
  }

  close() {
    this.sizes.disconnect();
    this.themes.disconnect();
    for (const chart of this.drawn.keys()) window.hpExplorePlotly.purge(chart);
  }
}
