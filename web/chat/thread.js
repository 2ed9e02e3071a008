// The messages of the conversation that is shown.

import { pathTo, versionsOf } from "./conversation.js";
import { arrange, h, iconButton } from "./dom.js";
import { AnswerView, QuestionView } from "./message.js";

const NEAR_END_PIXELS = 24;
const LAST_LINE_PIXELS = 80; // the margin and the figures, which the arrow would only cover

export class Thread {
  #views = new Map();
  #conversation = null;
  #follows = true;
  #lastTop = 0;

  constructor(app) {
    this.app = app;
    this.list = h("div", { class: "column" });
    this.cut = h("p", { class: "cut", role: "note" }, "The messages above no longer fit the model’s context, and were left out");
    this.scroller = h("div", { class: "scroller", onscroll: () => this.#onScroll() }, this.list);
    this.jump = iconButton("down", "Go to the end", () => this.follow(), "jump");
    this.element = h("section", { class: "thread", "aria-label": "Conversation" }, this.scroller, this.jump);
    // Unfolding an old answer's thinking must not pull the view away from it.
    this.list.addEventListener("click", (event) => event.target.closest("summary") && !app.run && (this.#follows = false));
    const observer = new ResizeObserver(() => this.#keepPlace());
    for (const element of [this.list, this.scroller]) observer.observe(element);
  }

  get #pixelsLeft() {
    const { scrollHeight, scrollTop, clientHeight } = this.scroller;
    return scrollHeight - scrollTop - clientHeight;
  }

  /** Only the user scrolls up, so that is what ends the following. */
  #onScroll() {
    const { scrollTop } = this.scroller;
    if (this.#pixelsLeft < NEAR_END_PIXELS) this.#follows = true;
    else if (scrollTop < this.#lastTop) this.#follows = false;
    this.#lastTop = scrollTop;
    this.jump.hidden = this.#follows || this.#pixelsLeft < LAST_LINE_PIXELS;
  }

  #keepPlace() {
    this.#onScroll();
    if (this.#follows) this.follow();
  }

  /** Keeps the end in view from now on. */
  follow() {
    this.#follows = this.jump.hidden = true;
    this.scroller.scrollTop = this.scroller.scrollHeight;
    this.#lastTop = this.scroller.scrollTop;
  }

  editLast() {
    [...this.#views.values()].findLast((view) => view instanceof QuestionView)?.edit();
  }

  render() {
    const { conversation, run, isNew, showsStatus, canAnswer } = this.app;
    const isOther = conversation !== this.#conversation;
    const wasHidden = this.element.hidden;
    this.element.hidden = isNew || showsStatus;
    this.#conversation = conversation;
    if (isOther) this.#views.clear();
    const versions = versionsOf(conversation);
    const path = pathTo(conversation, run?.message.id ?? conversation.current);
    const views = new Map();
    for (const [i, message] of path.entries()) {
      const View = message.role === "user" ? QuestionView : AnswerView;
      const view = this.#views.get(message.id) ?? new View(this.app, message);
      const place = { isAsked: path[i - 1]?.role === "user", isLast: i === path.length - 1 };
      view.render({ siblings: versions.get(message.id), run, canAnswer, ...place });
      views.set(message.id, view);
    }
    this.#views = views;
    const firstSeen = path.findLast(({ firstTokenSeconds }) => firstTokenSeconds !== undefined)?.firstSeen;
    arrange(this.list, path.flatMap(({ id }, i) => [...(id === firstSeen && i > 0 ? [this.cut] : []), views.get(id).element]));
    if (isOther || wasHidden) this.follow();
  }

  /** Shows another version of a message, and leaves the keyboard where it was. */
  showVersion(id, label) {
    this.app.chooseBranch(id);
    const tools = this.#views.get(id).element.querySelector(".versions");
    (tools.querySelector(`[title="${label}"]:enabled`) ?? tools.querySelector(":enabled")).focus();
  }
}
