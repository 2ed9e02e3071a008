/* The tensors of a checkpoint's safetensors files, mapped and checked but not read. */
#pragma once

#include "base/arena.h"
#include "base/json.h"
#include "base/ranges.h"

enum {
    SAFETENSORS_MAX_HEADER_BYTES = 16000000,
    TENSOR_MAX_RANK = 8,
};

typedef struct tensor {
    const char *name;
    const char *type; /* as the file spells it, such as "BF16" */
    int32_t rank;
    uint64_t shape[TENSOR_MAX_RANK];
    const uint8_t *data; /* a place, for ranges_read; need not be aligned */
    uint64_t offset;     /* in its file */
    uint64_t bytes;      /* agrees with the shape, for every type that ingle reads */
} tensor;

/* A zeroed set is empty. */
typedef struct tensor_set {
    tensor *tensors;
    size_t count, capacity;
    ranged_file *files;
    size_t file_count, file_capacity;
    arena strings;
    bool is_mlx; /* a file says that it has MLX's format */
} tensor_set;

/* Adds the tensors of folder/shard, but for those that an index's `weight_map`, which may be NULL,
 * places in another shard. */
bool safetensors_add(tensor_set *set, const char *folder, const char *shard,
                     const json_object *weight_map, ingle_error *error);
/* Call after the last shard. Refuses a name that occurs twice. */
bool safetensors_finish(tensor_set *set, ingle_error *error);
/* NULL if there is none. */
const tensor *safetensors_find(const tensor_set *set, const char *name);
/* ranges_check, on every file. */
bool safetensors_check(const tensor_set *set, ingle_error *error);
void safetensors_close(tensor_set *set);

/* What to tell people who bring weights in another container. */
#define SAFETENSORS_NOT_GGUF "this is a GGUF file; give its own path as the model, not its folder's"
#define SAFETENSORS_NOT_PICKLE                                                           \
    "this is a PyTorch pickle, which can run code and which ingle does not read; use a " \
    "safetensors "                                                                       \
    "checkpoint, which transformers' save_pretrained writes"

/* Fails with one of those messages if the file starts as such a container does. */
bool safetensors_refuse_foreign(file_map map, ingle_error *error);
