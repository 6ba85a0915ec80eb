// The server speaks UTC. This turns its instants into the reader's zone, and names the zone.
import { parameter, preference, setParameter, setPreference } from "./state.js";

function usesUtc() {
  return (parameter("tz") ?? preference("tz"))?.toLowerCase() === "utc";
}

export function toggleZone() {
  const zone = usesUtc() ? "local" : "utc";
  setPreference("tz", zone);
  setParameter("tz", zone);
}

function formatter(options) {
  return new Intl.DateTimeFormat("en-US", { timeZone: usesUtc() ? "UTC" : undefined, hourCycle: "h23", ...options });
}

export function zoneName(date) {
  return formatter({ timeZoneName: "short" }).formatToParts(date).find((part) => part.type === "timeZoneName").value;
}

/**
 * Plotly knows no zones, so a chart is given wall-clock text. One offset serves the whole chart:
 * with two, a line would double back on the night when the clocks change.
 */
export function wallClock(referenceSeconds) {
  const reference = new Date(referenceSeconds * 1000);
  const offsetSeconds = usesUtc() ? 0 : -60 * reference.getTimezoneOffset();
  return {
    zone: zoneName(reference),
    text: (seconds) => new Date((seconds + offsetSeconds) * 1000).toISOString().slice(0, -1).replace("T", " "),
    seconds: (text) => {
      const [day, time = "00"] = text.split(" ");
      return Date.parse(`${day}T${time.includes(":") ? time : `${time}:00`}Z`) / 1000 - offsetSeconds;
    },
  };
}

/** To and from the text of a datetime-local field, in the page's zone. */
export const toField = (seconds) => wallClock(seconds).text(seconds).slice(0, 16).replace(" ", "T");
export const fromField = (text) => Date.parse(usesUtc() ? `${text}Z` : text) / 1000;

export function localiseTimes(root) {
  const minute = { hour: "2-digit", minute: "2-digit" };
  const day = { month: "short", day: "numeric" };
  const styles = {
    minute: formatter({ ...day, ...minute }),
    zoned: formatter({ ...day, ...minute, timeZoneName: "short" }),
    second: formatter({ ...day, ...minute, second: "2-digit", timeZoneName: "short" }),
  };
  for (const element of root.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    if (element.dataset.style !== "age") element.textContent = styles[element.dataset.style].format(date);
    element.title = styles.second.format(date);
  }
}

export function zoneLabel() {
  return usesUtc() ? "UTC" : `Local (${zoneName(new Date())})`;
}
