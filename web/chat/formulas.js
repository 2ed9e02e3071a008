// Mathematics: markdown-it's rules for finding it, and KaTeX to typeset it.

import { h } from "./dom.js";
import { libraryNow } from "./libraries.js";

const MAX_LENGTH = 4000; // a longer formula stays as its source
const MAX_REMEMBERED = 200;
const OPTIONS = { trust: false, strict: "ignore", maxSize: 20, throwOnError: true };
// In some releases of KaTeX, macros can get around its limit on expansion.
const DEFINES_MACRO = /\\([egx]?def|let|futurelet|(new|renew|provide)command)(?![a-z])/i;
// It makes as many columns as alignat asks for. Only a name that is spelt out shows which environment it is.
const IS_UNBOUNDED = /\\begin(?![a-z])(?!\s*\{(?:(?!align(?:ed)?at)[a-z]+\*?\}|[a-z]+\*?\}\s*\{\d\d?\}))/i;

const OPENING = /^(?:\$\$|\\\[|\\begin\{((?:equation|align|alignat|gather)\*?)\})/;
const INLINE = /\$\$((?:\\[^]|[^\\$])+)\$\$|\$((?:\\.|[^\\$`\n])+)\$|\\\(([^]+?)\\\)|\\\[([^]+?)\\\]/y;
const STAND_IN = "\ufdd0"; // not a character
const TEX = /[\\^_{}=<>]/;

/** Whether what stands between two dollar signs is a formula, and not prices or a shell's variables. */
function isFormula(before, inner, after) {
  const isSpaced = /^\s/.test(inner);
  if (/[\d$]/.test(after) || before.endsWith("$") || isSpaced !== /\s$/.test(inner) || !inner.trim()) return false;
  if (/[a-z{(]/i.test(after) && /[-/:,.=;"']$|^\{.*\}$|^[A-Z_]{3,}$/.test(inner)) return false;
  if (TEX.test(inner)) return true;
  return isSpaced ? !/\d ?$/.test(before) && !/[a-z]{4}/i.test(inner) : !/^\d.*\s[a-z]{2}/i.test(inner);
}

function readInline(state, isSilent) {
  const { src, pos, posMax } = state;
  if (src[pos] !== "$" && src[pos] !== "\\") return false;
  INLINE.lastIndex = 0;
  const [whole, doubled, dollars, round, square] = INLINE.exec(src.slice(pos, Math.min(posMax, pos + MAX_LENGTH))) ?? [];
  if (!whole) return false;
  if (dollars && !isFormula(src.slice(Math.max(0, pos - 2), pos), dollars, src[pos + whole.length] ?? "")) return false;
  if (doubled && !TEX.test(doubled) && /[a-z]{2}\s|\s[a-z]{2}/i.test(doubled)) return false; // a restaurant's $$
  if (square && !TEX.test(square) && !/^\s[^]*\s$/.test(square)) return false; // only escaped brackets
  if (!isSilent) {
    const meta = { source: whole, isDisplayed: Boolean(doubled ?? square) };
    Object.assign(state.push("formula", "", 0), { content: doubled ?? dollars ?? round ?? square, meta });
  }
  state.pos += whole.length;
  return true;
}

/** One of several lines, which must not be taken for lists or headings. A blank line also ends it. */
function readBlock(state, start, limit, isSilent) {
  const line = (at) => state.src.slice(state.bMarks[at] + state.tShift[at], state.eMarks[at]);
  const [opening, environment] = OPENING.exec(line(start)) ?? [];
  if (!opening || state.sCount[start] - state.blkIndent >= 4) return false;
  const closing = environment ? `\\end{${environment}}` : opening === "$$" ? "$$" : "\\]";
  if (!environment && line(start).includes(closing, 2)) return false;
  if (isSilent) return true;
  let end = start + 1;
  while (end < limit && !state.isEmpty(end) && !line(end - 1).includes(closing, end - 1 === start ? 2 : 0)) end++;
  const text = Array.from({ length: end - start }, (_, i) => line(start + i)).join("\n").replaceAll(STAND_IN, "|");
  const at = text.indexOf(closing, 2);
  const source = at < 0 ? text : text.slice(0, at + closing.length);
  const content = at < 0 ? "" : environment ? source : text.slice(2, at);
  const meta = { source, isDisplayed: true, rest: text.slice(source.length).trim() };
  Object.assign(state.push("formula_block", "", 0), { content, info: text, meta, map: [start, end] });
  state.line = end;
  return true;
}

/** A text's block tokens, read so that a table does not split $P(a|b)$ into cells. */
export function readBlocks(parser, text, env) {
  const hide = (formula) => formula.replaceAll("|", STAND_IN);
  const hideIfFormula = (whole, inner, at, line) => {
    const isBorder = /^\||\|$/.test(inner) && inner.split("|").length % 2 === 0;
    const isWhole = !isBorder && !/^[\s\d]/.test(inner) && isFormula("", inner, line[at + whole.length] ?? "");
    return isWhole ? hide(whole) : whole;
  };
  const inRow = (line) => line.replace(/\$([^$`]+)\$/g, hideIfFormula).replace(/\\\(.{1,200}?\\\)/g, hide);
  const tokens = [];
  parser.block.parse(text.replace(/[\0\ufdd0]/g, "\ufffd").replace(/^ *\|.*/gm, inRow), parser, env, tokens);
  for (const token of tokens) token.content = token.content.replaceAll(STAND_IN, "|");
  return tokens;
}

export function findFormulas(parser) {
  parser.inline.ruler.before("escape", "formula", readInline);
  parser.block.ruler.before("table", "formula", readBlock, { alt: ["paragraph", "reference", "blockquote", "list"] });
}

/** The page's policy forbids a style as an attribute, which is how KaTeX sets a few of them. */
function setStylesByScript(node) {
  const { attributes, children = [] } = node;
  children.forEach(setStylesByScript);
  if (!attributes?.style) return;
  const { style, ...others } = attributes;
  const toNode = node.toNode.bind(Object.assign(node, { attributes: others }));
  node.toNode = () => Object.assign(toNode(), { style });
}

const remembered = new Map();

function typeset(katex, tex, displayMode) {
  const name = `${displayMode} ${tex}`;
  if (!remembered.has(name)) {
    if (remembered.size >= MAX_REMEMBERED) remembered.delete(remembered.keys().next().value);
    try {
      const tree = katex.__renderToDomTree(tex, { ...OPTIONS, displayMode });
      setStylesByScript(tree);
      remembered.set(name, tree.toNode());
    } catch {
      remembered.set(name, null);
    }
  }
  return remembered.get(name)?.cloneNode(true);
}

/** What cannot be typeset is shown as it was written. `redraw` is called if KaTeX comes later. */
export function formula({ content, meta: { source, isDisplayed } }, redraw) {
  const katex = libraryNow("katex", redraw);
  const isFit = content.trim() && content.length <= MAX_LENGTH && !DEFINES_MACRO.test(content) && !IS_UNBOUNDED.test(content);
  const made = katex && isFit && typeset(katex, content, isDisplayed);
  return h("span", { class: `formula${isDisplayed ? " displayed" : ""}${made ? "" : " source"}`, dir: "ltr" }, made || source);
}
