// Draws the report's plotly figures in the colours of the page, and again when those change.

async function drawCharts() {
  for (const chart of document.querySelectorAll("[data-figure]")) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    const { color, fontFamily, borderColor } = getComputedStyle(chart);
    const axis = { gridcolor: borderColor, zerolinecolor: borderColor, automargin: true };
    const clear = { paper_bgcolor: "transparent", plot_bgcolor: "transparent" };
    const theme = { font: { color, family: fontFamily }, xaxis: axis, yaxis: axis, ...clear };
    const options = { displayModeBar: false, responsive: true };
    await Plotly.react(chart, data, { ...layout, template: { layout: theme } }, options);
    chart.dataset.drawn = "";
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawCharts();
