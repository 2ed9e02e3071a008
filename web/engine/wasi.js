// As much of WASI as the module uses: one read-only folder of Blobs, a clock and a console.
// Blobs can be read synchronously only in a worker.

import { IngleError } from "./errors.js";

export const FOLDER = "/model";

const [OK, BAD_DESCRIPTOR, IS_FOLDER, NO_ENTRY, NOT_IMPLEMENTED] = [0, 8, 31, 44, 52];
const [FOLDER_TYPE, FILE_TYPE] = [3, 4];
const ROOT = 3; // the descriptor of FOLDER

// Each read of a Blob costs a trip to the browser's own process, and weights are asked for a row
// at a time, from several places in turn. So a few windows are kept, and one that is read to its
// end gives way to a larger one.
const WINDOWS = 16;
const LEAST_WINDOW_BYTES = 1 << 15;
const MOST_WINDOW_BYTES = 1 << 22;

class Reader {
  #windows = []; // the latest first

  /** `onRead` hears the name and the size of whatever is fetched. */
  constructor(onRead) {
    this.onRead = onRead;
  }

  #fetch({ name, blob }, start, size) {
    try {
      const bytes = new Uint8Array(new FileReaderSync().readAsArrayBuffer(blob.slice(start, start + size)));
      if (bytes.length !== Math.min(size, blob.size - start)) throw new Error("it has become shorter");
      this.onRead(name, bytes.length);
      return { blob, start, bytes };
    } catch (cause) {
      throw new IngleError("io", `cannot read ${name}, which may have been changed or removed: ${cause.message}`);
    }
  }

  #window(file, at) {
    const windows = this.#windows;
    const holds = (offset) => (each) =>
      each.blob === file.blob && each.start <= offset && offset < each.start + each.bytes.length;
    const index = windows.findIndex(holds(at));
    if (index > 0) windows.unshift(...windows.splice(index, 1));
    if (index >= 0) return windows[0];
    const [ended] = windows.splice(windows.findIndex(holds(at - 1)) >>> 0, 1);
    const size = Math.min(MOST_WINDOW_BYTES, Math.max(LEAST_WINDOW_BYTES, 4 * (ended?.bytes.length ?? 0)));
    windows.unshift(this.#fetch(file, at, size));
    windows.splice(WINDOWS);
    return windows[0];
  }

  /** Fills as much of `target` as the file allows, and returns how much that is. */
  read(file, offset, target) {
    const size = Math.max(0, Math.min(target.length, file.blob.size - offset));
    for (let done = 0; done < size; ) {
      const { start, bytes } = this.#window(file, offset + done);
      const from = offset + done - start;
      const piece = bytes.subarray(from, from + size - done);
      target.set(piece, done);
      done += piece.length;
    }
    return size;
  }

  forget() {
    this.#windows = [];
  }
}

export class Wasi {
  /** Paths below FOLDER, with their Blobs. */
  files = new Map();
  /** The end of what the module has printed, which it does only as it dies. */
  printed = "";
  onRead = () => {};
  reader = new Reader((name, bytes) => this.onRead(name, bytes));
  #open = new Map([[ROOT, { name: "" }]]);
  #lastDescriptor = ROOT;

  constructor(memory) {
    this.memory = memory;
  }

