// A block of code, in the colours that highlight.js gives it.

import { copyButton, h } from "./dom.js";
import { libraryNow } from "./libraries.js";
import { nest } from "./parts.js";

const MAX_LENGTH = 20000; // longer code stays plain
const ALIASES = { __proto__: null, cuda: "cpp", jsonc: "json", jsonl: "json", tsx: "ts", vue: "html", svelte: "html" };
const ESCAPES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

let latest = {};

/** Pairs of a class and a text. highlight.js writes HTML, which is taken apart here and never parsed. */
function colour(hljs, code, language) {
  if (latest.code === code && latest.language === language) return latest.tokens;
  hljs.configure({ classPrefix: "hl-", hideUpgradeWarningAcceptNoSupportOrSecurityUpdates: true });
  const markup = hljs.highlight(language, code, true).value;
  const open = [];
  const tokens = [];
  for (const [piece, kind] of markup.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
    if (kind !== undefined) open.push(kind.startsWith("hl-") ? kind : null);
    else if (piece === "</span>") open.pop();
    else tokens.push([open.findLast(Boolean), piece.replace(/&[#\w]+;/g, (escape) => ESCAPES[escape])]);
  }
  latest = { code, language, tokens };
  return tokens;
}

/** A line gets its colours when it ends, so that a stream costs one pass a line. */
function tokensOf(code, name, redraw) {
  const language = ALIASES[name] ?? name;
  const isWanted = !/^(text|txt|plain(text)?|)$/.test(language) && code.length <= MAX_LENGTH;
  const hljs = isWanted && libraryNow("highlight", redraw);
  const end = code.lastIndexOf("\n");
  if (!hljs || !hljs.getLanguage(language) || end < 0) return [[null, code.replace(/\n$/, "")]];
  const rest = end + 1 < code.length ? [[null, code.slice(end)]] : [];
  return [...colour(hljs, code.slice(0, end), language), ...rest];
}

/** A nest, as parts.js has it. `redraw` is called if the colours come later. */
export function codeBlock(code, language, redraw) {
  const header = () => {
    const copy = copyButton("Copy the code", (self) => self.closest(".code").querySelector("code").textContent);
    return h("header", {}, h("span", {}, language.slice(0, 30)), copy);
  };
  const token = ([kind, text]) => ({ source: `${kind} ${text}`, make: () => h("span", { class: kind }, text) });
  const tokens = tokensOf(code, language.toLowerCase(), redraw).map(token);
  const text = nest(h("pre", { tabindex: 0 }), [nest(h("code"), tokens)]);
  return nest(h("div", { class: "code", dir: "ltr" }), [{ source: language, make: header }, text]);
}
