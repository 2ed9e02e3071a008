/* What repack.cu takes. It is apart so that other kernels do not depend on the checkpoint's types.
 */
#pragma once

#include "backend/cuda/kernels/arguments.h"
#include "checkpoint/codebook.h"

/* A weight_format, with what the table of formats says of it. */
typedef struct cuda_format {
    float_type type;
    int32_t bits, group;
    code_kind codes;
    scale_kind scales;
    offset_kind offset;
    float book_factor;
} cuda_format;

/* Of a row as cuda_stage_row writes it, which for a codebook's is as floats. */
static inline cuda_format cuda_format_of(weight_format format) {
    const format_traits *traits = &format_table[format.id];
    cuda_format floats = {FLOAT_F32};
    cuda_format known = {format.type,   traits->bits,   format.group,
                         traits->codes, traits->scales, traits->offset};
    return traits->codes == CODES_BOOK ? floats : known;
}

/* Rows of one weight, as the checkpoint has them. */
typedef struct cuda_repack {
    cuda_matrix target;
    int32_t section;
    /* Each is a float bias, and then scales, any biases, and values; or else codebook_fields. */
    const uint8_t *rows;
    cuda_format format;
    int32_t row_bytes;
    int32_t count;
    int32_t columns;
    int32_t first_row;   /* in the weight */
    int32_t member_rows; /* of the weight, for each member of the target */
    int32_t target_row;  /* of the first of those, within the member's section */
    int32_t row_step;
} cuda_repack;

/* Rows of a table that came with the step. */
typedef struct cuda_lookup {
    const cuda_step *step;
    cuda_format format;
    int32_t row_bytes;
    cuda_rows output;
    float scale;
} cuda_lookup;
