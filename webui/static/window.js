// Sets the window of the whole page, from a drag on a chart or from a typed start and end.
import { fromField, toField } from "./clock.js";
import { visit } from "./refresh.js";
import { urlWith } from "./state.js";

function showWindow([start, end], control) {
  const [first, last] = [start, end].map((seconds) => Math.round(seconds / 60));
  const instant = new Date(last * 60_000).toISOString().replace(".000", "");
  visit(urlWith({ period: `${Math.max(last - first, 1)}m`, end: instant }), { control });
}

function closeRange() {
  const button = document.querySelector("#range[open] summary");
  button?.parentElement.removeAttribute("open");
  button?.focus();
  return button;
}

export function startSelectingWindows() {
  document.addEventListener("select-window", ({ detail }) => showWindow(detail));

  document.addEventListener("click", ({ target }) => {
    if (!target.matches("#range:not([open]) summary")) return;
    for (const field of target.parentElement.querySelectorAll("input")) field.value = toField(Number(field.dataset.at));
  });
  document.addEventListener("input", ({ target }) => target.form?.elements.to?.setCustomValidity(""));
  document.addEventListener("submit", (event) => {
    if (!event.target.closest("#range")) return;
    event.preventDefault();
    const { from, to } = event.target.elements;
    const range = [from, to].map((field) => fromField(field.value));
    to.setCustomValidity(range[0] < range[1] ? "" : "The end must be after the start");
    if (!to.reportValidity()) return;
    showWindow(range, closeRange());
  });
  document.addEventListener("keydown", ({ key }) => key === "Escape" && closeRange());
}
