// Loads a newer copy of the page, or the same page with other parameters, without leaving it.
import { drawCharts } from "./charts.js";
import { localiseTimes } from "./clock.js";
import { morph } from "./morph.js";

const INTERVAL_MS = 10_000;
const TIMEOUT_MS = 60_000;
// A page that is slow to build is asked for less often, so that open tabs cannot swamp the server.
const REST_PER_MS_OF_WORK = 10;
const MADE_AT = "Histostore-Made-At";

const root = document.documentElement;
let request = null;
let timer = null;
let live = true;
let madeAt = null;
let isWantedAgain = false;

function showTrouble(text, ...more) {
  const banner = document.querySelector("#trouble");
  banner.hidden = !text;
  banner.replaceChildren(text ?? "", ...more);
  root.toggleAttribute("data-stale", Boolean(text));
}

function show(page) {
  localiseTimes(page);
  document.title = page.title;
  const focused = document.activeElement;
  for (const part of [".tabs", "#status", "main", "footer"]) morph(document.querySelector(part), page.querySelector(part));
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row has moved
  showTrouble(null);
  drawCharts();
}

async function load({ keepOnError, mayShare = false, onRefusal = null }) {
  request?.abort();
  clearTimeout(timer);
  const own = (request = new AbortController());
  const started = performance.now();
  let workMs = 0; // Waiting for a Redis that hangs is no work, and must not put off the next try.
  try {
    // Built from the origin because fetch() refuses a URL that holds a user and password.
    const response = await fetch(location.origin + location.pathname + location.search, {
      signal: AbortSignal.any([own.signal, AbortSignal.timeout(TIMEOUT_MS)]),
      // With this, the server may answer with a newer copy that it made for someone else.
      headers: mayShare && madeAt ? { [MADE_AT]: madeAt } : {},
      redirect: "manual", // A login page may be on another host.
    });
    madeAt = response.headers.get(MADE_AT);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok) workMs = performance.now() - started;
    const version = page.documentElement.dataset.version;
    if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) askToSignIn();
    else if (response.status === 400 && version && onRefusal) onRefusal(page.querySelector("#error .banner").textContent);
    else if (!version) keepStale(`The server answered ${response.status} with another page; reload to see it`);
    else if (version !== root.dataset.version) location.reload();
    else if (response.ok || !keepOnError) show(page);
    else keepStale(page.querySelector("h1").textContent);
  } catch (error) {
    if (own.signal.aborted) return;
    if (!(error instanceof TypeError || error instanceof DOMException)) throw error;
    keepStale("The web server does not answer");
  } finally {
    if (request === own) {
      request = null;
      root.removeAttribute("data-loading");
      schedule(Math.max(INTERVAL_MS, REST_PER_MS_OF_WORK * workMs));
      if (isWantedAgain) refresh();
    }
  }
}

function keepStale(cause, ...more) {
  showTrouble(`${cause}. This page is as it was on ${document.querySelector("#updated").textContent}. `, ...more);
}

function askToSignIn() {
  const link = Object.assign(document.createElement("a"), { href: location.pathname + location.search });
  link.textContent = "Sign in again";
  keepStale("You are signed out", link);
}

/** Say why beside the control, and leave the page as it is. */
export function refuse(control, reason) {
  document.querySelector("#refusal")?.remove();
  const message = Object.assign(document.createElement("p"), { id: "refusal", className: "banner bad", role: "alert" });
  message.textContent = reason;
  (control.closest(".card:not(form)")?.querySelector("header") ?? document.querySelector("#toolbar")).append(message);
}

export function refresh({ mayShare = false } = {}) {
  // A copy that is already on its way may be older than what the reader is asking for.
  isWantedAgain = Boolean(request) && (isWantedAgain || !mayShare);
  // During an outage the last figures are worth more than an error page.
  if (!request) load({ keepOnError: !document.querySelector("#error"), mayShare });
}

function refreshIfWatched() {
  if (live && !document.hidden) refresh({ mayShare: true });
}

function schedule(delayMs) {
  clearTimeout(timer);
  timer = setTimeout(refreshIfWatched, Math.min(delayMs, 12 * INTERVAL_MS));
}

function loadCurrentUrl(onRefusal) {
  root.setAttribute("data-loading", "");
  return load({ keepOnError: false, onRefusal });
}

export function visit(url, { replace = false, control = null } = {}) {
  const earlier = location.href;
  history[replace ? "replaceState" : "pushState"](null, "", url);
  return loadCurrentUrl(control && ((reason) => {
    history.replaceState(null, "", earlier);
    refuse(control, reason);
  }));
}

export function toggleLive() {
  live = !live;
  refreshIfWatched();
  return live;
}

export function startRefreshing() {
  addEventListener("popstate", () => {
    document.activeElement.blur(); // A control with the focus would keep its value.
    loadCurrentUrl();
  });
  document.addEventListener("visibilitychange", refreshIfWatched);
  schedule(INTERVAL_MS);
}
