/* Random rows. Unless the weight says otherwise, values come to about 1 / sqrt(columns), so that a
 * matmul keeps the size of its input. None is denormal. */
#include "checkpoint/rows.h"

#include "base/hash.h"
#include "base/memory.h"
#include "checkpoint/small_floats.h"

/* About the root mean square of the random codes. */
#define E2M1_SIZE 2.9f
#define E4M3_SIZE 0.6f

static void invent_scale(weight_format format, float size, size_t group, row_draft draft) {
    if (format.mode == MODE_AFFINE) {
        float_store(format.type, draft.scales, group, 2 * size / (float)((1 << format.bits) - 1));
        float_store(format.type, draft.biases, group, -size);
    } else if (format.mode == MODE_NVFP4) {
        draft.scales[group] = float_to_e4m3(MAX(size / (1.5f * E2M1_SIZE), 0x1p-9f));
    } else {
        float scale = size / (format.bits == 8 ? E4M3_SIZE : E2M1_SIZE);
        draft.scales[group] = (uint8_t)(float_to_bits(scale) >> 23);
    }
}

void rows_invent(const weight *matrix, int32_t row, row_draft draft) {
    static const uint64_t exponents[] = {[FLOAT_F32] = 0x7F8000007F800000u,
                                         [FLOAT_F16] = 0x7C007C007C007C00u,
                                         [FLOAT_BF16] = 0x7F807F807F807F80u};
    weight_format format = matrix->format;
    uint64_t state = hash_add(matrix->seed, (uint64_t)row), fixed = 0, mask = 0;
    float size = matrix->spread > 0 ? matrix->spread : 1 / sqrtf((float)matrix->columns);
    if (format.bits) {
        for (size_t group = 0; group < (size_t)(matrix->columns / format.group); group++)
            invent_scale(format, size * (1.5f + 0.5f * random_signed(&state)), group, draft);
        mask = format.mode == MODE_MXFP8 ? 0x4040404040404040u : 0; /* codes stay below 2 */
    } else {
        for (size_t i = 0; i < WORD_BYTES / float_bytes(format.type); i++)
            float_store(format.type, &fixed, i, size);
        mask = exponents[format.type];
    }
    for (size_t at = 0, end = weight_value_bytes(matrix); at < end; at += WORD_BYTES) {
        uint64_t word = (random_next(&state) & ~mask) | (fixed & mask);
        memcpy(draft.values + at, &word, sizeof word);
    }
}
