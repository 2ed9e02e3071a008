/* A config, and the weights that go with it, by name. Errors are sticky: once `fault` holds one,
 * weights come back NULL, and may be passed on as that. Whatever is returned lives as long as the
 * checkpoint. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight.h"

/* The longest name of a module or a tensor, without its prefix and with its NUL. */
enum { CHECKPOINT_NAME_BYTES = 96 };

enum { CHECKPOINT_MAX_FORMATS = 32 }; /* more than there are */

typedef struct shared_floats {
    float *values;
    size_t count;
} shared_floats;

typedef struct checkpoint {
    ingle_error fault;
    config root;
    config text; /* the language model's: its text_config if there is one, or else the root */

    /* Of the weights that have been handed out. */
    uint64_t parameters;
    uint64_t weight_bytes;
    struct format_share {
        weight_format format;
        uint64_t parameters;
    } formats[CHECKPOINT_MAX_FORMATS];

    json_object *json;
    config quantization;
    weight_format rounding; /* what float matrices are rounded to, if it has bits */
    bool has_files;
    tensor_set tensors;
    const struct name_layout *layout;
    shared_floats zeros, ones;
    uint64_t random_matrices;
    struct tile_pool *tiles;
    arena memory;
} checkpoint;

/* Takes over config.json's object, even if it fails, which it does only for lack of memory. Until
 * files are mapped, weights are random, in the formats that the config implies. */
checkpoint *checkpoint_new(json_object *json);
void checkpoint_free(checkpoint *source);

/* Call once, before asking for weights. `folder` is NULL to map no files. Float matrices are
 * quantized to `rounding` as they are read, unless it has no bits. */
void checkpoint_open_weights(checkpoint *source, const char *folder, weight_format rounding);

static inline bool checkpoint_ok(const checkpoint *source) {
    return source->fault.status == INGLE_OK;
}

/* Zeroed. */
void *checkpoint_allocate(checkpoint *source, size_t count, size_t item_bytes);

/* ---- Tensors. Names leave out the prefix: "layers.0.mlp.up_proj", "norm.weight" ---------------
 */

typedef struct tensor_shape {
    int32_t sizes[4]; /* ends at the first 0 */
} tensor_shape;

#define SHAPE(...) ((tensor_shape){{__VA_ARGS__}})

bool checkpoint_has(const checkpoint *source, const char *name);
bool checkpoint_has_shape(const checkpoint *source, const char *name, tensor_shape shape);

/* With no files, these are zeros. */
const float *checkpoint_floats(checkpoint *source, const char *name, tensor_shape shape);
/* Each is (the stored value + offset) * factor. With no files, they are ones. */
const float *checkpoint_gains(checkpoint *source, const char *name, tensor_shape shape,
                              float offset, float factor);
const float *checkpoint_ones(checkpoint *source, size_t count);

/* ---- Matrices -------------------------------------------------------------------------------- */

/* As it is in the files, for views to be made of. A shape of three sizes is a stack of matrices. */
const weight *checkpoint_stored(checkpoint *source, const char *module, tensor_shape shape);
/* Counts the matrix among the model's, and rounds it if that was asked for. */
const weight *checkpoint_use(checkpoint *source, const weight *matrix);
/* Both of those. */
const weight *checkpoint_matrix(checkpoint *source, const char *module, tensor_shape shape);
/* The same, for a table that no device copies, which is therefore left out of weight_bytes. */
const weight *checkpoint_mapped_table(checkpoint *source, const char *module, tensor_shape shape);
/* As checkpoint_matrix, but where other matrices are rounded this one gets `bits`, or for 0 stays
 * float. */
const weight *checkpoint_router(checkpoint *source, const char *module, tensor_shape shape,
                                int32_t bits);

/* `tied` is what a config means by leaving out tie_word_embeddings, if no file says otherwise. */
const weight *checkpoint_embedding(checkpoint *source, int32_t rows, int32_t columns, bool tied);
/* The output head, which is `embedding` itself when the two are tied. */
const weight *checkpoint_head(checkpoint *source, const weight *embedding, bool tied);

/* The format of most of the matrices handed out, such as "4-bit affine, groups of 64". */
void checkpoint_describe_format(const checkpoint *source, char *text, size_t size);
