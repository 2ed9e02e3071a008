/* ingle: run Hugging Face and MLX language models.
 *
 * Errors.    A function that can fail returns false or NULL and fills the ingle_error that it is
 *            given, which may be NULL. The library never prints and never exits.
 * Ownership. Arguments are borrowed for the call alone, unless a comment says otherwise. Each
 *            function that returns memory names the function that frees it; those accept NULL.
 * Threads.   Any number of threads may share an ingle_model. A request or a sequence belongs to
 *            one thread at a time, but for ingle_request_cancel.
 * Options.   Zero-initialize option structs, or use their *_defaults function where there is one.
 *            New fields are only ever appended, and the library's soname changes when they are.
 * Text       is UTF-8. Text that comes with a size may hold NUL; text that the library returns is
 *            always NUL-terminated as well.
 */
#ifndef INGLE_H
#define INGLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define INGLE_API __attribute__((visibility("default")))
#define INGLE_VERSION "0.1.0"
#define INGLE_DEFAULT_MODEL "mlx-community/Qwen3-1.7B-4bit"

/* The version of the library that is linked, which may be later than INGLE_VERSION. */
INGLE_API const char *ingle_version(void);

/* Frees an array or a string that the library returned. */
INGLE_API void ingle_free(void *memory);

/* ---- Errors ---------------------------------------------------------------------------------- */

#define INGLE_STATUS_LIST(X)                                       \
    X(INGLE_OK, "success")                                         \
    X(INGLE_ERROR_ARGUMENT, "invalid argument")                    \
    X(INGLE_ERROR_MEMORY, "out of memory")                         \
    X(INGLE_ERROR_IO, "a file could not be read or written")       \
    X(INGLE_ERROR_NOT_FOUND, "not found")                          \
    X(INGLE_ERROR_FORMAT, "malformed input")                       \
    X(INGLE_ERROR_UNSUPPORTED, "not supported")                    \
    X(INGLE_ERROR_LIMIT, "a limit was exceeded")                   \
    X(INGLE_ERROR_NETWORK, "a download failed")                    \
    X(INGLE_ERROR_TEMPLATE, "the chat template refused its input") \
    X(INGLE_ERROR_CONTEXT, "the context window is too small")      \
    X(INGLE_ERROR_CANCELLED, "cancelled")                          \
    X(INGLE_ERROR_DEVICE, "the device failed")

#define INGLE_STATUS_ENUMERATOR(name, text) name,
typedef enum ingle_status { INGLE_STATUS_LIST(INGLE_STATUS_ENUMERATOR) } ingle_status;
#undef INGLE_STATUS_ENUMERATOR

typedef struct ingle_error {
    ingle_status status;
    char message[1024]; /* the cause and, where there is one, the remedy */
    /* NULL, or the option at fault, with which the message begins: "tools", "json_schema", "regex",
     * "must_call", "called_tool", "language", "prompt" or "temperature". Static. */
    const char *field;
} ingle_error;

INGLE_API const char *ingle_status_text(ingle_status status);

/* ---- The hub --------------------------------------------------------------------------------- */

/* Reports a download, on the thread that asked for it. Return false to cancel; what has arrived is
 * kept for the next attempt. `total_bytes` is 0 while ingle waits for the hub to tell it. */
typedef bool ingle_progress_fn(void *user, const char *file, uint64_t done_bytes,
                               uint64_t total_bytes);

/* Takes a sentence for the user about something that is no failure, such as a wait for the hub.
 * Called on the thread that began the work. */
typedef void ingle_notice_fn(void *user, const char *text);

/* Brings a Hugging Face model ("owner/name", or "owner/name@revision") up to date in the cache,
 * mends it and returns its folder (ingle_free). Of "owner/name:Q4_K_M" it fetches that GGUF alone,
 * and returns the file. Fails if it cannot run. `progress` may be NULL. */
INGLE_API char *ingle_pull(const char *id, ingle_progress_fn *progress, void *user,
                           ingle_error *error);

/* What a model was made for. */
typedef enum ingle_purpose {
    INGLE_PURPOSE_GENERATE, /* chat and completion */
    INGLE_PURPOSE_EMBED,
    INGLE_PURPOSE_RERANK,
    INGLE_PURPOSE_TRANSCRIBE,
} ingle_purpose;

/* "generate", "embed", "rerank" or "transcribe". Static. */
INGLE_API const char *ingle_purpose_name(ingle_purpose purpose);

typedef struct ingle_cached_model {
    const char *id;
    const char *folder; /* or a GGUF file */
    const char *family; /* config.json's model_type, or "" */
    uint64_t bytes;
    bool complete;    /* every file that ingle needs is there */
    bool supported;   /* ingle runs this family */
    const char *link; /* if ingle_link named it: the symbolic link to `folder`. Otherwise NULL */
    const char *tool; /* "Ollama" or "LM Studio" if it is theirs, and only read. Otherwise NULL */
    const char *manifest; /* Ollama's, or NULL. Loading it, unlike `folder`, brings its settings */
    const char *fault;    /* NULL, or why it cannot run */
    const char *const *aliases; /* other names that it answers to */
    size_t alias_count;
    ingle_purpose purpose;
} ingle_cached_model;

/* Calls `visit` for each model in the local cache, Ollama's and LM Studio's, in order of id. */
INGLE_API bool ingle_list(void (*visit)(void *user, const ingle_cached_model *model), void *user,
                          ingle_error *error);

/* Gives a model's folder or GGUF file a name, which ingle_list shows and ingle_model_load takes,
 * and returns the name (ingle_free). NULL chooses its own. Nothing is copied. */
INGLE_API char *ingle_link(const char *folder, const char *name, ingle_error *error);

/* Deletes a downloaded model, or its one quantization, with all its revisions. Of a linked one it
 * removes only the name, and it refuses Ollama's and LM Studio's. `was_link` may be NULL. */
