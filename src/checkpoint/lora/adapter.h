/* A LoRA adapter, read from PEFT's or mlx-lm's files into one form. Errors are sticky, and go to
 * the checkpoint that it is for. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/lora/use.h"

/* The matrix of a module, or of each member of a stack, gains up times down. An embedding is a
 * matrix with a row for each token. */
typedef struct adapter_module {
    const char *name; /* without a prefix, as in checkpoint.h */
    const char *path; /* as in the file */
    int32_t members, rows, columns, rank;
    float *down; /* [member][rank][columns]; lasts as long as the checkpoint, but for experts' */
    float *up;   /* [member][rows][rank], times the adapter's scale */
    float *bias; /* [rows], scaled likewise; or NULL */
    float *magnitudes; /* DoRA's: [rows], the length that each row is then given; or NULL */
    bool is_used;
} adapter_module;

/* A tensor that takes the place of the base model's. */
typedef struct adapter_whole {
    const char *name; /* without a prefix */
    const tensor *values;
    float_type type;
    bool
        is_frozen; /* it was saved beside an adapted embedding, and is most likely the base's own */
    bool is_used;
} adapter_whole;

typedef struct lora_adapter {
    checkpoint *source;
    const char *path;
    bool is_for_encoder; /* it has the vision encoder's tensors, and not the language model's */
    json_object *json;
    bool is_mlx;
    bool ties;               /* a tied head shares what is done to the embedding */
    tensor_set tensors;      /* open only while there are wholes */
    adapter_module *modules; /* both in order of name */
    adapter_whole *wholes;
    size_t module_count, whole_count;
    arena memory;
} lora_adapter;

/* `path` is a folder or a file in it, and is borrowed. Values that are to be merged last
 * as long as the checkpoint. With its only_sizes they are zeros. Close it even after a failure. */
void adapter_open(lora_adapter *self, checkpoint *source, const char *path, lora_use use);
void adapter_close(lora_adapter *self);

/* As fault_set, with the adapter's name in front. */
void adapter_fail(const lora_adapter *self, ingle_status status, const char *format, ...)
    PRINTF_LIKE(3);
/* The same, for an adapter that does not fit the base model. */
void adapter_misfit(const lora_adapter *self, const char *format, ...) PRINTF_LIKE(2);

/* The name of a module or a tensor without the prefixes that its makers give it. */
const char *adapter_short_name(const char *name);
/* Of a short name, which an audio encoder's tensors keep. */
bool adapter_is_for_audio(const char *name);
/* Without those of a vision encoder's modules too; NULL if it is not in one. */
const char *adapter_encoder_name(const char *name);

/* These are NULL if there is none. */
adapter_module *adapter_find(const lora_adapter *self, const char *module);
adapter_whole *adapter_find_whole(const lora_adapter *self, const char *name);
/* Also marks it as used, and fails unless it has the shape of a matrix, or of a stack of them. */
const adapter_module *adapter_use(const lora_adapter *self, const char *module, tensor_shape shape);

/* ---- settings.c ------------------------------------------------------------------------------ */

#define ADAPTER_CONFIG "adapter_config.json"

/* Sets is_mlx and ties, and refuses the variants that ingle lacks. */
void adapter_read_settings(lora_adapter *self);
/* `module` is as in the file. */
float adapter_read_scale(const lora_adapter *self, const char *module, int32_t rank);

/* ---- experts.c ------------------------------------------------------------------------------- */

/* Whether a module is of routed experts. */
bool adapter_is_routed(const char *module);
/* Whether it is what PEFT's target_parameters makes of all the experts of a layer. Its rank is then
 * the sum of theirs, and it has not been scaled. */
bool adapter_is_fused(const char *module);
/* One new module for a stack, from whichever form the adapter has. It lasts as long as the
 * checkpoint. NULL if there is none. */
const adapter_module *adapter_gather(const lora_adapter *self, expert_stack about);

/* ---- rows.c ---------------------------------------------------------------------------------- */

/* Reads a row with its columns in the model's order, which `order` gives as weight.input_order
 * does. `scratch` has this many bytes, and holds the result. */
size_t adapter_row_bytes(const weight *matrix);
float *adapter_read_row(const weight *matrix, const int32_t *order, int32_t row, void *scratch);
/* Adds a row of up times down, counted across the members. Returns what DoRA then multiplies it by,
 * or 1. */
float adapter_add_row(const adapter_module *module, int32_t row, float *values);
