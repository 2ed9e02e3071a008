// The transport that speaks to `ingle serve`. app.js says what a transport is.

const KEY_NAME = "ingle.key";
const RIVALS = 5; // of each token, when probabilities are shown

function savedKey() {
  try {
    return sessionStorage.getItem(KEY_NAME) ?? localStorage.getItem(KEY_NAME) ?? "";
  } catch {
    return "";
  }
}

/** Without `remember`, it goes where the last one was. */
function saveKey(key, remember) {
  try {
    remember ??= localStorage.getItem(KEY_NAME) !== null;
    sessionStorage.removeItem(KEY_NAME);
    localStorage.removeItem(KEY_NAME);
    if (key) (remember ? localStorage : sessionStorage).setItem(KEY_NAME, key);
  } catch {
    // It lasts until the page is closed.
  }
}

/** A header takes bytes, and a key need not be ASCII. */
function asBytes(text) {
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");
}

/** Ollama's routes give an error as a string. */
async function refusal(reply) {
  const { error } = (await reply.json().catch(() => null)) ?? {};
  const message = error?.message ?? error ?? `The server answered with status ${reply.status}.`;
  const isTooLong = reply.status === 413 || error?.code === "context_length_exceeded";
  return Object.assign(new Error(message), { needsKey: reply.status === 401, isTooLong });
}

/** The lines of a stream. Its reader must find an end mark among them. */
async function* linesOf(body, signal, what) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Error(`The connection broke before ${what} had ended.`);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

/** A token may be a part of a character, which `decoder` then gives to the token that ends it. */
function readLogprob({ token, logprob, bytes, top_logprobs: rivals }, decoder) {
  const text = decoder.decode(Uint8Array.from(bytes), { stream: true });
  const top = rivals.map((rival) => ({ token: rival.token, logprob: rival.logprob }));
  return text === token ? { token, logprob, top } : { token, text, logprob, top };
}

function chatBody({ model, messages, thinking, continues }) {
  const ending = continues && { continue_final_message: true, add_generation_prompt: false };
  return { model, messages, enable_thinking: thinking, ...ending };
}

/** What an admin may do. `adopt` takes the page's own key, when that is rotated. */
function adminRoutes(ask, adopt) {
  const json = async (...request) => (await ask(...request)).json();
  const keyPath = (id) => `admin/keys/${encodeURIComponent(id)}`;
  return {
    rights: () => json("whoami"),
    suggestions: () => json("api/suggestions"),
    async models() {
      const [all, loaded] = await Promise.all([json("api/tags"), json("api/ps")]);
      return all.models.map((model) => ({ ...model, memory: loaded.models.find(({ id }) => id === model.id)?.size }));
    },
    async *download(model, signal) {
      const { body } = await ask("api/pull", { body: { model }, signal });
      for await (const line of linesOf(body, signal, "the download")) {
        const step = line.trim() ? JSON.parse(line) : null;
        if (step?.error) throw new Error(step.error);
        if (step?.status === "success") return;
        if (step) yield step;
      }
    },
    load: (model) => json("api/generate", { body: { model, stream: false } }),
    unload: (model) => json("api/generate", { body: { model, stream: false, keep_alive: 0 } }),
    remove: (model) => ask("api/delete", { method: "DELETE", body: { model } }),
    keys: async () => (await json("admin/keys")).data,
    usage: (days) => json(`admin/usage?days=${days}`),
    createKey: (body) => json("admin/keys", { body }),
    changeKey: (id, body) => json(keyPath(id), { method: "PATCH", body }),
    revokeKey: (id) => json(keyPath(id), { method: "DELETE" }),
    async rotateKey(id, isOwn) {
      const rotated = await json(`${keyPath(id)}/rotate`, { body: {} });
      if (isOwn) adopt(rotated.key);
      return rotated;
    },
  };
}