INGLE_API bool ingle_remove(const char *name, bool *was_link, ingle_error *error);

/* ---- Models ---------------------------------------------------------------------------------- */

typedef struct ingle_model ingle_model;

enum { INGLE_MAX_OP_KINDS = 32 };

/* All of a step's ops of one kind. Ops that a device fuses give their time to one of them. */
typedef struct ingle_op_profile {
    const char *kind;  /* such as "ATTEND"; static */
    double seconds;    /* 0 if the device does not time its ops */
    double bytes;      /* of weights, logits and cache, each counted once */
    double operations; /* in matmuls, where a multiply and an add count as two */
} ingle_op_profile;

/* What one step of the engine did. */
typedef struct ingle_step_report {
    int32_t sequences;
    int32_t prompt_tokens;
    int32_t decode_tokens;
    int32_t waiting; /* requests still queued */
    double seconds;
    /* With ingle_model_options.profile: the same kinds, in the same order, in every step. */
    const ingle_op_profile *ops;
    int32_t op_count;
    int32_t drafted_tokens;  /* rows beside decode_tokens, which check draft tokens */
    int32_t accepted_tokens; /* of drafted_tokens */
    uint64_t expert_hits;    /* as in ingle_stats */
    uint64_t expert_misses;
} ingle_step_report;

enum { INGLE_MAX_LORAS = 1024, INGLE_MAX_LORA_RANK = 1024, INGLE_MAX_LORA_NAME_BYTES = 200 };

/* A LoRA adapter, as PEFT or mlx-lm saves it. */
typedef struct ingle_lora {
    /* By which requests and sequences pick it. If NULL, it serves those that pick none. */
    const char *name;
    const char *path; /* its folder, its weights' file or a Hugging Face id */
} ingle_lora;

/* Zero or NULL chooses the default of each field. */
typedef struct ingle_model_options {
    /* "auto", "cuda", "metal", "webgpu", "cpu" or "reference"; or several that share the layers,
     * such as "cuda:0,cuda:1". What a GPU has no room for goes to the CPU. */
    const char *device;
    int32_t threads;           /* default: the cores that this process may use */
    int32_t quantize_bits;     /* quantize float weights while loading, in groups of 64 */
    int32_t max_model_len;     /* default: the model's own context window, or what memory allows */
    const char *tokenizer;     /* another tokenizer.json, or a folder or hub id that has one */
    const char *chat_template; /* the path of another template */
    bool text_only;            /* load no weights: only the functions under "Text" work */
    int32_t max_num_seqs;      /* requests that run at once */
    int32_t max_num_batched_tokens; /* tokens in a step */
    int32_t page_size;              /* tokens in a cache page; a multiple of 16 */
    uint64_t kv_cache_bytes;        /* upper size of the cache */
    double memory_utilization;      /* share of the device's memory for weights and cache */
    ingle_progress_fn *progress;
    /* Called on the engine's thread after each step. Be quick, and call nothing in ingle. */
    void (*on_step)(void *user, const ingle_step_report *report);
    void *user;                 /* for the callbacks; must outlive the model */
    const char *kv_cache_dtype; /* "auto", which is 16-bit floats, or "int8" */
    bool profile;               /* time each op for on_step, which may slow a GPU down */
    bool no_speculation;        /* decode one token a step, and never check draft tokens */
    const char *draft_model;    /* a smaller model of the same vocabulary, to draft them */
    /* How calls and reasoning are marked, such as "hermes" and "think", or "none". The default is
     * chosen from the chat template; docs/reference/parsers.md has the names. */
    const char *tool_parser;
    const char *reasoning_parser;
    bool small_cache; /* by default, one context for each of max_num_seqs and no more */
    int32_t layers;   /* run only this many layers: for timing, as the answers are junk */
    /* In place of quantize_bits, a format: "4", "4:32" for other groups, "mxfp4", "mxfp8", "nvfp4"
     * or "none". */
    const char *quantize;
    /* Each is "REGEX=FORMAT". A matrix gets the format of the first that is found in its path. */
    const char *const *quantize_rules;
    size_t quantize_rule_count;
    ingle_notice_fn *on_notice;
    /* In place of memory_utilization: memory that several models share. max_model_len is then only
     * an upper limit, and by default the KV cache takes a quarter of what the weights leave.
     * ingle_inspect supposes that the others have made room. */
    uint64_t memory_budget_bytes;
    /* Requests for different adapters, and for none, share a batch. ingle_evaluate applies the one
     * that has no name, and ingle_quantize merges it. */
    const ingle_lora *loras;
    size_t lora_count;
    /* NULL, or a folder in which cached prefixes outlast the model. Models may share one. */
    const char *disk_cache;
    uint64_t disk_cache_bytes; /* the most that the folder holds */
    /* The most that the process takes of each GPU's memory, the driver's own share included. */
    uint64_t gpu_memory_bytes;
    /* For timing, as the answers are junk: each draft is made and checked, and then accepted with
     * this probability, whatever it is. */
    bool forces_acceptance;
    double forced_acceptance;
    /* "model"; or for timing, as the answers are junk, tokens pick their experts at random:
     * "even", or "sticky", which favours those of the tokens just before. */
    const char *routing;
} ingle_model_options;

/* ingle_pull with the callbacks and the tokenizer of `options`, which may be NULL. */
INGLE_API char *ingle_pull_with(const char *id, const ingle_model_options *options,
                                ingle_error *error);

