// A chart of the tokens that each key has used, day by day.

import { compact, counted, h, svg } from "./dom.js";
import { roundUp } from "./status.js";

const SPANS = [7, 30, 90]; // days
const COLOURS = 6; // the last stands for all the other keys
const DAY_MS = 864e5;

const dayName = (time) => new Date(time).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

/** The keys that used most come first: {name, tokens, requests, byDay}. */
function seriesOf(rows, first, days) {
  const totals = new Map();
  for (const { id, total_tokens: tokens } of rows) totals.set(id, (totals.get(id) ?? 0) + tokens);
  const ranks = [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a));
  const series = [];
  for (const { id, name, day, requests, total_tokens: tokens } of rows) {
    const rank = Math.min(ranks.indexOf(id), COLOURS - 1);
    const isRest = rank === COLOURS - 1 && ranks.length > COLOURS;
    const one = (series[rank] ??= { name: isRest ? "Others" : name, tokens: 0, requests: 0, byDay: Array(days).fill(0) });
    one.tokens += tokens;
    one.requests += requests;
    one.byDay[(Date.parse(day) - first) / DAY_MS] += tokens;
  }
  return series;
}

export class UsageChart {
  constructor(onChange) {
    const options = SPANS.map((days) => h("option", { value: days, selected: days === 30 }, `Last ${days} days`));
    this.span = h("select", { "aria-label": "Period", onchange: onChange }, options);
    this.figure = h("figure", { class: "usage", "aria-label": "Usage" });
    this.element = h("div", {}, h("div", { class: "heading" }, h("h3", {}, "Tokens a day"), this.span), this.figure);
  }

  get days() {
    return Number(this.span.value);
  }

  show({ from, to, data }) {
    const [first, last] = [from, to].map(Date.parse);
    const days = (last - first) / DAY_MS + 1;
    const series = seriesOf(data, first, days);
    const heights = Array(days).fill(0);
    const top = roundUp(Math.max(10, ...heights.map((_, at) => series.reduce((sum, { byDay }) => sum + byDay[at], 0))));
    const bars = series.flatMap(({ name, byDay }, rank) =>
      byDay.map((tokens, at) => {
        heights[at] += tokens;
        const box = { x: at + 0.12, width: 0.76, y: 100 * (1 - heights[at] / top), height: (100 * tokens) / top };
        const title = svg("title", {}, `${name}, ${dayName(first + at * DAY_MS)}: ${counted(tokens, "token")}`);
        return tokens > 0 && svg("rect", { ...box, class: `series-${rank}` }, title);
      }),
    );
    const reading = ({ name, tokens, requests }, rank) =>
      h("li", { class: `series-${rank}` }, h("b", {}, name), ` ${compact(tokens)} tokens, ${counted(requests, "request")}`);
    this.figure.replaceChildren(
      h("div", { class: "scale" }, compact(top)),
      svg("svg", { viewBox: `0 0 ${days} 100`, preserveAspectRatio: "none", "aria-hidden": "true" }, bars),
      h("div", { class: "scale" }, h("span", {}, dayName(first)), h("span", {}, `${dayName(last)} (UTC)`)),
      series.length ? h("ul", {}, series.map(reading)) : h("p", { class: "hint" }, "Nothing was used in this time."),
    );
  }
}
