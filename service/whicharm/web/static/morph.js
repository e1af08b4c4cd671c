// Makes a part of the page match a fresh copy in place, so that the focus, a selection and open folds all stay.

export const keyOf = (node) => node.id || node.dataset?.key || "";
const isAlike = (one, other) => one.nodeName === other.nodeName && keyOf(one) === keyOf(other);

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // Plotly owns all of a chart but its data.
  if (old.dataset.chart && fresh.dataset.chart) return void (old.dataset.chart = fresh.dataset.chart);
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  // Not through `attributes`, which in a form is the input of that name.
  for (const name of fresh.getAttributeNames()) {
    if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  const left = [...old.childNodes];
  for (const child of [...fresh.childNodes]) {
    // Moving a node would take the focus from it, so those that come before a match are dropped instead.
    const at = (keyOf(child) ? left : left.slice(0, 1)).findIndex((each) => isAlike(each, child));
    if (at < 0) {
      old.insertBefore(child, left[0] ?? null);
    } else {
      left.splice(0, at).forEach((each) => each.remove());
      morph(left.shift(), child);
    }
  }
  left.forEach((each) => each.remove());
}

export const parsed = (html) => new DOMParser().parseFromString(html, "text/html");