typedef struct ingle_model_info {
    char family[32]; /* config.json's model_type */
    char format[64]; /* of the weights, such as "bf16" or "4-bit affine, groups of 64" */
    char device[64]; /* such as "cpu (avx2, 8 threads)"; empty unless loaded */
    int32_t layers;
    int32_t hidden_size;
    int32_t heads;
    int32_t kv_heads;
    int32_t head_size;
    int32_t vocab_size;
    int32_t trained_context; /* the context window that the checkpoint declares */
    int32_t context;         /* the context window in force: prompt and answer together */
    uint64_t parameters;
    uint64_t weight_bytes; /* this and the next three include any draft model's */
    uint64_t scratch_bytes;
    uint64_t cache_bytes_per_token;
    uint64_t cache_bytes;  /* upper size, which a CPU touches only as needed. 0 unless loaded */
    uint64_t memory_bytes; /* that the device has in all; on a GPU, that was free */
    bool has_chat_template;
    bool can_think;        /* the template has a switch or markers for reasoning */
    char device_note[512]; /* why "auto" passed over a GPU that the machine has; or empty */
    /* generation_config.json sets temperature, top_k, top_p or min_p. False unless loaded. */
    bool has_sampling_settings;
    char tool_parser[16]; /* in force; "none" if there is no template */
    char reasoning_parser[16];
    /* The part of cache_bytes_per_token that a sequence needs for window_tokens at most. Both are
     * 0 if every layer keeps every token. */
    uint64_t window_bytes_per_token;
    int32_t window_tokens;
    uint64_t state_bytes; /* of a recurrent model's state for one sequence, and so of a snapshot */
    /* The part of weight_bytes that did not fit in memory, and is read from the files instead. */
    uint64_t mapped_expert_bytes;
    char quantize_note[256]; /* names a rule that applies to nothing; or empty */
    int32_t sequences;       /* that may run at once; scratch_bytes has a state for each */
    bool is_embedder;        /* the checkpoint was made for embedding */
    uint64_t total_bytes;    /* weights, scratch space and a full KV cache, also if not loaded */
    bool memory_is_free;     /* memory_bytes leaves out what other models have taken */
    bool memory_is_limited;  /* it is what ulimit or strict overcommit lets the process reserve */
    const char *folder;      /* of the checkpoint; NULL unless it was loaded from one */
    const ingle_lora *loras; /* as in the options; NULL unless loaded */
    size_t lora_count;
    uint64_t lora_bytes; /* their part of weight_bytes */
    bool sees_images;
    uint64_t vision_bytes; /* of total_bytes, what is set aside until the first image comes */
    /* Which device holds what, in a line. Empty if memory would not hold the model. */
    char placement[512];
    bool is_split;               /* between devices, or between a GPU and main memory */
    uint64_t host_bytes;         /* if so, the part of total_bytes that is in main memory */
    uint64_t expert_cache_bytes; /* of total_bytes, a GPU's copies of experts in main memory */
    bool memory_is_capped;       /* memory_bytes is what gpu_memory_bytes leaves */
    int32_t embedding_size;      /* of an embedding; 0 unless loaded */
    char drafter[16];            /* "mtp", "assistant", "eagle3", "dflash" or "model"; or empty */
    char drafter_note[256];      /* why the checkpoint's MTP layer is not used; or empty */
    ingle_purpose purpose;
    bool hears_audio; /* in a conversation; vision_bytes then counts its encoder too */
} ingle_model_info;

/* Fails with INGLE_ERROR_UNSUPPORTED, saying which kind of model it needs, unless one that was made
 * for `purpose` can do what is `wanted`. `name` is for the message, and may be NULL. */
INGLE_API bool ingle_purpose_check(ingle_purpose purpose, ingle_purpose wanted, const char *name,
                                   ingle_error *error);

/* Loads a model and starts its engine. `name` is a folder, a GGUF file, a name from ingle_list, a
 * Hugging Face id (fetched unless it is cached), or "shape:NAME" for random weights of a known
 * shape, which has no tokenizer. NULL means INGLE_DEFAULT_MODEL. `options` may be NULL. Free with
 * ingle_model_free. */
INGLE_API ingle_model *ingle_model_load(const char *name, const ingle_model_options *options,
                                        ingle_error *error);

/* Free the model's requests and sequences first. */
INGLE_API void ingle_model_free(ingle_model *model);

/* Valid as long as the model is. */
INGLE_API const ingle_model_info *ingle_model_describe(const ingle_model *model);

/* Describes a checkpoint without reading or downloading its weights. `context` is the one that
 * loading it with these options would give, or 0 if memory would not hold it. */
INGLE_API bool ingle_inspect(const char *name, const ingle_model_options *options,
                             ingle_model_info *info, ingle_error *error);

typedef struct ingle_pool_stats {
    int32_t total;
    int32_t used;   /* held by requests and sequences */
    int32_t cached; /* free to take, but still holding a prefix */
} ingle_pool_stats;

typedef struct ingle_stats {
    bool healthy; /* false once the engine has stopped on a device error */
    int32_t running;
    int32_t waiting;
    int32_t page_size;
    int32_t pages_total;  /* = used + cached + free */
    int32_t pages_used;   /* held by requests and sequences */
    int32_t pages_cached; /* free to take, but still holding a prefix */
    int32_t pages_free;
    /* Totals since the model was loaded. */
    uint64_t steps;
    uint64_t prompt_tokens;
    uint64_t cached_tokens; /* of prompt_tokens */
    uint64_t generated_tokens;
    uint64_t preemptions;
    uint64_t drafted_tokens;      /* that speculative decoding has checked */
    uint64_t accepted_tokens;     /* of drafted_tokens, those that were right */
    uint64_t draft_model_drafted; /* the draft model's part of each; the rest is look-up's */
    uint64_t draft_model_accepted;
    ingle_pool_stats window_pages; /* of layers that have a sliding window; apart from `pages` */
    ingle_pool_stats states;       /* of a recurrent model; the cached ones are snapshots */
    bool weights_changed; /* it is not healthy as they were overwritten, and can be loaded again */
    uint64_t encoded_images;
    uint64_t disk_cached_tokens; /* of cached_tokens, those that were read from the disk cache */
    uint64_t disk_written_bytes;
    uint64_t disk_faults; /* entries that could not be written, or were found damaged */
    /* With a cache of experts: how often a token's routed expert was on the GPU, or was not. */
    uint64_t expert_hits;
    uint64_t expert_misses;
    uint64_t encoded_audio; /* recordings in conversations */
} ingle_stats;

