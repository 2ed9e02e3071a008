// Keeps elements in step with a text that grows, and makes only those whose source has changed.
//
// A part is {source, make}, where make() gives an element or a nest; or it is a nest itself.

import { arrange } from "./dom.js";

/** An empty element, and the parts that are to fill it, or a function that fills the element that is kept. */
export function nest(shell, parts) {
  return { shell, parts };
}

function isAlike(one, other) {
  return one.cloneNode(false).isEqualNode(other.cloneNode(false));
}

/** Makes `old` look like `fresh`, and returns the one to keep. A selection in it survives. */
function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE && fresh.nodeType === Node.TEXT_NODE) {
    if (!fresh.data.startsWith(old.data)) return fresh;
    if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
    return old;
  }
  if (!isAlike(old, fresh)) return fresh;
  const before = [...old.childNodes];
  const keep = (child, i) =>
    !before[i] ? child : before[i].isEqualNode(child) ? before[i] : morph(before[i], child);
  arrange(old, [...fresh.childNodes].map(keep));
  return old;
}

function showPart(old, part) {
  const { source } = part;
  if (source !== undefined && source === old?.source) return old;
  const made = part.shell ? part : part.make();
  if (!made.shell) return { source, node: old && !old.inner ? morph(old.node, made) : made };
  const { node, inner } = old?.inner && isAlike(old.node, made.shell) ? old : { node: made.shell, inner: [] };
  if (Array.isArray(made.parts)) return { source, node, inner: showParts(node, inner, made.parts) };
  made.parts(node);
  return { source, node, inner };
}

/** Fills `parent`. `shown` is what the last call returned, whose items may stand in for their parts. */
export function showParts(parent, shown, parts) {
  const now = parts.map((part, i) => showPart(shown[i], part));
  arrange(parent, now.map(({ node }) => node));
  return now;
}
