// Makes the page look like a newer copy of itself by changing only what differs, so that focus,
// scrolling, selected text and the charts outlive a refresh.

function sameKind(current, next) {
  return current.nodeName === next.nodeName && current.id === next.id;
}

function copyAttributes(current, next) {
  for (const name of current.getAttributeNames()) {
    if (!next.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
}

export function morph(current, next) {
  if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.nodeValue !== next.nodeValue) current.nodeValue = next.nodeValue;
    return;
  }
  if (current.matches(".plot")) return; // Plotly owns it.
  const { value, checked } = next;
  if (current.matches("#range[open]")) return; // It is being typed in.
  if (current.matches("details")) next.open = current.open;
  copyAttributes(current, next);

  const byId = new Map([...current.children].filter(({ id }) => id).map((element) => [element.id, element]));
  let child = current.firstChild;
  for (const wanted of [...next.childNodes]) {
    // An element with an id is found again wherever it has moved.
    const known = byId.get(wanted.id);
    byId.delete(wanted.id);
    if (known?.parentNode === current) while (child && child !== known) child = removeAndAdvance(child);
    else if (known) child = current.insertBefore(known, child);
    if (child && sameKind(child, wanted)) {
      morph(child, wanted);
      child = child.nextSibling;
    } else {
      current.insertBefore(wanted, child);
    }
  }
  while (child) child = removeAndAdvance(child);

  if (current.matches("[type=checkbox]")) current.checked = checked;
  else if (current.matches("input, select") && current !== document.activeElement) current.value = value;
}

function removeAndAdvance(node) {
  const following = node.nextSibling;
  node.remove();
  return following;
}
