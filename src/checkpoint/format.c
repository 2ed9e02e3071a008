#include "checkpoint/format.h"

#include "base/memory.h"
#include "checkpoint/rows.h"

const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};

/* clang-format off */
#define AFFINE(bits) \
    {#bits "-bit affine", 32, 4 * (bits), 64, 128, ONE_FLOAT, ONE_FLOAT, decode_affine, \
     invent_affine, bits, MODE_AFFINE, CODES_WHOLE, SCALES_FLOAT, OFFSET_BIAS}
#define SMALL(name, group, bits, mode, codes, scales) \
    {name, group, (group) * (bits) / 8, group, group, 1, 0, decode_codes, invent_small, bits, \
     mode, codes, scales}
#define SCALED(name, group, max_group, bits, codes, offset) \
    {name, 32, 4 * (bits), group, max_group, ONE_FLOAT, 0, decode_codes, invent_scaled, bits, \
     MODE_NONE, codes, SCALES_FLOAT, offset}
#define STEPPED(name, group, scale_bytes, bits, codes, offset) \
    {name, SUPER_COLUMNS, 32 * (bits), group, group, scale_bytes, 0, decode_codes, \
     invent_stepped, bits, MODE_NONE, codes, SCALES_STEPPED, offset}
#define BOOK(name, group, bytes) \
    {name, SUPER_COLUMNS, bytes, group, group, 0, 0, decode_book, invent_book, 0, MODE_NONE, \
     CODES_BOOK}
/* clang-format on */

const format_traits format_table[FORMAT_COUNT] = {
    [FORMAT_FLOATS] = {"float", 1, ONE_FLOAT, 0, 0, 0, 0, decode_floats, invent_floats},
    [FORMAT_AFFINE2] = AFFINE(2),
    [FORMAT_AFFINE3] = AFFINE(3),
    [FORMAT_AFFINE4] = AFFINE(4),
    [FORMAT_AFFINE5] = AFFINE(5),
    [FORMAT_AFFINE6] = AFFINE(6),
    [FORMAT_AFFINE8] = AFFINE(8),
    [FORMAT_MXFP4] = SMALL("mxfp4", 32, 4, MODE_MXFP4, CODES_E2M1, SCALES_E8M0),
    [FORMAT_MXFP8] = SMALL("mxfp8", 32, 8, MODE_MXFP8, CODES_E4M3, SCALES_E8M0),
    [FORMAT_NVFP4] = SMALL("nvfp4", 16, 4, MODE_NVFP4, CODES_E2M1, SCALES_E4M3),
    [FORMAT_NVFP4_SCALED] = SMALL("scaled-nvfp4", 16, 4, MODE_NONE, CODES_E2M1, SCALES_E4M3_TIMES),
    [FORMAT_FP8] = SCALED("fp8", 128, 128, 8, CODES_E4M3, OFFSET_NONE),
    [FORMAT_SYMMETRIC4] = SCALED("4-bit symmetric", 32, 128, 4, CODES_WHOLE, OFFSET_CENTER),
    [FORMAT_SYMMETRIC5] = SCALED("5-bit symmetric", 32, 32, 5, CODES_WHOLE, OFFSET_CENTER),
    [FORMAT_SYMMETRIC8] = SCALED("8-bit symmetric", 32, 128, 8, CODES_WHOLE, OFFSET_CENTER),
    [FORMAT_IQ4_NL] = SCALED("IQ4_NL", 32, 32, 4, CODES_IQ4, OFFSET_NONE),
    [FORMAT_IQ4_XS] = STEPPED("IQ4_XS", 32, 1, 4, CODES_IQ4, OFFSET_NONE),
    [FORMAT_Q2_K] = STEPPED("Q2_K", 16, 1, 2, CODES_WHOLE, OFFSET_MINIMUM),
    [FORMAT_Q3_K] = STEPPED("Q3_K", 16, 1, 3, CODES_WHOLE, OFFSET_CENTER),
    [FORMAT_Q4_K] = STEPPED("Q4_K", 32, 2, 4, CODES_WHOLE, OFFSET_MINIMUM),
    [FORMAT_Q5_K] = STEPPED("Q5_K", 32, 2, 5, CODES_WHOLE, OFFSET_MINIMUM),
    [FORMAT_Q6_K] = STEPPED("Q6_K", 16, 1, 6, CODES_WHOLE, OFFSET_CENTER),
    [FORMAT_IQ1_S] = BOOK("IQ1_S", 32, 50),
    [FORMAT_IQ1_M] = BOOK("IQ1_M", 16, 56),
    [FORMAT_IQ2_XXS] = BOOK("IQ2_XXS", 32, 66),
    [FORMAT_IQ2_XS] = BOOK("IQ2_XS", 16, 74),
    [FORMAT_IQ2_S] = BOOK("IQ2_S", 16, 82),
    [FORMAT_IQ3_XXS] = BOOK("IQ3_XXS", 32, 98),
    [FORMAT_IQ3_S] = BOOK("IQ3_S", 32, 110),
};

weight_format format_usual(format_id id) {
    return (weight_format){FLOAT_BF16, id, format_table[id].group};
}

bool format_has_group(format_id id, int32_t group) {
    const format_traits *traits = &format_table[id];
    return group == traits->group ||
           (group >= traits->block && group <= traits->max_group && !(group & (group - 1)));
}

const char *format_name(weight_format format) {
    static const char *const types[] = {
        [FLOAT_F32] = "f32", [FLOAT_F16] = "f16", [FLOAT_BF16] = "bf16"};
    return format_is_quantized(format) ? format_table[format.id].name : types[format.type];
}

weight_format format_example(int32_t index) {
    format_id id = (format_id)MAX(index - FLOAT_BF16, FORMAT_FLOATS);
    const format_traits *traits = &format_table[id];
    return (weight_format){(float_type)((index + 2) % 3), id,
                           MIN(traits->block << 2 * index % 3, traits->max_group)};
}
