// Markdown's blocks, made into elements. Nothing that a model writes is ever parsed as HTML.
//
// It is CommonMark with tables, task lists and strikethrough, less HTML, entities, images and link
// references, and each line break is kept. A table ends at a line without a bar, and text that
// follows an item or a quote directly stays in it more readily than CommonMark has it.

import { copyButton, h } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";
import { nest, showParts } from "./parts.js";

const MAX_DEPTH = 16; // of quotes and lists; what lies deeper is shown as text
const MAX_COLUMNS = 64;

const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,}(?!~))(.*)$/s;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const RULE = /^ {0,3}([-*_])[ \t]*(?:\1[ \t]*){2,500}$/;
const UNDERLINE = /^ {0,3}(=+|-+)[ \t]*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-+*]|\d{1,9}[.)])( +|$)/;
const MATH = /^ {0,3}(\$\$|\\\[)[ \t]*$/;

const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, columns) => line.slice(Math.min(columns, indentOf(line)));

/** Only where a tab decides the structure: those in fenced code must be copied as they are. */
function widenTabs(line) {
  return line.replace(/^[ \t]+(?:[-+*]\t|\d{1,9}[.)]\t)?|^(?:[-+*]|\d{1,9}[.)])\t/, (start) =>
    start.split("\t").reduce((done, part) => done + " ".repeat(4 - (done.length % 4)) + part),
  );
}

function interrupts(line) {
  const item = ITEM.exec(line);
  if (item && !isBlank(line.slice(item[0].length)) && /^(\D|1\D)/.test(item[2])) return true;
  return [FENCE, HEADING, RULE, QUOTE, MATH].some((start) => start.test(line));
}

/** Whether a line goes on with the paragraph that the lines so far end in, without being indented. */
function isLazy(line, inner) {
  const last = inner.at(-1);
  const endsInText = !isBlank(last) && ![FENCE, HEADING, RULE].some((start) => start.test(last));
  return endsInText && !isBlank(line) && !interrupts(line) && !ITEM.test(line);
}

// Each reader takes the lines and where to start. If its kind of block is there, it returns where
// that ends, and the `make` of a part, as parts.js has it.

function codeBlock(language, code) {
  const header = () => {
    const copy = copyButton("Copy the code", (self) => self.closest(".code").querySelector("code").textContent);
    return h("header", {}, h("span", {}, language.slice(0, 30)), copy);
  };
  const token = ([kind, text]) => ({ source: `${kind} ${text}`, make: () => h("span", { class: kind }, text) });
  const text = nest(h("pre", { tabindex: 0 }), [nest(h("code"), highlight(code, language).map(token))]);
  return nest(h("div", { class: "code", dir: "ltr" }), [{ source: language, make: header }, text]);
}

