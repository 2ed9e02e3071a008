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
    FORMAT_MXFP4,        /* a value is an E2M1 code times an E8M0 scale */
    FORMAT_MXFP8,        /* E4M3 times E8M0 */
    FORMAT_NVFP4,        /* E2M1 times E4M3 */
    FORMAT_NVFP4_SCALED, /* the same, times a float of the row's */
    FORMAT_FP8,          /* E4M3 times a float */
    FORMAT_SYMMETRIC4,   /* scale * (code - 2^(bits - 1)) */
    FORMAT_SYMMETRIC5,
    FORMAT_SYMMETRIC8,
    FORMAT_IQ4_NL, /* from here on, they hold the values of ggml's types of these names */
    FORMAT_IQ4_XS,
    FORMAT_Q2_K,
    FORMAT_Q3_K,
    FORMAT_Q4_K,
    FORMAT_Q5_K,
    FORMAT_Q6_K,
    FORMAT_IQ1_S, /* from here on, see codebook.h */
    FORMAT_IQ1_M,
    FORMAT_IQ2_XXS,
    FORMAT_IQ2_XS,
    FORMAT_IQ2_S,
    FORMAT_IQ3_XXS,
    FORMAT_IQ3_S,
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
typedef enum weight_mode {
    MODE_AFFINE,
    MODE_MXFP4,
    MODE_MXFP8,
    MODE_NVFP4,
    MODE_NONE, /* MLX lacks the format */
} weight_mode;

/* Kernels are written over the three traits below. A value is
 *
 *   scale * (its code's level - the center) + bias
 *
 * with a scale and a bias for each group. But for a codebook, a row's `values` are one
 * little-endian stream of codes. */
typedef enum code_kind {
    CODES_WHOLE,
    CODES_IQ4, /* indices into iq4_levels */
    CODES_E2M1,
    CODES_E4M3,
    CODES_BOOK, /* `values` are ggml's blocks, scales and all */
} code_kind;

/* What a row's `scales` hold. */
typedef enum scale_kind {
    SCALES_FLOAT,
    SCALES_E8M0,
    SCALES_E4M3,
    SCALES_E4M3_TIMES, /* an f32 that multiplies them all, and then one for each group */
    /* For each super-block: an f16 unit of scales, an f16 unit of minimums, and then for each group
     * an int8 number of units. */
    SCALES_STEPPED,
} scale_kind;

typedef enum offset_kind {
    OFFSET_NONE,
    OFFSET_CENTER, /* of 2^(bits - 1) */
    OFFSET_BIAS,   /* a float in `biases` */
    /* A bias of minus some units of minimums. Their numbers, as uint8, follow the super-block's
     * scales; but in groups of 16, each scale's byte has the scale below and the minimum above. */
    OFFSET_MINIMUM,
} offset_kind;

enum { SUPER_COLUMNS = 256, SUPER_UNIT_BYTES = 4 };

extern const int8_t iq4_levels[16];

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
    int32_t block, block_bytes; /* so many columns take so much of `values` */
    int32_t group, max_group;   /* the usual, and the largest: `block` times 2^n, or the same */
    int32_t scale_bytes, bias_bytes; /* of a group */
    format_decode_fn *decode;
    format_invent_fn *invent;
    int32_t bits; /* of a code in the stream; 0 for floats and codebooks */
    weight_mode mode;
    code_kind codes;
    scale_kind scales;
    offset_kind offset;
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

static inline int32_t format_center(weight_format format) {
    return format_table[format.id].offset == OFFSET_CENTER ? 1 << (format_bits(format) - 1) : 0;
}

/* A row's length is a multiple of this. */
static inline int32_t format_column_step(weight_format format) {
    int32_t block = format_table[format.id].block;
    return format.group > block ? format.group : block;
}

static inline row_sizes format_row_sizes(weight_format format, size_t columns) {
    const format_traits *traits = &format_table[format.id];
    size_t each = float_bytes(format.type);
    if (!format_is_quantized(format))
        return (row_sizes){columns * each};
    size_t groups = columns / (size_t)format.group;
    size_t shared = traits->scales == SCALES_STEPPED ? columns / SUPER_COLUMNS * SUPER_UNIT_BYTES
                    : traits->scales == SCALES_E4M3_TIMES ? sizeof(float)
                                                          : 0;
    return (row_sizes){
        columns / (size_t)traits->block * (size_t)traits->block_bytes,
        shared + groups * (traits->scale_bytes == ONE_FLOAT ? each : (size_t)traits->scale_bytes),
        groups * (traits->bias_bytes == ONE_FLOAT ? each : (size_t)traits->bias_bytes)};
}

static inline void format_decode(weight_format format, weight_row row, size_t first, size_t count,
                                 float *values) {
    format_table[format.id].decode(format, row, first, count, values);
}

typedef struct group_map {
    float scale, bias;
} group_map;

/* Of one group of a row of codes. */
group_map format_group_map(weight_format format, weight_row row, size_t group);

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

/* Spreads the first `count` codes of a stream, a multiple of 8, to one byte each. */
void format_unpack_codes(const uint8_t *stream, int32_t bits, int32_t count, uint8_t *codes);
/* The other way, for a multiple of 32. Overwrites up to a word past the stream's end. */
void format_pack_codes(const uint8_t *codes, int32_t bits, int32_t count, uint8_t *stream);
