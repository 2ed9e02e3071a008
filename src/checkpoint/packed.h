/* Modules that other quantizers packed: FP8, compressed-tensors, ModelOpt, AWQ and GPTQ. They all
 * have the form
 *
 *   (a code's level - a zero point) * a scale * a global scale
 *
 * and differ in how each term is laid out. Errors are sticky, as in checkpoint.h. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/planes.h"

/* What decides the format that a module is repacked to. */
typedef struct packed_traits {
    code_kind codes;
    int32_t bits;
    scale_kind scales; /* SCALES_FLOAT, SCALES_E8M0 or SCALES_E4M3 */
    float_type type;   /* of scales that are floats */
    int32_t group;     /* columns that share one; the last group may be short */
    bool has_zeros;    /* otherwise a whole code's zero point is its center */
} packed_traits;

enum { PACKED_CODES, PACKED_SCALES, PACKED_ZEROS, PACKED_GLOBAL, PACKED_PLANES };

typedef struct packed_module {
    packed_traits traits;
    plane planes[PACKED_PLANES];
    int32_t rows;      /* of one matrix */
    bool is_signed;    /* codes are int8 */
    int32_t zero_step; /* a zero point is what is stored plus this, */
    int32_t zero_mask; /* in these bits */
    bool divides;      /* by the global scale */
    float_type global_type;
    const int32_t *order; /* NULL, or the columns, group by group */
} packed_module;

/* One that holds the values exactly: f32 if no other does. */
weight_format packed_format(packed_traits traits, int32_t columns);
/* Makes `matrix`, which has its name and sizes, read the module. */
void packed_attach(checkpoint *source, const packed_module *module, weight *matrix);

/* The matrix with its rows in another order. It need not be packed. */
const weight *packed_reorder_rows(checkpoint *source, const weight *matrix, const int32_t *order);

/* A module's codes, or NULL if it is not packed. */
const tensor *packed_find(const checkpoint *source, const char *module);
/* As checkpoint_stored, for a module that packed_find knows. A stack that `is_transposed` in its
 * files comes back in `shape`. */
weight *packed_bind(checkpoint *source, const char *module, tensor_shape shape, bool is_transposed);
