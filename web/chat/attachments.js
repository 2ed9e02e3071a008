// Attachments on the page: a row of thumbnails and cards, each of which opens.

import { arrange, button, copyButton, counted, h, icon, iconButton, openDialog } from "./dom.js";

const addresses = new Map();

/** The page's policy lets it show only images that it holds as blobs. */
function blobAddress(id, data) {
  if (!addresses.has(id)) {
    const [, type, digits] = /^data:(.*?);base64,(.*)/s.exec(data);
    const text = atob(digits);
    const bytes = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
    addresses.set(id, URL.createObjectURL(new Blob([bytes], { type })));
  }
  return addresses.get(id);
}

function thumbnail({ id, name, data }, images) {
  const image = h("img", { alt: name });
  const open = button(image, () => openDialog(name, h("div", { class: "viewer" }, image.cloneNode())), "thumbnail");
  Promise.resolve(data ?? images.get(id))
    .then((found) => (image.src = blobAddress(id, found)))
    .catch(() => Object.assign(open, { disabled: true, className: "file", textContent: `${name} is lost` }));
  return open;
}

function card({ name, text }, unfold) {
  const lines = counted(text.trimEnd().split("\n").length, "line");
  const show = () => {
    const tools = [unfold && button("Put it in the message", () => (dialog.close(), unfold())), copyButton("Copy", () => text)];
    const dialog = openDialog(name, h("div", { class: "viewer" }, h("pre", { tabindex: 0 }, text), h("footer", {}, tools)));
  };
  const size = text.length < 1000 ? lines : `${lines} · ${Math.round(text.length / 1000).toLocaleString("en")}k characters`;
  return button([icon("file"), h("span", {}, h("b", {}, name), h("small", {}, size))], show, "file");
}

export class AttachmentRow {
  #shown = new Map();

  /** With `onRemove`, each has a button for it. With `onUnfold`, a text can go into the message. */
  constructor(images, { onRemove, onUnfold } = {}) {
    Object.assign(this, { images, onRemove, onUnfold });
    this.element = h("ul", { class: "attachments", "aria-label": "Attachments", hidden: true });
  }

  #make(attachment) {
    const { kind, name } = attachment;
    if (kind === "pending") return h("li", {}, h("span", { class: "file wait" }, `Reading ${name}`));
    const unfold = this.onUnfold && (() => this.onUnfold(attachment));
    const remove = this.onRemove && iconButton("close", `Remove ${name}`, () => this.onRemove(attachment), "remove");
    return h("li", {}, kind === "image" ? thumbnail(attachment, this.images) : card(attachment, unfold), remove);
  }

  show(attachments = []) {
    this.#shown = new Map(attachments.map((each) => [each, this.#shown.get(each) ?? this.#make(each)]));
    arrange(this.element, [...this.#shown.values()]);
    this.element.hidden = attachments.length === 0;
    return this;
  }
}
