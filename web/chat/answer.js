// One answer, from the request to its last token.

import { promptFor } from "./conversation.js";

/**
 * Streams into `message`, and calls `onProgress` at each piece. The message ends with `finish` set,
 * whatever happens. Returns the error that ended it, if one did.
 */
export async function streamAnswer(transport, conversation, message, signal, onProgress) {
  const { sampling, thinking } = conversation.settings;
  const messages = promptFor(conversation, message.parent);
  const started = performance.now();
  const seconds = () => (performance.now() - started) / 1000;
  let pieces = 0;

  function take({ text = "", reasoning = "" }) {
    message.firstTokenSeconds ??= seconds();
    const decoding = seconds() - message.firstTokenSeconds;
    message.content += text;
    if (reasoning) {
      message.reasoning = (message.reasoning ?? "") + reasoning;
      message.thinkingSeconds = decoding;
    }
    // A piece is nearly always a token. The transport's own count replaces this at the end.
    if (++pieces > 1 && decoding > 0.2) message.tokensPerSecond = (pieces - 1) / decoding;
  }

  let finish = "stop";
  try {
    for await (const event of transport.chat({ model: message.model, messages, sampling, thinking }, signal)) {
      signal.throwIfAborted();
      if (event.text || event.reasoning) take(event);
      finish = event.finish ?? finish;
      for (const name of ["tokens", "tokensPerSecond"])
        if (Number.isFinite(event[name]) && event[name] >= 0) message[name] = event[name];
      onProgress();
    }
    signal.throwIfAborted();
    message.finish = finish;
  } catch (error) {
    message.finish = signal.aborted ? "stopped" : "error";
    if (signal.aborted) return;
    message.error = String(error?.message ?? error);
    return error;
  }
}
