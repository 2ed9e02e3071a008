// The status view: throughput, queue and cache over the last minutes, asked for once a second.

import { counted, h, svg } from "./dom.js";

const SPANS = [30, 60, 120, 300]; // seconds: the shortest that holds what has been seen
const WIDTH = 600;
const HEIGHT = 100;

function plain(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

function percent(share) {
  return share > 0 && share < 0.001 ? "<0.1%" : `${plain(share * 100)}%`;
}

/** Each has a title, a way to write a value, the least top of its scale, and its lines. */
const CHARTS = [
  ["Generation", plain, 10, { generated: "tokens/s" }],
  ["Prompts", plain, 10, { prompt: "tokens/s" }],
  ["Queue", plain, 2, { running: "running", waiting: "waiting" }],
  ["Cache", percent, 0.01, { cacheUsed: "in use", cacheKept: "kept for reuse" }],
];

/** The next of 1, 2, 5, 10 and so on. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].find((step) => step * power >= value) * power;
}

function spanOf(samples) {
  return SPANS.find((seconds) => samples.at(-1).time - samples[0].time <= seconds);
}

function plot(samples, name, top, className) {
  const now = samples.at(-1).time;
  const span = spanOf(samples);
  const x = ({ time }) => (WIDTH * (1 - (now - time) / span)).toFixed(1);
  const line = samples.map((sample) => `${x(sample)},${(HEIGHT * (1 - sample[name] / top)).toFixed(1)}`).join(" ");
  const area = `${x(samples[0])},${HEIGHT} ${line} ${WIDTH},${HEIGHT}`;
  return svg("g", { class: className }, svg("polygon", { points: area }), svg("polyline", { points: line }));
}

function chart(samples, [title, write, leastTop, lines]) {
  const names = Object.keys(lines);
  const top = roundUp(Math.max(leastTop, ...samples.flatMap((sample) => names.map((name) => sample[name]))));
  const reading = (name, i) =>
    h("span", { class: `reading line-${i}` }, h("b", {}, write(samples.at(-1)[name])), ` ${lines[name]}`);
  const span = spanOf(samples);
  const start = `${span < 60 ? counted(span, "second") : counted(span / 60, "minute")} ago`;
  const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return h(
    "figure",
    { class: "card", "aria-label": title },
    h("figcaption", {}, h("h2", {}, title), names.map(reading)),
    h("div", { class: "scale" }, write(top)),
    svg("svg", box, names.map((name, i) => plot(samples, name, top, `line-${i}`)).reverse()),
    h("div", { class: "scale" }, h("span", {}, start), h("span", {}, "now")),
  );
}

export class StatusView {
  #samples = [];
  #isPolling = false;

  constructor(app) {
    this.app = app;
    this.summary = h("p", { class: "hint" });
    this.charts = h("div", { class: "charts" });
    this.element = h("section", { class: "status" }, h("div", {}, this.charts, this.summary));
  }

  render() {
    this.element.hidden = !this.app.showsStatus;
    if (this.app.showsStatus && !this.#isPolling) this.#poll();
  }

  async #poll() {
    this.#isPolling = true;
    while (this.app.showsStatus) {
      try {
        if (!document.hidden) this.#add(await this.app.transport.status());
      } catch (error) {
        this.charts.classList.add("stale");
        this.summary.textContent = error.needsKey ? "" : error.message.replaceAll("`", "");
        if (error.needsKey && !this.app.modelsError?.needsKey) await this.app.refreshModels();
      }
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
    this.#isPolling = false;
  }

  #add(status) {
    const time = performance.now() / 1000;
    const samples = this.#samples.filter((sample) => time - sample.time <= SPANS.at(-1));
    const last = samples.at(-1);
    const rate = (name) => (last ? Math.max(0, status[name] - last[name]) / (time - last.time) : 0);
    const zeros = { running: 0, waiting: 0, cacheUsed: 0, cacheKept: 0, generatedTokens: 0, promptTokens: 0 };
    status = { ...zeros, ...status };
    const rates = { generated: rate("generatedTokens"), prompt: rate("promptTokens") };
    // The first sample has no rate of its own, and its zero would draw a rise that never was.
    if (samples.length === 1) Object.assign(last, rates);
    this.#samples = [...samples, { ...status, time, ...rates }];
    this.charts.classList.remove("stale");
    this.charts.replaceChildren(...CHARTS.map((each) => chart(this.#samples, each)));
    const read = counted(status.promptTokens, "prompt token");
    this.summary.textContent = `Since the start: ${read} computed, and ${status.generatedTokens.toLocaleString("en")} generated.`;
  }
}
