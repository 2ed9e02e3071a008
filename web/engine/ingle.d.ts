/** Loads a model in a worker of its own: "owner/name" from a hub, with any ":Q4_K_M" and "@revision";
 * a GGUF by its URL; the files of a checkpoint's folder or of a GGUF's parts; or one GGUF file. */
export function load(source: string | ModelFiles | Blob, options?: LoadOptions): Promise<Model>;

/** As an `<input type="file">` gives them, or by their paths. They are read as they are needed, and
 * must not change while the model is open. */
export type ModelFiles = Iterable<File> | Iterable<[string, Blob]> | Record<string, Blob>;

export interface LoadOptions {
  /** "auto", the default, takes the GPU unless it is absent, is software, fails a comparison with
   * the CPU or cannot hold the model. */
  device?: "auto" | "cpu" | "webgpu" | `${"cpu" | "webgpu"}:${string}` | "reference";
  /** Rounds float weights as they are loaded: "4", "8", "4:32", "mxfp4" and so on. */
  quantize?: string;
  /** Tokens of prompt and answer together. By default 4,096, or as many as the model or memory allow. */
  context?: number;
  /** What the model may take. By default three quarters of the memory that the browser reports. */
  memoryBytes?: number;
  /** False decodes one token a step, and checks no draft tokens. */
  speculate?: boolean;
  /** The hub. By default https://huggingface.co. */
  endpoint?: string;
  /** For a private or gated model. It is not stored. */
  token?: string;
  /** False neither reads nor fills the browser's cache. */
  cache?: boolean;
  /** Asks the hub for the latest revision even if the model is cached. */
  refresh?: boolean;
  onProgress?: (progress: Progress) => void;
  /** Makes `load` fail with the code "cancelled". Files that are whole stay cached. */
  signal?: AbortSignal;
}

/** In bytes: of one file while downloading, and then of all the weights. A GPU's self-test counts its steps. */
export type Progress =
  | { stage: "download"; file: string; done: number; total: number }
  | { stage: "test" | "load"; done: number; total: number };

export interface Model {
  readonly info: Readonly<ModelInfo>;
  /** Requests run one at a time, in the order in which they are first read. */
  chat(messages: Message[], options?: RequestOptions): AsyncGenerator<ModelEvent, void>;
  /** Continues a text, with no template. */
  generate(prompt: string, options?: RequestOptions): AsyncGenerator<ModelEvent, void>;
  /** Frees all its memory. Requests under way fail with the code "cancelled". */
  close(): void;
}

export interface ModelInfo {
  /** The id, or the name of the folder or the file. */
  name: string;
  family: string;
  /** Of the weights, such as "4-bit affine, groups of 64". */
  format: string;
  /** Such as "cpu (simd128, 1 thread)". */
  device: string;
  /** Why "auto" passed over a GPU; or empty. */
  deviceNote: string;
  context: number;
  parameters: number;
  weightBytes: number;
  /** What the device is taken to have. */
  deviceBytes: number;
  /** The size of the WebAssembly memory after loading. */
  moduleBytes: number;
  hasChatTemplate: boolean;
  canThink: boolean;
}

export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  content: string;
}

/** Sampling that is left out follows the model's generation_config.json or GGUF; if that
 * sets none, it is temperature 0.6 and topP 0.9. */
export interface RequestOptions {
  maxTokens?: number;
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repetitionPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** -1 is random. */
  seed?: number;
  stop?: string[];
  ignoreEos?: boolean;
  /** For `chat`: turns reasoning on or off. */
  thinking?: boolean;
  /** The answer is JSON that this schema accepts. */
  jsonSchema?: object;
  /** Ends the answer after the current step, with the reason "cancelled". Leaving the loop over its
   * events stops it too. */
  signal?: AbortSignal;
}

/** A token comes before any text that it releases. The finish comes last. */
export type ModelEvent =
  | { type: "token"; token: number }
  | { type: "text" | "reasoning"; text: string }
  | {
      type: "finish";
      reason: "end" | "stop" | "length" | "cancelled";
      promptTokens: number;
      /** Of promptTokens, those that earlier requests had computed. */
      cachedTokens: number;
      generatedTokens: number;
      firstTokenSeconds: number;
      /** From the first token to the last. */
      decodeSeconds: number;
    };

export class IngleError extends Error {
  code:
    | "argument"
    | "memory"
    | "io"
    | "not_found"
    | "format"
    | "unsupported"
    | "limit"
    | "network"
    | "template"
    | "context"
    | "cancelled"
    | "device";
}

export function cachedModels(): Promise<{ id: string; endpoint: string; bytes: number; complete: boolean }[]>;
/** Resolves to whether it was there. */
export function removeCachedModel(id: string, options?: { endpoint?: string }): Promise<boolean>;

/** Such as "1.4 GB". */
export function formatBytes(bytes: number): string;
