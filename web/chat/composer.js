// Where the user writes, or speaks.

import { pathTo } from "./conversation.js";
import { fitHeight, h, hasTouchScreen, iconButton, isComposing, isSubmit } from "./dom.js";
import { shortName } from "./header.js";
import { canRecord, record } from "./recorder.js";
import { Tray } from "./tray.js";

const VOICE_ERRORS = {
  "not-allowed": "The browser does not let this page use the microphone.",
  "audio-capture": "There is no microphone.",
};
const RECORDING_ERRORS = { NotAllowedError: VOICE_ERRORS["not-allowed"], NotFoundError: VOICE_ERRORS["audio-capture"] };

export class Composer {
  #draftName = null;
  /** The browser's recognizer; or, for the server's, what ends the recording. */
  #listener = null;
  #recording = null;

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
    this.recognizesHere = "processLocally" in (this.Recognition?.prototype ?? {});
    this.voice.hidden = !this.recognizesHere;
    this.voice.setAttribute("aria-pressed", false);
    // These take each other's place, so the second half of a double click lands on the other.
    this.send = iconButton("send", "Send", (event) => event.detail < 2 && this.#submit(), "round");
    this.stop = iconButton("stop", "Stop", (event) => event.detail < 2 && app.stop(), "round");
    this.tray = new Tray(app, this);
    this.gauge = h("span", { class: "gauge", role: "meter", "aria-label": "Context" });
    this.complaint = h("p", { class: "complaint", role: "alert" });
    const tools = h("div", { class: "box-tools" }, this.tray.button, h("span", { class: "spring" }), this.gauge, this.voice, this.send, this.stop);
    const box = h("div", { class: "box" }, this.tray.row.element, this.complaint, this.input, tools);
    box.addEventListener("click", ({ target }) => target.matches(".box, .box-tools, .spring") && this.input.focus());
    this.element = h("div", { class: "composer" }, h("div", { class: "column" }, box), this.tray.picker, this.tray.cover);
    addEventListener("resize", () => fitHeight(this.input));
  }

  /** On a touch screen that would raise the keyboard. */
  focus() {
    if (!hasTouchScreen()) this.input.focus();
  }

  #onInput() {
    this.app.drafts.set(this.#draftName, this.input.value);
    this.#renderSend();
    fitHeight(this.input);
  }

  /** For the tray to call when it has changed. */
  refresh() {
    this.tray.render(this.#draftName);
    this.#onInput();
  }

  #renderSend() {
    const { model, canAnswer } = this.app;
    const { attachments, isReading } = this.tray;
    const isBlind = model && !model.seesImages && attachments.some(({ kind }) => kind === "image");
    this.complaint.textContent = isBlind ? `${shortName(model.id)} cannot see images. Remove them, or pick another model.` : "";
    this.send.disabled = !(this.input.value.trim() || attachments.length) || !canAnswer || isReading || isBlind;
  }

  /** How full the context was when the latest answer ended. */
  #renderGauge() {
    const { conversation, model } = this.app;
    const used = pathTo(conversation, conversation.current).findLast((each) => each.contextTokens)?.contextTokens;
    this.gauge.hidden = !used || !model?.context;
    if (this.gauge.hidden) return;
    const share = Math.min(1, used / model.context);
    const [part, whole] = [used, model.context].map((count) => count.toLocaleString("en"));
    const title = `${part} of ${whole} tokens of context are in use`;
    Object.assign(this.gauge, { title, ariaValueText: title, ariaValueNow: Math.round(100 * share) });
    this.gauge.textContent = `${part} / ${whole}`;
    this.gauge.style.setProperty("--share", `${100 * share}%`);
  }

  #onKey(event) {
    if (isSubmit(event)) this.#submit();
    else if (event.key === "ArrowUp" && !this.input.value && !isComposing(event)) this.app.thread.editLast();
    else return;
    event.preventDefault();
  }

  #submit() {
    if (this.#recording) return this.#recording.abort(); // its words belong in the message
    if (this.send.disabled) return;
    const text = this.input.value.replace(/^\s*\n/, "").trimEnd();
    this.#stopListening();
    this.input.value = "";
    this.#onInput();
    this.app.send(text, this.tray.take());
    this.focus();
  }

  get #transcriber() {
    return canRecord() && this.app.transcriber;
  }

  /** The words go to the draft that was open when the recording began. */
  async #transcribe({ id }) {
    const { drafts, notices, transport } = this.app;
    const name = this.#draftName;
    this.#recording = new AbortController();
    this.voice.setAttribute("aria-pressed", true);
    try {
      const wav = await record(this.#recording.signal);
      this.voice.setAttribute("aria-pressed", false);
      this.voice.disabled = true;
      const words = wav ? (await transport.transcribe(id, wav)).trim() : "";
      const extend = (text) => (words ? text.replace(/\S$/, "$& ") + words : text);
      if (name === this.#draftName) this.input.value = extend(this.input.value);
      else drafts.set(name, extend(drafts.get(name) ?? ""));
    } catch (error) {
      notices.toast(RECORDING_ERRORS[error.name] ?? `Dictation failed: ${error.message}`);
    }
    this.#recording = null;
    this.voice.setAttribute("aria-pressed", false);
    this.voice.disabled = false;
    this.#onInput();
    if (name === this.#draftName && document.activeElement === document.body) this.focus();
  }

  #dictate() {
    if (this.#recording) return this.#recording.abort();
    if (this.#listener) return this.#listener.stop();
    if (this.#transcriber) return this.#transcribe(this.#transcriber);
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
    if (!this.#listener) return;
    this.voice.setAttribute("aria-pressed", false);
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
    this.voice.hidden = !(this.recognizesHere || this.#transcriber || this.#recording);
    if (hadFocus && !run) this.focus();
    const name = isNew ? "new" : conversation.id;
    this.tray.render(name);
    this.#renderSend();
    this.#renderGauge();
    if (name === this.#draftName && !wasHidden) return;
    this.#draftName = name;
    this.#recording?.abort();
    this.#stopListening();
    this.input.value = drafts.get(name) ?? "";
    this.#onInput();
  }
}
