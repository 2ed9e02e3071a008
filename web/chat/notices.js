// A banner for what is wrong now, toasts for what has just happened, and words for screen readers.

import { button, h } from "./dom.js";
import { exportConversations } from "./transfer.js";
import { withCode } from "./welcome.js";

const TOAST_MS = 10000;
const STORE_PROBLEMS = {
  full: "The browser’s storage is full, so the latest changes are in this tab alone. Export them, or delete old conversations.",
  blocked: "The browser does not let this page save, so conversations last only while this tab is open.",
};

export class Notices {
  #shown = "";

  constructor(app) {
    this.app = app;
    this.banners = h("div", { role: "alert" });
    this.toasts = h("div", { class: "toasts", role: "status" });
    this.speech = h("div", { class: "unseen", "aria-live": "polite" });
    this.element = h("div", { class: "notices" }, this.banners, this.speech);
    document.body.append(this.toasts);
  }

  #problems() {
    const { store, model, models, modelsError, isNew, showsStatus, transport } = this.app;
    const problems = [];
    if (store.problem) problems.push([STORE_PROBLEMS[store.problem], "Export", () => exportConversations(this.app)]);
    if (store.unreadable.size && isNew)
      problems.push([`Saved conversations that this version cannot read are left as they are: ${store.unreadable.size}.`]);
    if (showsStatus ? !modelsError?.needsKey : isNew) return problems;
    if (modelsError?.needsKey) problems.push(["This server needs a key.", "Enter the key", () => this.app.askForKey()]);
    else if (modelsError) problems.push([modelsError.message]);
    else if (models && !model && this.app.panel)
      problems.push(["No model is loaded.", "Load a model", () => this.app.openLoadPanel()]);
    else if (models && !model) problems.push([`There are no models. ${transport.noModels ?? ""}`]);
    return problems;
  }

  render() {
    const problems = this.#problems();
    const shown = problems.map(([text]) => text).join();
    if (shown === this.#shown) return;
    this.#shown = shown;
    const banner = ([text, label, action]) =>
      h("div", { class: "banner" }, h("span", {}, withCode(text)), label && button(label, action));
    this.banners.replaceChildren(...problems.map(banner));
  }

  toast(text, label, action) {
    const toast = h("div", { class: "toast" }, h("span", {}, text));
    if (label) toast.append(button(label, () => (toast.remove(), action())));
    this.toasts.append(toast);
    if (this.toasts.children.length > 3) this.toasts.firstChild.remove();
    setTimeout(() => toast.remove(), TOAST_MS);
  }

  announce(text) {
    this.speech.textContent = text.slice(0, 2000);
    setTimeout(() => this.speech.replaceChildren(), 1000);
  }
}
