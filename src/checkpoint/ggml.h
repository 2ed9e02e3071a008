/* The types of a GGUF file's tensors. Their blocks are repacked into a format as rows are read. */
#pragma once

#include "base/gguf.h"
#include "base/memory.h"
#include "checkpoint/weight.h"

typedef struct ggml_layout {
    uint32_t type; /* for gguf_type_of */
    weight_format format;
    /* One block into a zeroed draft, whose `values` have a byte for each code. NULL if the block is
     * the format's `values` already. */
    void (*split)(const uint8_t *block, row_draft to);
} ggml_layout;

/* A row's columns must be a multiple of this. */
static inline int32_t ggml_layout_step(const ggml_layout *layout) {
    return MAX((int32_t)gguf_type_of(layout->type)->block, layout->format.group);
}

/* What so many weights take in a file. */
static inline size_t ggml_layout_bytes(const ggml_layout *layout, size_t weights) {
    const gguf_type *type = gguf_type_of(layout->type);
    return weights / type->block * type->block_bytes;
}

/* By its number in a file; NULL for a type that ingle does not read. */
const ggml_layout *ggml_layout_find(uint32_t type);

/* Gives a matrix that has its name, rows and columns the tensor at `place`, which is for
 * ranges_read if the matrix is `mapped`. `factors` is NULL, or multiplies each row and outlives the
 * matrix. Fails if the blocks do not divide the columns, or if the type takes no factors: only
 * NVFP4 and F8_E4M3 do. */
bool ggml_layout_bind(const ggml_layout *layout, const uint8_t *place, const float *factors,
                      weight *matrix);