/* Never waits for a step to end. */
INGLE_API void ingle_model_stats(ingle_model *model, ingle_stats *stats);

/* ---- Devices --------------------------------------------------------------------------------- */

/* Before its first use, any GPU but a Hopper card is tested in a child (docs/guides/gpu.md).
 * That child is the ingle program, found beside the library or beside your program. To be the child
 * itself, your program can call this first in `main`, and return at once if the result is true. */
INGLE_API bool ingle_child_main(int argc, char **argv);

/* Tells builds apart whose kernels may differ. */
INGLE_API const char *ingle_build(void);

#define INGLE_DOCTOR_MODEL "shape:qwen3-0.6b"

typedef enum ingle_device_state {
    INGLE_DEVICE_PASSED,
    INGLE_DEVICE_FAILED,   /* a wrong result, an error, a crash or a hang */
    INGLE_DEVICE_UNUSABLE, /* it would not open or had no room, or the test was interrupted */
    INGLE_DEVICE_ABSENT,
} ingle_device_state;

/* Its text is ASCII, and paths in it have lost their folders. */
typedef struct ingle_device_report {
    char name[32]; /* for ingle_model_options.device */
    ingle_device_state state;
    char reason[512];     /* why it did not pass; or, if it did, why the benchmark failed */
    char description[64]; /* this and the next three are empty unless it opened */
    char identity[256];   /* of its driver, where it tells that */
    uint64_t memory_bytes;
    bool is_software;
    double test_seconds;
    double worst_error; /* as a share of the largest value in its row */
    /* On INGLE_DOCTOR_MODEL; 0 if it was not timed, as a software adapter never is. */
    double prefill_tokens_per_second, decode_tokens_per_second;
} ingle_device_report;

typedef struct ingle_doctor_options {
    const char *device; /* default: all of them */
    bool no_benchmark;
    int32_t timeout_seconds; /* for each stage, up to 3,600. Default: 60 */
} ingle_doctor_options;

typedef void ingle_device_fn(void *user, const ingle_device_report *report);

/* Tests and times each device afresh, in the order that "auto" tries them, and replaces what was
 * remembered of it. Fails only on bad options, which may be NULL. */
INGLE_API bool ingle_doctor(const ingle_doctor_options *options, ingle_device_fn *visit, void *user,
                            ingle_error *error);

/* ---- Text ------------------------------------------------------------------------------------ */

enum {
    INGLE_ADD_SPECIAL = 1,  /* tokenize: add what the tokenizer adds, such as BOS, exactly once */
    INGLE_PLAIN_TEXT = 2,   /* tokenize: the text of a control token stays text */
    INGLE_SKIP_SPECIAL = 4, /* detokenize: leave control tokens out */
};

/* Returns the ids (ingle_free); not NULL for empty text. */
INGLE_API int32_t *ingle_tokenize(const ingle_model *model, const char *text, size_t size,
                                  unsigned flags, size_t *count, ingle_error *error);

/* Returns valid UTF-8 (ingle_free). `size` may be NULL. */
INGLE_API char *ingle_detokenize(const ingle_model *model, const int32_t *tokens, size_t count,
                                 unsigned flags, size_t *size, ingle_error *error);

/* The bytes that a token stands for in mid-text, which need not be whole characters and are not
 * NUL-terminated. Empty for an id that the tokenizer lacks. Valid as long as the model is. */
INGLE_API const char *ingle_token_bytes(const ingle_model *model, int32_t token, size_t *size);

/* Whether it is a control token, which an answer's text leaves out. */
INGLE_API bool ingle_token_is_control(const ingle_model *model, int32_t token);

/* Whether the token ends an answer. */
INGLE_API bool ingle_token_ends(const ingle_model *model, int32_t token);

typedef struct ingle_message {
    const char *role; /* "system", "user", "assistant" or "tool" */
    const char *content;
} ingle_message;

typedef enum ingle_thinking {
    INGLE_THINKING_DEFAULT,
    INGLE_THINKING_ON,
    INGLE_THINKING_OFF,
} ingle_thinking;

/* A JPEG, PNG or WebP file; or, if it has a width, rows of red, green and blue bytes. */
typedef struct ingle_image {
    const void *data;
    size_t size;
    int32_t width, height;
} ingle_image;

enum {
    INGLE_MAX_IMAGE_BYTES = 64000000,
    INGLE_MAX_IMAGE_PIXELS = 128000000,
    INGLE_MAX_IMAGES = 1024, /* in a conversation */
};

/* A WAV, FLAC, Ogg, MP3, M4A or WebM file; or, if it has a sample rate, one channel of floats. */
typedef struct ingle_audio {
    const void *data;
    size_t size; /* in bytes */
    int32_t sample_rate;
    const char *path; /* in place of `data`: a file, which is read as it is needed */
} ingle_audio;

enum {
    INGLE_MAX_CLIP_BYTES = 256000000, /* of a recording in a conversation */
    INGLE_MAX_CLIP_SECONDS = 3600,
    INGLE_MAX_CLIPS = 1024, /* in a conversation */
};

