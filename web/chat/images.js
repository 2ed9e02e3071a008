// The images of saved conversations, as data: URLs by their ids. They have a database of their own,
// so that they are read only when needed, and not written again each time that an answer grows.

import { Table, outcome } from "./table.js";

export function imagesOf({ messages }) {
  return messages.flatMap(({ attachments = [] }) => attachments.filter(({ kind }) => kind === "image"));
}

export class Images {
  /** Those that this tab has seen. It can write them again, if another tab has deleted them. */
  #held = new Map();
  #table;

  constructor(name) {
    this.#table = new Table(`${name}.images`, "images");
  }

  /** Undefined if it is lost. */
  async get(id) {
    if (this.#held.has(id)) return this.#held.get(id);
    const record = await this.#table.transact("readonly", (table) => outcome(table.get(id))).catch(() => null);
    if (record) this.#held.set(id, record.data);
    return record?.data;
  }

  /** Takes over the `data` of any new images in a conversation, and writes all that are not saved. */
  async save(conversation) {
    const images = imagesOf(conversation);
    for (const image of images) {
      if (image.data) this.#held.set(image.id, image.data);
      delete image.data;
    }
    const ids = new Set(images.map(({ id }) => id).filter((id) => this.#held.has(id)));
    const write = async (table, id) => (await outcome(table.count(id))) || table.put({ id, data: this.#held.get(id) });
    if (ids.size) await this.#table.transact("readwrite", (table) => Promise.all([...ids].map((id) => write(table, id))));
  }

  /** Deletes those that no conversation uses. They stay in memory, for an Undo. */
  async release(images, conversations) {
    if (images.length === 0) return;
    await Promise.all(images.map(({ id }) => this.get(id)));
    const used = new Set([...conversations.values()].flatMap(imagesOf).map(({ id }) => id));
    await this.#table.transact("readwrite", (table) => images.forEach(({ id }) => used.has(id) || table.delete(id)));
  }

  /** A copy in which each image has its `data`. */
  async fill(conversation) {
    const copy = structuredClone(conversation);
    for (const image of imagesOf(copy)) image.data ??= await this.get(image.id);
    return copy;
  }
}
