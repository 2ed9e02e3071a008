// The chat interface. It knows a model only through a transport:
//
// listModels()           resolves to [{id, loaded?, context?, seesImages?, canThink?, sampling?,
//                        purpose?}]. `purpose` is as in /v1/models, and by default "generate".
//                        `loaded: false` warns of a wait, and `sampling` is the model's own.
// chat(request, signal)  an async iterable of {reasoning}, {text}, {logprobs} and, last, {finish:
//                        "stop" | "length", promptTokens?, tokens?, tokensPerSecond?}. An empty
//                        event says that the model has loaded.
//                        The request is {model, messages, sampling, thinking?, probabilities?,
//                        continues}: `messages` are OpenAI's, `sampling` has only what the user has
//                        set, under the names of SAMPLING in conversation.js, and the rest are
//                        booleans. When the signal aborts, it must soon end or throw. Several may be
//                        under way at once. An error that has `isTooLong` gets a shorter request.
// canContinue,           optional: whether chat() heeds `continues`, by going on with the last
//   givesLogprobs        message, and `probabilities`.
// count(request, signal) optional: resolves to the number of tokens in a request.
// samplingOf(id)         optional: resolves to a model's `sampling`, where the list lacks it.
// transcribe(id, wav)    optional: resolves to the words in a Blob, by a model that transcribes.
// admin                  optional: the routes of the panels of models and keys; see server.js.
// status()               optional: resolves to {generatedTokens, promptTokens}, which are totals
//                        of those computed, {running, waiting}, and {cacheUsed, cacheKept}, which
//                        are shares of 1.
// loadPanel(onLoaded)    optional: returns an element in which to load a model. It is shown while
//                        there is none, and later behind a button. Call onLoaded(id) after a load.
// setKey(key, remember)  optional, with hasKey(): the user is asked for a key when any of the above
//                        throws an error that has `needsKey`. It rejects if the key is refused, and
//                        the old one then stays. An empty key is forgotten.
// noModels, tagline      optional texts for the empty page. Backquotes mark code.
//
// An error's message is shown to the user.

import { streamAnswer } from "./answer.js";
import { Composer } from "./composer.js";
import { addMessage, chooseBranch, newConversation, pathTo, readSettings, revise, rewrite, touch, versionsOf } from "./conversation.js";
import { askForKey, editSettings } from "./dialogs.js";
import { h, isComposing, openDialog } from "./dom.js";
import { Header } from "./header.js";
import { imagesOf } from "./images.js";
import { KeysPanel } from "./keys.js";
import { ModelsPanel } from "./models.js";
import { Notices } from "./notices.js";
import { Prompt } from "./prompt.js";
import { Sidebar } from "./sidebar.js";
import { StatusView } from "./status.js";
import { Store, notebook } from "./store.js";
import { Thread } from "./thread.js";
import { Welcome } from "./welcome.js";

const SAVE_EVERY_MS = 500; // while an answer streams
const POLL_EVERY_MS = 3000; // while there is no model to talk to

/**
 * Fills `root`, in a page that links chat.css. `name` keeps its saved data apart from other pages'
 * of the same origin. Resolves to the App, whose refreshModels() may be called at any time.
 */
export async function mountChat(root, transport, { name = "ingle" } = {}) {
  const app = new App(transport, name);
  await app.start(root);
  return app;
}

/** Returns a function after each call of which `work` will run, but never twice within `ms`. */
function paced(work, ms) {
  let isDue = false;
  let last = Promise.resolve();
  return () => {
    if (isDue) return;
    isDue = true;
    last = last.then(async () => {
      await new Promise((resolve) => setTimeout(resolve, ms));
      isDue = false;
      await work();
    });
  };
}

function withAttachments(content, attachments) {
  return attachments.length ? { content, attachments } : { content };
}

class App {
  /** Null until the transport has answered. */
  models = null;
  modelsError = null;
  /** What the server lets this user do: {key, admin, manages_keys}. */
  rights = {};
  conversation = null;
  showsStatus = false;
  /** The answers under way, by their conversation's id: {message, stopper}. */
  runs = new Map();
  #frame = 0;
  #poll = 0;
  #refreshes = 0;
  #newestReply = 0;