typedef struct ingle_conversation {
    const ingle_message *messages;
    size_t message_count;
    const char *messages_json;  /* instead of `messages`: an array in OpenAI's chat format */
    const char *tools_json;     /* NULL, or an array in OpenAI's format */
    const char *variables_json; /* NULL, or an object of further template variables */
    ingle_thinking thinking;
    bool no_generation_prompt;   /* do not open the assistant's turn */
    bool continue_final_message; /* the last message begins the answer, and its turn stays open */
    /* NULL, "none" (thinking off), "minimal", "low", "medium", "high", "xhigh" or "max". */
    const char *reasoning_effort;
    /* Each part {"type": "image"} of messages_json that holds no data takes the next of these, and
     * the rest go before the text of the last user message. Any message may also have "image_url"
     * parts with data: URLs. */
    const ingle_image *images;
    size_t image_count;
    uint64_t cache_scope; /* the request's: an image is known from before only within one scope */
    /* Likewise for the parts {"type": "audio"}, but the rest go after the text. Any message may
     * also have "input_audio" parts, and "audio_url" parts with data: URLs. */
    const ingle_audio *audio;
    size_t audio_count;
} ingle_conversation;

/* What a request starts from. Fill `tokens` and `count` yourself for a raw prompt. */
typedef struct ingle_prompt {
    const int32_t *tokens;
    size_t count;
    const char *text; /* as the template rendered it; requests ignore it */
    size_t text_size;
    bool is_chat;           /* split the answer into reasoning and text */
    bool in_reasoning;      /* the prompt has already opened the reasoning */
    bool continues;         /* it ends in the middle of the answer or of its reasoning */
    const char *tools_json; /* the tools that the answer may call, or NULL */
    /* How many tokens come before the generation prompt, so that the next turn should begin with
     * them too. Sliding-window and recurrent layers cache what it takes to resume there. 0: not
     * known. */
    size_t stable_count;
    /* NULL, or the images and audio that some tokens stand for. Requests keep what they need. */
    const struct ingle_prompt_images *images;
    size_t second_text; /* 0, or the token at which the second text of a pair begins */
} ingle_prompt;

/* Renders and tokenizes a conversation. Text from messages never becomes a control token.
 * Free with ingle_prompt_free. */
INGLE_API ingle_prompt *ingle_apply_template(const ingle_model *model,
                                             const ingle_conversation *conversation,
                                             ingle_error *error);
INGLE_API void ingle_prompt_free(ingle_prompt *prompt);

/* ---- Requests -------------------------------------------------------------------------------- */

enum {
    INGLE_MAX_TOP_LOGPROBS = 20,
    INGLE_MAX_STOPS = 64,
    INGLE_MAX_STOP_BYTES = 1024, /* also of a bad word */
    INGLE_MAX_BAD_WORDS = 1024,
    INGLE_MAX_NGRAM_SIZE = 256,
    INGLE_MAX_UNREAD_EVENTS = 4096, /* a request pauses at this many, until half have been taken */
};

typedef struct ingle_token_value {
    int32_t token;
    float value; /* a bias or a log-probability */
} ingle_token_value;

/* Applied in the order: bias, penalties, temperature, top_k, top_p, min_p. */
typedef struct ingle_sampling {
    float temperature;        /* 0 takes the likeliest token */
    int32_t top_k;            /* 0: off */
    float top_p;              /* 1: off */
    float min_p;              /* 0: off */
    float repetition_penalty; /* 1: off. Counts the prompt too */
    float presence_penalty;   /* 0: off. These two count the answer alone */
    float frequency_penalty;
    bool has_seed; /* otherwise each request draws its own */
    uint64_t seed;
    const ingle_token_value *logit_bias;
    size_t logit_bias_count;
} ingle_sampling;

typedef struct ingle_grammar ingle_grammar;

typedef struct ingle_request_options {
    ingle_sampling sampling;
    int32_t max_tokens; /* negative: until the context window is full. 0 only reads the prompt */
    const char *const *stop; /* the answer's text ends before the first of these */
    size_t stop_count;
    bool ignore_eos;
    bool logprobs;        /* of the model's own distribution, before any sampling setting */
    int32_t top_logprobs; /* alternatives for each token, up to INGLE_MAX_TOP_LOGPROBS */
    bool prompt_logprobs; /* give INGLE_EVENT_PROMPT_TOKEN events */
    bool embed;           /* generate nothing; the finish event carries the prompt's embedding */
    bool pause_when_full; /* give INGLE_EVENT_WINDOW_FULL rather than finish */
    uint64_t cache_scope; /* requests share cached prefixes only within one scope */
    /* Called on the engine's thread when events have become ready; never after ingle_request_free
     * has returned. Be quick, and call nothing in ingle. */
    void (*notify)(void *user);
    void *user;
    /* Read calls to the prompt's tools out of the answer, and finish after so many. Negative: any
     * number. 0, the default: what the model writes stays text. */
    int32_t max_calls;
    int32_t thinking_budget; /* the reasoning is closed after so many tokens. 0: no limit */
    /* These three, and "strict": true in a tool, bind the answer after any reasoning; see
     * docs/reference/schemas.md. With a schema and tools, the model may call or give JSON. */
    const char *json_schema; /* NULL, or the answer's text is JSON that this schema accepts */
    bool must_call;          /* the answer is calls to the prompt's tools; needs max_calls */
    const char *called_tool; /* NULL, or the one tool that must be called; needs max_calls */
    const char *regex; /* in place of json_schema: the answer's whole text matches this pattern */
    /* NULL, or ingle_grammar_new's result for the same tools and options, which ingle_submit then
     * need not compile. */
    const ingle_grammar *grammar;
    int32_t min_tokens;         /* no end token, stop token or stop string ends the answer sooner */
    const int32_t *stop_tokens; /* these end the answer as the model's end tokens do */
    size_t stop_token_count;
    int32_t repeat_last_n; /* penalties count only so many of the latest tokens. 0: all */
    int32_t
        no_repeat_ngram_size; /* no run of so many tokens comes twice, with the prompt. 0: off */
    /* The answer lacks the tokens of each of these, with or without a space before it. */
    const char *const *bad_words;
    size_t bad_word_count;
    const int32_t *allowed_tokens; /* if any, no others are sampled; not in a bound answer */
    size_t allowed_token_count;
    const char *lora; /* NULL, or the name of one of the model's adapters */
    /* The engine is divided evenly, by tokens served, between the shares that have requests. */
    uint64_t share;
    int32_t priority; /* within its share, a request with a lower number goes first */
    bool rerank; /* generate nothing; the finish event carries the score of ingle_pair_prompt's pair
                  */
} ingle_request_options;

