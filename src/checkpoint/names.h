/* Finding a checkpoint's tensors by their names without the prefix, and checking them. */
#pragma once

#include "checkpoint/checkpoint.h"

#define EMBEDDING "embed_tokens"
#define HEAD "lm_head"
#define WHISPER_SIGN "encoder.conv1.weight"

typedef struct full_name {
    char text[CHECKPOINT_NAME_BYTES + 48];
} full_name;

/* Picks the prefix that the mapped tensors have, or the usual one. */
void names_choose_layout(checkpoint *source);
/* For a module beside the language model: finds which of `roots`, with any wrapper's name before
 * it, has the tensor `sign`. The list starts with MLX's, and ends with NULL. From here on, names
 * are given in full, and begin with the result. That is NULL if there are files and none has it. */
const char *names_find_root(checkpoint *source, const char *const *roots, const char *sign);
bool names_have_prefix(const checkpoint *source);
full_name names_in_full(const checkpoint *source, const char *name);
full_name names_in_mlx(const checkpoint *source, const char *name);
/* Fills in the entry's path. */
void names_add_entry(checkpoint *source, const char *name, checkpoint_entry entry);
/* The member of `object` that has the name, under any prefix. */
json_object *names_get_member(const json_object *object, const char *name);

/* Whether this is a bare body whose embedding is not its head. `usual` is as `tied` is for
 * checkpoint_head. */
bool names_lack_head(const checkpoint *source, bool usual);

/* Fails if an index, which may be NULL, lists tensors but no layer under a known prefix. */
bool names_check_index(const json_object *weight_map, ingle_error *error);

/* NULL if there is none. */
const tensor *names_find(const checkpoint *source, const char *name, const char *suffix);
/* These return the data of a tensor that has the shape and the type, or else fail. */
const uint8_t *names_require(checkpoint *source, const char *name, const char *suffix,
                             tensor_shape shape, const char *type);
const uint8_t *names_require_floats(checkpoint *source, const char *name, const char *suffix,
                                    tensor_shape shape, float_type *type);

/* As safetensors spells it; and the other way, which fails for a tensor of another type. */
const char *names_float_type(float_type type);
bool names_read_float_type(const tensor *found, float_type *type);

int32_t shape_rank(tensor_shape shape);
size_t shape_count(tensor_shape shape);
