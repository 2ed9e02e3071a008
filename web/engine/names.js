// The ways in which people name a model. See hub/name.h.

const HOST = /^(?:(?:https?:\/\/)?(?:www\.)?(?:hf|huggingface)\.co\/|hf:\/\/)/i;
const ID = /^(\w[\w.-]*(?:\/\w[\w.-]*)?)(.*)$/;
const SUFFIXES = /^(?::([^@]+))?(?:@([^:]+))?(?::(.+))?$/;
const LINK = /^(?:\/(tree|blob|resolve)\/((?:refs\/pr\/)?[^/?#]+))?(?:\/([^?#]*?))?\/?(?:\?([^#]*))?(?:#.*)?$/;
const GGUF = /\.gguf$/i;

/** A relative URL must be settled in the page, as the worker has another address. */
export function settleName(name) {
  return /^\.{0,2}\/[^?#]*\.gguf([?#]|$)/i.test(name) ? new URL(name, location.href).href : name;
}

function readUrl(name) {
  const url = new URL(name);
  const tag = decodeURIComponent(url.pathname.split("/").at(-1)).replace(/-\d{5}(?=-of-\d{5}\.gguf$)/i, "-00001");
  return GGUF.test(tag) ? { url, tag, key: url.href } : null;
}

function readId(text, hasHost) {
  const [, id, rest] = ID.exec(text);
  let tag, revision;
  if (hasHost && /^[/?#]/.test(rest)) {
    const [, kind, at = "", path = "", query] = LINK.exec(rest);
    const file = decodeURIComponent(path) || new URLSearchParams(query).get("show_file_info");
    [tag, revision] = [kind === "tree" || GGUF.test(file) ? file : "", decodeURIComponent(at)];
  } else {
    const [, early, at, late] = SUFFIXES.exec(rest);
    [tag, revision] = [early ?? late, at];
  }
  tag = !tag || /^latest$/i.test(tag) ? "" : GGUF.test(tag) ? tag : tag.toUpperCase();
  revision ||= "main";
  const key = id + (tag && `:${tag}`) + (revision === "main" ? "" : `@${revision}`);
  return id.includes("..") ? null : { id, tag, revision, key };
}

/** Gives {id, tag, revision} for a hub's model, {url, tag} for a GGUF elsewhere, or null. Each has
 * the `key` by which it is cached. */
export function readName(given, endpoint) {
  try {
    const name = settleName(given);
    const path = name.slice(endpoint.length);
    const isAtEndpoint = name.startsWith(`${endpoint}/`) && /^\/[^/]+\/[^/]+\/(tree|blob|resolve)\//.test(path);
    const below = isAtEndpoint ? path.slice(1) : name.replace(HOST, "");
    return /^https?:\/\//i.test(below) ? readUrl(name) : readId(below, below !== name);
  } catch {
    return null;
  }
}
