"use strict";
// Draws each chart when its run is unfolded, and again when its size or the theme changes.
const charts = JSON.parse(document.getElementById("charts").textContent);
const dark = matchMedia("(prefers-color-scheme: dark)");
const config = { displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };

function draw(element) {
  if (element.closest("details:not([open])") || !element.clientWidth) return;
  const look = [element.clientWidth, element.clientHeight, dark.matches].join();
  if (element.dataset.look === look) return;
  element.dataset.look = look;
  const style = getComputedStyle(element);
  const colour = (name) => style.getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--line"), zerolinecolor: colour("--line"), automargin: true, exponentformat: "none" };
  const { data, layout } = charts[element.id];
  const beside = data.length > 4 && element.clientWidth > 640;
  Plotly.react(element, data, {
    width: element.clientWidth,
    height: element.clientHeight,
    uirevision: true,
    xaxis: { ...axis, ...layout.xaxis, showgrid: false, ticks: "outside", tickcolor: colour("--line"), hoverformat: ",~f" },
    yaxis: { ...axis, ...layout.yaxis, separatethousands: true, ticklabelstandoff: 6 },
    margin: { l: 8, r: 24, t: 8, b: 8 },
    font: { family: style.fontFamily, size: 12, color: colour("--faint") },
    paper_bgcolor: colour("--card"),
    plot_bgcolor: colour("--card"),
    showlegend: true,
    legend: beside ? { y: 0.5 } : { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
  }, config);
}

const elements = [...document.querySelectorAll(".chart")];
const drawAll = () => elements.forEach(draw);
const sizes = new ResizeObserver(drawAll);
drawAll();
elements.forEach((element) => sizes.observe(element));
dark.addEventListener("change", drawAll);
document.addEventListener("toggle", drawAll, true);
