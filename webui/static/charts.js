// Draws the figures that the server put in the page, in this reader's colours and zone.
import { wallClock } from "./clock.js";
import { parameter } from "./state.js";
import { placeInTime } from "./time-axis.js";

const CONFIG = {
  displayModeBar: false,
  displaylogo: false,
  showSendToCloud: false,
  showTips: false,
  doubleClick: false,
};
const drawn = new Map(); // plot element -> what it was last drawn from

/** Figures name colours as var(--name), which Plotly cannot work with. */
function withColours(figure) {
  const probe = document.body.appendChild(document.createElement("i"));
  const colours = {};
  const coloured = JSON.parse(JSON.stringify(figure), (key, value) => {
    if (!key.endsWith("color") || typeof value !== "string" || !value.startsWith("var(")) return value;
    probe.style.color = value;
    return (colours[value] ??= getComputedStyle(probe).color);
  });
  probe.remove();
  return coloured;
}

function listen(plot) {
  plot.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change || "xaxis.range[1]" in change)) return;
    const detail = plot.layout.xaxis.range.map(wallClock(plot.layout.meta.end).seconds);
    drawn.set(plot, null); // Plotly has moved its axis, so it must be drawn again whatever comes.
    document.dispatchEvent(new CustomEvent("select-window", { detail }));
  });
  plot.on("plotly_click", ({ points }) => {
    const deploy = points.find((point) => point.data.meta === "deploys");
    if (deploy) location.assign(deploy.customdata);
  });
}

export function drawCharts() {
  for (const plot of drawn.keys()) {
    if (plot.isConnected) continue;
    Plotly.purge(plot);
    drawn.delete(plot);
  }
  const view = [getComputedStyle(document.body).color, parameter("tz")].join();
  for (const plot of document.querySelectorAll(".plot")) {
    const figureText = plot.parentElement.querySelector("script").textContent;
    const source = `${view} ${plot.clientWidth} ${figureText}`;
    if (drawn.get(plot) === source) continue;
    const figure = JSON.parse(figureText);
    Object.assign(figure.layout, { width: plot.clientWidth, height: plot.clientHeight });
    figure.layout.font.family = getComputedStyle(plot).fontFamily;
    if (figure.layout.xaxis.type === "date") placeInTime(figure);
    Plotly.react(plot, { ...withColours(figure), config: CONFIG });
    if (!drawn.has(plot)) listen(plot);
    drawn.set(plot, source);
  }
}
