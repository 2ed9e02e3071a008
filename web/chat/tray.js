// The files that wait to go with a message, and the ways in which they come: picked, pasted or dropped.

import { AttachmentRow } from "./attachments.js";
import { h, iconButton } from "./dom.js";
import { readAttachment, textAttachment } from "./files.js";

const MAX_ATTACHMENTS = 32;
const LONG_PASTE = 4000; // characters

export class Tray {
  /** By the name of the draft. */
  #lists = new Map();
  #name = null;

  constructor(app, composer) {
    this.app = app;
    this.composer = composer;
    const onRemove = (attachment) => {
      this.#replace(this.#name, attachment, null);
      composer.focus();
    };
    const onUnfold = (attachment) => {
      composer.input.setRangeText(attachment.text, composer.input.selectionStart, composer.input.selectionEnd, "end");
      onRemove(attachment);
    };
    this.row = new AttachmentRow(app.store.images, { onRemove, onUnfold });
    this.picker = h("input", { type: "file", multiple: true, hidden: true, class: "attach" });
    this.picker.onchange = () => {
      this.#add([...this.picker.files]);
      this.picker.value = "";
    };
    this.button = iconButton("attach", "Attach", () => this.picker.click());
    this.cover = h("div", { class: "drop", hidden: true });
    addEventListener("paste", (event) => this.#onPaste(event));
    for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, (event) => this.#onDrag(event));
  }

  get attachments() {
    return this.#lists.get(this.#name) ?? [];
  }

  get isReading() {
    return this.attachments.some(({ kind }) => kind === "pending");
  }

  get #isOpen() {
    return !this.composer.element.hidden && !document.querySelector("dialog[open]");
  }

  #set(name, list) {
    this.#lists.set(name, list);
    const ready = list.filter(({ kind }) => kind !== "pending");
    this.app.drafts.set(`${name}.files`, ready.length > 0 && ready);
    this.composer.refresh();
  }

  #replace(name, old, fresh) {
    this.#set(name, this.#lists.get(name).map((each) => (each === old ? fresh : each)).filter(Boolean));
  }

  /** They are read in turn, and stay with the draft that they were given to. */
  async #add(files, read = (file) => readAttachment(file, this.app.model)) {
    const name = this.#name;
    const room = MAX_ATTACHMENTS - this.attachments.length;
    if (files.length > room) this.app.notices.toast(`A message can have ${MAX_ATTACHMENTS} attachments. The rest were left out.`);
    const pending = files.slice(0, room).map((file) => ({ kind: "pending", name: file.name, file }));
    this.#set(name, [...this.attachments, ...pending]);
    this.composer.focus();
    for (const each of pending) {
      try {
        this.#replace(name, each, await read(each.file));
      } catch (error) {
        this.#replace(name, each, null);
        this.app.notices.toast(`${each.name} was not attached: ${error.message}.`);
      }
    }
  }

  /** Office programs offer a picture of what was copied, beside its text. A file manager's text is a name. */
  #onPaste(event) {
    const { files, types } = event.clipboardData;
    const text = event.clipboardData.getData("text/plain");
    const isHere = event.target === this.composer.input;
    if (!this.#isOpen || (!isHere && event.target.matches?.("input, textarea"))) return;
    if (files.length && !(text.trim() && !/^\w+:\S+$/.test(text) && types.includes("text/html"))) this.#add([...files]);
    else if (text.trim().length >= LONG_PASTE) this.#add([{ name: "Pasted text" }], ({ name }) => textAttachment(name, text));
    else return;
    event.preventDefault();
  }

  #onDrag(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    const hasLeft = event.type === "dragleave" && !event.relatedTarget;
    this.cover.hidden = !this.#isOpen || hasLeft || event.type === "drop";
    if (event.type === "drop" && this.#isOpen) this.#add([...event.dataTransfer.files]);
  }

  /** Empties it, and returns what it held. */
  take() {
    const { attachments } = this;
    this.#set(this.#name, []);
    return attachments;
  }

  render(name) {
    this.#name = name;
    if (!this.#lists.has(name)) this.#lists.set(name, this.app.drafts.get(`${name}.files`) || []);
    this.row.show(this.attachments);
    const kinds = this.app.model?.seesImages ? "images, text or PDF files" : "text or PDF files";
    this.button.title = `Attach ${kinds}`;
    this.cover.textContent = `Drop ${kinds} here`;
  }
}
