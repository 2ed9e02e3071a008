// ingle in a web page. ingle.d.ts describes what this exports. Each model has a worker of its own.

import { IngleError } from "./errors.js";
import { settle } from "./hub.js";
import { settleName } from "./names.js";

export { IngleError, formatBytes } from "./errors.js";
export { cachedModels, removeCachedModel } from "./hub.js";

const isText = (value) => typeof value === "string";
const KINDS = {
  "a string": isText,
  "a boolean": (value) => typeof value === "boolean",
  "a number": Number.isFinite,
  "a whole number": Number.isSafeInteger,
  "a whole number above 0": (value) => Number.isSafeInteger(value) && value > 0,
  "an array of strings": (value) => Array.isArray(value) && value.every(isText),
  "an object": (value) => typeof value === "object",
  "a function": (value) => typeof value === "function",
  "an AbortSignal": (value) => value instanceof AbortSignal,
};
const LOAD_OPTIONS = {
  "a string": ["device", "quantize", "endpoint", "token"],
  "a boolean": ["cache", "refresh", "speculate"],
  "a whole number above 0": ["context", "memoryBytes"],
  "a function": ["onProgress"],
  "an AbortSignal": ["signal"],
};
const REQUEST_OPTIONS = {
  "a number": ["temperature", "topP", "minP", "repetitionPenalty", "presencePenalty", "frequencyPenalty"],
  "a whole number": ["topK", "seed"],
  "a whole number above 0": ["maxTokens"],
  "a boolean": ["thinking", "ignoreEos"],
  "an array of strings": ["stop"],
  "an object": ["jsonSchema"],
  "an AbortSignal": ["signal"],
};

/** Returns those that are set. The library checks their ranges. */
function checked(options, known) {
  const given = Object.entries(options ?? {}).filter(([, value]) => value != null);
  for (const [name, value] of given) {
    const kind = Object.keys(known).find((each) => known[each].includes(name));
    if (!kind) throw new IngleError("argument", `there is no option "${name}"; there are ${Object.values(known).flat().join(", ")}`);
    if (!KINDS[kind](value)) throw new IngleError("argument", `${name} must be ${kind}`);
  }
  return Object.fromEntries(given);
}

/** The files of a chosen folder have its name before their own. */
function gather(source) {
  if (source instanceof Blob) {
    const name = source.name ?? "local model";
    return { name, files: new Map([[/\.gguf$/i.test(name) ? name : "model.gguf", source]]) };
  }
  const named = source?.[Symbol.iterator]
    ? Array.from(source, (file) => (Array.isArray(file) ? file : [file?.webkitRelativePath || file?.name, file]))
    : Object.entries(source ?? {});
  if (!named.length || !named.every(([path, blob]) => isText(path) && blob instanceof Blob))
    throw new IngleError("argument", "give a model's id, or the files of its folder, or a GGUF");
  const folder = named[0][0].split("/")[0];
  const gguf = /^(.+?)(-\d{5}-of-\d{5})?\.gguf$/i.exec(folder)?.[1];
  if (!named.every(([path]) => path.startsWith(`${folder}/`))) return { name: gguf ?? "local model", files: new Map(named) };
  return { name: folder, files: new Map(named.map(([path, blob]) => [path.slice(folder.length + 1), blob])) };
}

class Connection {
  #worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  #listeners = new Map();
  #lastId = 0;
  #ending = null;

  constructor() {
    this.#worker.onmessage = ({ data }) => this.#listeners.get(data.id)?.(data);
    this.#worker.onerror = ({ message = "its scripts must come from the page's own origin" }) =>
      this.close(new IngleError("io", `the worker failed: ${message}`));
  }

  /** Yields the call's events, and returns its result. Leaving early cancels it. */
  async *call(message, signal) {
    if (this.#ending) throw this.#ending;
    const id = ++this.#lastId;
    const cancel = () => this.#worker.postMessage({ id, call: "cancel" });
    const replies = [];
    let wake = () => {};
    this.#worker.postMessage({ ...message, id });
    this.#listeners.set(id, (reply) => wake(replies.push(reply)));
    signal?.addEventListener("abort", cancel);
    if (signal?.aborted) cancel();
    try {
      for (;;) {
        if (!replies.length) await new Promise((resolve) => (wake = resolve));
        const { events, error, done } = replies.shift();
        if (error) throw error instanceof IngleError ? error : new IngleError(error.code, error.message);
        if (!events) return done;
        yield* events;
      }
    } finally {
      signal?.removeEventListener("abort", cancel);
      this.#listeners.delete(id);
      cancel();
    }
  }

  close(error) {
    this.#ending ??= error;
    this.#worker.terminate();
    for (const listener of this.#listeners.values()) listener({ error: this.#ending });
  }
}

class Model {
  #connection;

  constructor(connection, info) {
    this.#connection = connection;
    this.info = Object.freeze(info);
  }

  #ask(call, input, options) {
    const { signal, ...rest } = checked(options, REQUEST_OPTIONS);
    return this.#connection.call({ call, options: { ...rest, ...input } }, signal);
  }

  async *chat(messages, options) {
    if (!Array.isArray(messages)) throw new IngleError("argument", "messages must be an array of {role, content}");
    yield* this.#ask("chat", { messages: JSON.parse(JSON.stringify(messages)) }, options);
  }

  async *generate(prompt, options) {
    if (!isText(prompt)) throw new IngleError("argument", "the prompt must be a string");
    yield* this.#ask("generate", { prompt }, options);
  }

  close() {
    this.#connection.close(new IngleError("cancelled", "the model has been closed"));
  }
}

export async function load(source, settings) {
  const { onProgress, signal, ...options } = checked(settings, LOAD_OPTIONS);
  options.endpoint = settle(options.endpoint);
  const origin = isText(source) ? { name: settleName(source) } : gather(source);
  const connection = new Connection();
  const stop = () => connection.close(new IngleError("cancelled", "loading was cancelled"));
  signal?.addEventListener("abort", stop);
  if (signal?.aborted) stop();
  try {
    for (const loading = connection.call({ call: "load", ...origin, options }); ; ) {
      const { done, value } = await loading.next();
      if (done && !signal?.aborted) return new Model(connection, value);
      if (done) throw new IngleError("cancelled", "loading was cancelled");
      onProgress?.(value);
    }
  } catch (error) {
    stop();
    throw error;
  } finally {
    signal?.removeEventListener("abort", stop);
  }
}