  constructor(transport, name) {
    this.transport = transport;
    this.store = new Store(name, () => this.#onStoreChange());
    this.preferences = notebook("localStorage", name);
    this.drafts = notebook("sessionStorage", `${name}.draft`);
    this.panel = transport.loadPanel?.((id) => this.#onLoaded(id));
  }

  async start(root) {
    this.notices = new Notices(this);
    this.modelsPanel = new ModelsPanel(this);
    this.keysPanel = new KeysPanel(this);
    this.sidebar = new Sidebar(this);
    this.header = new Header(this);
    this.welcome = new Welcome(this);
    this.thread = new Thread(this);
    this.composer = new Composer(this);
    this.status = new StatusView(this);
    const parts = [this.header, this.notices, this.welcome, this.thread, this.composer, this.status];
    this.parts = [this.sidebar, ...parts];
    this.main = h("main", {}, parts.map((part) => part.element));
    this.element = h("div", { class: "chat" }, this.sidebar.element, this.sidebar.scrim, this.main);
    await this.store.load();
    root.append(this.element);
    this.#listen();
    this.#followAddress();
    await this.refreshModels();
  }

  #listen() {
    addEventListener("popstate", () => this.#followAddress());
    addEventListener("keydown", (event) => this.#onKey(event));
    addEventListener("focus", () => {
      this.store.retry();
      if (!this.modelsError?.needsKey) this.refreshModels();
    });
    addEventListener("beforeunload", (event) => {
      if (this.store.hasUnsaved || this.modelsPanel.isDownloading) event.preventDefault();
    });
  }

  #onKey(event) {
    if (event.defaultPrevented || isComposing(event) || document.querySelector("dialog[open]")) return;
    const key = event.key?.toLowerCase();
    const command = event.ctrlKey || event.metaKey;
    if (key === "escape" && this.sidebar.coversPage) this.sidebar.toggle();
    else if (key === "escape" && this.run && !this.showsStatus && !this.sidebar.isSearching) this.stop();
    else if (command && event.shiftKey && key === "o") this.open(null);
    else if (command && !event.shiftKey && key === "k") this.sidebar.startSearch();
    else return;
    event.preventDefault();
  }

  // ---- What is shown ---------------------------------------------------------------------------

  render() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    for (const part of this.parts) part.render();
    const title = this.showsStatus ? "Status" : this.conversation.title;
    document.title = title ? `${title} · ingle` : "ingle";
  }

  #renderSoon() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.thread.render();
    });
  }

  #followAddress() {
    if (location.hash === "#status") this.#show(this.conversation, true);
    else this.#show(this.store.conversations.get(location.hash.replace(/^#\//, "")), false);
  }

  #show(conversation, showsStatus) {
    this.showsStatus = showsStatus && Boolean(this.transport.status);
    this.conversation =
      conversation ?? newConversation(this.preferences.get("model"), readSettings(this.preferences.get("settings")));
    this.sidebar.uncover();
    this.render();
    this.composer.focus();
  }

  #setAddress(hash, how = "pushState") {
    if (location.hash !== hash) history[how](null, "", hash || location.pathname + location.search);
  }

  /** Null opens a new one. */
  open(conversation) {
    this.#setAddress(conversation ? `#/${conversation.id}` : "");
    this.#show(conversation, false);
  }

  toggleStatus() {
    if (this.showsStatus) return this.open(this.isNew ? null : this.conversation);
    this.#setAddress("#status");
    this.#show(this.conversation, true);
  }

  get isNew() {
    return this.conversation.messages.length === 0;
  }

  /** The answer under way in the conversation that is shown. */
  get run() {
    return this.runs.get(this.conversation.id);
  }

  #onStoreChange() {
    if (!this.conversation) return;
    const saved = this.store.conversations.get(this.conversation.id);
    if (saved && !this.run) this.conversation = saved;
    if (saved || this.isNew || this.run) this.render();
    else this.open(null);
  }

  // ---- Models ----------------------------------------------------------------------------------

  /** The conversation's own if that is on offer; or else the best guess. */
  get model() {
    const talkers = this.models?.filter(({ purpose = "generate" }) => purpose === "generate") ?? [];
    const find = (id) => talkers.find((model) => model.id === id);
    const chosen = find(this.conversation.model) ?? find(this.preferences.get("model"));
    return chosen ?? talkers.find((model) => model.loaded) ?? talkers[0];
  }

  /** The model that takes dictation, if there is one. */
  get transcriber() {
    const all = this.models?.filter(({ purpose }) => purpose === "transcribe") ?? [];
    return all.find((model) => model.loaded) ?? all[0];
  }

  async refreshModels() {
    const turn = ++this.#refreshes;
    const [models, error] = await this.transport.listModels().then(
      (found) => [found, null],
      (failure) => [this.models, failure],
    );
    // An older reply, such as the refusal of an older key, must not undo a newer one.
    if (turn < this.#newestReply) return;
    this.#newestReply = turn;
    if (error?.needsKey && !this.modelsError?.needsKey) this.askForKey();
    this.models = models;
    this.modelsError = error;
    clearTimeout(this.#poll);
    if (this.modelsError ? !this.modelsError.needsKey : !this.model && !this.panel)
      this.#poll = setTimeout(() => this.refreshModels(), POLL_EVERY_MS);
    this.render();
    const rights = error ? {} : await this.transport.admin?.rights().catch(() => null);
    if (!rights || turn < this.#newestReply) return;
    this.rights = rights;
    this.render();
  }

  chooseModel(id) {
    this.preferences.set("model", id);
    this.change(this.conversation, { model: id });
  }

  openLoadPanel() {
    this.panelDialog = openDialog("Load a model", this.panel);
    this.panelDialog.addEventListener("close", () => this.render());
  }

  async #onLoaded(id) {
    this.panelDialog?.close();
    await this.refreshModels();
    if (id) this.chooseModel(id);
    this.composer.focus();
  }

  askForKey() {
    askForKey(this.transport, () => {
      this.composer.focus();
      this.refreshModels();
    });
  }

  // ---- Conversations ---------------------------------------------------------------------------

  change(conversation, fields) {
    Object.assign(conversation, fields);
    touch(conversation);
    if (conversation.messages.length) this.store.save(conversation);
    this.render();
  }

  editSettings() {
    editSettings(this.transport, this.model, this.conversation.settings, (settings) => {
      this.preferences.set("settings", settings);
      this.change(this.conversation, { settings });
    });
  }

  chooseBranch(id) {
    chooseBranch(this.conversation, id);
    this.change(this.conversation, {});
  }

  remove(conversation) {
    const run = this.runs.get(conversation.id);
    this.runs.delete(conversation.id);
    run?.stopper.abort();
    this.store.remove(conversation.id);
    if (conversation.id === this.conversation.id) this.open(null);
    else this.render();
    this.notices.toast(`Deleted “${conversation.title}”`, "Undo", () => {
      this.store.add(conversation);
      this.open(this.store.conversations.get(conversation.id));
    });
  }

  get canAnswer() {
    return Boolean(this.model) && !this.run;
  }

  /** Saves an edit as another version, which the later messages follow as well. */
  rewrite(message, content, attachments) {
    const fields = message.role === "user" ? withAttachments(content, attachments) : { content, finish: "edited" };
    rewrite(this.conversation, message, fields);
    this.change(this.conversation, {});
  }

  async removeMessage(message) {
    const { conversation, store } = this;
    const versions = versionsOf(conversation).get(message.id);
    if (conversation.messages.every((each) => each === message || each.deleted)) return this.remove(conversation);
    const { current } = conversation;
    const before = { ...message };
    revise(message, { content: "", deleted: true });
    const other = versions.findLast((id) => id !== message.id);
    if (other && pathTo(conversation, current).length === pathTo(conversation, message.id).length) chooseBranch(conversation, other);
    this.change(conversation, {});
    this.composer.focus();
    this.notices.toast("Deleted the message", "Undo", () => {
      revise(message, before);
      chooseBranch(conversation, current);
      this.change(conversation, {});
    });
    await store.images.release(imagesOf({ messages: [before] }), store.conversations).catch(() => {});
  }

  /** An edit gives the parent of the message that it stands in for. */
  send(content, attachments, parent = this.conversation.current) {
    const question = addMessage(this.conversation, parent, { role: "user", ...withAttachments(content, attachments) });
    this.#setAddress(`#/${this.conversation.id}`, "replaceState");
    return this.answer(question.id);
  }

  answer(parent) {
    return this.#stream(addMessage(this.conversation, parent, { role: "assistant", content: "", model: this.model.id }));
  }

  /** Goes on with an answer that was cut. */
  resume(message) {
    const { finish, error, ...begun } = message;
    revise(message, { ...begun, model: this.model.id });
    return this.#stream(message);
  }

  async #stream(message) {
    const { conversation, model } = this;
    const prompt = new Prompt(this.transport, this.store.images, model, conversation.settings, pathTo(conversation, message.id));
    const run = { message, stopper: new AbortController(), awaitsLoad: model.loaded === false };
    const isWanted = () => this.runs.get(conversation.id) === run;
    this.runs.set(conversation.id, run);
    this.change(conversation, { model: model.id });
    this.thread.follow();
    const saveSoon = paced(() => isWanted() && this.store.save(conversation), SAVE_EVERY_MS);
    const error = await streamAnswer(this.transport, prompt, message, run.stopper.signal, () => {
      run.awaitsLoad = false;
      this.#renderSoon();
      saveSoon();
    });
    if (!isWanted()) return this.render();
    touch(Object.assign(conversation, { current: message.id }));
    await this.store.save(conversation);
    this.runs.delete(conversation.id);
    this.render();
    this.notices.announce(message.error ?? message.content);
    if (error?.needsKey) this.askForKey();
    else if (error || model.loaded === false) await this.refreshModels();
  }

  stop() {
    this.run?.stopper.abort();
  }
}
