// A conversation, as it is held, saved and exported. docs/reference/conversations.md has the format.
//
// Its messages form a tree that only grows: an edit or another answer is a sibling of the old one.
// So two copies, from two tabs or from a file, can always be merged without loss. A message that is
// deleted stays as an empty mark; of two copies of a message, the one that was revised later wins.

export const FORMAT = "ingle-conversations";
export const VERSION = 2; // all that version 1 could hold means the same in it
export const MAX_IMPORT_BYTES = 500e6;
const MAX_NUMBER = 8e15; // still a date

/** The sampling settings under OpenAI's names, each with its label, range and step. */
export const SAMPLING = {
  temperature: ["Temperature", 0, 100, "any"],
  top_p: ["Top p", 0, 1, "any"],
  top_k: ["Top k", 0, 1e6, 1],
  min_p: ["Min p", 0, 1, "any"],
  repetition_penalty: ["Repetition penalty", 0.01, 100, "any"],
  presence_penalty: ["Presence penalty", -2, 2, "any"],
  max_tokens: ["Max tokens", 1, 1e9, 1],
  seed: ["Seed", 0, 2 ** 31 - 1, 1],
};

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newConversation(model, settings) {
  return { id: newId(), title: "", changed: 0, model, settings, current: null, messages: [] };
}

/** Call it after changing anything but a message's text: in a merge, the later change wins. */
export function touch(conversation) {
  conversation.changed = Math.min(Math.max(Date.now(), conversation.changed + 1), MAX_NUMBER);
}

export function addMessage(conversation, parent, fields) {
  const message = { id: newId(), parent, created: Date.now(), ...fields };
  conversation.messages.push(message);
  conversation.current = message.id;
  const words = message.content.trim() || (message.attachments?.[0]?.name ?? "");
  conversation.title ||= [...words.slice(0, 200).replace(/\s+/g, " ")].slice(0, 60).join("");
  touch(conversation);
  return message;
}

export function lastActive(conversation) {
  return conversation.messages.reduce((latest, { created }) => Math.max(latest, created), 0);
}

/** Gives a message other contents, in place. */
export function revise(message, fields) {
  const { id, parent, created, role, revised = 0 } = message;
  const revision = { ...fields, id, parent, created, role, revised: Math.min(Math.max(Date.now(), revised + 1), MAX_NUMBER) };
  become(message, revision);
}

function become(message, other) {
  for (const name of Object.keys(message)) if (!(name in other)) delete message[name];
  Object.assign(message, other);
}

/** Adds another version of a message, with copies of those that follow it. */
export function rewrite(conversation, message, fields) {
  const path = pathTo(conversation, conversation.current);
  const copies = new Map([[message.id, addMessage(conversation, message.parent, { role: message.role, ...fields }).id]]);
  for (const { id, parent, created, ...rest } of path.slice(path.indexOf(message) + 1)) {
    const copy = addMessage(conversation, conversation.current, structuredClone(rest));
    if (copies.has(copy.firstSeen)) copy.firstSeen = copies.get(copy.firstSeen);
    copies.set(id, copy.id);
  }
}

/** For each message's id, the ids of all its versions. What followed a deleted message takes its place. */
export function versionsOf({ messages }) {
  const children = new Map([[null, []]]);
  const versions = new Map();
  for (const { id, parent, deleted } of messages) {
    versions.set(id, children.get(parent));
    children.set(id, deleted ? children.get(parent) : []);
    if (!deleted) children.get(parent).push(id);
  }
  return versions;
}

/** The messages from the first to the one with that id, less those that are deleted. */
export function pathTo(conversation, id) {
  const path = [];
  for (const message of conversation.messages.toReversed()) {
    if (message.id !== id) continue;
    if (!message.deleted) path.push(message);
    id = message.parent;
  }
  return path.reverse();
}

/** Shows the branch that begins with a message, as far as its newest answer. */
export function chooseBranch(conversation, id) {
  const branch = new Set([id]);
  conversation.current = id;
  for (const message of conversation.messages) {
    if (!branch.has(message.parent)) continue;
    branch.add(message.id);
    if (!message.deleted) conversation.current = message.id;
  }
}

function goesOnFrom(later, earlier) {
  const extends_ = (name) => (later[name] ?? "").startsWith(earlier[name] ?? "");
  return !earlier.finish && extends_("content") && extends_("reasoning");
}

function outline({ attachments = [] }) {
  return JSON.stringify(attachments.map(({ id, text }) => id ?? text));
}

/** Whether a merge would lose nothing. In a file that was edited, an id may stand for another text. */
export function canMerge(ours, theirs) {
  const known = new Map(ours.messages.map((message) => [message.id, message]));
  return theirs.messages.every((message) => {
    const own = known.get(message.id);
    if (!own) return true;
    if (own.role !== message.role || own.parent !== message.parent) return false;
    if (own.revised !== message.revised) return true;
    if (outline(own) !== outline(message)) return false;
    if (own.content === message.content && own.reasoning === message.reasoning) return true;
    return own.role === "assistant" && (goesOnFrom(message, own) || goesOnFrom(own, message));
  });
}

/** Adds to `ours` whatever only `theirs` has. */
export function merge(ours, theirs) {
  const known = new Map(ours.messages.map((message) => [message.id, message]));
  for (const message of theirs.messages) {
    const own = known.get(message.id);
    if (!own) ours.messages.push(message);
    else if ((message.revised ?? 0) > (own.revised ?? 0)) become(own, { ...message, parent: own.parent });
    else if (message.revised === own.revised && goesOnFrom(message, own) && !goesOnFrom(own, message))
      Object.assign(own, message, { parent: own.parent });
  }
  if (theirs.changed > ours.changed)
    for (const name of ["title", "changed", "model", "settings", "current"]) ours[name] = theirs[name];
  // No arrow would lead to what the other copy has added after the message that is shown.
  chooseBranch(ours, ours.current);
}

