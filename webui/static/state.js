// What is being looked at lives in the URL; how this reader likes to see it, in localStorage.

export function parameter(name) {
  return new URLSearchParams(location.search).get(name);
}

/** The current URL with some parameters replaced. A list repeats one, and null removes it. */
export function urlWith(changes) {
  const url = new URL(location.href);
  for (const [name, values] of Object.entries(changes)) {
    url.searchParams.delete(name);
    for (const value of [values ?? []].flat()) url.searchParams.append(name, value);
  }
  return url;
}

export function setParameter(name, value) {
  history.replaceState(null, "", urlWith({ [name]: value }));
}

export function preference(name) {
  try {
    return localStorage.getItem(`histostore.${name}`);
  } catch {
    return null;
  }
}

export function setPreference(name, value) {
  try {
    localStorage.setItem(`histostore.${name}`, value);
  } catch {
    // Storage is blocked: the choice lasts as long as the page.
  }
}
