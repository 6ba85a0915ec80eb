// A classic script, because a module runs after the first paint and the page would flash.
try {
  document.documentElement.dataset.theme = localStorage.getItem("histostore.theme") ?? "auto";
} catch {
  // Storage is blocked: follow the system's theme.
}
