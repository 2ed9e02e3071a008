// What the model is sent: as much of a conversation as its context holds.

const MAX_ROOM = 4096; // kept free for the answer: an eighth of the context, up to this
const CUT_TO = 0.75; // of what would fit, so that the next turns find their prefix in the cache
const TEMPLATE_TOKENS = 512;

function fenced({ name, text }) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

function textOf({ content, attachments = [] }) {
  const texts = [...attachments.filter(({ kind }) => kind === "text").map(fenced), content];
  const text = texts.filter((each) => each.trim()).join("\n\n");
  return text.toWellFormed?.() ?? text;
}

/** Without `images`, each becomes a note. */
async function partsOf(message, images) {
  const parts = [];
  for (const { kind, id } of message.attachments ?? []) {
    if (kind !== "image") continue;
    const url = await images?.get(id);
    parts.push(url ? { type: "image_url", image_url: { url } } : { type: "text", text: "[An image was here, and is left out.]" });
  }
  const text = textOf(message);
  return text ? [...parts, { type: "text", text }] : parts;
}

/** Many templates refuse two turns in a row of one role, or an answer before any question. */
async function turnsOf(system, messages, images, seesImages) {
  const turns = [];
  for (const message of messages) {
    const { role } = message;
    // A question that got no answer joins the next, where its image would be refused again.
    const parts = await partsOf(message, seesImages || message === messages.at(-1) ? images : null);
    if (parts.length === 0 || (turns.length === 0 && role !== "user")) continue;
    if (turns.at(-1)?.role === role) turns.at(-1).parts.push(...parts);
    else turns.push({ role, parts });
  }
  if (system.trim()) turns.unshift({ role: "system", parts: await partsOf({ content: system }) });
  const isText = (parts) => parts.every(({ type }) => type === "text");
  return turns.map(({ role, parts }) => ({ role, content: isText(parts) ? parts.map(({ text }) => text).join("\n\n") : parts }));
}

export class Prompt {
  /** The places of the questions in `path`. The prompt starts at one of them. */
  #starts;
  #start = 0;

  /** `path` ends with the answer, which is continued if it has begun. */
  constructor(transport, images, model, settings, path) {
    Object.assign(this, { transport, images, model, settings, path });
    this.#starts = path.flatMap(({ role }, i) => (role === "user" ? [i] : []));
    this.earlier = path.findLast((each) => each.contextTokens && each.model === model.id && each.context === model.context);
    this.#start = Math.max(0, this.#starts.findIndex((i) => path[i].id === this.earlier?.firstSeen));
  }

  get #last() {
    return this.#starts.length - 1;
  }

  /** The id of the first message that is sent, if any before it is left out. */
  get firstSeen() {
    return this.#start > 0 ? this.path[this.#starts[this.#start]].id : undefined;
  }

  async request(start = this.#start) {
    const { system, sampling, thinking, probabilities } = this.settings;
    const { content, reasoning } = this.path.at(-1);
    const continues = Boolean(content || reasoning);
    const messages = await turnsOf(system, this.path.slice(this.#starts[start], -1), this.images, this.model.seesImages);
    if (continues && messages.at(-1)?.role === "assistant") messages.at(-1).content += `\n\n${content}`;
    else if (continues) messages.push({ role: "assistant", content, reasoning_content: reasoning });
    return { model: this.model.id, messages, sampling, thinking, probabilities, continues };
  }

  /** No fewer than its tokens, as none is shorter than a byte. It spares most turns a request. */
  #bound() {
    const fresh = this.path.slice(this.path.indexOf(this.earlier) + 1);
    if (fresh.some(({ attachments }) => attachments?.some(({ kind }) => kind === "image"))) return Infinity;
    const bytes = new Blob([this.settings.system, ...fresh.map(textOf)]).size;
    return (this.earlier?.contextTokens ?? TEMPLATE_TOKENS) + bytes + 16 * fresh.length;
  }

  /** Leaves out the oldest turns until there is room for an answer. */
  async fit(signal) {
    const { context } = this.model;
    const most = context - Math.min(this.settings.sampling.max_tokens ?? Infinity, context / 8, MAX_ROOM);
    if (!context || this.#start >= this.#last || this.#bound() <= most) return;
    if (!this.transport.count) return void (this.earlier && this.halve());
    const count = async (start) =>
      this.transport.count(await this.request(start), signal).catch((error) => (error.isTooLong ? Infinity : Promise.reject(error)));
    if ((await count(this.#start)) <= most) return;
    let low = this.#start + 1;
    for (let high = this.#last; low < high; ) {
      const middle = (low + high) >> 1;
      if ((await count(middle)) <= most * CUT_TO) high = middle;
      else low = middle + 1;
    }
    const keepsLastTurn = low === this.#last && low - 1 > this.#start && (await count(low - 1)) <= most;
    this.#start = keepsLastTurn ? low - 1 : low;
  }

  /** For when the tokens cannot be counted, or the model refuses them all the same. False if only the last question is left. */
  halve() {
    if (this.#start >= this.#last) return false;
    this.#start = Math.ceil((this.#start + this.#last) / 2);
    return true;
  }
}
