// Puts a figure on the reader's clock, with a line at each deploy and a shade over each incident.
import { wallClock } from "./clock.js";
import { placeDeployLabels } from "./deploy-labels.js";

const DEPLOY = "var(--deploy)";
const FULL_HEIGHT = { yref: "paper", y0: 0, y1: 1 };
const HOVER_HEIGHTS = Array.from({ length: 9 }, (_, n) => (n + 0.5) / 9);

/** The server has escaped the label, and the URL holds no quote. */
function deployLabel({ at, label, url }) {
  return {
    text: `<a href="${url.replaceAll("&", "&amp;")}" target="_self">${label}</a>`, hovertext: label,
    x: at, yref: "paper", y: 1, yanchor: "bottom", borderpad: 0, showarrow: false,
    font: { color: DEPLOY, size: 11 },
  };
}

/** Shapes take no hover or click, so unseen points up each line do. */
function hoverTargets(deploys, clock) {
  const upEachLine = (valueOf) => deploys.flatMap((deploy) => HOVER_HEIGHTS.map((y) => valueOf(deploy, y)));
  return {
    type: "scatter", mode: "markers", name: "Deploy", meta: "deploys", yaxis: "y2",
    x: upEachLine(({ at }) => clock.text(at)),
    y: upEachLine((_, y) => y),
    customdata: upEachLine(({ url }) => url),
    hovertext: upEachLine(({ label, earlier }) =>
      earlier ? `${label}, and ${earlier.toLocaleString("en-US")} just before it` : label),
    hovertemplate: "Deploy: %{hovertext}<extra></extra>",
    marker: { color: DEPLOY, opacity: 0, size: 10 },
  };
}

/** A shade is opaque, so incidents that overlap look like one. */
function shapes({ deploys, incidents }, clock) {
  const line = { color: DEPLOY, width: deploys.length < 20 ? 1.5 : 0.4, dash: "4px,3px" };
  const shade = { type: "rect", layer: "below", fillcolor: "var(--bad-soft)", line: { width: 0 } };
  const between = (start, end) => ({ x0: clock.text(start), x1: clock.text(end), ...FULL_HEIGHT });
  return [
    ...deploys.map(({ at }) => ({ type: "line", line, ...between(at, at) })),
    ...incidents.map((span) => ({ ...shade, ...between(...span) })),
  ];
}

export function placeInTime({ data, layout }) {
  const { end, step, deploys } = layout.meta;
  const clock = wallClock(end);
  const range = layout.xaxis.range;
  for (const trace of data) {
    trace.x = (trace.x ?? trace.y.map((_, n) => range[0] + n * step)).map(clock.text);
    // Drawn in the middle of its step, a value is on the proper side of a deploy line.
    Object.assign(trace, { xperiod: step * 1000, xperiodalignment: "middle" });
    trace.xperiod0 = trace.x[0]; // Some zones are not a whole number of steps from UTC.
  }
  if (deploys.length) data.push(hoverTargets(deploys, clock));
  layout.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  layout.shapes = shapes(layout.meta, clock);
  layout.annotations = deploys.map(deployLabel);
  placeDeployLabels(layout, range);
  for (const label of layout.annotations) label.x = clock.text(label.x);
  layout.annotations.push({
    text: clock.zone, font: { size: 10 }, showarrow: false,
    xref: "paper", x: 1, xanchor: "right", yref: "paper", y: 0, yanchor: "top", yshift: -32,
  });
  layout.xaxis.range = range.map(clock.text);
  layout.xaxis.hoverformat = `%b %-d, %H:%M ${clock.zone}`;
  layout.margin.b += 10;
  // On a touch screen a drag must scroll the page.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
}
