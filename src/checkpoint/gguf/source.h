/* A checkpoint that lies in GGUF files. It gives its config and its tensors under Hugging Face's
 * names and in Hugging Face's order; where MLX stores a tensor as GGUF does, under MLX's name.
 * Gains hold their offsets. Errors are sticky, as in checkpoint.h. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/parts.h"

#define GGUF_MISCONVERTED ", so the file is damaged or was converted wrongly"

/* The Dense modules of sentence-transformers that a file holds: ingle's own settings and names. */
enum { DENSE_MODULES = 2 };
#define DENSE_SIZE_KEY "dense_%d_size"
#define DENSE_MODULE "dense_module_%d"

/* What conversion did to the rows of a query's or a key's head. */
typedef enum head_shuffle {
    PAIRS_AS_THEY_WERE,
    PAIRS_MADE_ADJACENT,
    PAIRS_MADE_HALVES
} head_shuffle;

typedef struct gguf_source {
    gguf_parts parts;
    bool reads_data; /* or else weights are random, in the files' formats */

    /* What it takes to undo the conversion. */
    int32_t layers, stored_layers; /* the rest predict further tokens */
    int32_t first_reusing;         /* of the layers that use an earlier one's cache */
    head_shuffle shuffle;
    int32_t head_size, turned; /* the rows of a head, and those that RoPE turns */
    bool is_gemma, is_encoder;
    bool is_projector;        /* see projector.h */
    bool is_within_model;     /* see ollama_encoder.h */
    bool swaps_mlp;           /* as early projectors do: "up" is down */
    bool interleaves_experts; /* their gates' rows and the others */
    bool tiles_values;        /* DeltaNet's value head v belongs to key head v mod key_heads */
    int32_t key_heads, value_heads, value_size;

    const int32_t *head_order, *value_order; /* once they are needed */
} gguf_source;

/* Whether the path is meant as a GGUF file, even if it is absent or damaged. */
bool gguf_source_is_meant(const char *path);

typedef enum gguf_need { GGUF_NEEDS_HEADERS, GGUF_WANTS_DATA, GGUF_NEEDS_DATA } gguf_need;

/* In place of checkpoint_new. */
checkpoint *gguf_source_open(const char *path, gguf_need need, ingle_error *error);
void gguf_source_free(gguf_source *self);

/* For checkpoint_open_weights: refuses what cannot be done to these files. */
void gguf_source_check_rounding(checkpoint *source, const scheme *rounding);
/* Call when the first `kept_layers` have been built, or building has failed. Refuses tensors that
 * were not used, and has any error name the file. */
void gguf_source_finish(checkpoint *source, int32_t kept_layers);
/* The last of that. */
void gguf_source_name_fault(checkpoint *source);

/* ---- Tensors, by the names of checkpoint.h --------------------------------------------------- */

bool gguf_source_has(const gguf_source *self, const char *name);
/* It keeps its name. */
void gguf_source_bind_matrix(checkpoint *source, const char *module, tensor_shape shape,
                             weight *matrix);
/* Its items are the rows. NULL also if the data are not read. */
const weight *gguf_source_vector(checkpoint *source, const char *name, tensor_shape shape);
