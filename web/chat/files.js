// The user's files, read into attachments: {kind: "image", name, id, data} or {kind: "text", name, text}.

import { newId } from "./conversation.js";
import { h } from "./dom.js";
import { loadLibrary, startWorker } from "./libraries.js";

const MAX_FILE_BYTES = 100e6;
const MAX_TEXT = 4e6; // characters: a million tokens or so
const PDF_SECONDS = 120;
// An image that is larger is made smaller, since each turn sends it again.
const MAX_IMAGE_BYTES = 1.5e6;
const MAX_PIXELS = 2048 * 2048;

const MODELS_TAKE = { "image/png": /^\x89PNG/, "image/jpeg": /^\xff\xd8\xff/, "image/webp": /^RIFF[^]{4}WEBP/ };

/** UTF-8, or UTF-16 with its mark, as Windows may save it. */
export function decodeText(bytes, options) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes, options);
  } catch {
    throw new Error(`it is not valid ${encoding.toUpperCase()}`);
  }
}

export function textAttachment(name, text) {
  if (!text.trim()) throw new Error("it is empty");
  if (text.length > MAX_TEXT) throw new Error(`it is over the limit of ${MAX_TEXT / 1e6} million characters`);
  return { kind: "text", name, text: text.replace(/\r\n?/g, "\n") };
}

function dataAddress(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}

/** Upright, on white, and as a PNG if that is small enough. */
async function redrawn(bitmap, isPhoto) {
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.floor(side * scale)));
  const canvas = h("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  const encode = (type) => new Promise((resolve) => canvas.toBlob(resolve, type, 0.9));
  const exact = !isPhoto && (await encode("image/png"));
  return exact && exact.size <= MAX_IMAGE_BYTES ? exact : encode("image/jpeg");
}

/** `type` is set if the model can take the file as it is. */
async function readImage(file, type) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("it is damaged, or in a format that this browser cannot read; JPEG, PNG and WebP always work");
  });
  const isFit = type && file.size <= MAX_IMAGE_BYTES && bitmap.width * bitmap.height <= 2 * MAX_PIXELS;
  const blob = isFit ? file.slice(0, file.size, type) : await redrawn(bitmap, type === "image/jpeg");
  bitmap.close();
  return { kind: "image", name: file.name, id: newId(), data: await dataAddress(blob) };
}

async function pagesOf(pdf) {
  let text = "";
  for (let number = 1; number <= pdf.numPages && text.length <= MAX_TEXT; number++) {
    const { items } = await (await pdf.getPage(number)).getTextContent();
    text += `${items.map(({ str, hasEOL }) => (hasEOL ? `${str}\n` : str)).join("").trim()}\n\n`;
  }
  return text.trim();
}

/** Only its text is taken, in a worker. Nothing in it is drawn, run or fetched. */
async function readPdf(file) {
  const [pdfjs, data] = await Promise.all([loadLibrary("pdf"), file.arrayBuffer()]);
  const port = startWorker("lib/pdf.worker.js");
  const settings = { isEvalSupported: false, disableFontFace: true, useWorkerFetch: false, verbosity: 0 };
  const task = pdfjs.getDocument({ data: new Uint8Array(data), worker: new pdfjs.PDFWorker({ port, verbosity: 0 }), ...settings });
  let timer;
  const text = await new Promise((resolve, reject) => {
    timer = setTimeout(() => reject(new Error(`it takes over ${PDF_SECONDS} seconds to read`)), PDF_SECONDS * 1000);
    port.onerror = () => reject(new Error("the reader of PDF files did not start"));
    const explain = ({ name }) => (name === "PasswordException" ? "it needs a password" : "it is a damaged PDF");
    task.promise.then(pagesOf).then(resolve, (error) => reject(new Error(explain(error))));
  }).finally(() => {
    clearTimeout(timer);
    port.terminate();
  });
  if (!text) throw new Error("it has no text that can be read; if it is a scan, attach its pages as images");
  return textAttachment(file.name, text);
}

/** Goes by what is in the file, since names mislead. An error's message says what is wrong with "it". */
export async function readAttachment(file, model) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`it is over the limit of ${MAX_FILE_BYTES / 1e6} MB`);
  const start = await file.slice(0, 1024).arrayBuffer().catch(() => {
    throw new Error("it is a folder, or cannot be read");
  });
  const head = String.fromCharCode(...new Uint8Array(start));
  const type = Object.keys(MODELS_TAKE).find((name) => MODELS_TAKE[name].test(head));
  if (type || /^image\/(?!svg)/.test(file.type) || /^[^]{4}ftyp(hei|mif|avi)/.test(head)) {
    if (!model?.seesImages) throw new Error(model ? `${model.id} cannot see images` : "there is no model to see it");
    return readImage(file, type);
  }
  if (head.startsWith("%PDF-") || file.type === "application/pdf") return readPdf(file);
  if (head.includes("\0") && !/^(\xff\xfe|\xfe\xff)/.test(head)) throw new Error("it is not text, a PDF or an image");
  return textAttachment(file.name, decodeText(new Uint8Array(await file.arrayBuffer())));
}
