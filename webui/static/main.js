// Wires the controls. Listeners sit on the document, because a refresh may replace any element.
import { drawCharts } from "./charts.js";
import { localiseTimes, toggleZone, zoneLabel } from "./clock.js";
import { refresh, refuse, startRefreshing, toggleLive, visit } from "./refresh.js";
import { parameter, setParameter, setPreference, urlWith } from "./state.js";
import { startSelectingWindows } from "./window.js";

const THEMES = { auto: "Auto", light: "Light", dark: "Dark" };
const TYPING_PAUSE_MS = 250;
const MOST_LINES = 10;
const root = document.documentElement;
const find = (selector) => document.querySelector(selector);
let typing = null;
let filtering = null;

function render() {
  find("#zone").textContent = zoneLabel();
  find("#theme").textContent = THEMES[root.dataset.theme] ?? THEMES.auto;
  localiseTimes(document);
  drawCharts();
}

const BUTTONS = {
  zone() {
    toggleZone();
    render();
    visit(location.href, { replace: true }); // so that every link carries the zone
  },
  theme() {
    const names = Object.keys(THEMES);
    root.dataset.theme = names[(names.indexOf(root.dataset.theme) + 1) % names.length];
    setPreference("theme", root.dataset.theme);
    render();
  },
  live(button) {
    const live = toggleLive();
    button.setAttribute("aria-pressed", live);
    button.textContent = live ? "Live" : "Paused";
  },
};

async function copy(button) {
  // The clipboard is closed to pages served over plain HTTP; there the id is selected instead.
  getSelection().selectAllChildren(button.previousElementSibling);
  const writing = navigator.clipboard?.writeText(button.dataset.copy) ?? Promise.reject();
  button.textContent = await writing.then(() => "Copied", () => "Selected");
}

function followInPlace(link) {
  const url = new URL(link.href);
  url.searchParams.delete("error");
  if (parameter("error")) url.searchParams.set("error", parameter("error")); // opened since
  // The link was made before whatever has been typed since.
  const typed = find("#filter")?.value;
  if (typed !== undefined && typed !== find("#filter").defaultValue) {
    clearTimeout(typing);
    url.searchParams.set("q", typed);
  }
  if (link.closest("thead")) link.closest(".scroll").scrollTop = 0;
  visit(url);
}

/** A line keeps its place in the list, and so its colour, when another is taken away. */
function pickLine(checkbox) {
  const table = checkbox.closest("table");
  const picked = new Map(Object.entries(JSON.parse(table.dataset.shown))); // name -> place
  const free = [...Array(MOST_LINES).keys()].find((place) => ![...picked.values()].includes(place));
  if (checkbox.checked && free === undefined) {
    checkbox.checked = false;
    return refuse(checkbox, `The chart holds ${MOST_LINES} lines. Untick another row first.`);
  }
  if (checkbox.checked) picked.set(checkbox.value, free);
  else picked.delete(checkbox.value);
  table.dataset.shown = JSON.stringify(Object.fromEntries(picked));
  const show = Array(Math.max(0, ...picked.values()) + 1).fill("");
  for (const [name, place] of picked) show[place] = name;
  visit(urlWith({ show }), { replace: true });
}

function applyFilter(field) {
  clearTimeout(typing);
  return visit(urlWith({ [field.name]: field.value || null }), { replace: field.name === "q" });
}

/** Enter goes to the first row that matches, and a second Enter opens it. Both wait for the rows. */
async function leaveFilter(field, key) {
  if (field.value !== field.defaultValue) await (filtering ??= applyFilter(field).finally(() => (filtering = null)));
  if (document.activeElement === field) moveAmongRows(1);
  else if (key === "Enter") document.activeElement.click();
}

function moveAmongRows(step) {
  const links = [...document.querySelectorAll("[data-row]")];
  const place = links.findIndex((link) => link.closest("tr, li, details").contains(document.activeElement));
  links[Math.max(0, place + step)]?.focus();
}

const KEYS = {
  "/": () => find("#filter")?.select(),
  j: () => moveAmongRows(1),
  k: () => moveAmongRows(-1),
  x: () => document.activeElement.closest("tr")?.querySelector("input")?.click(),
  "[": () => find("a[rel=prev]")?.click(),
  "]": () => find("a[rel=next]")?.click(),
  r: () => refresh(),
};

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  const link = event.target.closest("a[data-in-place]");
  if (button?.dataset.copy) {
    copy(button);
  } else if (button) {
    BUTTONS[button.id]?.(button);
  } else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    followInPlace(link);
  }
});

document.addEventListener("change", ({ target }) => {
  if (target.name === "show") pickLine(target);
  else if (target.name === "queue") applyFilter(target);
});

// The open error is part of the URL, so that a refresh keeps it and a link shows it.
document.addEventListener("toggle", ({ target }) => {
  if (target.matches(".error")) setParameter("error", find(".error[open]")?.id);
}, true);

document.addEventListener("input", ({ target }) => {
  if (target.id !== "filter") return;
  clearTimeout(typing);
  typing = setTimeout(() => applyFilter(target), TYPING_PAUSE_MS);
});

document.addEventListener("keydown", (event) => {
  // AltGr, which many layouts need for brackets, arrives as Ctrl and Alt together.
  if (event.metaKey || (event.ctrlKey && !event.altKey)) return;
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (event.target.id === "filter" && ["Enter", "ArrowDown"].includes(event.key)) {
      event.preventDefault();
      leaveFilter(event.target, event.key);
    }
  } else if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  }
});

new ResizeObserver(() => requestAnimationFrame(drawCharts)).observe(document.body);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
find(".switches").hidden = false;
render();
const shownDeploy = find(".marks a[aria-current]");
if (shownDeploy) find(".marks").scrollTop = shownDeploy.offsetTop + shownDeploy.offsetHeight - find(".marks").clientHeight + 20;
// Without this, a refresh would jump to a deploy that is marked while the page is being read.
if (shownDeploy && !parameter("deploy")) {
  const { deploy, at } = Object.fromEntries(new URL(shownDeploy.href).searchParams);
  history.replaceState(null, "", urlWith({ deploy, at }));
}
find(".tabs").scrollLeft = find(".tabs [aria-current]")?.offsetLeft - innerWidth * 0.7;
document.getElementById(parameter("error"))?.setAttribute("open", "");
find(".error[open]")?.scrollIntoView({ block: "nearest" });
// Browsers restore the page's own scrolling after Back, but not that of the table in it.
find("#table .scroll")?.scrollTo(0, history.state?.tableTop ?? 0);
for (const leaving of ["click", "pagehide"]) {
  addEventListener(leaving, () => history.replaceState({ tableTop: find("#table .scroll")?.scrollTop }, ""), true);
}
startRefreshing();
startSelectingWindows();
