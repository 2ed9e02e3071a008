/* The state of a model that is being built, its settings, and the small steps that blocks and
 * families are made of. Steps append ops to the program and bind weights by their Hugging Face
 * names. Errors are sticky, as in config.h: a family checks none. */
#pragma once

#include "checkpoint/views.h"
#include "models/reading.h"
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
    double epsilon; /* as a default, 0 means 1e-6 */

    /* These stay the family's defaults, for the functions that read them later. */
    double theta;  /* 0 means 10000 */
    double rotary; /* the share of a head that turns; 0 if no config may make it less than all */
    int32_t sliding_window; /* 0 means 4096 */
    bool tied;

    /* No config changes these. */
    gate_kind activation;
    bool adjacent_pairs; /* turn together, and not the halves of a head */
    bool layers_differ;  /* the family reads per_layer_config */
    bool any_activation; /* the family reads its own */
} decoder_sizes;

/* How M-RoPE deals a head's pairs to time, row and column. */
typedef enum mrope_kind { MROPE_NONE, MROPE_IN_SECTIONS, MROPE_INTERLEAVED } mrope_kind;

/* The layers in which an image's tokens see one another. */
typedef enum two_way_layers { TWO_WAY_NONE, TWO_WAY_SLIDING, TWO_WAY_ALL } two_way_layers;

/* What images ask of a language model. */
typedef struct media_needs {
    int32_t token;
    int32_t deep_layers; /* after each of the first so many, DeepStack adds further features */
    mrope_kind mrope;
    int32_t sections[ROTARY_AXES]; /* the usual mrope_section */
    two_way_layers two_way;
    attend_mask mask;    /* in those */
    int32_t audio_token; /* it and `token` are INT32_MAX if the medium will not come */
} media_needs;

typedef struct builder {
    checkpoint *source;
    config config;
    program *code;
    int32_t kept_layers; /* at first, 0 means all */
    int32_t layer;       /* that weight names are relative to; -1 outside the layers */
    decoder_sizes sizes;
    float gain_offset; /* 1 if norms multiply by one more than what is stored */
    const weight *embedding;
    view residual;
    row_kind rows; /* of the residual */

    const media_needs *images; /* NULL if none will come */
    ingle_error *senses_fault; /* with those: receives any reason why none may */

    struct whisper *speech; /* set by the family that has more than one program */

    /* In an encoder, what comes before all names, and then in place of "layers". */
    const char *root_name, *layers_name;

    struct head_builder *drafter; /* NULL if no draft head is wanted: see heads/head.h */
    bool has_mtp;                 /* the family calls mtp_begin, and says so before its embedding */
    bool keeps_rows;              /* the last layer computes them all, for a draft head */
    text_reading *reading;        /* of a language model or a text encoder */
} builder;

/* ---- Settings -------------------------------------------------------------------------------- */

/* Reads the settings that all decoders have. `defaults` are transformers' for the family. */
void build_read_sizes(builder *build, decoder_sizes defaults);
/* Call again after changing the sizes of the heads. */
void build_check_heads(const builder *build);
int32_t build_read_width(const builder *build, const char *key, int32_t usual);
activation_kind build_read_activation(config settings, const char *key, const char *usual);
/* Gives a key that is absent or null a value. */
void build_assume(builder *build, const char *key, const char *json);

/* A list that says which of two kinds each layer is. */
typedef struct layer_kinds {
    const char *key, *plain, *special;
} layer_kinds;

#define ATTENTION_KINDS(special) ((layer_kinds){"layer_types", "full_attention", special})

/* Whether a layer is of the special kind. `usual` decides when the config has no such list. */
bool build_read_kind(const builder *build, layer_kinds kinds, int32_t layer, bool usual);
/* A layer's entry in a list that has one for each. */
json_object *build_read_entry(const builder *build, const char *key, int32_t layer);
/* Whether the current layer is in a list of layers' numbers. */
bool build_layer_is_listed(const builder *build, const char *key);

/* The current layer's sliding window, or 0. `slides` decides when the config has no layer_types. */
int32_t build_read_sliding_window(const builder *build, bool slides);
int32_t build_read_sliding_window_size(const builder *build);

/* ---- The rotary embedding -------------------------------------------------------------------- */

/* Reads it in either spelling, for heads of sizes.head_size. YaRN lengthens sizes.context. */
op_rope build_read_rope(builder *build);
/* The object that holds its type. */
config build_rope_settings(const builder *build);
/* The factor by which YaRN scales the scores of latent attention. */
double build_read_yarn_boost(const builder *build);

/* For families whose layers do not all rotate alike. */
typedef struct rope_source {
    config newer, older;   /* stand for rope_parameters and rope_scaling */
    const char *theta_key; /* stands for rope_theta */
    double theta;          /* the default */
} rope_source;

op_rope build_read_rope_from(builder *build, rope_source source);

/* Reorders heads of `size` rows for OP_ROPE. The rows that turn, which start at `first`, come to
 * the front, and if their pairs are adjacent, the pairs are split into halves. */
row_pattern build_rope_order(builder *build, int32_t size, int32_t first, int32_t pairs,
                             bool adjacent);

/* ---- Weights, by names that are relative to the layer ---------------------------------------- */

typedef struct local_name {
    char text[CHECKPOINT_NAME_BYTES];
} local_name;

local_name build_name(const builder *build, const char *format, ...) PRINTF_LIKE(2);
/* Lives to the end of the statement. */
#define NAME(...) build_name(build, __VA_ARGS__).text

/* Zeroed, and as lasting as the program. NULL after any error. */
#define BUILD_ARRAY(build, count, type) \
    ((type *)checkpoint_allocate((build)->source, (size_t)(count), sizeof(type)))

/* `name` is from NAME. */
matmul_part build_linear(builder *build, const char *name, int32_t rows, int32_t columns,
                         bool bias);
/* Some of the rows of a part, with their biases. */
matmul_part build_pick(builder *build, matmul_part part, row_pattern pattern);
/* A norm with the module's gains, or with none if `module` is NULL. */
op_norm build_read_norm(builder *build, const char *module, int32_t slice);

/* ---- Steps ----------------------------------------------------------------------------------- */

/* Starts the residual stream. `scale` is 0 for none. */
void build_embedding(builder *build, float scale);

/* Moves to the next layer, or past the last and returns false. */
bool build_next_layer(builder *build);

/* With as many rows as the residual stream. */
view build_buffer(builder *build, int32_t width);

/* Call with the result of the last op of a layer that looks across rows. After the last layer's,
 * only the rows that are wanted go on. */
view build_end_mixing(builder *build, view mixed);
/* Of an earlier buffer, the rows that the residual stream still has. */
view build_current_rows(builder *build, view earlier);

/* The residual stream, RMS-normalized into a new buffer. */
view build_norm(builder *build, const char *module);
void build_add_norm(builder *build, view input, view output, op_norm norm);
/* Normalizes `input`, adds it to `sum`, and scales that, unless `scale` is 0. */
void build_add_normalized(builder *build, const char *module, view input, view sum, float scale);

/* The matmul's result, in a new buffer. */
view build_matmul(builder *build, view input, matmul_part part);
/* Adds it to the residual stream, through the norm `post_norm` unless that is NULL. */
void build_add_matmul(builder *build, view input, matmul_part part, const char *post_norm);

/* The final norm, and then the logits and sampling, unless it only embeds or classifies. `soft_cap`
 * is 0 for none. */
void build_head(builder *build, float soft_cap);