function readFence(lines, start) {
  const [, indent, fence, info] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const closes = (line) => indentOf(line) < 4 && /^(`+|~+)$/.test(line.trim()) && line.includes(fence);
  let end = start + 1;
  while (end < lines.length && !closes(lines[end])) end++;
  const code = () => lines.slice(start + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  return [end + 1, () => codeBlock(info.trim().split(/\s/, 1)[0], code())];
}

function readIndentedCode(lines, start) {
  let end = start;
  for (let at = start; at < lines.length && (isBlank(lines[at]) || indentOf(widenTabs(lines[at])) >= 4); at++)
    if (!isBlank(lines[at])) end = at + 1;
  const code = () => lines.slice(start, end).map((line) => outdent(widenTabs(line), 4)).join("\n");
  return end > start ? [end, () => codeBlock("", code())] : null;
}

/** Formulas are shown as their source, which Markdown's rules would spoil. */
function readMath(lines, start) {
  if (!MATH.test(lines[start])) return null;
  const closing = /(\$\$|\\\])$/;
  let end = start + 1;
  while (end < lines.length && !isBlank(lines[end])) if (closing.test(lines[end++].trimEnd())) break;
  const formula = () => lines.slice(start + 1, end).join("\n").trimEnd().replace(closing, "").trimEnd();
  return [end, () => h("pre", { class: "math" }, formula())];
}

function readHeading(lines, start) {
  const [opening, marks] = HEADING.exec(lines[start]) ?? [];
  if (!marks) return null;
  const text = lines[start].slice(opening.length).trim().replace(/(^| )#+$/, "");
  return [start + 1, () => h(`h${marks.length}`, {}, inline(text.trim()))];
}

function readRule(lines, start) {
  return RULE.test(lines[start]) ? [start + 1, () => h("hr")] : null;
}

function readQuote(lines, start, depth) {
  if (!QUOTE.test(lines[start]) || depth >= MAX_DEPTH) return null;
  const inner = [];
  let end = start;
  for (; end < lines.length && (QUOTE.test(lines[end]) || isLazy(lines[end], inner)); end++)
    inner.push(lines[end].replace(QUOTE, ""));
  return [end, () => nest(h("blockquote"), readBlocks(inner, depth + 1))];
}

/** An item's lines without their indent, and where it ends, before any blank lines. */
function readItem(lines, start) {
  const first = widenTabs(lines[start]);
  const [opening, indent, marker, gap] = ITEM.exec(first);
  const hasOwnGap = gap.length <= 4 && opening.length < first.length;
  const width = indent.length + marker.length + (hasOwnGap ? gap.length : 1);
  const inner = [first.slice(width)];
  let end = start + 1;
  for (let at = end; at < lines.length; at++) {
    const line = indentOf(lines[at]) >= width ? lines[at] : widenTabs(lines[at]);
    if (isBlank(line) || indentOf(line) >= width) inner.push(outdent(line, width));
    else if (isLazy(line, inner)) inner.push(line);
    else break;
    if (!isBlank(line)) end = at + 1;
  }
  return [inner.slice(0, end - start), end];
}

function makeList(items, first, isSpaced, depth) {
  const contents = items.map((lines) => {
    const [box, mark] = /^\[([ xX])\] /.exec(lines[0]) ?? [""];
    return [mark, readBlocks([lines[0].slice(box.length), ...lines.slice(1)], depth + 1)];
  });
  const hasGaps = ([, blocks]) => blocks.some((block, i) => i > 0 && block.start > blocks[i - 1].end);
  const isLoose = isSpaced || contents.some(hasGaps);
  const item = ([mark, blocks], i) => {
    const box = { source: mark, make: () => h("input", { type: "checkbox", disabled: true, checked: mark !== " " }) };
    const inner = blocks.map(({ source, make }) => ({ source: `${isLoose} ${source}`, make: () => make(!isLoose) }));
    const make = () => nest(h("li", { class: mark && "task" }), mark ? [box, ...inner] : inner);
    return { source: `${isLoose} ${items[i].join("\n")}`, make };
  };
  const number = parseInt(first, 10);
  return nest(Number.isNaN(number) ? h("ul") : h("ol", { start: number !== 1 && number }), contents.map(item));
}

function readList(lines, start, depth) {
  const markerAt = (at) => (at < lines.length && !RULE.test(lines[at]) ? ITEM.exec(widenTabs(lines[at]))?.[2] : null);
  const first = markerAt(start);
  if (!first || depth >= MAX_DEPTH) return null;
  const items = [];
  let end = start;
  let isSpaced = false;
  for (let at = start; markerAt(at)?.at(-1) === first.at(-1); ) {
    isSpaced ||= at > end;
    const [inner, next] = readItem(lines, at);
    items.push(inner);
    for (at = end = next; at < lines.length && isBlank(lines[at]); ) at++;
  }
  return [end, () => makeList(items, first, isSpaced, depth)];
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** The alignment of each column, if a table starts there. */
function columnsAt(lines, start) {
  if (!lines[start].includes("|") || !/^[ \t|:-]+$/.test(lines[start + 1] ?? "")) return null;
  if (ITEM.test(lines[start + 1])) return null;
  const marks = cellsOf(lines[start + 1]);
  if (marks.length !== cellsOf(lines[start]).length || marks.length > MAX_COLUMNS) return null;
  if (marks.length === 0 || !marks.every((mark) => /^:?-+:?$/.test(mark))) return null;
  return marks.map((mark) => (!mark.endsWith(":") ? null : mark.startsWith(":") ? "center" : "right"));
}

function readTable(lines, start) {
  const columns = columnsAt(lines, start);
  if (!columns) return null;
  let end = start + 2;
  while (end < lines.length && lines[end].includes("|") && !interrupts(lines[end])) end++;
  const row = (tag, line) => {
    const cells = cellsOf(line);
    return h("tr", {}, columns.map((align, i) => h(tag, { class: align }, inline(cells[i] ?? ""))));
  };
  const aligns = columns.join();
  const rows = (tag, from, to) => lines.slice(from, to).map((line) => ({ source: `${aligns} ${line}`, make: () => row(tag, line) }));
  const head = () => nest(h("thead"), rows("th", start, start + 1));
  const body = () => (end > start + 2 ? [nest(h("tbody"), rows("td", start + 2, end))] : []);
  return [end, () => nest(h("div", { class: "table" }), [nest(h("table"), [head(), ...body()])])];
}

function readParagraph(lines, start) {
  const goesOn = (at) => ![isBlank, interrupts].some((ends) => ends(lines[at])) && !columnsAt(lines, at);
  let end = start + 1;
  while (end < lines.length && !UNDERLINE.test(lines[end]) && goesOn(end)) end++;
  const underline = UNDERLINE.exec(lines[end] ?? "")?.[1];
  const text = () => inline(lines.slice(start, end).map((line) => line.trim()).join("\n"));
  // One dash at the very end is about to become an item, and must not flash a heading.
  if (!underline || (underline === "-" && end === lines.length - 1))
    return [end, (isTight) => h(isTight ? "span" : "p", {}, text())];
  return [end + 1, () => h(underline[0] === "=" ? "h1" : "h2", {}, text())];
}

const READERS = [readIndentedCode, readFence, readMath, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function readBlocks(lines, depth) {
  const blocks = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let found = null;
    for (const read of READERS) found ??= read(lines, start, depth);
    const [end, make] = found;
    blocks.push({ start, end, source: lines.slice(start, end).join("\n"), make });
    start = end;
  }
  return blocks;
}

/** Shows a text that grows. Blocks that more text cannot change are not read again. */
export class MarkdownView {
  #text = "";
  #settled = { length: 0, shown: [] };
  #shown = [];

  constructor(className) {
    this.element = h("div", { class: `markdown ${className}`, dir: "auto" });
  }

  show(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#settled = { length: 0, shown: [] };
    this.#text = text;
    const settled = this.#settled;
    const lines = text.replace(/\r\n?/g, "\n").slice(settled.length).trimEnd().split("\n");
    const blocks = readBlocks(lines, 0);
    this.#shown = showParts(this.element, this.#shown, [...settled.shown, ...blocks]);
    // Where a block ends depends on the two lines after it at most, and the last line may yet grow.
    const open = blocks.findLastIndex(({ start }) => start + 2 < lines.length);
    if (open < 1) return;
    const length = lines.slice(0, blocks[open].start).reduce((sum, line) => sum + line.length + 1, settled.length);
    this.#settled = { length, shown: this.#shown.slice(0, settled.shown.length + open) };
  }
}
