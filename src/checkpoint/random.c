/* Random rows. */
#include "checkpoint/rows.h"

#include "base/hash.h"
#include "base/memory.h"
#include "checkpoint/codebook.h"
#include "checkpoint/small_floats.h"

/* About the root mean square of the random codes. */
#define E2M1_SIZE 2.9f
#define E4M3_SIZE 0.6f
#define IQ4_SIZE 67.0f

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

static void invent_codes(weight_format format, size_t columns, uint64_t seed, uint8_t *values) {
    bool is_wide = format_table[format.id].codes == CODES_E4M3; /* those stay below 2 */
    invent_values(format_row_sizes(format, columns).values, is_wide ? 0x4040404040404040u : 0, 0,
                  seed, values);
}

static float code_size(weight_format format) {
    static const float sizes[] = {
        [CODES_IQ4] = IQ4_SIZE, [CODES_E2M1] = E2M1_SIZE, [CODES_E4M3] = E4M3_SIZE};
    code_kind kind = format_table[format.id].codes;
    return kind == CODES_WHOLE ? (float)(1 << format_bits(format)) / 2 : sizes[kind];
}

void invent_small(weight_format format, size_t columns, float size, uint64_t seed,
                  row_draft draft) {
    scale_kind kind = format_table[format.id].scales;
    uint8_t *scales = draft.scales;
    if (kind == SCALES_E4M3_TIMES) {
        float factor = group_size(size, &seed) / 200;
        float_store(FLOAT_F32, scales, 0, factor);
        scales += sizeof factor;
        size /= factor;
    }
    for (size_t group = 0; group < columns / (size_t)format.group; group++) {
        float own = group_size(size, &seed);
        scales[group] = kind == SCALES_E8M0
                            ? (uint8_t)(float_to_bits(own / code_size(format)) >> 23)
                            : float_to_e4m3(MAX(own / (1.5f * E2M1_SIZE), 0x1p-9f));
    }
    invent_codes(format, columns, seed, draft.values);
}

/* Scales have either sign, as in ggml's files. */
void invent_scaled(weight_format format, size_t columns, float size, uint64_t seed,
                   row_draft draft) {
    for (size_t group = 0; group < columns / (size_t)format.group; group++) {
        float own = group_size(size, &seed) / code_size(format);
        float_store(format.type, draft.scales, group, random_below(&seed, 2) ? own : -own);
    }
    invent_codes(format, columns, seed, draft.values);
}

/* Steps reach the largest that ggml's type can hold. */
void invent_stepped(weight_format format, size_t columns, float size, uint64_t seed,
                    row_draft draft) {
    bool has_minimum = format_table[format.id].offset == OFFSET_MINIMUM;
    int32_t groups = SUPER_COLUMNS / format.group;
    int32_t top = has_minimum                ? (format.group == 16 ? 15 : 63)
                  : format.id == FORMAT_Q6_K ? 128
                                             : 32;
    for (uint8_t *at = draft.scales; at < draft.scales + format_row_sizes(format, columns).scales;
         at += format_row_sizes(format, SUPER_COLUMNS).scales) {
        float unit = 2 * group_size(size, &seed) / code_size(format) / (float)top;
        float_store(FLOAT_F16, at, 0, unit);
        float_store(FLOAT_F16, at, 1, has_minimum ? unit * (code_size(format) - 0.5f) : 0);
        uint8_t *steps = at + SUPER_UNIT_BYTES;
        for (int32_t i = 0; i < groups; i++) {
            int32_t step =
                has_minimum ? random_below(&seed, top + 1) : random_below(&seed, 2 * top) - top;
            int32_t minimum = step ^ random_below(&seed, top / 8 + 1);
            steps[i] = (uint8_t)(has_minimum && groups == 16 ? step | minimum << 4 : step);
            if (has_minimum && groups == 8)
                steps[groups + i] = (uint8_t)minimum;
        }
    }
    invent_codes(format, columns, seed, draft.values);
}

void invent_book(weight_format format, size_t columns, float size, uint64_t seed, row_draft draft) {
    size_t bytes = format_row_sizes(format, columns).values;
    invent_values(bytes, 0, 0, random_next(&seed), draft.values);
    codebook_block block;
    codebook_set_unit(format.id, draft.values, 1);
    codebook_expand(format.id, draft.values, &block);
    float squares = 0;
    for (int i = 0; i < SUPER_COLUMNS; i++) {
        int32_t units = block.steps[i / 16] * block.levels[i];
        squares += powf(block.unit * (float)units, 2);
    }
    size /= 1.5f * sqrtf(squares / SUPER_COLUMNS);
    for (size_t at = 0; at < bytes; at += (size_t)format_table[format.id].block_bytes)
        codebook_set_unit(format.id, draft.values + at, group_size(size, &seed));
}
