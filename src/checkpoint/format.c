#include "checkpoint/format.h"

#include "base/memory.h"
#include "checkpoint/rows.h"

#define AFFINE(bits)                                                                       \
    {                                                                                      \
#bits "-bit affine", 32, 4 * (bits), 64, 128, ONE_FLOAT, ONE_FLOAT, decode_affine, \
            invent_affine, bits, MODE_AFFINE                                               \
    }

const format_traits format_table[FORMAT_COUNT] = {
    /* name, block and its bytes, usual and largest group, bytes of a scale and of a bias */
    [FORMAT_FLOATS] = {"float", 1, ONE_FLOAT, 0, 0, 0, 0, decode_floats, invent_floats},
    [FORMAT_AFFINE2] = AFFINE(2),
    [FORMAT_AFFINE3] = AFFINE(3),
    [FORMAT_AFFINE4] = AFFINE(4),
    [FORMAT_AFFINE5] = AFFINE(5),
    [FORMAT_AFFINE6] = AFFINE(6),
    [FORMAT_AFFINE8] = AFFINE(8),
    [FORMAT_MXFP4] = {"mxfp4", 32, 16, 32, 32, 1, 0, decode_small, invent_small, 4, MODE_MXFP4},
    [FORMAT_MXFP8] = {"mxfp8", 32, 32, 32, 32, 1, 0, decode_small, invent_small, 8, MODE_MXFP8},
    [FORMAT_NVFP4] = {"nvfp4", 16, 8, 16, 16, 1, 0, decode_small, invent_small, 4, MODE_NVFP4},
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
