// Models from a Hugging Face hub or a URL, kept in the browser's Cache Storage, one cache for each.

import { IngleError } from "./errors.js";
import { readName } from "./names.js";
import { FOLDER } from "./wasi.js";

const DEFAULT_ENDPOINT = "https://huggingface.co";
const CACHE_PREFIX = "ingle model ";
const COMMIT = /^[0-9a-f]{40}$/;
const INDEX = "model.safetensors.index.json";
const ADDED_TOKENS = "added_tokens.json";
// Those of base/model_files.c, but for embeddings and images. tests/test_model_files.py compares them.
const TEXT_FILE =
  /^((generation_|processor_|tokenizer_|hf_quant_|quant_|quantize_)?config\.json|chat_template\.(jinja|json)|(added_tokens|special_tokens_map)\.json|tokenizer\.json|model\.safetensors\.index\.json|additional_chat_templates\/[^/]+\.jinja)$/;
const WEIGHTS_FILE = /^(gptq_)?model[^/]*\.safetensors$/;
const NO_COMMIT = "0".repeat(40); // of a file that is on no hub
const HEADER_STEP_BYTES = 1 << 20;
const SMALL_BYTES = 16e6; // see hub/fetch_gguf.c
const MAX_ATTEMPTS = 6;
const MAX_PAUSE_SECONDS = 600;

/** A relative one must be settled in the page, as the worker has another address. */
export function settle(endpoint) {
  try {
    return new URL(endpoint ?? DEFAULT_ENDPOINT, location.href).href.replace(/\/+$/, "");
  } catch {
    throw new IngleError("argument", `the endpoint "${endpoint}" is not a URL`);
  }
}

function cacheName(name, endpoint) {
  return CACHE_PREFIX + JSON.stringify([readName(name, settle(endpoint))?.key ?? name, settle(endpoint)]);
}

/** There are no caches over plain HTTP, or where the user has turned storage off. */
async function withCaches(work) {
  try {
    return await work(caches);
  } catch {
    return null;
  }
}

export async function cachedModels() {
  const names = (await withCaches((all) => all.keys())) ?? [];
  const describe = async (name) => {
    const [id, endpoint] = JSON.parse(name.slice(CACHE_PREFIX.length));
    const cache = await caches.open(name);
    const blobs = await Promise.all((await cache.matchAll()).map((reply) => reply.blob().catch(() => new Blob())));
    const complete = Boolean(await cache.match(`${endpoint}/listing`));
    return { id, endpoint, complete, bytes: blobs.reduce((sum, blob) => sum + blob.size, 0) };
  };
  const models = await Promise.all(names.filter((name) => name.startsWith(CACHE_PREFIX)).map(describe));
  return models.filter((model) => model.bytes);
}

export async function removeCachedModel(id, { endpoint } = {}) {
  const name = cacheName(id, endpoint);
  return Boolean(await withCaches((all) => all.delete(name)));
}

/** As the library chooses among shards: see checkpoint/folder.c. */
async function chooseWeights(names, index) {
  const map = await index?.text().then((text) => JSON.parse(text).weight_map).catch(() => null);
  const named = new Set(Object.values(map ?? {}));
  if (map && names.includes("model.safetensors") && !named.has("model.safetensors")) return ["model.safetensors"];
  const indexed = names.filter((name) => named.has(name));
  return indexed.length ? indexed : names.filter((name) => WEIGHTS_FILE.test(name));
}

/** The library reads the tokenizer only with the weights, which is too late to save their download. */
async function checkTokenizer(name, blob) {
  const type = await blob.text().then((text) => JSON.parse(text).model.type).catch(() => null);
  if (type && type !== "BPE") throw new IngleError("unsupported", `${name} has a tokenizer of the type ${type}; only BPE is supported`);
}

/** How long a hub that limits requests asks to be left alone, or 0. See hub/http.c. */
function pauseSeconds({ status, headers }) {
  if (status !== 429) return 0;
  const quota = /\br=0\s*;\s*t=(\d+)/.exec(headers.get("RateLimit") ?? "");
  return Math.max(Number(headers.get("Retry-After")) || 0, quota ? Number(quota[1]) + 1 : 0);
}

export class HubModel {
  #tokenRefused = false;
  #cache = null;
  #listing = null; // {commit, sizes: [[name, bytes or null]]}
  #parts = []; // of a GGUF

  constructor(name, { endpoint, token, cache = true, refresh = false }, onProgress) {
    const { id, revision, tag, url } = readName(name, settle(endpoint)) ?? {};
    if (!id && !url)
      throw new IngleError("argument", `"${name}" is not a model's id, which is "owner/name" with any ":quantization" and "@revision", or a GGUF's URL`);
    Object.assign(this, { name, id, revision, tag, url, keeps: cache, refresh, onProgress, endpoint: settle(endpoint) });
    // The token is the hub's, and no other host's.
    Object.assign(this, url ? { host: url.origin } : { host: this.endpoint, token });
  }

