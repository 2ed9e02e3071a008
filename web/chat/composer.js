// Where the user writes, or speaks.

import { fitHeight, h, hasTouchScreen, iconButton, isComposing, isSubmit } from "./dom.js";

const VOICE_ERRORS = {
  "not-allowed": "The browser does not let this page use the microphone.",
  "audio-capture": "There is no microphone.",
};

export class Composer {
  #draftName = null;
  #listener = null;

  constructor(app) {
    this.app = app;
    this.input = h("textarea", {
      rows: 1,
      dir: "auto",
      placeholder: "Write a message",
      "aria-label": "Message",
      oninput: () => {
        this.#stopListening(); // or its next result would replace what was typed
        this.#onInput();
      },
      onkeydown: (event) => this.#onKey(event),
    });
    this.Recognition = window.SpeechRecognition ?? window.webkitSpeechRecognition;
    this.voice = iconButton("microphone", "Dictate", () => this.#dictate());
    // Without this setting, a browser may send the sound to its maker.
    this.voice.hidden = !("processLocally" in (this.Recognition?.prototype ?? {}));
    // These take each other's place, so the second half of a double click lands on the other.
    this.send = iconButton("send", "Send", (event) => event.detail < 2 && this.#submit(), "round");
    this.stop = iconButton("stop", "Stop", (event) => event.detail < 2 && app.stop(), "round");
    const box = h("div", { class: "box" }, this.input, this.voice, this.send, this.stop);
    box.addEventListener("click", (event) => event.target === box && this.input.focus());
    this.element = h("div", { class: "composer" }, h("div", { class: "column" }, box));
    addEventListener("resize", () => fitHeight(this.input));
  }

  /** On a touch screen that would raise the keyboard. */
  focus() {
    if (!hasTouchScreen()) this.input.focus();
  }

  #onInput() {
    this.app.drafts.set(this.#draftName, this.input.value);
    this.send.disabled = !this.input.value.trim() || !this.app.canAnswer;
    fitHeight(this.input);
  }

  #onKey(event) {
    if (isSubmit(event)) this.#submit();
    else if (event.key === "ArrowUp" && !this.input.value && !isComposing(event)) this.app.thread.editLast();
    else return;
    event.preventDefault();
  }

  #submit() {
    if (this.send.disabled) return;
    const text = this.input.value.replace(/^\s*\n/, "").trimEnd();
    this.#stopListening();
    this.input.value = "";
    this.#onInput();
    this.app.send(text);
    this.focus();
  }

  #dictate() {
    if (this.#listener) return this.#listener.stop();
    const listener = new this.Recognition();
    const before = this.input.value.replace(/\S$/, "$& ");
    Object.assign(listener, { lang: navigator.language, processLocally: true, continuous: true, interimResults: true });
    listener.onresult = ({ results }) => {
      this.input.value = before + Array.from(results, ([best]) => best.transcript).join("");
      this.#onInput();
    };
    listener.onerror = ({ error }) => {
      if (error === "language-not-supported") this.#fetchLanguage();
      else if (error !== "no-speech") this.app.notices.toast(VOICE_ERRORS[error] ?? `Dictation failed: ${error}.`);
    };
    listener.onend = () => this.#stopListening();
    this.#listener = listener;
    this.voice.setAttribute("aria-pressed", true);
    listener.start();
  }

  async #fetchLanguage() {
    const { notices } = this.app;
    notices.toast("Asking the browser for its speech model…");
    const wanted = { langs: [navigator.language], processLocally: true };
    const isReady = await this.Recognition.install(wanted).catch(() => false);
    notices.toast(isReady ? "Dictation is ready." : "The browser cannot take dictation in your language on this device.");
  }

  #stopListening() {
    this.voice.setAttribute("aria-pressed", false);
    if (!this.#listener) return;
    Object.assign(this.#listener, { onresult: null, onerror: null, onend: null }).abort();
    this.#listener = null;
  }

  render() {
    const { conversation, isNew, showsStatus, run, drafts, model, panel } = this.app;
    const wasHidden = this.element.hidden;
    this.element.hidden = showsStatus || Boolean(panel && !model && isNew);
    const hadFocus = document.activeElement === this.stop;
    this.send.hidden = Boolean(run);
    this.stop.hidden = !run;
    if (hadFocus && !run) this.focus();
    this.send.disabled = !this.input.value.trim() || !this.app.canAnswer;
    const name = isNew ? "new" : conversation.id;
    if (name === this.#draftName && !wasHidden) return;
    this.#draftName = name;
    this.#stopListening();
    this.input.value = drafts.get(name) ?? "";
    this.#onInput();
  }
}
