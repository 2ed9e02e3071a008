/* Random rows. */
#include "checkpoint/rows.h"

#include "base/hash.h"
#include "base/memory.h"
#include "checkpoint/small_floats.h"

/* About the root mean square of the random codes. */
#define E2M1_SIZE 2.9f
#define E4M3_SIZE 0.6f

/* Of each random word, the bits in `mask` are taken from `fixed`. */
static void invent_values(size_t bytes, uint64_t mask, uint64_t fixed, uint64_t seed,
                          uint8_t *values) {
    for (size_t at = 0; at < bytes; at += WORD_BYTES) {
        uint64_t word = (random_next(&seed) & ~mask) | (fixed & mask);
        memcpy(values + at, &word, sizeof word);
    }
}

void invent_floats(weight_format format, size_t columns, float size, uint64_t seed,
                   row_draft draft) {
    static const uint64_t exponents[] = {[FLOAT_F32] = 0x7F8000007F800000u,
                                         [FLOAT_F16] = 0x7C007C007C007C00u,
                                         [FLOAT_BF16] = 0x7F807F807F807F80u};
    uint64_t fixed = 0;
    for (size_t i = 0; i < WORD_BYTES / float_bytes(format.type); i++)
        float_store(format.type, &fixed, i, size);
    invent_values(columns * float_bytes(format.type), exponents[format.type], fixed, seed,
                  draft.values);
}

static float group_size(float size, uint64_t *seed) {
    return size * (1.5f + 0.5f * random_signed(seed));
}

void invent_affine(weight_format format, size_t columns, float size, uint64_t seed,
                   row_draft draft) {
    float top_code = (float)((1 << format_bits(format)) - 1);
    for (size_t group = 0; group < columns / (size_t)format.group; group++) {
        float own = group_size(size, &seed);
        float_store(format.type, draft.scales, group, 2 * own / top_code);
        float_store(format.type, draft.biases, group, -own);
    }
    invent_values(format_row_sizes(format, columns).values, 0, 0, seed, draft.values);
}

void invent_small(weight_format format, size_t columns, float size, uint64_t seed,
                  row_draft draft) {
    bool is_wide = format.id == FORMAT_MXFP8;
    for (size_t group = 0; group < columns / (size_t)format.group; group++) {
        float own = group_size(size, &seed);
        draft.scales[group] =
            format.id == FORMAT_NVFP4
                ? float_to_e4m3(MAX(own / (1.5f * E2M1_SIZE), 0x1p-9f))
                : (uint8_t)(float_to_bits(own / (is_wide ? E4M3_SIZE : E2M1_SIZE)) >> 23);
    }
    uint64_t mask = is_wide ? 0x4040404040404040u : 0; /* codes stay below 2 */
    invent_values(format_row_sizes(format, columns).values, mask, 0, seed, draft.values);
}
