// The worker that holds one model. It takes {id, call, ...}, where the call is "load", "chat",
// "generate" or "cancel", and answers with any number of {id, events}, and then {id, done} or
// {id, error}. Calls are served in turn.

import { IngleError, formatBytes } from "./errors.js";
import { HubModel } from "./hub.js";
import { Instance, libraryError } from "./instance.js";
import { FOLDER } from "./wasi.js";

const DEFAULT_CONTEXT = 4096;
const PROGRESS_EVERY_MS = 250;

let instance = null;
let modelName = "the model";
let queue = Promise.resolve();
/** Of the calls that have not ended: {cancel}, by id. */
const calls = new Map();

/** The library's messages name its folder, and the flags of the command line. */
function reword(message) {
  return message
    .replaceAll(new RegExp(`(?<![\\w.-])${FOLDER}\\b`, "g"), () => modelName)
    .replaceAll(/--max-model-len|max_model_len/g, "context")
    .replaceAll("--quantize 4", 'quantize: "4"');
}

/** Lets messages in. A timer would be slowed down in a hidden tab. */
const channel = new MessageChannel();
function breathe() {
  return new Promise((resolve) => {
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(null);
  });
}

function throttled(send) {
  let last = { time: -Infinity };
  return (progress) => {
    const isMidway = progress.file === last.file && progress.done < progress.total;
    if (isMidway && performance.now() - last.time < PROGRESS_EVERY_MS) return;
    last = { file: progress.file, time: performance.now() };
    send([progress]);
  };
}

/** Returns the context window to load with. */
async function checkFit(options) {
  const { context, weightBytes, deviceBytes, deviceNote } = await instance.call("inspect", options);
  if (context) return options.context ?? Math.min(context, DEFAULT_CONTEXT);
  const remedy = options.context && weightBytes < 0.8 * deviceBytes ? "lower the context" : "choose a smaller or more quantized model";
  throw new IngleError(
    "memory",
    `${modelName} is too large for this browser: its weights take ${formatBytes(weightBytes)}, and they must fit ` +
      `in ${formatBytes(deviceBytes)} together with its cache; ${remedy}${deviceNote ? ` (on the GPU, ${deviceNote})` : ""}`,
  );
}

function reportReads(wasi, onProgress) {
  const isWeights = (name) => /\.(safetensors|gguf)$/i.test(name);
  const total = [...wasi.files].reduce((sum, [name, blob]) => sum + (isWeights(name) ? blob.size : 0), 0);
  let done = 0;
  wasi.onRead = (name, bytes) => {
    if (isWeights(name) && (done += bytes) < total) onProgress({ stage: "load", done, total });
  };
  onProgress({ stage: "load", done, total });
  return total;
}

async function load({ name, files, options }, send) {
  modelName = name;
  const onProgress = throttled(send);
  const hub = files ? null : new HubModel(name, options, onProgress);
  instance = await Instance.open(new URL("ingle.wasm", import.meta.url), options);
  instance.onTest = (done, total) => send([{ stage: "test", done, total }]);
  const { wasi } = instance;
  wasi.files = files ?? new Map();
  const preview = await hub?.addText(wasi.files, instance);
  const { device, quantize, speculate } = options;
  const settings = { device, quantize, speculate, context: options.context };
  if (preview) await checkFit({ ...settings, path: preview });
  settings.path = hub ? await hub.addWeights(wasi.files) : FOLDER;
  const context = await checkFit(settings);
  const total = reportReads(wasi, onProgress);
  const info = await instance.call("load", { ...settings, context });
  wasi.onRead = () => {};
  wasi.reader.forget();
  onProgress({ stage: "load", done: total, total });
  return { ...info, name, deviceNote: reword(info.deviceNote) };
}

async function answer({ id, call, options }, send) {
  await instance.call(call, options);
  try {
    for (;;) {
      await breathe();
      const { events } = await instance.call("step", calls.get(id));
      const last = events.at(-1);
      if (last?.error) throw libraryError(last.error);
      if (last) send(events);
      if (last?.type === "finish") return;
    }
  } finally {
    await instance.call("release");
  }
}

async function serve(message) {
  const { id, call } = message;
  try {
    const done = await (call === "load" ? load : answer)(message, (events) => postMessage({ id, events }));
    postMessage({ id, done });
  } catch (error) {
    postMessage({ id, error: { code: error instanceof IngleError ? error.code : "io", message: reword(error.message) } });
  }
  calls.delete(id);
}

onmessage = ({ data: message }) => {
  if (message.call !== "cancel") {
    calls.set(message.id, { cancel: false });
    queue = queue.then(() => serve(message));
  } else if (calls.has(message.id)) {
    calls.get(message.id).cancel = true;
  }
};
