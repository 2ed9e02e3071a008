// The form that loads a model, from a hub or from local files, and lists those that are cached.

import { button, h, iconButton } from "./chat/dom.js";
import { cachedModels, formatBytes, load, removeCachedModel } from "./engine/ingle.js";

const SUGGESTIONS = [
  "HuggingFaceTB/SmolLM2-135M-Instruct",
  "HuggingFaceTB/SmolLM2-360M-Instruct",
  "mlx-community/Qwen3-0.6B-4bit",
  "mlx-community/Qwen3-1.7B-4bit",
];
const DEVICES = [["auto", "Automatic"], ["webgpu", "GPU"], ["cpu", "CPU"]];
const WEIGHTS = [["", "As published"], ["8", "Round to 8 bits"], ["4", "Round to 4 bits"]];

const field = (label, control) => h("label", {}, label, control);
const line = (...children) => h("div", { class: "line" }, children);
const choice = (label, names) =>
  h("select", { "aria-label": label }, names.map(([value, text]) => h("option", { value }, text)));

export class LoadPanel {
  model = null;
  #stopper = null;

  constructor(onLoaded) {
    this.onLoaded = onLoaded;
    this.id = h("input", { list: "suggestions", value: SUGGESTIONS[0], required: true, spellcheck: "false", autocapitalize: "off" });
    this.device = choice("Device", DEVICES);
    this.weights = choice("Weights", WEIGHTS);
    this.context = h("input", { type: "number", min: 1, placeholder: "4096" });
    this.endpoint = h("input", { type: "url", placeholder: "https://huggingface.co" });
    this.token = h("input", { type: "password", autocomplete: "off" });
    this.folder = h("input", { type: "file", webkitdirectory: true, hidden: true, onchange: () => this.#loadFiles(this.folder) });
    this.gguf = h("input", { type: "file", accept: ".gguf", multiple: true, hidden: true, onchange: () => this.#loadFiles(this.gguf) });
    this.cached = h("ul", { "aria-label": "Downloaded models" });
    this.controls = h(
      "fieldset",
      {},
      line(field("Hugging Face model", this.id), h("button", { type: "submit", class: "primary" }, "Load")),
      h("datalist", { id: "suggestions" }, SUGGESTIONS.map((value) => h("option", { value }))),
      line(field("Device", this.device), field("Weights", this.weights), button("Open a folder", () => this.folder.click()), button("Open a GGUF", () => this.gguf.click())),
      h(
        "details",
        {},
        h("summary", {}, "More settings"),
        line(field("Context", this.context), field("Hub", this.endpoint), field("Access token", this.token)),
      ),
      this.cached,
      this.folder,
      this.gguf,
    );
    this.bar = h("progress", { "aria-label": "Loading" });
    this.working = line(this.bar, button("Cancel", () => this.#stopper.abort()));
    this.working.hidden = true;
    this.stage = h("p", { class: "hint" });
    this.fault = h("p", { role: "alert" });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#load(this.id.value.trim());
    };
    this.element = h("form", { class: "loader", onsubmit }, this.controls, this.working, this.stage, this.fault);
    this.#listCached();
  }

  async #listCached() {
    const row = ({ id, endpoint, bytes, complete }) =>
      h(
        "li",
        {},
        button(id, () => this.#load(id, endpoint), "quiet"),
        h("span", { class: "hint" }, `${formatBytes(bytes)}${complete ? "" : ", in part"}`),
        iconButton("trash", `Remove ${id}`, () => removeCachedModel(id, { endpoint }).then(() => this.#listCached())),
      );
    this.cached.replaceChildren(...(await cachedModels()).map(row));
  }

  #loadFiles(input) {
    if (input.files.length) this.#load([...input.files]);
    input.value = "";
  }

  #show({ stage, file, done, total }) {
    this.bar.value = done / (total || 1);
    const bytes = `${formatBytes(done)} of ${formatBytes(total)}`;
    this.stage.textContent = { download: `Downloading ${file}: ${bytes}`, test: "Testing the GPU", load: `Loading: ${bytes}` }[stage];
  }

  #setBusy(busy) {
    this.controls.disabled = busy;
    this.working.hidden = !busy;
    this.stage.textContent = "";
    this.bar.removeAttribute("value");
  }

  /** The old model goes as soon as the new one needs its memory. */
  async #load(source, endpoint = this.endpoint.value) {
    this.#stopper = new AbortController();
    this.fault.textContent = "";
    this.#setBusy(true);
    const onProgress = (progress) => {
      if (progress.stage === "load") this.#unload();
      this.#show(progress);
    };
    try {
      const model = await load(source, {
        device: this.device.value,
        quantize: this.weights.value || null,
        context: this.context.valueAsNumber || null,
        endpoint: endpoint || null,
        token: this.token.value.trim() || null,
        signal: this.#stopper.signal,
        onProgress,
      });
      this.model = model;
      this.onLoaded(model.info.name);
    } catch (error) {
      if (error.code !== "cancelled") this.fault.textContent = error.message;
    }
    this.#setBusy(false);
    this.#listCached();
  }

  #unload() {
    this.model?.close();
    this.model = null;
  }
}
