// The WebAssembly module at work: its memory, what it imports, and calls that may have to wait.

import { IngleError } from "./errors.js";
import { Wasi } from "./wasi.js";
import { gpuImports } from "./webgpu.js";

const GIB = 2 ** 30;
const ESCAPE = Symbol("escape");
const [UNWINDING, REWINDING] = [1, 2];

/** Addresses arrive as signed numbers. A view is good only until the memory next grows. */
class Memory {
  source = null;
  #view = new DataView(new ArrayBuffer(0));

  get #data() {
    if (!this.#view.buffer.byteLength) this.#view = new DataView(this.source.buffer);
    return this.#view;
  }

  bytes(address, size) {
    return new Uint8Array(this.#data.buffer, address >>> 0, size);
  }

  word(address) {
    return this.#data.getUint32(address >>> 0, true);
  }

  setWord(address, value) {
    this.#data.setUint32(address >>> 0, value, true);
  }

  /** Of 64 bits. */
  setInteger(address, value) {
    this.#data.setBigUint64(address >>> 0, BigInt(Math.floor(value)), true);
  }

  /** Without a size, it ends at a NUL. */
  text(address, size = this.bytes(address).indexOf(0)) {
    return new TextDecoder().decode(this.bytes(address, size).slice());
  }

  /** Cuts it to fit, with its NUL. */
  setText(address, size, text) {
    new TextEncoder().encodeInto(text, this.bytes(address, size).fill(0).subarray(0, -1));
  }
}

async function compile(url) {
  const reply = await fetch(url).catch(() => null);
  if (!reply?.ok) throw new IngleError("not_found", `cannot fetch ${url}; \`make web\` builds it`);
  return WebAssembly.compile(await reply.arrayBuffer()).catch((cause) => {
    throw new IngleError("unsupported", `this browser cannot compile ingle, which needs WebAssembly with SIMD: ${cause.message}`);
  });
}

export class Instance {
  memory = new Memory();
  wasi = new Wasi(this.memory);
  /** Told how many of the self-test's stages are done. */
  onTest = () => {};
  #awaited = null;
  #failure = null;

  /** No browser tells how much memory is free, and only some tell roughly how much there is. */
  static async open(url, { memoryBytes = 0.75 * GIB * (navigator.deviceMemory ?? 8) } = {}) {
    const self = new Instance();
    const host = {
      memoryBytes: () => Math.min(memoryBytes, 4 * GIB),
      seconds: () => performance.now() / 1000,
      zoneSeconds: () => -60 * new Date().getTimezoneOffset(),
      testing: (done, total) => self.onTest(done, total),
      attempt: (...values) => self.#attempt(...values),
      escape: () => {
        throw ESCAPE;
      },
    };
    const gpu = { ...gpuImports(self.memory, memoryBytes, (work) => (self.#awaited = work)), wait: () => self.#wait() };
    const imports = { host, gpu, wasi_snapshot_preview1: self.wasi.imports() };
    self.exports = (await WebAssembly.instantiate(await compile(url), imports)).exports;
    self.memory.source = self.exports.memory;
    self.exports._initialize();
    return self;
  }

  #attempt(work, ...values) {
    try {
      this.exports.__indirect_function_table.get(work)(...values);
      return true;
    } catch (thrown) {
      if (thrown === ESCAPE) return false;
      throw thrown;
    }
  }

  /** Called twice for each wait: to leave the module, and when its stack has been rebuilt. */
  #wait() {
    const { exports } = this;
    if (exports.asyncify_get_state() === REWINDING) return exports.asyncify_stop_rewind();
    this.savedStack = exports.web_stack_room();
    exports.asyncify_start_unwind(this.savedStack);
  }

  async #run(message) {
    const { exports, memory } = this;
    const bytes = new TextEncoder().encode(JSON.stringify(message));
    const input = exports.web_allocate(bytes.length);
    if (!input) return null;
    memory.bytes(input, bytes.length).set(bytes);
    let output = exports.web_call(input);
    while (exports.asyncify_get_state() === UNWINDING) {
      exports.asyncify_stop_unwind();
      await this.#awaited;
      exports.asyncify_start_rewind(this.savedStack);
      output = exports.web_call(input);
    }
    return output ? JSON.parse(memory.text(output)) : null;
  }

  /** One of the calls of web/wasm/exports.c. One at a time. None follows a trap. */
  async call(call, fields) {
    if (this.#failure) throw this.#failure;
    const output = await this.#run({ ...fields, call }).catch((cause) => {
      const message = `the engine has stopped, and the model must be loaded again: ${cause.message} ${this.wasi.printed}`;
      throw (this.#failure = new IngleError(cause instanceof IngleError ? cause.code : "device", message.trim()));
    });
    if (!output) throw new IngleError("memory", "out of memory");
    if (output.error) throw libraryError(output.error);
    return output;
  }
}

export function libraryError({ status, message }) {
  return new IngleError(status.replace("INGLE_ERROR_", "").toLowerCase(), message);
}
