// What stands in for a conversation that has not begun.

import { arrange, button, h, logo } from "./dom.js";

/** Plain text, but that backquotes mark code. */
export function withCode(text) {
  return text.split("`").map((part, i) => (i % 2 ? h("code", {}, part) : part));
}

export class Welcome {
  constructor(app) {
    this.app = app;
    this.heading = h("h1");
    this.text = h("p");
    this.unlock = button("Enter the key", () => app.askForKey(), "primary");
    this.download = button("Download a model", () => app.modelsPanel.open(), "primary");
    this.extras = h("div", { class: "welcome-extras" });
    const content = h("div", { class: "column" }, logo(), this.heading, this.text, this.extras);
    this.element = h("section", { class: "welcome" }, content);
  }

  #words() {
    const { model, models, modelsError, transport, panel, rights } = this.app;
    if (modelsError?.needsKey) return ["This server needs a key", ""];
    if (modelsError) return ["No connection", modelsError.message];
    if (!models) return ["", ""];
    if (model) return ["What shall we talk about?", transport.tagline ?? "Conversations are kept in this browser."];
    if (rights.admin) return ["No models yet", "Pick one that fits this machine, or name any on Hugging Face."];
    return panel ? ["Load a model to begin", transport.tagline ?? ""] : ["No models yet", transport.noModels ?? ""];
  }

  render() {
    const { isNew, showsStatus, model, models, modelsError, panel, panelDialog, rights } = this.app;
    this.element.hidden = showsStatus || !isNew;
    if (this.element.hidden) return;
    const [heading, text] = this.#words();
    this.heading.textContent = heading;
    this.text.replaceChildren(...withCode(text));
    const showsPanel = panel && models && !model && !panelDialog?.open;
    const offersDownload = rights.admin && models && !model;
    arrange(this.extras, modelsError?.needsKey ? [this.unlock] : showsPanel ? [panel] : offersDownload ? [this.download] : []);
  }
}