/* Fills `options` with the defaults, taking the sampling settings from generation_config.json. */
INGLE_API void ingle_request_defaults(const ingle_model *model, ingle_request_options *options);

/* Polled during long work, on the thread that began it. Return true to cancel. */
typedef bool ingle_cancel_fn(void *user);

/* Compiles what binds an answer, once for any number of requests: on any thread, and at a cost that
 * ingle_submit would otherwise pay for each. It serves every prompt with the same tools, and for a
 * conversation the same ending. `cancels` may be NULL. Free with ingle_grammar_free, at any time
 * before the model: requests keep what they need. */
INGLE_API ingle_grammar *ingle_grammar_new(ingle_model *model, const ingle_prompt *prompt,
                                           const ingle_request_options *options,
                                           ingle_cancel_fn *cancels, void *user,
                                           ingle_error *error);
INGLE_API void ingle_grammar_free(ingle_grammar *grammar);

/* The memory that it takes, together with that of `requests` requests that start from it. */
INGLE_API uint64_t ingle_grammar_bytes(const ingle_grammar *grammar, int32_t requests);

typedef enum ingle_event_kind {
    INGLE_EVENT_PROMPT_TOKEN, /* each prompt token after the first, with its log-probability */
    INGLE_EVENT_TOKEN,        /* each generated token, before any text that it releases */
    INGLE_EVENT_TEXT,         /* a piece of the answer: whole characters, never empty */
    INGLE_EVENT_REASONING,    /* a piece of the reasoning, likewise */
    INGLE_EVENT_WINDOW_FULL,  /* call ingle_request_continue or ingle_request_cancel */
    INGLE_EVENT_FINISH,       /* always the last event */
    /* Each call is these three in turn, with no text or reasoning between them. */
    INGLE_EVENT_CALL,           /* its text is the tool's name */
    INGLE_EVENT_CALL_ARGUMENTS, /* one or more pieces of a JSON object */
    INGLE_EVENT_CALL_END,
} ingle_event_kind;

typedef enum ingle_finish {
    INGLE_FINISH_NONE,
    INGLE_FINISH_END,    /* the model gave an end token */
    INGLE_FINISH_STOP,   /* a stop string */
    INGLE_FINISH_LENGTH, /* max_tokens, or the context window */
    INGLE_FINISH_CANCELLED,
    INGLE_FINISH_ERROR,
    INGLE_FINISH_CALLS, /* max_calls, or an end token after calls that are all whole */
} ingle_finish;

typedef struct ingle_usage {
    int32_t prompt_tokens;
    int32_t cached_tokens; /* of prompt_tokens */
    int32_t generated_tokens;
    double first_token_seconds; /* from submission */
    double decode_seconds;      /* from the first token to the last */
    int32_t drafted_tokens;     /* that speculative decoding has checked */
    int32_t accepted_tokens;    /* of drafted_tokens */
} ingle_usage;

/* Pointers are valid until the next call on the request, or until the callback returns. */
typedef struct ingle_event {
    ingle_event_kind kind;
    double seconds; /* from submission to the moment that the engine made the event */
    /* TEXT, REASONING, CALL and CALL_ARGUMENTS */
    const char *text;
    size_t text_size;
    /* TOKEN and PROMPT_TOKEN; log-probabilities only if they were asked for */
    int32_t token;
    float logprob;
    const ingle_token_value *top; /* likeliest first */
    int32_t top_count;
    /* FINISH */
    ingle_finish finish;
    ingle_usage usage;
    const float *embedding;   /* embedding_size values, pooled as the checkpoint says; or NULL */
    const ingle_error *error; /* with INGLE_FINISH_ERROR */
    /* CALL, CALL_ARGUMENTS and CALL_END */
    int32_t call_index; /* from 0 */
    char call_id[24];   /* with CALL; random */
    /* With CALL_END. If not, the call must not be run: its arguments are not JSON, `text` ends them
     * so that nothing can complete them, and what the model wrote follows as TEXT. */
    bool call_is_whole;
    int32_t stop_index; /* with INGLE_FINISH_STOP: which of the options' `stop` ended the text */
    float score;        /* with the FINISH of `rerank`: from 0 to 1 */
} ingle_event;

typedef struct ingle_request ingle_request;

/* Queues a request and returns at once; it runs batched with all others. `options` may be NULL.
 * Fails with INGLE_ERROR_CONTEXT if the prompt leaves no room in the context window.
 * Free with ingle_request_free. */
INGLE_API ingle_request *ingle_submit(ingle_model *model, const ingle_prompt *prompt,
                                      const ingle_request_options *options, ingle_error *error);

/* Takes the next event, waiting up to `timeout_ms` for it (negative: for ever). Returns false if
 * none came in time, or if the finish event has already been taken. */
INGLE_API bool ingle_request_next(ingle_request *request, int timeout_ms, ingle_event *event);

/* After INGLE_EVENT_WINDOW_FULL: goes on with the same answer behind a shorter prompt. Fails with
 * INGLE_ERROR_CONTEXT, and stays paused, if that prompt and the answer so far leave no room. */
INGLE_API bool ingle_request_continue(ingle_request *request, const ingle_prompt *prompt,
                                      ingle_error *error);

