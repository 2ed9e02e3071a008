// Conversations to and from a file.

import { MAX_IMPORT_BYTES, readExport, writeExport } from "./conversation.js";
import { counted, h } from "./dom.js";

export function exportConversations(app) {
  const conversations = [...app.store.conversations.values()];
  if (conversations.length === 0) return app.notices.toast("There are no conversations to export.");
  const href = URL.createObjectURL(new Blob([writeExport(conversations)], { type: "application/json" }));
  h("a", { href, download: `ingle-conversations-${new Date().toLocaleDateString("sv")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** UTF-8, or UTF-16 with its mark, as Windows may save it again. */
function decode(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    // As a stream, a file that is cut within a character is left for the JSON reader to refuse.
    return new TextDecoder(encoding, { fatal: true }).decode(bytes, { stream: true });
  } catch {
    throw new Error(`it is not valid ${encoding.toUpperCase()}`);
  }
}

/** The whole file is checked before any of it is taken. */
export async function importConversations(app, file) {
  let conversations;
  try {
    if (file.size > MAX_IMPORT_BYTES) throw new Error(`it is over the limit of ${MAX_IMPORT_BYTES / 1e6} MB`);
    conversations = readExport(decode(new Uint8Array(await file.arrayBuffer())));
  } catch (error) {
    return app.notices.toast(`Nothing was imported from ${file.name}: ${error.message}.`);
  }
  await Promise.all(conversations.map((conversation) => app.store.add(conversation)));
  app.render();
  app.notices.toast(`Imported ${counted(new Set(conversations.map(({ id }) => id)).size, "conversation")}.`);
}