// ---- Reading what others have written ----------------------------------------------------------

function need(condition, complaint) {
  if (!condition) throw new Error(complaint);
}

function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const KINDS = {
  id: (value) => typeof value === "string" && /^[\w-]{1,64}$/.test(value),
  text: (value) => typeof value === "string",
  flag: (value) => typeof value === "boolean",
  list: Array.isArray,
  image: (value) => typeof value === "string" && /^data:image\/(png|jpeg|webp);base64,/.test(value),
  logprob: Number.isFinite,
  number: (value) => Number.isFinite(value) && value >= 0 && value <= MAX_NUMBER,
};

/** A copy of those fields. A name that ends in "?" may be missing. */
function readFields(source, kinds, what) {
  need(isObject(source), `${what} is not an object`);
  const copy = {};
  for (const [field, kind] of Object.entries(kinds)) {
    const name = field.replace("?", "");
    if (name !== field && source[name] == null) continue;
    need(KINDS[kind](source[name]), `${what} has no valid "${name}"`);
    copy[name] = source[name];
  }
  return copy;
}

/** Leaves out whatever is not a valid setting. */
export function readSettings(source) {
  const settings = { system: KINDS.text(source?.system) ? source.system : "", sampling: {} };
  if (typeof source?.thinking === "boolean") settings.thinking = source.thinking;
  if (source?.probabilities === true) settings.probabilities = true;
  for (const [name, [, least, most, step]] of Object.entries(SAMPLING)) {
    const value = source?.sampling?.[name];
    const isOfKind = step === 1 ? Number.isInteger(value) : Number.isFinite(value);
    if (isOfKind && value >= least && value <= most) settings.sampling[name] = value;
  }
  return settings;
}

const MESSAGE = {
  id: "id",
  "parent?": "id",
  created: "number",
  role: "text",
  content: "text",
  "reasoning?": "text",
  "model?": "text",
  "finish?": "text",
  "error?": "text",
  "tokens?": "number",
  "tokensPerSecond?": "number",
  "firstTokenSeconds?": "number",
  "thinkingSeconds?": "number",
  "attachments?": "list",
  "logprobs?": "list",
  "contextTokens?": "number",
  "context?": "number",
  "firstSeen?": "id",
  "revised?": "number",
  "deleted?": "flag",
};
const IMAGE = { kind: "text", name: "text", id: "id", "data?": "image" };
const TEXT = { kind: "text", name: "text", text: "text" };
const TOKEN = { token: "text", logprob: "logprob" };

function readMessage(source, place) {
  const message = { parent: null, ...readFields(source, MESSAGE, place) };
  need(["user", "assistant"].includes(message.role), `${place} has no valid "role"`);
  message.attachments &&= message.attachments.map((item) => {
    need(["image", "text"].includes(item?.kind), `an attachment of ${place} has no valid "kind"`);
    return readFields(item, item.kind === "image" ? IMAGE : TEXT, `an attachment of ${place}`);
  });
  message.logprobs &&= message.logprobs.map((item) => {
    const token = readFields(item, { ...TOKEN, "text?": "text", top: "list" }, `a token of ${place}`);
    return { ...token, top: token.top.map((rival) => readFields(rival, TOKEN, `a token of ${place}`)) };
  });
  return message;
}

export function isReadable(version) {
  return version === 1 || version === VERSION;
}

export function readConversation(source, what = "the conversation") {
  const fields = { id: "id", title: "text", changed: "number", "model?": "text", current: "id" };
  const conversation = readFields(source, fields, what);
  need(Array.isArray(source.messages), `${what} has no "messages"`);
  const ids = new Set();
  conversation.messages = source.messages.map((item, index) => {
    const place = `message ${index + 1} of ${what}`;
    const message = readMessage(item, place);
    need(message.parent === null || ids.has(message.parent), `${place} does not follow its parent`);
    need(!ids.has(message.id), `${place} repeats an id`);
    ids.add(message.id);
    return message;
  });
  need(ids.has(conversation.current), `${what} has no valid "current"`);
  chooseBranch(conversation, conversation.current);
  return { ...conversation, settings: readSettings(source.settings) };
}

/** As many files as it takes for each to be small enough to import. */
export function writeExports(conversations, mostBytes = MAX_IMPORT_BYTES) {
  const write = (some) => {
    const text = JSON.stringify({ format: FORMAT, version: VERSION, conversations: some }, null, 1);
    return new Blob([text], { type: "application/json" });
  };
  const groups = [];
  let room = 0;
  for (const conversation of conversations) {
    const { size } = write([conversation]);
    if (size > room) groups.push([]);
    room = (size > room ? mostBytes : room) - size;
    groups.at(-1).push(conversation);
  }
  return groups.map(write);
}

/** All of a file's conversations, or an error that says what is wrong with it. */
export function readExport(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON, or it has been cut short");
  }
  need(file?.format === FORMAT, "it is not an export of ingle's conversations");
  need(Number.isInteger(file.version), 'it has no valid "version"');
  need(isReadable(file.version), `it has format version ${file.version}, and this page reads up to version ${VERSION}`);
  need(Array.isArray(file.conversations), 'it has no "conversations"');
  return file.conversations.map((item, index) => readConversation(item, `conversation ${index + 1}`));
}
