// The chat interface over a model that runs in this page.

import { mountChat } from "./chat/app.js";
import { LoadPanel } from "./panel.js";

const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());

let panel = null;

const transport = {
  get tagline() {
    const info = panel?.model?.info;
    if (!info) return "It runs in this browser, and what you write never leaves it.";
    return `Running here, on \`${info.device}\`.${info.deviceNote ? ` The GPU is not used: ${info.deviceNote}.` : ""}`;
  },

  loadPanel(onLoaded) {
    panel = new LoadPanel(onLoaded);
    return panel.element;
  },

  async listModels() {
    const info = panel.model?.info;
    return info ? [{ id: info.name, loaded: true, context: info.context, canThink: info.canThink }] : [];
  },

  async *chat({ messages, sampling, thinking }, signal) {
    if (!panel.model) throw new Error("No model is loaded.");
    const options = Object.fromEntries(Object.entries(sampling).map(([name, value]) => [camelCase(name), value]));
    try {
      for await (const event of panel.model.chat(messages, { ...options, thinking, signal })) {
        if (event.text) yield { [event.type]: event.text };
        if (event.type !== "finish") continue;
        const { reason, promptTokens, generatedTokens: tokens, decodeSeconds } = event;
        const finish = reason === "length" ? "length" : "stop";
        yield { finish, promptTokens, tokens, tokensPerSecond: (tokens - 1) / decodeSeconds };
      }
    } catch (error) {
      throw Object.assign(new Error(error.message), { isTooLong: error.code === "context" });
    }
  },
};

mountChat(document.body, transport, { name: "ingle-demo" });