/* Stops the work within a step; the finish event follows. Any thread may call it. */
INGLE_API void ingle_request_cancel(ingle_request *request);

/* Cancels the request if it is still running. Never waits for a step to end. */
INGLE_API void ingle_request_free(ingle_request *request);

/* Receives events on the calling thread. Return false to cancel. */
typedef bool ingle_event_fn(void *user, const ingle_event *event);

/* Continues a raw text, or answers a conversation, and returns after the finish event. Being
 * cancelled by `on_event` is not a failure. `options` may be NULL. */
INGLE_API bool ingle_generate(ingle_model *model, const char *text,
                              const ingle_request_options *options, ingle_event_fn *on_event,
                              void *user, ingle_error *error);
INGLE_API bool ingle_chat(ingle_model *model, const ingle_conversation *conversation,
                          const ingle_request_options *options, ingle_event_fn *on_event,
                          void *user, ingle_error *error);

/* ---- Speech ---------------------------------------------------------------------------------- */

enum {
    INGLE_MAX_AUDIO_SECONDS = 24 * 3600,
    INGLE_MAX_AUDIO_CHANNELS = 256,
    INGLE_MIN_AUDIO_RATE = 1000, /* samples a second */
    INGLE_MAX_AUDIO_RATE = 768000,
};

/* A stretch of speech, such as one subtitle. */
typedef struct ingle_segment {
    double start, end; /* in seconds */
    const char *text;  /* as the model wrote it, which is mostly with a space in front */
    const int32_t *tokens;
    size_t token_count;
    /* Of the window of 30 seconds that it was heard in. */
    double window_start;
    float mean_logprob, no_speech_probability;
} ingle_segment;

typedef struct ingle_transcript {
    const char *text;
    const char *language;      /* such as "en" */
    const char *language_name; /* such as "english" */
    bool is_translation;
    float temperature;
    double seconds; /* of the recording */
    const ingle_segment *segments;
    size_t segment_count;
    int32_t prompt_tokens, generated_tokens; /* in all windows */
} ingle_transcript;

typedef struct ingle_transcribe_options {
    const char *language; /* a code such as "de", or an English name. NULL: it is detected */
    const char *prompt;   /* NULL, or text that the recording is to read as going on from */
    bool translate;       /* into English */
    /* Without these, a recording of up to 30 seconds is one segment. A longer one always has them.
     */
    bool timestamps;
    float temperature; /* 0 takes the likeliest token */
    bool has_seed;     /* otherwise each call draws its own */
    uint64_t seed;
    /* Called on the calling thread after each window, with the transcript so far, whose `seconds`
     * are those that are done, and the length of the whole recording. Return false to cancel. */
    bool (*on_progress)(void *user, const ingle_transcript *so_far, double total_seconds);
    ingle_cancel_fn *cancels; /* or NULL */
    void *user;
    uint64_t share; /* as in ingle_request_options */
} ingle_transcribe_options;

/* Writes down what is said, with a Whisper model, and returns when it is done. Calls from several
 * threads run in one batch. `options` may be NULL. Free with ingle_transcript_free. */
INGLE_API ingle_transcript *ingle_transcribe(ingle_model *model, const ingle_audio *audio,
                                             const ingle_transcribe_options *options,
                                             ingle_error *error);
INGLE_API void ingle_transcript_free(ingle_transcript *transcript);

/* Returns it (ingle_free) as "text", "json", "verbose_json", "srt" or "vtt", as OpenAI's API has
 * them. `size` may be NULL. */
INGLE_API char *ingle_transcript_format(const ingle_transcript *transcript, const char *format,
                                        size_t *size, ingle_error *error);

/* ---- Embeddings and reranking ---------------------------------------------------------------- */

typedef struct ingle_text {
    const char *text;
    size_t size;
} ingle_text;

typedef enum ingle_truncation {
    INGLE_TRUNCATE_NONE, /* an input that is too long fails with INGLE_ERROR_CONTEXT */
    INGLE_TRUNCATE_END,
    INGLE_TRUNCATE_START,
} ingle_truncation;

typedef struct ingle_input_options {
    ingle_truncation truncation; /* special tokens stay; of a pair, the longer text is cut first */
    int32_t max_tokens;          /* of an input, if that is less than the context window */
    int32_t max_document_tokens; /* 0, or what each document is first cut to */
    /* NULL, or which of the checkpoint's prompts goes before each text, such as "query". */
    const char *prompt_name;
    const char *prompt; /* NULL, or that prompt itself; for a reranker, its instruction */
    /* These are for ingle_embed and ingle_rerank alone. */
    int32_t dimensions; /* 0, or how many of an embedding's first values to keep */
    const char *lora;
    bool (*on_progress)(void *user, size_t inputs_done); /* or NULL. Return false to cancel */
    void *user;
} ingle_input_options;

/* What to submit with `embed`, and with `rerank`. `options` may be NULL. Free with
 * ingle_prompt_free. */
INGLE_API ingle_prompt *ingle_text_prompt(const ingle_model *model, ingle_text text,
                                          const ingle_input_options *options, ingle_error *error);
INGLE_API ingle_prompt *ingle_pair_prompt(const ingle_model *model, ingle_text query,
                                          ingle_text document, const ingle_input_options *options,
                                          ingle_error *error);

/* Fills `embeddings` with `count` rows of embedding_size values, or of `dimensions`. An error about
 * one text names its index. `options` may be NULL. */
INGLE_API bool ingle_embed(ingle_model *model, const ingle_text *texts, size_t count,
                           const ingle_input_options *options, float *embeddings,
                           ingle_error *error);

/* Likewise, fills `scores` with how well each document answers the query, from 0 to 1. */
INGLE_API bool ingle_rerank(ingle_model *model, ingle_text query, const ingle_text *documents,
                            size_t count, const ingle_input_options *options, float *scores,
                            ingle_error *error);

