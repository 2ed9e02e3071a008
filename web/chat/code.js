// A block of code, in the colours that highlight.js gives it. That runs in a worker, which can be
// stopped: some of its patterns would take years over one line.

import { copyButton, h } from "./dom.js";
import { startWorker } from "./libraries.js";
import { nest, showParts } from "./parts.js";

const MAX_LENGTH = 20000; // longer code stays plain
const MAX_SECONDS = 3;
const ALIASES = { __proto__: null, cuda: "cpp", jsonc: "json", jsonl: "json", tsx: "ts", vue: "html", svelte: "html" };

let worker = null;
let queue = Promise.resolve();

/** One at a time. Null if it fails or takes too long. */
async function colour(code, language) {
  let timer;
  try {
    return await new Promise((resolve, reject) => {
      worker ??= startWorker("colours.js", { type: "module" });
      worker.onerror = reject;
      worker.onmessage = ({ data }) => (data === "started" ? (timer = setTimeout(reject, MAX_SECONDS * 1000)) : resolve(data));
      worker.postMessage([code, language]);
    });
  } catch {
    if (worker) Object.assign(worker, { onmessage: null, onerror: null }).terminate();
    return (worker = null);
  } finally {
    clearTimeout(timer);
  }
}

/** Fills an element with code that grows. It is shown at once, and its colours follow. */
class CodeView {
  #coloured = { code: "", tokens: [] };
  #shown = [];
  #isDue = false;
  #hasFailed = false;

  constructor(element) {
    this.element = element;
  }

  show(text, language) {
    Object.assign(this, { text, language });
    this.#draw();
    const isWanted = !/^(text|txt|plain(text)?|)$/.test(language) && text.length <= MAX_LENGTH;
    if (!isWanted || this.#isDue) return;
    this.#isDue = true;
    queue = queue.then(() => this.#colour());
  }

  /** A line gets its colours when it ends, so that a stream costs one pass a line at most. */
  async #colour() {
    this.#isDue = false;
    const { text, language } = this;
    const code = text.slice(0, Math.max(0, text.lastIndexOf("\n")));
    if (!code || this.#hasFailed || (code === this.#coloured.code && language === this.#coloured.language)) return;
    const tokens = await colour(code, language);
    this.#hasFailed = !tokens;
    if (!tokens?.length) return;
    this.#coloured = { code, language, tokens };
    this.#draw();
  }

  #draw() {
    const { code, language, tokens } = this.#coloured;
    const text = this.text.replace(/\n$/, "");
    const pairs = language === this.language && text.startsWith(code) ? [...tokens, [null, text.slice(code.length)]] : [[null, text]];
    const part = ([kind, piece]) => ({ source: `${kind} ${piece}`, make: () => h("span", { class: kind }, piece) });
    this.#shown = showParts(this.element, this.#shown, pairs.map(part));
  }
}

const views = new WeakMap();

/** A nest, as parts.js has it. */
export function codeBlock(code, language) {
  const header = () => {
    const copy = copyButton("Copy the code", (self) => self.closest(".code").querySelector("code").textContent);
    return h("header", {}, h("span", {}, language.slice(0, 30)), copy);
  };
  const fill = (element) => {
    const name = language.toLowerCase();
    if (!views.has(element)) views.set(element, new CodeView(element));
    views.get(element).show(code, ALIASES[name] ?? name);
  };
  const text = nest(h("pre", { tabindex: 0 }), [nest(h("code"), fill)]);
  return nest(h("div", { class: "code", dir: "ltr" }), [{ source: language, make: header }, text]);
}