/** Prometheus's text format, summed over each name's labels. */
function sumMetrics(text) {
  const sums = new Map();
  for (const [, name, value] of text.matchAll(/^([\w:]+)(?:\{[^\n]*\})? (\S+)$/gm))
    sums.set(name, (sums.get(name) ?? 0) + Number(value));
  return (name) => sums.get(name) ?? 0;
}

export function serverTransport(base) {
  let key = savedKey();

  async function ask(path, { body, signal, method = body ? "POST" : "GET", withKey = key } = {}) {
    const headers = {};
    if (withKey) headers.Authorization = `Bearer ${asBytes(withKey)}`;
    const isForm = body instanceof FormData;
    if (body && !isForm) headers["Content-Type"] = "application/json";
    const request = { method, headers, signal, cache: "no-store" };
    const reply = await fetch(new URL(path, base), { ...request, body: isForm ? body : JSON.stringify(body) }).catch(() => {
      signal?.throwIfAborted();
      throw new Error("The server cannot be reached. Is `ingle serve` still running?");
    });
    if (!reply.ok) throw await refusal(reply);
    return reply;
  }

  return {
    noModels: "Download one with `ingle pull`, or offer a folder with `ingle link`.",

    canContinue: true,
    givesLogprobs: true,
    admin: adminRoutes(ask, (fresh) => saveKey((key = fresh))),

    hasKey: () => Boolean(key),

    async setKey(text, remember) {
      if (text) await ask("v1/models", { withKey: text });
      key = text;
      saveKey(key, remember);
    },

    async listModels() {
      const { data } = await (await ask("v1/models")).json();
      return data.map((model) => ({
        id: model.id,
        loaded: (model.status ?? "loaded") === "loaded",
        purpose: model.purpose,
        context: model.context_length,
        seesImages: model.sees_images,
        canThink: model.can_think,
        sampling: model.sampling,
      }));
    },

    async transcribe(model, wav) {
      const body = new FormData();
      body.set("model", model);
      body.set("file", wav, "speech.wav");
      return (await (await ask("v1/audio/transcriptions", { body })).json()).text;
    },

    async samplingOf(model) {
      return (await (await ask("api/show", { body: { model } })).json()).sampling;
    },

    async count(request, signal) {
      return (await (await ask("tokenize", { body: { ...chatBody(request), return_tokens: false }, signal })).json()).count;
    },

    async *chat(request, signal) {
      const scores = request.probabilities && { logprobs: true, top_logprobs: RIVALS };
      const body = { ...chatBody(request), ...request.sampling, ...scores, stream: true };
      const reply = await ask("v1/chat/completions", { body, signal });
      const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
      yield {};
      for await (const line of linesOf(reply.body, signal, "the answer")) {
        if (line.startsWith("data: [DONE]")) return;
        if (!line.startsWith("data: ")) continue;
        const { error, choices, timings } = JSON.parse(line.slice("data: ".length));
        if (error) throw new Error(error.message);
        const { delta, logprobs, finish_reason: finish } = choices[0];
        if (logprobs) yield { logprobs: logprobs.content.map((each) => readLogprob(each, decoder)) };
        if (delta.reasoning_content) yield { reasoning: delta.reasoning_content };
        if (delta.content) yield { text: delta.content };
        if (!finish) continue;
        const promptTokens = timings.cache_n + timings.prompt_n;
        yield { finish, promptTokens, tokens: timings.predicted_n, tokensPerSecond: timings.predicted_per_second };
      }
    },

    async status() {
      const sum = sumMetrics(await (await ask("metrics")).text());
      const pages = sum("ingle_cache_pages") || 1;
      return {
        generatedTokens: sum("ingle_generated_tokens_total"),
        promptTokens: sum("ingle_prompt_tokens_total") - sum("ingle_cached_tokens_total"),
        running: sum("vllm:num_requests_running"),
        waiting: sum("vllm:num_requests_waiting"),
        cacheUsed: sum("ingle_cache_pages_used") / pages,
        cacheKept: sum("ingle_cache_pages_cached") / pages,
      };
    },
  };
}
