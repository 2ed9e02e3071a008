/* The types of a GGUF file's tensors. Their blocks are repacked into a format as rows are read. */
#pragma once

#include "checkpoint/weight.h"

typedef struct ggml_layout {
    const char *name;
    int32_t block, block_bytes; /* so many columns take so much of the file */
    weight_format format;
    /* One block into a zeroed draft, whose `values` have a byte for each code. NULL if the block is
     * the format's `values` already. */
    void (*split)(const uint8_t *block, row_draft to);
} ggml_layout;

/* By its number in a file; NULL for a type that ingle does not read. */
const ggml_layout *ggml_layout_find(uint32_t type);

/* Gives a matrix that has its name, rows and columns the tensor at `place`, which is for
 * ranges_read if the matrix is `mapped`. `factors` is NULL, or multiplies each row and outlives the
 * matrix. Fails if the blocks do not divide the columns, or if the type takes no factors: only
 * NVFP4 and F8_E4M3 do. */
bool ggml_layout_bind(const ggml_layout *layout, const uint8_t *place, const float *factors,
                      weight *matrix);