  /** What is directly inside a folder. */
  #children(name) {
    const prefix = name ? `${name}/` : "";
    const below = [...this.files.keys()].filter((path) => path.startsWith(prefix));
    return [...new Set(below.map((path) => path.slice(prefix.length).split("/")[0]))];
  }

  /** A folder has no `blob`. */
  #find(address, size) {
    const parts = this.memory.text(address, size).split("/");
    const name = parts.filter((part) => part && part !== ".").join("/");
    if (this.files.has(name)) return { name, blob: this.files.get(name), position: 0 };
    return !name || this.#children(name).length ? { name } : null;
  }

  #describe(file, address) {
    if (!file) return NO_ENTRY;
    this.memory.bytes(address, 64).fill(0)[16] = file.blob ? FILE_TYPE : FOLDER_TYPE;
    this.memory.setInteger(address + 32, file.blob?.size ?? 0);
    return OK;
  }

  #pieces(address, count) {
    const { memory } = this;
    return Array.from({ length: count }, (_, i) => memory.bytes(memory.word(address + 8 * i), memory.word(address + 8 * i + 4)));
  }

  #read(descriptor, pieces, count, offset, result) {
    const file = this.#open.get(descriptor);
    if (!file?.blob) return file ? IS_FOLDER : BAD_DESCRIPTOR;
    let done = 0;
    for (const piece of this.#pieces(pieces, count))
      done += this.reader.read(file, (offset ?? file.position) + done, piece);
    if (offset === null) file.position += done;
    this.memory.setWord(result, done);
    return OK;
  }

  #list(descriptor, address, size, cookie, result) {
    const names = this.#children(this.#open.get(descriptor).name);
    const target = this.memory.bytes(address, size);
    let done = 0;
    for (let i = Number(cookie); i < names.length && done < size; i++) {
      const name = new TextEncoder().encode(names[i]);
      const entry = new Uint8Array(24 + name.length);
      new Uint32Array(entry.buffer, 0, 5).set([i + 1, 0, i + 1, 0, name.length]);
      entry.set(name, 24);
      target.set(entry.subarray(0, size - done), done);
      done = Math.min(size, done + entry.length);
    }
    this.memory.setWord(result, done);
    return OK;
  }

  imports() {
    const { memory } = this;
    const succeed = (work) => (...values) => (work(...values), OK);
    const calls = {
      fd_prestat_get: (descriptor, address) => {
        if (descriptor !== ROOT) return BAD_DESCRIPTOR;
        memory.setWord(address, 0);
        memory.setWord(address + 4, FOLDER.length);
        return OK;
      },
      fd_prestat_dir_name: succeed((_, address, size) => new TextEncoder().encodeInto(FOLDER, memory.bytes(address, size))),
      fd_fdstat_get: succeed((_, address) => memory.bytes(address, 24).fill(0).fill(0xff, 8)),
      path_filestat_get: (_, __, path, size, address) => this.#describe(this.#find(path, size), address),
      fd_filestat_get: (descriptor, address) => this.#describe(this.#open.get(descriptor), address),
      path_open: (_, __, path, size, ...rest) => {
        const file = this.#find(path, size);
        if (!file) return NO_ENTRY;
        this.#open.set(++this.#lastDescriptor, file);
        memory.setWord(rest.at(-1), this.#lastDescriptor);
        return OK;
      },
      fd_close: (descriptor) => (this.#open.delete(descriptor) ? OK : BAD_DESCRIPTOR),
      fd_read: (descriptor, pieces, count, result) => this.#read(descriptor, pieces, count, null, result),
      fd_pread: (descriptor, pieces, count, offset, result) => this.#read(descriptor, pieces, count, Number(offset), result),
      fd_readdir: (...values) => this.#list(...values),
      fd_write: succeed((_, address, count, result) => {
        const pieces = this.#pieces(address, count);
        this.printed = (this.printed + pieces.map((piece) => new TextDecoder().decode(piece)).join("")).slice(-2000);
        memory.setWord(result, pieces.reduce((sum, piece) => sum + piece.length, 0));
      }),
      clock_time_get: succeed((_, __, address) => memory.setInteger(address, Date.now() * 1e6)),
      random_get: succeed((address, size) => crypto.getRandomValues(memory.bytes(address, size))),
      environ_sizes_get: succeed((count, size) => [count, size].forEach((address) => memory.setWord(address, 0))),
      proc_exit: (status) => {
        throw new Error(`exit with status ${status}`);
      },
    };
    return new Proxy(calls, { get: (known, name) => known[name] ?? (() => NOT_IMPLEMENTED) });
  }
}
