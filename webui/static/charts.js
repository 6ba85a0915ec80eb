// Draws the figures that the server put in the page, in this reader's colours and zone.
import { wallClock } from "./clock.js";
import { placeDeployLabels } from "./deploy-labels.js";
import { parameter } from "./state.js";

const CONFIG = {
  displayModeBar: false,
  displaylogo: false,
  showSendToCloud: false,
  showTips: false,
  doubleClick: false,
};
const DEPLOY_HOVER_HEIGHTS = Array.from({ length: 9 }, (_, n) => (n + 0.5) / 9);
const drawn = new Map(); // plot element -> what it was last drawn from

/** Figures name colours as var(--name), which Plotly cannot work with. */
function withColours(figureText) {
  const probe = document.body.appendChild(document.createElement("i"));
  const colours = {};
  const figure = JSON.parse(figureText, (key, value) => {
    if (!key.endsWith("color") || typeof value !== "string" || !value.startsWith("var(")) return value;
    probe.style.color = value;
    return (colours[value] ??= getComputedStyle(probe).color);
  });
  probe.remove();
  return figure;
}

function placeInTime({ data, layout }) {
  const clock = wallClock(layout.meta.end);
  const range = layout.xaxis.range;
  placeDeployLabels(layout, range);
  layout.xaxis.range = range.map(clock.text);
  layout.xaxis.hoverformat = `%b %-d, %H:%M ${clock.zone}`;
  for (const trace of data) {
    trace.x = trace.x.map(clock.text);
    trace.xperiod0 = trace.x[0]; // Some zones are not a whole number of steps from UTC.
    if (trace.meta !== "deploys") continue;
    trace.y = trace.x.flatMap(() => DEPLOY_HOVER_HEIGHTS);
    for (const key of ["x", "hovertext", "customdata"]) {
      trace[key] = trace[key].flatMap((value) => DEPLOY_HOVER_HEIGHTS.map(() => value));
    }
  }
  for (const shape of layout.shapes) [shape.x0, shape.x1] = [shape.x0, shape.x1].map(clock.text);
  for (const label of layout.annotations) label.x = clock.text(label.x);
  layout.annotations.push({
    text: clock.zone, font: { size: 10 }, showarrow: false,
    xref: "paper", x: 1, xanchor: "right", yref: "paper", y: 0, yanchor: "top", yshift: -32,
  });
  layout.margin.b += 10;
  // On a touch screen a drag must scroll the page.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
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
    const figure = withColours(figureText);
    Object.assign(figure.layout, { width: plot.clientWidth, height: plot.clientHeight });
    figure.layout.font.family = getComputedStyle(plot).fontFamily;
    if (figure.layout.xaxis.type === "date") placeInTime(figure);
    Plotly.react(plot, figure.data, figure.layout, CONFIG);
    if (!drawn.has(plot)) listen(plot);
    drawn.set(plot, source);
  }
}
