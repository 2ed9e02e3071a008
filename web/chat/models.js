// The admin's panel of models: download, load, unload and delete. Downloads go on when it closes.

import { button, byteSize, confirmFirst, h, hasTouchScreen, iconButton, keepingFocus, openDialog } from "./dom.js";
import { PURPOSES } from "./header.js";

function entry(name, notes, ...tools) {
  const words = h("div", {}, h("b", {}, name), h("small", {}, notes));
  return h("li", { "aria-label": name }, words, h("div", { class: "entry-tools" }, tools));
}

const badge = (text, kind = "") => h("span", { class: `badge ${kind}` }, text);
const joined = (...notes) => notes.filter(Boolean).join(" · ");

export class ModelsPanel {
  #offer = { can_download: false, models: [] };
  #models = [];
  /** By name: what is being done to a model, and the rows of the downloads. */
  #busy = new Map();
  #downloads = new Map();

  constructor(app) {
    this.app = app;
    this.admin = app.transport.admin;
    const words = { placeholder: "owner/name, or its URL", "aria-label": "Model to download" };
    this.name = h("input", { ...words, required: true, spellcheck: "false", autocapitalize: "off" });
    const onsubmit = (event) => {
      event.preventDefault();
      if (this.name.value.trim()) this.#download(this.name.value.trim(), true);
    };
    this.form = h("form", { class: "inline", onsubmit }, this.name, h("button", { class: "primary" }, "Download"));
    this.complaint = h("p", { class: "complaint", role: "alert" });
    this.progress = h("ul", { class: "entries", "aria-label": "Downloads" });
    this.lists = h("div");
    this.element = h("div", { class: "panel" }, this.form, this.complaint, this.progress, this.lists);
  }

  get isDownloading() {
    return this.#downloads.size > 0;
  }

  async open() {
    this.complaint.textContent = "";
    this.#render();
    this.dialog = openDialog("Models", this.element);
    const first = document.activeElement;
    await this.#refresh();
    if (document.activeElement === first && !hasTouchScreen()) this.name.focus();
  }

  #complain(text) {
    if (this.dialog.open) this.complaint.textContent = text;
    else this.app.notices.toast(text);
  }

  async #refresh() {
    try {
      [this.#offer, this.#models] = await Promise.all([this.admin.suggestions(), this.admin.models(), this.app.refreshModels()]);
    } catch (error) {
      this.#complain(error.message);
    }
    this.#render();
  }

  async #act(id, label, work) {
    this.complaint.textContent = "";
    this.#busy.set(id, label);
    this.#render();
    await work().catch((error) => this.#complain(error.message));
    await this.#refresh();
    this.#busy.delete(id);
    this.#render();
  }

  async #download(name, wasTyped) {
    if (this.#downloads.has(name)) return;
    const stopper = new AbortController();
    const bar = h("progress", { "aria-label": `Downloading ${name}` });
    const stage = h("span", {}, "Starting");
    const row = this.progress.appendChild(entry(name, [bar, stage], button("Cancel", () => stopper.abort())));
    const before = new Set(this.#models.map(({ id }) => id));
    const files = new Map();
    const sum = (field) => [...files.values()].reduce((total, file) => total + (file[field] ?? 0), 0);
    this.complaint.textContent = "";
    this.#downloads.set(name, row);
    this.#render();
    try {
      for await (const step of this.admin.download(name, stopper.signal)) {
        if (step.total) files.set(step.digest, step);
        if (step.total) bar.value = sum("completed") / sum("total");
        stage.textContent = step.total ? `${byteSize(sum("completed"))} of ${byteSize(sum("total"))}` : step.status;
      }
      if (wasTyped && this.name.value.trim() === name) this.name.value = "";
      await this.#refresh();
      const fresh = this.#models.find(({ id }) => id === name) ?? this.#models.find(({ id }) => !before.has(id));
      if (fresh && !PURPOSES[fresh.purpose] && this.app.isNew) this.app.chooseModel(fresh.id);
      if (!this.dialog.open) this.app.notices.toast(`${fresh?.id ?? name} is ready.`);
    } catch (error) {
      if (!stopper.signal.aborted) this.#complain(error.message);
    }
    if (row.contains(document.activeElement)) this.name.focus();
    row.remove();
    this.#downloads.delete(name);
    this.#render();
  }

  #modelEntry({ id, size, details = {}, capabilities = [], purpose, tool, linked, memory }) {
    const isLoaded = memory !== undefined;
    const notes = [
      joined(details.parameter_size, details.quantization_level, byteSize(size), tool && `from ${tool}`),
      capabilities.includes("vision") && badge("Sees images"),
      capabilities.includes("audio") && badge("Hears audio"),
      purpose in PURPOSES && badge(PURPOSES[purpose]),
      isLoaded && badge(`Loaded: ${byteSize(memory)}`, "good"),
    ];
    const [label, doing, work] = isLoaded ? ["Unload", "Unloading…", "unload"] : ["Load", "Loading…", "load"];
    const toggle = button(this.#busy.get(id) ?? label, () => this.#busy.has(id) || this.#act(id, doing, () => this.admin[work](id)));
    const warning = linked ? `Remove the name ${id}? Its files stay.` : `Delete ${id} from the server’s disk?`;
    const remove = () => confirmFirst(warning, "Delete", () => this.#act(id, "Deleting…", () => this.admin.remove(id)));
    return entry(id, notes, toggle, this.#offer.can_download && !tool && iconButton("trash", `Delete ${id}`, remove));
  }

  #suggestion({ name, description, size, sees_images: sees }) {
    const notes = [joined(description, byteSize(size)), sees && badge("Sees images")];
    return entry(name, notes, button("Download", () => this.#download(name)));
  }

  #render() {
    const { can_download: canDownload, models } = this.#offer;
    const offered = models.filter(({ name, fits, downloaded }) => canDownload && fits && !downloaded && !this.#downloads.has(name));
    const list = (title, entries) => (entries.length ? [h("h3", {}, title), h("ul", { class: "entries", "aria-label": title }, entries)] : []);
    this.form.hidden = !canDownload;
    keepingFocus(this.lists, this.name, [
      ...list("On this server", this.#models.map((model) => this.#modelEntry(model))),
      ...list("Suggested for this machine", offered.map((model) => this.#suggestion(model))),
    ]);
  }
}
