/* A config, and the weights that go with it, by name. Errors are sticky: once `fault` holds one,
 * weights come back NULL, and may be passed on as that. Whatever is returned lives as long as the
 * checkpoint. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/scheme.h"
#include "checkpoint/weight.h"

/* The longest name of a module or a tensor, without its prefix and with its NUL. */
enum { CHECKPOINT_NAME_BYTES = 96 };

enum { CHECKPOINT_MAX_FORMATS = 32 }; /* that are counted apart; the rest count as the last */

/* Among a config's settings of RoPE, ingle's own: a list with a divisor for each frequency. */
#define ROPE_DIVISORS "frequency_divisors"

typedef struct shared_floats {
    float *values;
    size_t count;
} shared_floats;

typedef struct tensor_shape {
    int32_t sizes[5]; /* ends at the first 0 */
} tensor_shape;

#define SHAPE(...) ((tensor_shape){{__VA_ARGS__}})

/* A matrix or a vector that has been handed out, as MLX would store it. */
typedef struct checkpoint_entry {
    const char *path; /* in full: a matrix's module, or a vector's tensor */
    tensor_shape shape;
    const weight *values; /* before any rounding; a vector has one column */
    weight_format format; /* after it */
    float offset;         /* that MLX has added to a vector's values */
    bool is_matrix;
    bool is_bare;        /* a matrix whose path is a tensor's, and no module's */
    bool is_encoder;     /* it is the vision encoder's, and stays as it is */
    bool is_free;        /* it has the scheme's usual format: no rule or router has a say */
    const float *floats; /* a vector, as it was handed out */
    float unit_gain;     /* the stored value that would make a gain 1 */
} checkpoint_entry;

/* The gates, the ups or the downs of a layer's routed experts. */
typedef struct expert_stack {
    const char *module, *mlx_module; /* of all the experts, in transformers and in MLX */
    const char *part;                /* such as "up_proj" */
    bool interleaved;                /* where gates and ups are one tensor, they take turns */
    tensor_shape shape;              /* [expert][rows][columns] */
} expert_stack;

/* Whose tie_word_embeddings transformers heeds, when a config and its text_config disagree. */
typedef enum tied_by { TIED_BY_OUTER, TIED_BY_INNER, TIED_BY_EITHER } tied_by;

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
        const char *stored_as;
    } formats[CHECKPOINT_MAX_FORMATS];
    checkpoint_entry *entries; /* only if there are files */
    size_t entry_count, entry_capacity;

    /* For the family and its caller to set, before asking for weights. */
    bool is_wrapped;       /* in MLX, the model lies in "language_model" */
    bool is_bare_in_mlx;   /* with no "model" inside that */
    bool mlx_adds_offsets; /* to gains, so that its files hold the sums */
    bool only_plans;       /* entries get their formats, but matrices are handed out unrounded */
    bool only_sizes;       /* as in model_options */
    tied_by tied_by;
    int32_t threads;
    /* NULL, or it sees each matrix and vector as it is bound, and returns that or another in its
     * place. For a tied head it gets NULL, and returns NULL to leave it tied. */
    const weight *(*amend)(void *amender, const char *name, tensor_shape shape,
                           const weight *stored);
    /* Likewise for a stack, once it has that shape, however it is stored. */
    const weight *(*amend_experts)(void *amender, expert_stack about, const weight *stack);
    void *amender;
    bool dequantizes; /* `amend` gives floats, so a quantized checkpoint can be rounded anew */

    json_object *json;
    config quantization;
    struct quantizer *quantizer; /* NULL unless another than MLX wrote the weights */
    scheme *rounding;            /* or NULL */
    bool has_files;
    tensor_set tensors;
    struct gguf_source *gguf; /* in place of those, or NULL */
    const struct name_layout *layout;
    const char *root_name, *mlx_root_name; /* see names_find_root */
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
 * quantized as they are read, if there is a scheme, which must last until the last is asked for. */
void checkpoint_open_weights(checkpoint *source, const char *folder, scheme *rounding);

static inline bool checkpoint_ok(const checkpoint *source) {
    return source->fault.status == INGLE_OK;
}

/* Fails if a file has been overwritten since it was opened. Whatever has been computed from the
 * weights may be used only after this has succeeded. */
bool checkpoint_check_files(const checkpoint *source, ingle_error *error);

static inline const weight *checkpoint_amend(const checkpoint *source, const char *name,
                                             tensor_shape shape, const weight *stored) {
    return source->amend && stored ? source->amend(source->amender, name, shape, stored) : stored;
}

/* Zeroed. */
void *checkpoint_allocate(checkpoint *source, size_t count, size_t item_bytes);

/* ---- Tensors. Names leave out the prefix: "layers.0.mlp.up_proj", "norm.weight" ---------------
 */

bool checkpoint_has(const checkpoint *source, const char *name);
bool checkpoint_has_shape(const checkpoint *source, const char *name, tensor_shape shape);

/* With no files, these are zeros. */
const float *checkpoint_floats(checkpoint *source, const char *name, tensor_shape shape);
/* The items that `pattern` picks, which MLX keeps in a tensor of that name and shape. */
const float *checkpoint_floats_as(checkpoint *source, const char *name, tensor_shape shape,
                                  row_pattern pattern, const char *mlx_name,
                                  tensor_shape mlx_shape);
/* Each is (the stored value + offset) * factor. With no files, they are ones. */
const float *checkpoint_gains(checkpoint *source, const char *name, tensor_shape shape,
                              float offset, float factor);
const float *checkpoint_ones(checkpoint *source, size_t count);

/* ---- Matrices -------------------------------------------------------------------------------- */

/* As it is in the files, for views to be made of. A shape of three sizes is a stack of matrices. */
const weight *checkpoint_stored(checkpoint *source, const char *module, tensor_shape shape);
/* Counts the matrix among the model's, and rounds it if that was asked for. The module and the
 * shape are those that MLX gives it. */
const weight *checkpoint_use(checkpoint *source, const weight *matrix, const char *module,
                             tensor_shape shape);
/* Both of those. */
const weight *checkpoint_matrix(checkpoint *source, const char *module, tensor_shape shape);
/* The same, for a table that no device copies, which is therefore left out of weight_bytes. */
const weight *checkpoint_mapped_table(checkpoint *source, const char *module, tensor_shape shape);
/* As checkpoint_matrix, but where other matrices are rounded this one gets 8 bits if
 * `is_rounded`, and otherwise stays float. */
const weight *checkpoint_router(checkpoint *source, const char *module, tensor_shape shape,
                                bool is_rounded);

/* `tied` is what a config means by leaving out tie_word_embeddings, if no file says otherwise. */
const weight *checkpoint_embedding(checkpoint *source, int32_t rows, int32_t columns, bool tied);
/* The output head, which is `embedding` itself when the two are tied. */
const weight *checkpoint_head(checkpoint *source, const weight *embedding, bool tied);

/* The format of most of the matrices handed out, such as "4-bit affine, groups of 64". */
void checkpoint_describe_format(const checkpoint *source, char *text, size_t size);
