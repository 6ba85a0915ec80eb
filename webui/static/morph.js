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
  if (current.matches("details")) next.open = current.open;
  copyAttributes(current, next);

  let child = current.firstChild;
  for (const wanted of [...next.childNodes]) {
    // An element with an id is found again even if something before it has gone.
    const known = wanted.id && [...current.children].find((element) => sameKind(element, wanted));
    while (known && child && child !== known) child = removeAndAdvance(child);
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
