// Keeps deploy labels readable, however many there are and however narrow the chart is.

const PIXELS_PER_CHARACTER = 6.5;
const LANE_PIXELS = 14;
const GAP_PIXELS = 10;
const AXIS_SPARE_PIXELS = 50;
// Tried in order: how many characters of each label, in how many lanes above the chart.
const ARRANGEMENTS = [[48, 1], [28, 1], [18, 1], [28, 2], [18, 2], [18, 3], [10, 3]];
const UPRIGHT_CHARACTERS = 9;

/** A label is a link around escaped text, in which an entity is one character. */
function shortened(label, most) {
  const [, opening, text] = label.text.match(/^(<a [^>]*>)(.*)<\/a>$/s);
  const characters = text.match(/&[#\w]+;|./gsu);
  const kept = characters.length > most ? [...characters.slice(0, most - 1), "…"] : characters;
  return { text: `${opening}${kept.join("")}</a>`, pixels: kept.length * PIXELS_PER_CHARACTER + 8 };
}

/** Right of its line if there is room, else left of it; newest first, as those sit at the edge. */
function inLanes(labels, pixelOf, widthPixels, [characters, laneCount]) {
  const freeUpTo = Array(laneCount).fill(widthPixels);
  // The arrow says which end of a label belongs to its line.
  const arrow = labels.length > 1 ? "↓" : "";
  const places = [];
  for (const label of labels.toReversed()) {
    const { text, pixels } = shortened(label, characters);
    const x = pixelOf(label.x);
    const rightLane = freeUpTo.findIndex((edge) => x + pixels <= edge);
    const leftLane = x - pixels < -AXIS_SPARE_PIXELS ? -1 : freeUpTo.findIndex((edge) => x <= edge);
    const onTheRight = rightLane >= 0 && (leftLane < 0 || rightLane <= leftLane);
    const lane = onTheRight ? rightLane : leftLane;
    if (lane < 0) return null;
    freeUpTo[lane] = (onTheRight ? x : x - pixels) - GAP_PIXELS;
    places.unshift({
      text: onTheRight ? arrow + text : text + arrow,
      xanchor: onTheRight ? "left" : "right",
      xshift: arrow ? (onTheRight ? -4 : 4) : 0,
      yshift: lane * LANE_PIXELS,
    });
  }
  return places;
}

/** The last resort. Where even these would overlap, the newest shows; zooming parts the rest. */
function upright(labels, pixelOf) {
  let freeUpTo = Infinity;
  const places = labels.toReversed().map((label) => {
    const visible = pixelOf(label.x) <= freeUpTo;
    if (visible) freeUpTo = pixelOf(label.x) - LANE_PIXELS;
    return { text: shortened(label, UPRIGHT_CHARACTERS).text, textangle: -90, xanchor: "center", visible };
  });
  return places.reverse();
}

export function placeDeployLabels(layout, [start, end]) {
  const widthPixels = layout.width - layout.margin.l - layout.margin.r;
  const pixelOf = (at) => ((at - start) / (end - start)) * widthPixels;
  const labels = layout.annotations.filter((label) => label.x >= start && label.x <= end);
  const level = ARRANGEMENTS.map((each) => inLanes(labels, pixelOf, widthPixels, each)).find(Boolean);
  const places = level ?? upright(labels, pixelOf);
  layout.annotations = labels.map((label, index) => ({ ...label, ...places[index] }));
  layout.margin.t += level ? Math.max(0, ...level.map((place) => place.yshift)) : 3 * LANE_PIXELS;
}
