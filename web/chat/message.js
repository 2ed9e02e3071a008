// One message on the page.

import { AttachmentRow } from "./attachments.js";
import { arrange, button, copyButton, counted, h, icon, iconButton } from "./dom.js";
import { Editor } from "./editor.js";
import { shortName } from "./header.js";
import { MarkdownView } from "./markdown.js";
import { TokenView } from "./tokens.js";
import { withCode } from "./welcome.js";

const ENDINGS = { __proto__: null, stopped: "Stopped", edited: "Edited", length: "Cut off at the limit on tokens" };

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

/** What questions and answers share. Each sets `parts` and `element`. */
class MessageView {
  #editor = null;

  constructor(app, message) {
    this.app = app;
    this.message = message;
    this.versions = new Versions(app, message);
    this.copy = copyButton("Copy", () => message.content);
    this.editButton = iconButton("edit", "Edit", () => this.edit());
    this.remove = iconButton("trash", "Delete the message", (event) => event.detail < 2 && app.removeMessage(message));
  }

  edit() {
    if (!this.#editor && this.app.run) return;
    this.#editor ??= new Editor(this.app, this.message, () => {
      this.#editor = null;
      arrange(this.element, this.parts);
    });
    arrange(this.element, [this.#editor.element]);
    this.#editor.render();
    this.#editor.focus();
  }

  render(state) {
    this.versions.render(state);
    this.copy.hidden = !this.message.content;
    this.editButton.disabled = this.remove.disabled = Boolean(state.run);
    this.#editor?.render();
  }
}

export class QuestionView extends MessageView {
  constructor(app, message) {
    super(app, message);
    this.parts = [
      new AttachmentRow(app.store.images).show(message.attachments).element,
      h("div", { class: "bubble", dir: "auto", hidden: !message.content }, message.content),
      h("footer", {}, this.copy, this.editButton, this.remove, this.versions.element),
    ];
    this.element = h("article", { class: "question", "aria-label": "You" }, this.parts);
  }
}

export class AnswerView extends MessageView {
  /** Unless the user has had a say, the conversation's setting decides. */
  #showsTokens = null;
  #wasThinking = false;
  #isFoldedByHand = false;

  constructor(app, message) {
    super(app, message);
    this.reasoning = new MarkdownView("thoughts");
    this.text = new MarkdownView("text");
    this.foldLabel = h("span");
    const summary = h("summary", { onclick: () => (this.#isFoldedByHand = true) }, this.foldLabel, icon("right"));
    this.fold = h("details", { class: "thinking" }, summary, this.reasoning.element);
    this.wait = h("p", { class: "wait" });
    this.error = h("p", { class: "failure", hidden: true });
    this.tokens = new TokenView();
    this.tokensButton = iconButton("tokens", "Probabilities", () => {
      this.#showsTokens = this.tokens.element.hidden;
      app.thread.render();
    });
    const resume = () => {
      app.resume(message);
      app.composer.focus();
    };
    this.resume = button("Continue", resume, "plain resume");
    this.regenerate = iconButton("regenerate", "Regenerate", () => {
      app.answer(message.parent);
      app.composer.focus();
    });
    this.ending = h("span", { class: "ending" });
    this.figures = h("span", { class: "figures", title: message.model });
    const tools = [this.copy, this.regenerate, this.editButton, this.remove, this.tokensButton, this.versions.element];
    this.footer = h("footer", {}, tools, h("span", {}, this.ending, this.resume), this.figures);
    this.parts = [this.fold, this.text.element, this.tokens.element, this.wait, this.error, this.footer];
    this.element = h("article", { class: "answer", "aria-label": "The model" }, this.parts);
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

  /** The tokens include those of the thinking. */
  #renderText() {
    const { content, logprobs } = this.message;
    const showsTokens = Boolean(logprobs && (this.#showsTokens ?? this.app.conversation.settings.probabilities));
    this.tokensButton.hidden = !logprobs;
    this.tokensButton.setAttribute("aria-pressed", showsTokens);
    this.tokens.element.hidden = !showsTokens;
    this.text.element.hidden = showsTokens;
    this.fold.hidden ||= showsTokens;
    if (showsTokens) this.tokens.show(logprobs);
    else this.text.show(content);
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
    const { content, reasoning, finish, error = "", model } = this.message;
    const isLive = state.run?.message === this.message;
    this.element.setAttribute("aria-busy", isLive);
    this.#renderThinking(isLive);
    this.#renderText();
    this.wait.hidden = !isLive || Boolean(content || reasoning);
    if (isLive) setText(this.wait, state.run.awaitsLoad ? `Loading ${shortName(model)}` : "");
    if (this.error.hidden !== !error) this.error.replaceChildren(...withCode(error.replace(/^./, (c) => c.toUpperCase())));
    this.error.hidden = !error;
    this.footer.hidden = !this.wait.hidden;
    super.render(state);
    this.regenerate.disabled = !state.canAnswer || !state.isAsked;
    const isCut = finish !== "stop" && Boolean(content || reasoning);
    this.resume.hidden = !(isCut && state.isLast && state.isAsked && state.canAnswer && this.app.transport.canContinue);
    const isSilent = finish === "stop" && !content.trim();
    setText(this.ending, isLive ? "" : !finish ? "Unfinished" : isSilent ? "The answer is empty" : (ENDINGS[finish] ?? ""));
    const figures = this.#figures();
    if (figures.join("") !== this.figures.textContent)
      this.figures.replaceChildren(...figures.map((part) => h("span", {}, part)));
  }
}