/* ---- Sequences: for those who write their own loop ------------------------------------------- */

typedef struct ingle_sequence ingle_sequence;

/* A point in a sequence. It holds no resources. */
typedef struct ingle_snapshot {
    int32_t length;
    uint64_t digest;
} ingle_snapshot;

/* An empty sequence, which shares the engine and its cache. Free with ingle_sequence_free. */
INGLE_API ingle_sequence *ingle_sequence_new(ingle_model *model, ingle_error *error);
/* The same, under the adapter of that name. */
INGLE_API ingle_sequence *ingle_sequence_new_with_lora(ingle_model *model, const char *lora,
                                                       ingle_error *error);
INGLE_API void ingle_sequence_free(ingle_sequence *sequence);

/* Appends tokens, all or none. The model reads them when logits or a step are next asked for. */
INGLE_API bool ingle_sequence_feed(ingle_sequence *sequence, const int32_t *tokens, size_t count,
                                   ingle_error *error);

/* The vocab_size logits of the next token, valid until the sequence next changes. */
INGLE_API const float *ingle_sequence_logits(ingle_sequence *sequence, ingle_error *error);

/* Samples the next token and appends it. NULL `sampling` means the model's defaults. Presence and
 * frequency penalties count from the first token that was sampled rather than fed. */
INGLE_API bool ingle_sequence_step(ingle_sequence *sequence, const ingle_sampling *sampling,
                                   int32_t *token, ingle_error *error);

INGLE_API ingle_snapshot ingle_sequence_snapshot(const ingle_sequence *sequence);

/* Returns to a snapshot. Fails if the sequence no longer begins with the tokens that it held. */
INGLE_API bool ingle_sequence_rollback(ingle_sequence *sequence, ingle_snapshot snapshot,
                                       ingle_error *error);

/* The tokens so far, valid until the sequence next changes. */
INGLE_API const int32_t *ingle_sequence_tokens(const ingle_sequence *sequence, size_t *count);

/* How many more tokens fit in the context window. */
INGLE_API int32_t ingle_sequence_room(const ingle_sequence *sequence);

/* ---- Quantizing, and measuring what it costs ------------------------------------------------- */

/* Reports a long task on the thread that began it. Return false to cancel. */
typedef bool ingle_work_fn(void *user, const char *stage, double share_done);

enum { INGLE_MAX_CORPUS_BYTES = 64000000, INGLE_MAX_CALIBRATION_TOKENS = 1 << 22 };

/* Plain text; or JSON Lines or a JSON list, of strings, of lists of messages, or of objects that
 * have "text", "messages", or "prompt" and "completion". */
typedef struct ingle_corpus {
    const char *text;
    size_t size;
} ingle_corpus;

typedef struct ingle_quantize_options {
    ingle_corpus calibration;   /* with none, and none of its own, weights get MLX's codes */
    bool calibrates_on_self;    /* the model writes the text */
    int32_t calibration_tokens; /* the most that are used. Default: 32,768 */
    /* If not 0, the average bits of a weight, scales and biases included, which are shared out by
     * measured sensitivity. The model writes the text for that unless one is given. */
    double target_bits;
    bool plain_rounding; /* MLX's codes even with target_bits */
    bool overwrite;      /* a checkpoint that is in the way */
    ingle_work_fn *on_progress;
    void *user;
    bool rotates; /* the residual stream, first; see docs/guides/quantize.md */
} ingle_quantize_options;

typedef struct ingle_quantize_report {
    uint64_t bytes;         /* of all tensors */
    double bits_per_weight; /* in matrices */
    int32_t calibration_tokens;
    char note[256]; /* names a rule that applied to nothing, or matrices left as floats; or empty */
} ingle_quantize_report;

/* Writes an MLX checkpoint in the formats that `loading` gives, by default at 4 bits. `folder`
 * appears only when it is whole. The last four arguments may be NULL. */
INGLE_API bool ingle_quantize(const char *name, const char *folder,
                              const ingle_model_options *loading,
                              const ingle_quantize_options *options, ingle_quantize_report *report,
                              ingle_error *error);

typedef struct ingle_evaluate_options {
    ingle_corpus corpus;
    const char *reference; /* NULL, or a model of the same vocabulary, which is loaded as it is */
    int32_t context;       /* of the chunks that the text is cut into. Default: up to 2,048 */
    int32_t max_tokens;    /* 0, or how much of the text to read */
    ingle_work_fn *on_progress;
    void *user;
} ingle_evaluate_options;

typedef struct ingle_evaluation {
    int32_t tokens; /* that were predicted: all but the first of each chunk */
    int32_t context;
    double perplexity;
    /* With a reference */
    double reference_perplexity;
    double kl, kl_p99; /* from the reference's distributions, in nats: mean, and 99th percentile */
    double top1;       /* the share of places where both have the same likeliest token */
} ingle_evaluation;

INGLE_API bool ingle_evaluate(const char *name, const ingle_model_options *loading,
                              const ingle_evaluate_options *options, ingle_evaluation *result,
                              ingle_error *error);

/* Magnitudes. A NaN counts as infinite. */
typedef struct ingle_layer_range {
    float peak_activation;
    float least_weight; /* in its matrices, zeros apart */
    float largest_weight;
} ingle_layer_range;

/* Runs a text on the CPU, or a built-in one if the corpus has none. Returns a range for each layer,
 * and a last one for the embedding and the head (ingle_free). */
INGLE_API ingle_layer_range *ingle_measure_ranges(const char *name,
                                                  const ingle_model_options *loading,
                                                  ingle_corpus corpus, size_t *count,
                                                  ingle_error *error);

#ifdef __cplusplus
}
#endif

#endif
