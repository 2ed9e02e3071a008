// Markdown within a block: emphasis, code and links, by CommonMark's rules.

import { h } from "./dom.js";

const MAX_DEPTH = 16; // of emphasis; deeper marks stay text
const SAFE_SCHEMES = ["http:", "https:", "mailto:"];

const SPECIAL = /[\\`*_~[\]<\n$]|!\[|\bhttps?:\/\//g;
const ESCAPE = /\\([!-/:-@[-`{-~])/g;
const ANGLED = /<([a-z][a-z0-9+.-]{1,31}:[^\s<>]{0,2000}|[^\s<>@]{1,64}@[a-z0-9.-]{1,255})>/iy;
const BARE = /https?:\/\/[^\s<>`"\]]{1,2000}/y;
const TARGET = /\( ?(?:<([^<>\n]{0,2000})>|((?:[^\s()]|\([^\s()]{0,200}\)){0,2000}))(?: +(?:"[^"\n]{0,300}"|'[^'\n]{0,300}'))? ?\)/y;
// Escaped brackets are a formula only with spaces inside them, or on a line of their own.
const MATH = /\\\((.{1,300}?)\\\)|\$\$([^$]{1,300})\$\$|\\\[ (.{1,300}?) \\\]|^\\\[((?:(?!\\\]).){1,300})\\\]$/my;
// Prices have a space before the second sign, or a digit after it.
const DOLLARS = /\$(?!\s)[^$`\n]{0,300}[^\s$`\\]\$(?!\d)/y;

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return pattern.exec(text);
}

/** Null unless it is an absolute address of a harmless kind. */
function link(address, children) {
  let url;
  try {
    url = new URL(address);
  } catch {
    return null;
  }
  if (!SAFE_SCHEMES.includes(url.protocol)) return null;
  return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer nofollow" }, children);
}

// A piece is a string, {node, depth}, or a run of marks: {mark, count, length, opens, closes}.

function toNodes(pieces) {
  const nodes = [];
  for (const piece of pieces) {
    const node = piece.node ?? piece.mark?.repeat(piece.count) ?? piece;
    if (typeof node === "string" && typeof nodes.at(-1) === "string") nodes[nodes.length - 1] += node;
    else nodes.push(node);
  }
  return nodes;
}

function depthOf(pieces) {
  return pieces.reduce((deepest, piece) => Math.max(deepest, piece.depth ?? 0), 0);
}

function canPair(opener, closer) {
  if (opener.mark !== closer.mark) return false;
  const isAmbiguous = opener.closes || closer.opens;
  return !isAmbiguous || (opener.length + closer.length) % 3 !== 0 || closer.length % 3 === 0;
}

/** Turns runs of marks into emphasis where they pair up. */
function pairMarks(pieces) {
  const done = [];
  const openers = []; // places in `done`
  const floors = new Map(); // for each kind of closer, how many openers are known not to suit it

  function close(closer) {
    const kind = `${closer.mark}${closer.length % 3}${closer.opens}`;
    let at = openers.length - 1;
    const floor = floors.get(kind) ?? 0;
    while (at >= floor && !canPair(done[openers[at]], closer)) at--;
    if (at < floor) {
      floors.set(kind, openers.length);
      return false;
    }
    const opener = done[openers[at]];
    const inner = done.splice(openers[at] + 1);
    const taken = Math.min(2, opener.count, closer.count);
    const depth = depthOf(inner) + 1;
    const marks = closer.mark.repeat(taken);
    const tag = closer.mark === "~" ? "del" : taken === 2 ? "strong" : "em";
    if (depth <= MAX_DEPTH) done.push({ node: h(tag, {}, toNodes(inner)), depth });
    else done.push({ node: marks + toNodes(inner).map((node) => node.textContent ?? node).join("") + marks, depth });
    opener.count -= taken;
    closer.count -= taken;
    openers.length = opener.count ? at + 1 : at;
    for (const [other, count] of floors) floors.set(other, Math.min(count, openers.length));
    return true;
  }

  for (const piece of pieces) {
    while (piece.closes && piece.count > 0 && close(piece));
    if (piece.opens && piece.count > 0) openers.push(done.length);
    done.push(piece);
  }
  return done;
}

class Reader {
  pieces = [];
  brackets = []; // the places in `pieces` of those that may open a link
  at = 0;
  #unclosed = new Set(); // lengths of runs of backquotes that do not come again

  constructor(text) {
    this.text = text;
  }

  read() {
    const { text } = this;
    for (let found; (found = matchAt(SPECIAL, text, this.at)); ) {
      this.#add(text.slice(this.at, found.index), found.index - this.at);
      if (!this.#special(found[0])) this.#add(found[0], found[0].length);
    }
    return toNodes(pairMarks([...this.pieces, text.slice(this.at)]));
  }

  #add(piece, length) {
    if (piece) this.pieces.push(piece);
    this.at += length;
    return true;
  }

  /** Reads what starts with that sign, or returns false if it is only text. */
  #special(sign) {
    if (sign === "\n") return this.#add({ node: h("br") }, 1);
    if (sign === "\\") return this.#math() || this.#escape();
    if (sign === "$") return this.#math() || this.#dollars();
    if (sign === "`") return this.#code();
    if (sign === "]") return this.#closeLink();
    if (sign === "<") return this.#angledLink();
    if (sign.startsWith("http")) return this.#bareLink();
    if (!sign.endsWith("[")) return this.#marks(sign);
    this.brackets.push(this.pieces.length);
    return false;
  }

  #runLength(at) {
    let end = at;
    while (this.text[end] === this.text[at]) end++;
    return end - at;
  }

  #escape() {
    const next = this.text[this.at + 1] ?? "";
    if (next === "\n") return this.#add("", 1);
    return /[!-/:-@[-`{-~]/.test(next) && this.#add(next, 2);
  }

  #math() {
    const found = matchAt(MATH, this.text, this.at);
    return found && this.#add({ node: h("span", { class: "math" }, found.slice(1).join("").trim()) }, found[0].length);
  }

  /** What may be a formula is shown as it was written, signs and all. */
  #dollars() {
    const [found] = matchAt(DOLLARS, this.text, this.at) ?? [];
    return found && this.#add(found, found.length);
  }

  #code() {
    const { text, at } = this;
    const length = this.#runLength(at);
    let end = this.#unclosed.has(length) ? -1 : text.indexOf("`", at + length);
    while (end >= 0 && this.#runLength(end) !== length) end = text.indexOf("`", end + this.#runLength(end));
    if (end < 0) {
      this.#unclosed.add(length);
      return this.#add("`".repeat(length), length);
    }
    const code = text.slice(at + length, end).replaceAll("\n", " ");
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    return this.#add({ node: h("code", {}, isPadded ? code.slice(1, -1) : code) }, end + length - at);
  }

  #marks(mark) {
    const length = this.#runLength(this.at);
    if (mark === "~" && length !== 2) return this.#add(mark.repeat(length), length);
    const kind = (character = " ") => (/\s/.test(character) ? 0 : /[\p{P}\p{S}]/u.test(character) ? 1 : 2);
    const before = kind([...this.text.slice(Math.max(0, this.at - 2), this.at)].at(-1));
    const after = kind([...this.text.slice(this.at + length, this.at + length + 2)][0]);
    const leansRight = after === 2 || (after === 1 && before < 2);
    const leansLeft = before === 2 || (before === 1 && after < 2);
    const opens = leansRight && (mark !== "_" || !leansLeft || before === 1);
    const closes = leansLeft && (mark !== "_" || !leansRight || after === 1);
    return this.#add({ mark, count: length, length, opens, closes }, length);
  }

  /** An image is not fetched: it becomes a link. A link that is not safe stays as it was written. */
  #closeLink() {
    const start = this.brackets.pop();
    const found = start !== undefined && matchAt(TARGET, this.text, this.at + 1);
    const node = found && link((found[1] ?? found[2]).replace(ESCAPE, "$1"), []);
    if (!node) return false;
    const [opening, ...inner] = this.pieces.splice(start);
    const label = pairMarks(inner.map((piece) => (piece.node?.nodeName === "A" ? piece.node.textContent : piece)));
    if (opening === "![") node.append(label.length ? "Image: " : "Image");
    for (const child of toNodes(label)) node.append(child);
    // Links do not nest, but an image may be a link's label.
    this.brackets = opening === "![" ? this.brackets.slice(-1).filter((at) => this.pieces[at] === "[") : [];
    return this.#add({ node, depth: depthOf(label) }, 1 + found[0].length);
  }

  #angledLink() {
    const found = matchAt(ANGLED, this.text, this.at);
    const node = found && link(found[1].includes(":") ? found[1] : `mailto:${found[1]}`, found[1]);
    return node && this.#add({ node }, found[0].length);
  }

  #bareLink() {
    let address = matchAt(BARE, this.text, this.at)?.[0].split(/[\u3000-\u303f\uff00-\uff65]/, 1)[0] ?? "";
    let surplus = address.split(")").length - address.split("(").length;
    while (/[.,:;!?*_~']/.test(address.at(-1) ?? "") || (address.endsWith(")") && surplus-- > 0))
      address = address.slice(0, -1);
    const node = link(address, address);
    return address && this.#add(node ? { node } : address, address.length);
  }
}

/** Strings and elements. */
export function inline(text) {
  return new Reader(text).read();
}
