/* A tower, which is an encoder that is being built, and the blocks that vision families are made
 * of. The steps of builder.h work here too, and errors are sticky as they are there. */
#pragma once

#include "models/audio/audio_tower.h"
#include "models/blocks.h"
#include "models/senses.h"
#include "models/vision/positions.h"

#define PORT_PIXELS "pixels"
#define PORT_POSITIONS "positions"
#define PORT_FEATURES "features"

#define TORCH_EPSILON 1e-5 /* of a LayerNorm that is given none */

struct senses {
    checkpoint *source;
    program code;
    media_traits traits[MEDIUM_COUNT];
    ingle_error faults[MEDIUM_COUNT]; /* why it lacks a medium */
    media_needs needs;
    processor processor;
    position_table positions;
    int32_t rotary_origin; /* the position of the first row and column of patches */
    audio_tower audio;
    const char *audio_start, *audio_end; /* NULL, or what comes around its placeholders */
};

/* What a family fills in, and reads. */
typedef struct tower {
    builder build; /* its config is vision_config or audio_config */
    senses *made;
    processor *processor;
    config outer;                 /* which holds vision_config */
    config text;                  /* the language model's */
    config settings;              /* the image processor's, or the feature extractor's */
    int32_t width;                /* of the language model */
    const json_object *tokens[4]; /* where special tokens may be named */
    view pixels;                  /* [y][x][channel] of each patch */
    view features;                /* of all DeepStack's levels */
} tower;

/* One function a model type, each with a row in senses.c's registry. */
void gemma3_vision_build(tower *self);
void gemma4_vision_build(tower *self);
void gemma4_unified_vision_build(tower *self);
void glm4v_vision_build(tower *self);
void llama4_vision_build(tower *self);
void mistral3_vision_build(tower *self);
void qwen2_vl_vision_build(tower *self);
void qwen2_5_vl_vision_build(tower *self);
void qwen3_vl_vision_build(tower *self);
void qwen3_5_vision_build(tower *self);
void smolvlm_vision_build(tower *self);

/* ---- Settings -------------------------------------------------------------------------------- */

/* Reads the sizes that all transformers have, under any family's keys. */
void tower_read_sizes(tower *self, decoder_sizes defaults, const char *width_key);
/* Sets the processor's. A patch is `patch_size` pixels, unless the config says otherwise. */
void tower_read_patches(tower *self, int32_t patch_size, int32_t merge);
/* Sets the one size that the encoder takes, which must part into whole squares of patches. */
void tower_use_tiles(tower *self, extent tile, int32_t most_tiles);
/* The text of a special token. It lasts as long as the encoder. */
const char *tower_read_token(tower *self, const char *key, const char *usual);

/* ---- Weights --------------------------------------------------------------------------------- */

#define ROOTS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Makes names relative to the module that has the tensor `sign`: see names_find_root. */
void tower_enter(tower *self, const char *const *roots, const char *sign);
/* A matrix that is a tensor of its own, or a module's weight. */
const weight *tower_tensor(tower *self, const char *name, tensor_shape shape);
/* A convolution over a square of patches or of pixels. */
matmul_part tower_convolution(tower *self, const char *module, kernel_shape shape, bool bias);
/* The same for pixels. */
matmul_part tower_patch_kernel(tower *self, const char *module, int32_t frames, bool bias);
matmul_part tower_linear(tower *self, const char *module, int32_t rows, int32_t columns, bool bias);

/* ---- Steps ----------------------------------------------------------------------------------- */

/* The first ops. The residual stream starts as the position embeddings, if there are any. */
void tower_begin(tower *self, position_table positions);
/* Starts the residual stream, or adds to it. */
void tower_embed(tower *self, matmul_part kernel);

/* A linear module's result, in a new buffer. */
view tower_apply(tower *self, view input, const char *module, int32_t outputs, bool bias);
/* Into a new buffer. */
view tower_layer_norm(tower *self, view input, const char *module, double epsilon);
view tower_rms_norm(tower *self, view input, const char *module);
/* In place. */
view tower_activate(tower *self, view values, op_activate function);

/* From each square of patches, one row. Later buffers have those rows, until build.rows is set
 * back. */
view tower_merge(tower *self, view input, bool averages);
/* Ends with a linear module, whose result is what the language model adds after `level` layers. */
void tower_project(tower *self, view input, matmul_part part, int32_t level);

/* ---- Blocks ---------------------------------------------------------------------------------- */

typedef enum rope_axes { ROWS_THEN_COLUMNS, COLUMNS_THEN_ROWS } rope_axes;

/* Half of the pairs turn with each axis. They have the same frequencies, unless `staggered`. */
op_rope tower_read_rope(tower *self, double theta, rope_axes axes, bool staggered);

typedef struct vit_attention {
    const char *module;
    const char *output; /* inside it */
    bool is_fused;      /* into `qkv` */
    bool input_bias, output_bias;
    op_rope rope;      /* with no pairs, nothing turns */
    row_pattern order; /* zeros, or as from build_rope_order */
    bool is_windowed;
} vit_attention;

/* These add their results to the residual stream. */
void tower_attention(tower *self, view input, const vit_attention *block);
void tower_mlp(tower *self, view input, const char *first, const char *second,
               activation_kind function);
void tower_add_gated_mlp(tower *self, view input, mlp_block block, activation_kind function);
/* All but its last step. The result is yet to be multiplied by `down`. */
view tower_gated_mlp(tower *self, view input, mlp_block block, activation_kind function,
                     matmul_part *down);

/* ---- What later families keep from earlier ones ---------------------------------------------- */

/* A linear module of Gemma 4's, whose input and output may be clamped. */
view gemma4_project(tower *self, view input, const char *module, view output, row_pattern order);
view gemma4_apply(tower *self, view input, const char *module, int32_t outputs);

/* The side of SigLIP's image, in patches. */
int32_t siglip_read_side(const tower *self, int32_t patch_size);
/* In the current module. Returns its last hidden states. */
view siglip_build(tower *self, decoder_sizes defaults);

/* Qwen2-VL's processor, which GLM-4V has too. Returns the frames of the patches' kernel. */
int32_t qwen2_vl_read_processor(tower *self, int32_t patch_size, int32_t least_pixels,
                                int32_t most_pixels, const char *token);
/* Sets most_rows. */
void qwen2_vl_bound_rows(processor *self);
vit_attention qwen2_vl_read_attention(tower *self);
/* Its tower's module. */
void qwen2_vl_enter(tower *self);
/* Its rule for sizes. */
bool qwen2_vl_plan(const processor *self, extent size, image_plan *plan, ingle_error *error);
