/* What the settings say about the quantizer, other than MLX, that wrote a checkpoint. A module's
 * own tensors say the rest: see packed.h. Errors are sticky, as in checkpoint.h. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Of tensors that are named qweight and qzeros. */
typedef enum qweight_packing {
    PACKING_NONE,
    PACKING_AWQ,
    PACKING_GPTQ, /* zero points are stored less one */
    PACKING_GPTQ_V2,
} qweight_packing;

enum { QUANTIZER_MAX_SIZES = 16 };

typedef struct size_list {
    int32_t items[QUANTIZER_MAX_SIZES];
    size_t count;
} size_list;

typedef struct quantizer {
    const char *name; /* such as "AWQ" */
    config settings;
    qweight_packing packing;
    bool zeros_wrap; /* a zero point of 0, less one, is stored as the largest code */

    /* All that the settings allow to one module or another. */
    uint32_t widths; /* bit n stands for codes of n bits */
    size_list groups, heights;
    bool has_whole_rows, has_symmetric, has_ordered, is_all_ordered;

    bool is_used;         /* some matrix has been handed out in the format that it wrote */
    const int32_t *order; /* the latest that was read */
    int32_t order_columns;
    struct tile_pool *tiles; /* the checkpoint's own is in use while it transposes a module */
    int64_t guessing_work;
} quantizer;

/* Adds to config.json's object the settings that some quantizers keep in a file of their own. */
bool quantizer_read_files(const char *folder, json_object *root, ingle_error *error);

/* Sets source->quantizer, unless the settings are absent or are MLX's or gpt-oss's. Refuses those
 * that ingle does not implement. */
void quantizer_open(checkpoint *source);
void quantizer_close(quantizer *self);

/* Whether one set of settings scatters each group over the row. */
bool quantizer_orders_columns(const json_object *section);

/* The matrix as floats if it is to be rounded to `wanted`, and otherwise itself. Only 8 bits are
 * rounded again. */
const weight *quantizer_prepare(checkpoint *source, const weight *matrix, weight_format wanted);

/* With no files: the format that a module is likely to have. `floats` is it unquantized. */
weight_format quantizer_guess(checkpoint *source, const char *module, const weight *floats);
