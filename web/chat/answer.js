// One answer, from the request to its last token.

async function* fittedEvents(transport, prompt, message, signal) {
  await prompt.fit(signal);
  for (;;) {
    const { firstSeen } = prompt;
    try {
      for await (const event of transport.chat(await prompt.request(), signal)) {
        if (firstSeen) message.firstSeen = firstSeen;
        else delete message.firstSeen;
        yield event;
      }
      return;
    } catch (error) {
      if (!error?.isTooLong || !prompt.halve()) throw error;
    }
  }
}

/**
 * Streams into `message`, after any text that it has, and calls `onProgress` at each piece. The
 * message ends with `finish` set, whatever happens. Returns the error that ended it, if one did.
 */
export async function streamAnswer(transport, prompt, message, signal, onProgress) {
  const started = performance.now();
  const seconds = () => (performance.now() - started) / 1000;
  const { tokens: tokensBefore = 0, thinkingSeconds: thoughtBefore = 0, content, reasoning, logprobs } = message;
  // Probabilities for only a part of the text would stand in for all of it.
  const keepsLogprobs = prompt.settings.probabilities && (logprobs || !(content || reasoning));
  if (!keepsLogprobs) delete message.logprobs;
  let firstToken = null;
  let pieces = 0;

  function take({ text = "", reasoning = "" }) {
    message.firstTokenSeconds = firstToken ??= seconds();
    const decoding = seconds() - firstToken;
    message.content += text;
    if (reasoning) {
      message.reasoning = (message.reasoning ?? "") + reasoning;
      message.thinkingSeconds = thoughtBefore + decoding;
    }
    // A piece is nearly always a token. The transport's own count replaces this at the end.
    if (++pieces > 1 && decoding > 0.2) message.tokensPerSecond = (pieces - 1) / decoding;
  }

  const isCount = (value) => Number.isFinite(value) && value >= 0;
  let finish = "stop";
  try {
    for await (const event of fittedEvents(transport, prompt, message, signal)) {
      signal.throwIfAborted();
      if (event.text || event.reasoning) take(event);
      if (event.logprobs && keepsLogprobs) (message.logprobs ??= []).push(...event.logprobs);
      finish = event.finish ?? finish;
      if (isCount(event.tokensPerSecond)) message.tokensPerSecond = event.tokensPerSecond;
      if (isCount(event.tokens)) message.tokens = tokensBefore + event.tokens;
      if (isCount(event.promptTokens + event.tokens) && prompt.model.context)
        Object.assign(message, { contextTokens: event.promptTokens + event.tokens, context: prompt.model.context });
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
