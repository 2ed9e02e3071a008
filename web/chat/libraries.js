// The large libraries, which cmake/page.cmake puts in lib/. Each is fetched when it is first needed.

import { h } from "./dom.js";

const loaded = new Map();
const loading = new Map();
let workerPolicy;

function libraryAddress(file) {
  return new URL(`lib/${file}`, import.meta.url).href;
}

export function startWorker(file, options) {
  const createScriptURL = (name) => new URL(name, import.meta.url).href;
  workerPolicy ??= window.trustedTypes?.createPolicy("workers", { createScriptURL }) ?? { createScriptURL };
  return new Worker(workerPolicy.createScriptURL(file), options);
}

function loadStyles(file) {
  return new Promise((onload, onerror) =>
    document.head.append(h("link", { rel: "stylesheet", href: libraryAddress(file), onload, onerror })),
  );
}

/** `name` is "katex" or "pdf". */
export function loadLibrary(name) {
  if (!loading.has(name)) {
    const parts = [import(libraryAddress(`${name}.js`)), name === "katex" && loadStyles("katex.css")];
    loading.set(name, Promise.all(parts).then(([module]) => loaded.set(name, module.default).get(name)));
  }
  return loading.get(name);
}

/** The library if it is here. If not, `onReady` is called once it is. */
export function libraryNow(name, onReady) {
  if (!loaded.has(name)) loadLibrary(name).then(onReady, () => {});
  return loaded.get(name);
}
