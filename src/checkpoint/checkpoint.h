/* A config, and the weights that go with it, by name. Errors are sticky: once `fault` holds one,
 * weights come back NULL. Whatever is returned lives as long as the checkpoint. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"

/* The longest name of a module or a tensor, without its prefix and with its NUL. */
enum { CHECKPOINT_NAME_BYTES = 96 };

typedef struct checkpoint {
    ingle_error fault;
    config root;
    config text; /* the language model's: text_config if there is one, or else the root */

    /* Of the weights that have been handed out. */
    uint64_t parameters;
    uint64_t weight_bytes;
    uint64_t format_parameters[9][3]; /* by bits, then by group / 64, or for floats by type */

    json_object *json;
    config quantization;
    int32_t round_bits; /* 0, or what float matrices are rounded to */
    bool has_files;
    tensor_set tensors;
    const struct name_layout *layout;
    float *ones; /* stands for every vector when there are no files */
    int32_t one_count;
    arena memory;
} checkpoint;

/* Takes over config.json's object, even if it fails, which it does only for lack of memory. Until
 * files are mapped, weights are random, in the formats that the config implies. */
checkpoint *checkpoint_new(json_object *json);
void checkpoint_free(checkpoint *source);

/* Call once, before asking for weights. `folder` is NULL to map no files. `round_bits` is 0, or the
 * width that float matrices are quantized to as they are read. */
void checkpoint_open_weights(checkpoint *source, const char *folder, int32_t round_bits);

static inline bool checkpoint_ok(const checkpoint *source) {
    return source->fault.status == INGLE_OK;
}

/* Names leave out the checkpoint's prefix: "layers.0.mlp.up_proj", "norm.weight". */
const weight *checkpoint_matrix(checkpoint *source, const char *module, int32_t rows,
                                int32_t columns);
const float *checkpoint_vector(checkpoint *source, const char *name, int32_t count);
const weight *checkpoint_embedding(checkpoint *source, int32_t rows, int32_t columns);
/* The output head, which is `embedding` itself when the two are tied. */
const weight *checkpoint_head(checkpoint *source, const weight *embedding);

/* The format of most of the matrices handed out, such as "4-bit affine, groups of 64". */
void checkpoint_describe_format(const checkpoint *source, char *text, size_t size);
