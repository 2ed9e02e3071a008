// A message while it is being edited.

import { AttachmentRow } from "./attachments.js";
import { button, fitHeight, h, isComposing, isSubmit } from "./dom.js";

export class Editor {
  /** Save keeps the messages that follow. A question can also be sent again, which starts anew. */
  constructor(app, message, onClose) {
    this.app = app;
    this.attachments = message.attachments ?? [];
    this.area = h("textarea", { rows: 1, dir: "auto", "aria-label": "Edited message" });
    const onRemove = (attachment) => {
      this.attachments = this.attachments.filter((each) => each !== attachment);
      row.show(this.attachments);
      this.area.focus();
    };
    const row = new AttachmentRow(app.store.images, { onRemove }).show(this.attachments);
    const close = () => {
      onClose();
      app.composer.focus();
    };
    const ending = (act) => (event) => {
      if (event.currentTarget.disabled || (!this.area.value.trim() && this.attachments.length === 0)) return;
      close();
      act(this.area.value.trimEnd(), this.attachments);
    };
    const isQuestion = message.role === "user";
    this.save = button("Save", ending((...edited) => app.rewrite(message, ...edited)), isQuestion ? "plain" : "primary");
    this.send = isQuestion && button("Send the edit", ending((...edited) => app.send(...edited, message.parent)), "primary");
    this.area.value = message.content;
    this.area.oninput = () => fitHeight(this.area);
    this.area.onkeydown = (event) => {
      if (isSubmit(event) && (isQuestion || event.ctrlKey || event.metaKey)) (this.send || this.save).click();
      else if (event.key === "Escape" && !isComposing(event)) close();
      else return;
      event.preventDefault();
    };
    this.element = h("div", { class: "editor" }, row.element, this.area, h("div", {}, button("Cancel", close), this.save, this.send));
  }

  focus() {
    fitHeight(this.area);
    this.area.focus();
  }

  render() {
    this.save.disabled = Boolean(this.app.run);
    if (this.send) this.send.disabled = !this.app.canAnswer;
  }
}
