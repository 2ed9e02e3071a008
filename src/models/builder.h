/* The blocks that families are made of. Each appends ops to the program and binds its weights by
 * their Hugging Face names. Errors are sticky, as in config.h: a family checks none. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "program/program.h"

enum {
    BUILD_MAX_LAYERS = 1024,
    BUILD_MAX_HEADS = 1024,
    BUILD_MAX_HEAD_SIZE = 1024,
    BUILD_MAX_WIDTH = 1 << 18,
    BUILD_MAX_VOCAB = 1 << 22,
    BUILD_MAX_CONTEXT = 1 << 24, /* float32 holds every position up to here */
};

typedef struct decoder_sizes {
    int32_t vocab, hidden, intermediate, layers, heads;
    int32_t kv_heads;  /* as a default, 0 means `heads` */
    int32_t head_size; /* as a default, 0 means hidden / heads */
    int32_t context;
} decoder_sizes;

typedef struct builder {
    checkpoint *source;
    config config;
    program *code;
    decoder_sizes sizes;
    float epsilon;
    int32_t layer; /* that weight names are relative to; -1 outside the layers */
    const weight *embedding;
    view residual;
    row_kind rows; /* of the residual */
} builder;

/* ---- Settings -------------------------------------------------------------------------------- */

/* Reads the settings that all decoders have. `defaults` are transformers' for the family. */
void build_read_sizes(builder *build, decoder_sizes defaults);

/* Reads the rotary embedding, in either spelling. YaRN lengthens sizes.context. */
op_rope build_read_rope(builder *build);

/* The current layer's window, or 0. `slides` decides when the config has no layer_types. */
int32_t build_read_window(builder *build, bool slides);

/* ---- Blocks ---------------------------------------------------------------------------------- */

/* Starts the residual stream. */
void build_embedding(builder *build);

/* Moves to the next layer, or past the last and returns false. */
bool build_next_layer(builder *build);

/* The residual stream, RMS-normalized into a new buffer. */
view build_norm(builder *build, const char *module);

typedef struct attention_block {
    op_rope rope;
    int32_t window;
    bool input_bias; /* of the queries, keys and values */
    bool output_bias;
    bool head_norms; /* RMS-normalize each head's query and key before rotating them */
} attention_block;

/* These two add their results to the residual stream. */
void build_attention(builder *build, view input, const attention_block *block);
void build_gated_mlp(builder *build, view input, bool bias);

/* The final norm, the logits and sampling. */
void build_head(builder *build);
