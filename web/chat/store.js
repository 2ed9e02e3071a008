// Where conversations are kept: in memory, and in IndexedDB as far as the browser lets us.

import { VERSION, canMerge, isReadable, merge, newId, readConversation } from "./conversation.js";
import { Images, imagesOf } from "./images.js";
import { Table, outcome } from "./table.js";

/** Null for a record that is damaged, or from a later ingle. Such a one is never overwritten. */
function readRecord(record) {
  try {
    return isReadable(record.version) ? readConversation(record) : null;
  } catch {
    return null;
  }
}

export class Store {
  conversations = new Map();
  /** The ids of the saved conversations that could not be read. */
  unreadable = new Set();
  /** While some conversation exists in this tab alone: "full" or "blocked". */
  problem = null;

  #table;
  #onChange;
  #channel;
  #failed = new Set();

  /** `onChange` is called when another tab has changed something, or `problem` has changed. */
  constructor(name, onChange) {
    this.#table = new Table(name, "conversations");
    this.images = new Images(name);
    this.#onChange = onChange;
    this.#channel = new BroadcastChannel(name);
    this.#channel.onmessage = ({ data }) => this.#fetch(data).catch(() => {});
  }

  async load() {
    try {
      for (const record of await this.#table.transact("readonly", (table) => outcome(table.getAll())))
        if (!this.#take(record)) this.unreadable.add(record.id);
    } catch {
      this.problem = "blocked";
    }
  }

  /** Reads, merges and writes in one transaction, so that no tab undoes another's work. */
  async save(conversation) {
    const { id } = conversation;
    this.conversations.set(id, conversation);
    try {
      await this.images.save(conversation); // first, so that no record names an image that is not there
      await this.#table.transact("readwrite", async (table) => {
        if (!this.conversations.has(id)) return; // it has been deleted since
        const record = await outcome(table.get(id));
        const saved = record && readRecord(record);
        if (record && !saved) throw new Error("a record that cannot be read is in the way");
        if (saved) merge(conversation, saved);
        table.put({ version: VERSION, ...conversation });
      });
      this.#channel.postMessage(id);
      this.#settle(id);
    } catch (error) {
      this.#failed.add(id);
      this.#report(error?.name === "QuotaExceededError" ? "full" : "blocked");
    }
  }

  /** Saves a conversation. It is merged with any of the same id, or if it cannot be, gets a new id. */
  add(conversation) {
    const own = this.conversations.get(conversation.id);
    if (this.unreadable.has(conversation.id) || (own && !canMerge(own, conversation)))
      return this.save(Object.assign(conversation, { id: newId() }));
    if (own) this.images.save(conversation).catch(() => {}); // any that were lost come back
    if (own) merge(own, conversation);
    return this.save(own ?? conversation);
  }

  async remove(id) {
    const images = imagesOf(this.conversations.get(id));
    this.conversations.delete(id);
    try {
      await this.#table.transact("readwrite", (table) => table.delete(id));
      await this.images.release(images, this.conversations);
    } catch {
      this.#failed.delete(id);
      return this.#report("blocked");
    }
    this.#channel.postMessage(id);
    this.#settle(id);
    await this.retry();
  }

  retry() {
    const waiting = [...this.#failed].map((id) => this.conversations.get(id));
    return Promise.all(waiting.filter(Boolean).map((conversation) => this.save(conversation)));
  }

  get hasUnsaved() {
    return this.#failed.size > 0;
  }

  #settle(id) {
    this.#failed.delete(id);
    if (this.#failed.size === 0) this.#report(null);
  }

  #report(problem) {
    if (problem === this.problem) return;
    this.problem = problem;
    this.#onChange();
  }

  #take(record) {
    const saved = readRecord(record);
    const own = this.conversations.get(saved?.id);
    if (own) merge(own, saved);
    else if (saved) this.conversations.set(saved.id, saved);
    return saved !== null;
  }

  async #fetch(id) {
    const record = await this.#table.transact("readonly", (table) => outcome(table.get(id)));
    if (record) this.#take(record);
    else if (!this.#failed.has(id)) this.conversations.delete(id);
    this.#onChange();
  }
}

/** Small things that may be lost without harm. `area` is "localStorage" or "sessionStorage". */
export function notebook(area, name) {
  const fallback = new Map();
  return {
    get(key) {
      if (fallback.has(key)) return fallback.get(key);
      try {
        return JSON.parse(window[area].getItem(`${name}.${key}`));
      } catch {
        return null;
      }
    },
    set(key, value) {
      try {
        if (value) window[area].setItem(`${name}.${key}`, JSON.stringify(value));
        else window[area].removeItem(`${name}.${key}`);
        fallback.delete(key);
      } catch {
        if (value) this.set(key, null); // or a reload would bring back an older one
        fallback.set(key, value);
      }
    },
  };
}
