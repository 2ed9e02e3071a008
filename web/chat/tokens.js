// An answer as its tokens, tinted by how unlikely each was. The one that is picked shows its rivals.

import { h } from "./dom.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${value.toFixed(value < 1 ? 2 : 1)}%`;
}

function line({ token, logprob }, isChosen) {
  const bar = h("i");
  bar.style.width = `${100 * Math.exp(logprob)}%`;
  const name = token.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return h("li", { class: isChosen && "chosen" }, bar, h("span", {}, name), " ", h("span", {}, percent(logprob)));
}

export class TokenView {
  #logprobs = [];
  #picked = null;

  constructor() {
    this.text = h("div", {
      class: "token-text",
      tabindex: 0,
      role: "group",
      dir: "auto",
      "aria-label": "Tokens: the arrow keys go through them",
      onpointerover: ({ target }) => target !== this.text && this.#pick(target),
      onpointerleave: ({ pointerType }) => pointerType === "mouse" && this.#pick(null),
      onfocus: () => this.#pick(this.#picked ?? this.text.firstChild),
      onblur: () => this.#pick(null),
      onkeydown: (event) => this.#onKey(event),
    });
    this.card = h("ol", { class: "rivals", "aria-live": "polite", hidden: true });
    this.element = h("div", { class: "tokens" }, this.text, this.card);
  }

  #onKey(event) {
    const step = STEPS[event.key];
    if (!step) return;
    event.preventDefault();
    const all = [...this.text.children];
    this.#pick(all[Math.max(0, Math.min(all.length - 1, all.indexOf(this.#picked) + step))]);
    this.#picked?.scrollIntoView({ block: "nearest" });
  }

  #pick(span) {
    this.#picked?.classList.remove("picked");
    this.#picked = span;
    this.card.hidden = !span;
    if (!span) return;
    span.classList.add("picked");
    const chosen = this.#logprobs[[...this.text.children].indexOf(span)];
    const isChosen = ({ token }) => token === chosen.token;
    const rivals = chosen.top.some(isChosen) ? chosen.top : [...chosen.top, chosen];
    this.card.replaceChildren(...rivals.map((each) => line(each, isChosen(each))));
    const box = this.element.getBoundingClientRect();
    const { left, top, bottom } = span.getClientRects()[0];
    const height = this.card.offsetHeight;
    const hasRoomBelow = bottom + height + 8 < this.element.closest(".scroller").getBoundingClientRect().bottom;
    this.card.style.left = `${Math.max(0, Math.min(left - box.left, box.width - this.card.offsetWidth))}px`;
    this.card.style.top = `${(hasRoomBelow ? bottom + 6 : top - height - 6) - box.top}px`;
  }

  show(logprobs) {
    if (logprobs !== this.#logprobs) this.text.replaceChildren();
    this.#logprobs = logprobs;
    for (const { token, text = token, logprob } of logprobs.slice(this.text.childNodes.length)) {
      const span = this.text.appendChild(h("span", {}, text));
      span.style.setProperty("--doubt", `${Math.round(45 * (1 - Math.exp(logprob)))}%`);
    }
  }
}
