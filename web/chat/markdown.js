// Markdown, from markdown-it's tokens straight to elements. Nothing that a model writes is ever
// parsed as HTML, and an image is only a link to it.

import { codeBlock } from "./code.js";
import { h } from "./dom.js";
import { findFormulas, formula, readBlocks } from "./formulas.js";
import markdownit from "./lib/markdown-it.js";
import { nest, showParts } from "./parts.js";

// What goes past these is shown as it was written.
const MAX_DEPTH = 32; // a list takes two levels
const MAX_COLUMNS = 64;
const MAX_PARAGRAPH = 10000;

// Some rules look to a paragraph's end from each of its lines. Past this many looks, a line ends its block.
const MAX_LOOKS = 300000;
const MAX_LOOKS_A_LINE = 2 * MAX_DEPTH; // besides

const LINE_BREAK = /<br ?\/?>/iy;
const TASK = /^\[([ xX])\] /;

function readLineBreak(state, isSilent) {
  LINE_BREAK.lastIndex = state.pos;
  if (!LINE_BREAK.test(state.src)) return false;
  if (!isSilent) state.push("hardbreak", "br", 0);
  state.pos = LINE_BREAK.lastIndex;
  return true;
}

/** markdown-it would drop what lies too deep, and fill out every row of the widest table. */
function readExcess(state, start) {
  const content = state.getLines(start, start + 1, state.blkIndent, false);
  const isWide = /^[\s|:-]+$/.test(state.getLines(start + 1, Math.min(start + 2, state.lineMax), 0, false));
  if (state.level < MAX_DEPTH && !(isWide && content.split("|").length > MAX_COLUMNS + 2)) return false;
  Object.assign(state.push("excess", "", 0), { content, map: [start, ++state.line] });
  return true;
}

function endsForWantOfTime(state, start, limit, isLook) {
  state.looks = (state.looks ?? 0) + 1;
  return isLook && state.looks > MAX_LOOKS + MAX_LOOKS_A_LINE * state.bMarks.length;
}

const parser = markdownit({ html: false, linkify: true }).use(findFormulas);
parser.inline.ruler.before("autolink", "line_break", readLineBreak);
parser.block.ruler.before("table", "excess", readExcess);
parser.block.ruler.before("table", "haste", endsForWantOfTime, { alt: ["paragraph", "reference", "blockquote"] });
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // or main.py would be a link
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);

function link(href, ...children) {
  if (!parser.validateLink(href)) return h("span", {}, children);
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer nofollow" }, children);
}

// `context` is {env, redraw}: markdown-it's link references, and what to call when KaTeX has come.

function inlineLeaf(token, context, parent) {
  const { type, content } = token;
  if (type === "softbreak" || type === "hardbreak") return h("br");
  if (type === "code_inline") return h("code", {}, context.isCell ? content.replaceAll("\\|", "|") : content);
  if (type === "formula") return formula(token, context.redraw);
  if (type !== "image") return content;
  const label = content ? `Image: ${content}` : "Image";
  return parent.closest("a") ? label : link(token.attrGet("src"), label);
}

function inline(element, text, context) {
  const tokens = text.length > MAX_PARAGRAPH ? null : parser.parseInline(text, context.env)[0].children;
  if (!tokens) element.append(h("span", { class: "verbatim" }, text));
  const open = [element];
  for (const token of tokens ?? []) {
    const parent = open.at(-1);
    if (token.nesting === 0) parent.append(inlineLeaf(token, context, parent));
    else if (token.nesting < 0) open.pop();
    else if (open.length > MAX_DEPTH) open.push(parent);
    else open.push(parent.appendChild(token.tag === "a" ? link(token.attrGet("href")) : h(token.tag)));
  }
  element.normalize();
  return element;
}

/** Blocks as {token, children, source}, where `source` differs if what is shown does. */
function toTree(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting >= 0) open.push({ token, children: [] });
    if (token.nesting > 0) continue;
    const node = open.pop();
    const { type, tag, hidden, attrs, info, content } = node.token;
    node.source = `${type} ${tag} ${hidden} ${attrs} ${info}\0${content}\0${node.children.map(({ source }) => source).join("")}\0`;
    open.at(-1).children.push(node);
  }
  return open[0].children;
}

function listItem(children, context) {
  const text = children[0]?.token.type === "paragraph_open" && children[0].children[0].token;
  const [box, mark] = (text && TASK.exec(text.content)) || [];
  if (!box) return nest(h("li"), toParts(children, context));
  text.content = text.content.slice(box.length);
  const make = () => h("input", { type: "checkbox", disabled: true, checked: mark !== " " });
  return nest(h("li", { class: "task" }), [{ source: mark, make }, ...toParts(children, context)]);
}

function makeBlock({ token, children }, context) {
  const { type, tag, content, info } = token;
  const text = children[0]?.token.content;
  switch (type) {
    case "paragraph_open":
    case "heading_open":
      return inline(h(token.hidden ? "span" : tag), text, context);
    case "th_open":
    case "td_open":
      return inline(h(tag, { class: token.attrGet("style")?.split(":")[1] }), text, { ...context, isCell: true });
    case "fence":
    case "code_block":
      return codeBlock(content, info.trim().split(/\s/, 1)[0]);
    case "formula_block":
      return inline(h("p", {}, formula(token, context.redraw)), token.meta.rest, context);
    case "excess":
      return h("p", {}, content);
    case "hr":
      return h("hr");
    case "list_item_open":
      return listItem(children, context);
    case "table_open":
      return nest(h("div", { class: "table" }), [nest(h("table"), toParts(children, context))]);
    default:
      return nest(h(tag, { start: token.attrGet("start") }), toParts(children, context));
  }
}

function toParts(nodes, context) {
  return nodes.map((node) => ({ source: node.source, make: () => makeBlock(node, context) }));
}

/** Shows a text that grows. Blocks that more text cannot change are not read again. */
export class MarkdownView {
  #text = "";
  #settled = { length: 0, shown: [] };
  #shown = [];
  #references = "";
  #isStale = false;

  constructor(className) {
    this.element = h("div", { class: `markdown ${className}`, dir: "auto" });
  }

  show(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#settled = { length: 0, shown: [] };
    this.#text = text;
    this.#draw();
  }

  #drawAfresh() {
    this.#isStale = false;
    this.#settled = { length: 0, shown: [] };
    this.#shown = [];
    this.#draw();
  }

  #redraw = () => {
    if (!this.#isStale) queueMicrotask(() => this.#drawAfresh());
    this.#isStale = true;
  };

  #draw() {
    const settled = this.#settled;
    const rest = this.#text.replace(/\r\n?/g, "\n").slice(settled.length);
    const env = {};
    const tokens = readBlocks(parser, rest, env);
    // A link's reference may serve any block, so nothing settles in a text that has one.
    const references = JSON.stringify(env.references) ?? "";
    if (references !== this.#references) {
      this.#references = references;
      return this.#drawAfresh();
    }
    const blocks = toTree(tokens);
    const parts = toParts(blocks, { env, redraw: this.#redraw });
    this.#shown = showParts(this.element, this.#shown, [...settled.shown, ...parts]);
    // Where a block ends depends on the two lines after it at most, and the last line may yet grow.
    const lines = rest.split("\n");
    const open = blocks.findLastIndex(({ token }) => token.map[0] + 2 < lines.length);
    if (open < 1 || references) return;
    const length = lines.slice(0, blocks[open].token.map[0]).reduce((sum, line) => sum + line.length + 1, settled.length);
    this.#settled = { length, shown: this.#shown.slice(0, settled.shown.length + open) };
  }
}
