/* The formats that weights can have, as a table with one row for each, like ggml's type traits. A
 * row is all that the reference needs to run a format; other back ends add kernels for it. */
#pragma once

#include "base/floats.h"

#include <stdbool.h>

typedef enum format_id {
    FORMAT_FLOATS,
    FORMAT_AFFINE2, /* a value is scale * code + bias */
    FORMAT_AFFINE3,
    FORMAT_AFFINE4,
    FORMAT_AFFINE5,
    FORMAT_AFFINE6,
    FORMAT_AFFINE8,
    FORMAT_MXFP4, /* a value is an E2M1 code times an E8M0 scale */
    FORMAT_MXFP8, /* E4M3 times E8M0 */
    FORMAT_NVFP4, /* E2M1 times E4M3 */
    FORMAT_COUNT,
} format_id;

/* A row of the table, and what it leaves open. */
typedef struct weight_format {
    float_type type; /* of its floats: the values, or else any scales and biases */
    format_id id;
    int32_t group; /* columns that share a scale; 0 for floats. Divides a row */
} weight_format;

/* A row of a matrix lies in up to three arrays. No pointer need be aligned. */
typedef struct weight_row {
    const uint8_t *values, *scales, *biases;
} weight_row;

/* One that is being written. Values go a word at a time, and the last word may reach past them. */
typedef struct row_draft {
    uint8_t *values, *scales, *biases;
} row_draft;

/* In bytes; 0 for an array that the format lacks. */
typedef struct row_sizes {
    size_t values, scales, biases;
} row_sizes;

/* As MLX's "mode". Kernels for GPUs know these numbers. */
typedef enum weight_mode { MODE_AFFINE, MODE_MXFP4, MODE_MXFP8, MODE_NVFP4 } weight_mode;

/* Writes `count` values of a row. When quantized, they start at a multiple of 32, and end at one or
 * with the row. */
typedef void format_decode_fn(weight_format format, weight_row row, size_t first, size_t count,
                              float *values);
/* Makes up a row whose values are about `size`. None is denormal. */
typedef void format_invent_fn(weight_format format, size_t columns, float size, uint64_t seed,
                              row_draft draft);

enum { ONE_FLOAT = -1 }; /* as a size: that of the format's type */

typedef struct format_traits {
    const char *name;
    int32_t block, block_bytes;      /* so many columns take so much of `values` */
    int32_t group, max_group;        /* the usual, and the largest. Each is `block` times 2^n */
    int32_t scale_bytes, bias_bytes; /* of a group */
    format_decode_fn *decode;
    format_invent_fn *invent;

    /* For code that depends on MLX's layout, in which the values are one little-endian stream of
     * codes. Any other format has no bits. */
    int32_t bits;
    weight_mode mode;
} format_traits;

extern const format_traits format_table[FORMAT_COUNT];

static inline bool format_is_quantized(weight_format format) {
    return format.id != FORMAT_FLOATS;
}

static inline bool formats_equal(weight_format a, weight_format b) {
    return a.type == b.type && a.id == b.id && a.group == b.group;
}

static inline int32_t format_bits(weight_format format) {
    return format_table[format.id].bits;
}

static inline weight_mode format_mode(weight_format format) {
    return format_table[format.id].mode;
}

static inline row_sizes format_row_sizes(weight_format format, size_t columns) {
    const format_traits *traits = &format_table[format.id];
    size_t each = float_bytes(format.type);
    if (!format_is_quantized(format))
        return (row_sizes){columns * each};
    size_t groups = columns / (size_t)format.group;
    return (row_sizes){
        columns / (size_t)traits->block * (size_t)traits->block_bytes,
        groups * (traits->scale_bytes == ONE_FLOAT ? each : (size_t)traits->scale_bytes),
        groups * (traits->bias_bytes == ONE_FLOAT ? each : (size_t)traits->bias_bytes)};
}

static inline void format_decode(weight_format format, weight_row row, size_t first, size_t count,
                                 float *values) {
    format_table[format.id].decode(format, row, first, count, values);
}

/* In its usual groups, with bf16 floats. */
weight_format format_usual(format_id id);
/* Whether the table allows it. */
bool format_has_group(format_id id, int32_t group);

/* Such as "bf16", "4-bit affine" or "mxfp4". */
const char *format_name(weight_format format);

/* For testing kernels: floats of each type, and each other row once, in various types and groups.
 */
enum { FORMAT_EXAMPLES = FORMAT_COUNT + FLOAT_BF16 };
weight_format format_example(int32_t index);

/* Spreads the first `count` codes of MLX's stream, a multiple of 8, to one byte each. */
void format_unpack_codes(const uint8_t *stream, int32_t bits, int32_t count, uint8_t *codes);
