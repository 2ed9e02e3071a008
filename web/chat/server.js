// The transport that speaks to `ingle serve`. app.js says what a transport is.

const KEY_NAME = "ingle.key";

function savedKey() {
  try {
    return sessionStorage.getItem(KEY_NAME) ?? localStorage.getItem(KEY_NAME) ?? "";
  } catch {
    return "";
  }
}

function saveKey(key, remember) {
  try {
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

async function refusal(reply) {
  const body = await reply.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
  return Object.assign(error, { needsKey: reply.status === 401 });
}

/** The JSON of each event of a stream, which must reach its end mark. */
async function* events(body, signal) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Error("The connection broke before the answer had ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: [DONE]")) return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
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

  async function ask(path, { body, signal, withKey = key } = {}) {
    const headers = {};
    if (withKey) headers.Authorization = `Bearer ${asBytes(withKey)}`;
    if (body) headers["Content-Type"] = "application/json";
    const request = { method: body ? "POST" : "GET", headers, signal, cache: "no-store" };
    const reply = await fetch(new URL(path, base), { ...request, body: JSON.stringify(body) }).catch(() => {
      signal?.throwIfAborted();
      throw new Error("The server cannot be reached. Is `ingle serve` still running?");
    });
    if (!reply.ok) throw await refusal(reply);
    return reply;
  }

  return {
    noModels: "Download one with `ingle pull`, or offer a folder with `ingle link`.",

    hasKey: () => Boolean(key),

    async setKey(text, remember) {
      if (text) await ask("v1/models", { withKey: text });
      key = text;
      saveKey(key, remember);
    },

    async listModels() {
      const { data } = await (await ask("v1/models")).json();
      return data.map(({ id, status }) => ({ id, loaded: (status ?? "loaded") === "loaded" }));
    },

    async *chat({ model, messages, sampling, thinking }, signal) {
      const body = { model, messages, ...sampling, enable_thinking: thinking, stream: true };
      const reply = await ask("v1/chat/completions", { body, signal });
      yield {};
      for await (const { error, choices, timings } of events(reply.body, signal)) {
        if (error) throw new Error(error.message);
        const { delta, finish_reason: finish } = choices[0];
        if (delta.reasoning_content) yield { reasoning: delta.reasoning_content };
        if (delta.content) yield { text: delta.content };
        if (finish) yield { finish, tokens: timings.predicted_n, tokensPerSecond: timings.predicted_per_second };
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