  #refusal({ status }, what) {
    if (this.url && status < 500) return new IngleError("not_found", `${this.host} answered with status ${status} for ${what}`);
    if (status === 401 || status === 403)
      return new IngleError("not_found", `${this.name} does not exist, or needs ${this.token ? "another" : "an access"} token`);
    if (status === 404) return new IngleError("not_found", `${this.host} does not have ${what}`);
    return new IngleError("network", `${this.host} answered with status ${status} for ${what}; try again later`);
  }

  async #get(url, what, attempt = 1) {
    const headers = this.token && !this.#tokenRefused ? { Authorization: `Bearer ${this.token}` } : {};
    const reply = await fetch(url, { headers, cache: "no-store" }).catch(() => {
      throw new IngleError("network", `cannot reach ${this.host} for ${what}; check the connection, and that it allows requests from other origins`);
    });
    if (reply.ok) return reply;
    const seconds = pauseSeconds(reply);
    if (reply.status === 401 && headers.Authorization) {
      this.#tokenRefused = true;
      console.warn(`ingle: ${this.endpoint} refused the token, which may have expired; going on without it`);
    } else if (seconds && seconds <= MAX_PAUSE_SECONDS && attempt < MAX_ATTEMPTS) {
      console.warn(`ingle: ${this.host} limits requests; waiting ${seconds} s`);
      await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
    } else {
      throw this.#refusal(reply, what);
    }
    return this.#get(url, what, attempt + 1);
  }

  async #list() {
    if (this.url) return { commit: NO_COMMIT, sizes: [[this.tag, null]] };
    const url = `${this.endpoint}/api/models/${this.id}/revision/${encodeURIComponent(this.revision)}?blobs=true`;
    const about = await (await this.#get(url, this.name)).json().catch(() => null);
    if (!COMMIT.test(about?.sha) || !Array.isArray(about.siblings))
      throw new IngleError("network", `${this.endpoint} did not answer as a model hub does`);
    return { commit: about.sha, sizes: about.siblings.map((file) => [String(file?.rfilename), file?.size ?? null]) };
  }

  #url(file) {
    if (this.url) return new URL(`./${encodeURIComponent(file)}${this.url.search}`, this.url).href;
    return `${this.endpoint}/${this.id}/resolve/${this.#listing.commit}/${file.split("/").map(encodeURIComponent).join("/")}`;
  }

  /** Gives `keep` a Response that reports its progress, and fails if it is cut short. */
  async #download(file, listedBytes, keep) {
    const reply = await this.#get(this.#url(file), file);
    const total = listedBytes ?? Number(reply.headers.get("Content-Length"));
    const reader = reply.body.getReader();
    let done = 0;
    let broken = null;
    const pull = async (stream) => {
      const { value } = await reader.read().catch(() => ({ value: null }));
      if (value === null || (!value && listedBytes !== null && done !== listedBytes))
        return stream.error((broken = new IngleError("network", `the download of ${file} broke off; try again`)));
      if (!value) return stream.close();
      done += value.length;
      this.onProgress({ stage: "download", file, done, total: Math.max(done, total) });
      stream.enqueue(value);
    };
    try {
      return await keep(new Response(new ReadableStream({ pull })));
    } catch (cause) {
      reader.cancel().catch(() => {});
      throw broken ?? new IngleError("io", `the browser has no room for ${file}; free some disk space, or remove a model (${cause.message})`);
    }
  }

  /** An entry that is unreadable or of the wrong size counts as missing, and so is replaced. */
  async #cached(file, bytes) {
    const blob = await this.#cache?.match(this.#url(file)).then((reply) => reply?.blob()).catch(() => null);
    return blob && blob.size === (bytes ?? blob.size) ? blob : null;
  }

  async #savedListing() {
    const saved = await this.#cache?.match(`${this.endpoint}/listing`).then((reply) => reply?.json()).catch(() => null);
    return COMMIT.test(saved?.commit) && Array.isArray(saved.sizes) ? saved : null;
  }

  /** What the cache has no room for is fetched again, and kept only until the model is closed. */
  async #fetch(file, bytes) {
    const found = !(this.url && this.refresh) && (await this.#cached(file, bytes));
    if (found) return found;
    if (this.#cache && this.keeps)
      await this.#download(file, bytes, (reply) => this.#cache.put(this.#url(file), reply)).catch((error) => {
        if (error.code !== "io") throw error;
        this.keeps = false;
      });
    return (this.keeps && (await this.#cached(file, bytes))) || this.#download(file, bytes, (reply) => reply.blob());
  }

  /** The listing learns any size that the hub did not give. */
  async #fetchInto(files, wanted) {
    for (const entry of this.#listing.sizes.filter(([file]) => wanted(file))) {
      const blob = await this.#fetch(...entry);
      files.set(entry[0], blob);
      entry[1] = blob.size;
    }
  }

  /** Reads as much of a file as `isCut` asks for. Only the library can tell where a header ends. */
  async #fetchHeader(file, isCut) {
    const reader = (await this.#get(this.#url(file), file)).body.getReader();
    const pieces = [];
    try {
      for (let size = 0, goal = HEADER_STEP_BYTES; ; ) {
        const { value } = await reader.read().catch(() => {
          throw new IngleError("network", `the download of ${file} broke off; try again`);
        });
        if (value) pieces.push(value);
        if (value && (size += value.length) < goal) continue;
        if (!(await isCut(new Blob(pieces))) || !value) return;
        goal = 2 * size;
      }
    } finally {
      reader.cancel().catch(() => {});
    }
  }

  /** Chooses a GGUF. Returns the path of its header, unless that would save nothing. */
  async #addHeaders(files, library) {
    const sizes = Object.fromEntries(this.#listing.sizes);
    this.#parts = (await library.call("choose", { sizes, tag: this.tag, holder: this.name })).parts;
    if (!this.#parts.length)
      throw new IngleError("unsupported", `${this.name} has no ${this.tag ? "GGUF model" : "safetensors files and no GGUF model; ingle does not read ONNX or pickles"}`);
    let missingBytes = 0;
    for (const part of this.#parts) {
      if (!(part in sizes) && !this.url) throw new IngleError("not_found", `${this.name} lacks ${part}; its upload may be unfinished`);
      if (!(part in sizes)) this.#listing.sizes.push([part, null]);
      if (!(await this.#cached(part, sizes[part]))) missingBytes += sizes[part] ?? Infinity;
    }
    if (missingBytes < SMALL_BYTES) return null;
    for (const part of this.#parts)
      await this.#fetchHeader(part, async (blob) => {
        files.set(`${part}.header`, blob);
        return (await library.call("probe", { path: `${FOLDER}/${part}.header` })).isCut;
      });
    return `${FOLDER}/${this.#parts[0]}.header`;
  }

  /** Adds all but the weights to a Map, and returns the path to judge the model by, or null. A model
   * that is whole in the cache needs no network. */
  async addText(files, library) {
    if (this.keeps) this.#cache = await withCaches((all) => all.open(cacheName(this.name, this.endpoint)));
    const saved = this.refresh ? null : await this.#savedListing();
    this.#listing = saved ?? (await this.#list());
    const names = this.#listing.sizes.map(([file]) => file);
    const hasCheckpoint = names.includes("config.json") && names.some((file) => file === INDEX || WEIGHTS_FILE.test(file));
    const hasTensors = names.some((file) => file.endsWith(".safetensors"));
    if (this.tag || !hasTensors || (!hasCheckpoint && names.some((file) => /\.gguf$/i.test(file)))) return this.#addHeaders(files, library);
    if (!this.#listing.sizes.some(([file]) => file === "tokenizer.json"))
      throw new IngleError("not_found", `${this.name} has no tokenizer.json; choose a version of the model that has one`);
    await this.#fetchInto(files, (file) => TEXT_FILE.test(file) && file !== ADDED_TOKENS);
    // A model may have been stored without it, and must still open offline.
    await this.#fetchInto(files, (file) => file === ADDED_TOKENS).catch((error) => {
      if (!saved) throw error;
    });
    if (!saved) await checkTokenizer(this.name, files.get("tokenizer.json"));
    return FOLDER;
  }

  /** Returns the model's path. */
  async addWeights(files) {
    for (const part of this.#parts) files.delete(`${part}.header`);
    const shards = this.#parts.length ? this.#parts : await chooseWeights(this.#listing.sizes.map(([file]) => file), files.get(INDEX));
    await this.#fetchInto(files, (file) => shards.includes(file));
    if (this.#cache && this.keeps) await this.#saveListing();
    return this.#parts.length ? `${FOLDER}/${this.#parts[0]}` : FOLDER;
  }

  async #saveListing() {
    for (const { url } of await this.#cache.keys())
      if (!this.url && url.includes("/resolve/") && !url.includes(this.#listing.commit)) await this.#cache.delete(url);
    await this.#cache.put(`${this.endpoint}/listing`, new Response(JSON.stringify(this.#listing))).catch(() => {});
  }
}
