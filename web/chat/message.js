// One message on the page.

import { arrange, button, copyButton, counted, fitHeight, h, icon, iconButton, isComposing, isSubmit } from "./dom.js";
import { shortName } from "./header.js";
import { MarkdownView } from "./markdown.js";
import { withCode } from "./welcome.js";

const ENDINGS = { __proto__: null, stopped: "Stopped", length: "Cut off at the limit on tokens" };

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** The arrows between the versions of a message. */
class Versions {
  constructor(app, message) {
    this.message = message;
    const arrow = (name, label, step) =>
      iconButton(name, label, () => app.thread.showVersion(this.siblings[this.index + step], label));
    this.previous = arrow("left", "Previous version", -1);
    this.next = arrow("right", "Next version", 1);
    this.count = h("span");
    this.element = h("span", { class: "versions" }, this.previous, this.count, this.next);
  }

  render({ siblings, run }) {
    this.siblings = siblings;
    this.index = siblings.indexOf(this.message.id);
    this.element.hidden = siblings.length < 2;
    this.previous.disabled = Boolean(run) || this.index === 0;
    this.next.disabled = Boolean(run) || this.index === siblings.length - 1;
    setText(this.count, `${this.index + 1}/${siblings.length}`);
  }
}

export class QuestionView {
  #editor = null;

  constructor(app, message) {
    this.app = app;
    this.message = message;
    this.versions = new Versions(app, message);
    this.editButton = iconButton("edit", "Edit", () => this.edit());
    const copy = copyButton("Copy", () => message.content);
    this.parts = [
      h("div", { class: "bubble", dir: "auto" }, message.content),
      h("footer", {}, copy, this.editButton, this.versions.element),
    ];
    this.element = h("article", { class: "question", "aria-label": "You" }, this.parts);
  }

  edit() {
    if (this.#editor) return this.#editor.area.focus();
    if (!this.app.canAnswer) return;
    const area = h("textarea", { rows: 1, dir: "auto", "aria-label": "Edited message" });
    const close = () => {
      this.#editor = null;
      arrange(this.element, this.parts);
      this.app.composer.focus();
    };
    const submit = () => {
      if (!area.value.trim() || !this.app.canAnswer) return;
      close();
      this.app.send(area.value.trimEnd(), this.message.parent);
    };
    area.value = this.message.content;
    area.oninput = () => fitHeight(area);
    area.onkeydown = (event) => {
      if (isSubmit(event)) submit();
      else if (event.key === "Escape" && !isComposing(event)) close();
      else return;
      event.preventDefault();
    };
    this.#editor = { area, send: button("Send the edit", submit, "primary") };
    const buttons = h("div", {}, button("Cancel", close), this.#editor.send);
    arrange(this.element, [h("div", { class: "editor" }, area, buttons)]);
    fitHeight(area);
    area.focus();
  }

  render(state) {
    this.versions.render(state);
    this.editButton.disabled = !state.canAnswer;
    if (this.#editor) this.#editor.send.disabled = !state.canAnswer;
  }
}

export class AnswerView {
  #wasThinking = false;
  #isFoldedByHand = false;

  constructor(app, message) {
    this.message = message;
    this.reasoning = new MarkdownView("thoughts");
    this.text = new MarkdownView("text");
    this.foldLabel = h("span");
    const summary = h("summary", { onclick: () => (this.#isFoldedByHand = true) }, this.foldLabel, icon("right"));
    this.fold = h("details", { class: "thinking" }, summary, this.reasoning.element);
    this.wait = h("p", { class: "wait" });
    this.error = h("p", { class: "failure", hidden: true });
    this.versions = new Versions(app, message);
    this.copy = copyButton("Copy", () => message.content);
    this.regenerate = iconButton("regenerate", "Regenerate", () => {
      app.answer(message.parent);
      app.composer.focus();
    });
    this.ending = h("span", { class: "ending" });
    this.figures = h("span", { class: "figures", title: message.model });
    this.footer = h("footer", {}, this.copy, this.regenerate, this.versions.element, this.ending, this.figures);
    const parts = [this.fold, this.text.element, this.wait, this.error, this.footer];
    this.element = h("article", { class: "answer", "aria-label": "The model" }, parts);
  }

  /** It is open while the model thinks, unless the user has had a say. */
  #renderThinking(isLive) {
    const { reasoning = "", content, thinkingSeconds } = this.message;
    const isThinking = isLive && !content && Boolean(reasoning);
    this.fold.hidden = !reasoning.trim();
    if (isThinking !== this.#wasThinking && !this.#isFoldedByHand) this.fold.open = isThinking;
    this.#wasThinking = isThinking;
    this.fold.classList.toggle("live", isThinking);
    setText(this.foldLabel, isThinking ? "Thinking" : `Thought for ${duration(thinkingSeconds ?? 0)}`);
    this.reasoning.show(reasoning);
  }

  #figures() {
    const { tokens, tokensPerSecond: rate, firstTokenSeconds: wait, model } = this.message;
    const parts = [
      rate > 0 && `${rate.toFixed(rate < 100 ? 1 : 0)} tokens/s`,
      wait !== undefined && `first token in ${duration(wait)}`,
      tokens !== undefined && counted(tokens, "token"),
      model && shortName(model),
    ];
    return parts.filter(Boolean).map((part, i, all) => (i < all.length - 1 ? `${part} · ` : part));
  }

  render(state) {
    const { content, reasoning, finish, error = "", model, parent } = this.message;
    const isLive = state.run?.message === this.message;
    this.element.setAttribute("aria-busy", isLive);
    this.#renderThinking(isLive);
    this.text.show(content);
    this.wait.hidden = !isLive || Boolean(content || reasoning);
    if (isLive) setText(this.wait, state.run.awaitsLoad ? `Loading ${shortName(model)}` : "");
    if (this.error.hidden !== !error) this.error.replaceChildren(...withCode(error.replace(/^./, (c) => c.toUpperCase())));
    this.error.hidden = !error;
    this.footer.hidden = !this.wait.hidden;
    this.copy.hidden = !content;
    this.regenerate.disabled = !state.canAnswer || parent === null;
    this.versions.render(state);
    const isSilent = finish === "stop" && !content.trim();
    setText(this.ending, isLive ? "" : !finish ? "Unfinished" : isSilent ? "The answer is empty" : (ENDINGS[finish] ?? ""));
    const figures = this.#figures();
    if (figures.join("") !== this.figures.textContent)
      this.figures.replaceChildren(...figures.map((part) => h("span", {}, part)));
  }
}
