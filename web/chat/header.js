// The bar above the conversation: the model picker and the settings.

import { h, icon, iconButton } from "./dom.js";

export class Header {
  #offered = "";

  constructor(app) {
    this.app = app;
    // The select lies unseen over the label, which can then be short and as wide as its text.
    this.select = h("select", { "aria-label": "Model", onchange: () => app.chooseModel(this.select.value) });
    this.label = h("span", { class: "picker-name", "aria-hidden": "true" });
    this.picker = h("div", { class: "picker" }, this.label, icon("fold"), this.select);
    this.title = h("h1", {}, "Status");
    this.load = iconButton("model", "Load a model", () => app.openLoadPanel());
    this.settings = iconButton("settings", "Settings", () => app.editSettings());
    this.close = iconButton("close", "Close the status", () => app.toggleStatus());
    this.element = h(
      "header",
      { class: "bar" },
      iconButton("menu", "Conversations", () => app.sidebar.toggle()),
      this.picker,
      this.title,
      h("span", { class: "spring" }),
      iconButton("plus", "New conversation", () => app.open(null), "without-sidebar"),
      this.load,
      this.settings,
      this.close,
    );
  }

  render() {
    const { model, models, showsStatus, panel, isNew, conversation } = this.app;
    const offered = JSON.stringify(models);
    if (offered !== this.#offered) this.select.replaceChildren(...options(models ?? []));
    this.#offered = offered;
    this.select.value = this.select.title = model?.id ?? "";
    this.label.textContent = shortName(model?.id ?? "");
    this.picker.hidden = showsStatus || !model;
    this.title.hidden = this.close.hidden = !showsStatus;
    this.load.hidden = showsStatus || !panel || (!model && isNew);
    this.settings.hidden = showsStatus;
    const { system, sampling, thinking, probabilities } = conversation.settings;
    const isSet = Boolean(system || probabilities) || Object.keys(sampling).length > 0 || thinking !== undefined;
    this.settings.classList.toggle("marked", isSet);
  }
}

export const PURPOSES = { embed: "For embedding", rerank: "For reranking", transcribe: "For transcribing" };

/** Those that cannot chat are shown with their purpose, and cannot be chosen. */
function options(models) {
  const marksLoaded = models.length > 1 && models.some((model) => model.loaded === false);
  const option = ({ id, loaded }) => h("option", { value: id }, marksLoaded && loaded ? `${id} (loaded)` : id);
  const others = Object.entries(PURPOSES).flatMap(([kind, label]) => {
    const members = models.filter(({ purpose }) => purpose === kind);
    return members.length ? [h("optgroup", { label, disabled: true }, members.map(option))] : [];
  });
  return [...models.filter(({ purpose }) => !PURPOSES[purpose]).map(option), ...others];
}

/** Without its owner, or the folders above it. */
export function shortName(id) {
  const parts = id.split("/").filter(Boolean);
  return parts.at(-1) ?? id;
}
