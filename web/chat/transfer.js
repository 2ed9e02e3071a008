// Conversations to and from a file.

import { MAX_IMPORT_BYTES, readExport, writeExports } from "./conversation.js";
import { counted, h } from "./dom.js";
import { decodeText } from "./files.js";

export async function exportConversations(app) {
  const conversations = await Promise.all([...app.store.conversations.values()].map((each) => app.store.images.fill(each)));
  if (conversations.length === 0) return app.notices.toast("There are no conversations to export.");
  let files;
  try {
    files = writeExports(conversations);
  } catch {
    return app.notices.toast("Nothing was exported: a conversation is too large for the browser to write.");
  }
  if (files.length > 1) app.notices.toast(`The export is in ${files.length} files. Keep them all.`);
  for (const [i, file] of files.entries()) {
    const href = URL.createObjectURL(file);
    const part = files.length > 1 ? `-${i + 1}` : "";
    h("a", { href, download: `ingle-conversations-${new Date().toLocaleDateString("sv")}${part}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }
}

/** The whole file is checked before any of it is taken. */
export async function importConversations(app, file) {
  let conversations;
  try {
    if (file.size > MAX_IMPORT_BYTES) throw new Error(`it is over the limit of ${MAX_IMPORT_BYTES / 1e6} MB`);
    // As a stream, a file that is cut within a character is left for the JSON reader to refuse.
    conversations = readExport(decodeText(new Uint8Array(await file.arrayBuffer()), { stream: true }));
  } catch (error) {
    return app.notices.toast(`Nothing was imported from ${file.name}: ${error.message}.`);
  }
  await Promise.all(conversations.map((conversation) => app.store.add(conversation)));
  app.render();
  app.notices.toast(`Imported ${counted(new Set(conversations.map(({ id }) => id)).size, "conversation")}.`);
}
