#include "checkpoint/ggml.h"

#include "base/memory.h"
#include "base/ranges.h"

/* ---- Splitting blocks ------------------------------------------------------------------------ */

typedef uint32_t bytes_16 __attribute__((vector_size(16)));

/* ggml's usual plane: each run of `run` bytes holds the fields of `run` columns in its lowest bits,
 * those of the next `run` columns above them, and so on. They join the codes from bit `shift` up.
 */
static inline __attribute__((always_inline)) void add_plane(const uint8_t *restrict bytes,
                                                            const int run, const int bits,
                                                            const int shift, const int columns,
                                                            uint8_t *restrict codes) {
    const int width = MIN(run, (int)sizeof(bytes_16)), fields = 8 / bits;
    for (int at = 0; at < columns / fields; at += width) {
        bytes_16 stored = {0}, some = {0};
        memcpy(&stored, bytes + at, (size_t)width);
        uint8_t *target = codes + at / run * run * fields + at % run;
#pragma GCC unroll 8
        for (int field = 0; field < fields; field++, target += run) {
            memcpy(&some, target, (size_t)width);
            some |= (stored >> field * bits & ((1u << bits) - 1) * 0x01010101u) << shift;
            memcpy(target, &some, (size_t)width);
        }
    }
}

/* The same for the first plane of 32 columns, with one bit each in runs of one byte. */
static void add_bits(const uint8_t *bytes, int shift, uint8_t *codes) {
    for (size_t i = 0; i < 4; i++) {
        uint64_t spread =
            (bytes[i] * 0x0101010101010101u & 0x8040201008040201u) + 0x7F7F7F7F7F7F7F7Fu;
        memcpy(codes + 8 * i, &(uint64_t){(spread & 0x8080808080808080u) >> (7 - shift)}, 8);
    }
}

static void split_q4_0(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block, 2);
    add_plane(block + 2, 16, 4, 0, 32, to.values);
}

static void split_q4_1(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block, 2);
    memcpy(to.biases, block + 2, 2);
    add_plane(block + 4, 16, 4, 0, 32, to.values);
}

static void split_q5_0(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block, 2);
    add_bits(block + 2, 4, to.values);
    add_plane(block + 6, 16, 4, 0, 32, to.values);
}

static void split_q5_1(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block, 2);
    split_q5_0(block + 2, (row_draft){to.values, to.biases});
}

static void split_q8_0(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block, 2);
    bytes_16 codes[2];
    memcpy(codes, block + 2, sizeof codes);
    codes[0] ^= 0x80808080u;
    codes[1] ^= 0x80808080u;
    memcpy(to.values, codes, sizeof codes);
}

static void split_mxfp4(const uint8_t *block, row_draft to) {
    to.scales[0] = block[0];
    add_plane(block + 1, 16, 4, 0, 32, to.values);
}

/* Its scales have no sign, and NaN stands for zero. */
static void split_nvfp4(const uint8_t *block, row_draft to) {
    for (int i = 0; i < 4; i++)
        to.scales[i] = block[i] == 0x7F ? 0 : block[i] & 0x7F;
    add_plane(block + 4, 8, 4, 0, 64, to.values);
}

static void split_q2_k(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block + 80, SUPER_UNIT_BYTES);
    memcpy(to.scales + SUPER_UNIT_BYTES, block, 16);
    add_plane(block + 16, 32, 2, 0, SUPER_COLUMNS, to.values);
}

static void center_steps(uint8_t *steps, int count) {
    for (int i = 0; i < count; i++)
        steps[i] -= 32;
}

static void split_q3_k(const uint8_t *block, row_draft to) {
    uint8_t *steps = to.scales + SUPER_UNIT_BYTES;
    memcpy(to.scales, block + 108, 2);
    add_plane(block + 96, 8, 4, 0, 16, steps);
    add_plane(block + 104, 4, 2, 4, 16, steps);
    center_steps(steps, 16);
    add_plane(block, 32, 1, 2, SUPER_COLUMNS, to.values);
    add_plane(block + 32, 32, 2, 0, SUPER_COLUMNS, to.values);
}

/* Eight bytes hold the first four scales and minimums, under the high bits of the last four. */
static void split_k_scales(const uint8_t *block, uint8_t *scales) {
    memcpy(scales, block, SUPER_UNIT_BYTES);
    uint32_t words[3], steps[4];
    memcpy(words, block + SUPER_UNIT_BYTES, sizeof words);
    for (size_t i = 0; i < 2; i++) {
        steps[2 * i] = words[i] & 0x3F3F3F3Fu;
        steps[2 * i + 1] = (words[i] >> 2 & 0x30303030u) | (words[2] >> 4 * i & 0x0F0F0F0Fu);
    }
    memcpy(scales + SUPER_UNIT_BYTES, steps, sizeof steps);
}

static void split_q4_k(const uint8_t *block, row_draft to) {
    split_k_scales(block, to.scales);
    add_plane(block + 16, 32, 4, 0, SUPER_COLUMNS, to.values);
}

static void split_q5_k(const uint8_t *block, row_draft to) {
    split_k_scales(block, to.scales);
    add_plane(block + 16, 32, 1, 4, SUPER_COLUMNS, to.values);
    add_plane(block + 48, 32, 4, 0, SUPER_COLUMNS, to.values);
}

static void split_q6_k(const uint8_t *block, row_draft to) {
    memcpy(to.scales, block + 208, 2);
    memcpy(to.scales + SUPER_UNIT_BYTES, block + 192, 16);
    add_plane(block, 64, 4, 0, SUPER_COLUMNS, to.values);
    add_plane(block + 128, 32, 2, 4, SUPER_COLUMNS, to.values);
}

static void split_iq4_xs(const uint8_t *block, row_draft to) {
    uint8_t *steps = to.scales + SUPER_UNIT_BYTES;
    memcpy(to.scales, block, 2);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
        steps[i] = (uint8_t)(((block[2 + i / 4] >> i % 4 * 2 & 3) << 4 |
                              (block[4 + i / 2] >> i % 2 * 4 & 15)) -
                             32);
    add_plane(block + 8, 16, 4, 0, SUPER_COLUMNS, to.values);
}

static const ggml_layout layouts[] = {
    {0, {FLOAT_F32}},
    {1, {FLOAT_F16}},
    {2, {FLOAT_F16, FORMAT_SYMMETRIC4, 32}, split_q4_0},
    {3, {FLOAT_F16, FORMAT_AFFINE4, 32}, split_q4_1},
    {6, {FLOAT_F16, FORMAT_SYMMETRIC5, 32}, split_q5_0},
    {7, {FLOAT_F16, FORMAT_AFFINE5, 32}, split_q5_1},
    {8, {FLOAT_F16, FORMAT_SYMMETRIC8, 32}, split_q8_0},
    {10, {FLOAT_F16, FORMAT_Q2_K, 16}, split_q2_k},
    {11, {FLOAT_F16, FORMAT_Q3_K, 16}, split_q3_k},
    {12, {FLOAT_F16, FORMAT_Q4_K, 32}, split_q4_k},
    {13, {FLOAT_F16, FORMAT_Q5_K, 32}, split_q5_k},
    {14, {FLOAT_F16, FORMAT_Q6_K, 16}, split_q6_k},
    {16, {FLOAT_F16, FORMAT_IQ2_XXS, 32}},
    {17, {FLOAT_F16, FORMAT_IQ2_XS, 16}},
    {18, {FLOAT_F16, FORMAT_IQ3_XXS, 32}},
    {19, {FLOAT_F16, FORMAT_IQ1_S, 32}},
    {20, {FLOAT_F16, FORMAT_IQ4_NL, 32}, split_q4_0},
    {21, {FLOAT_F16, FORMAT_IQ3_S, 32}},
    {22, {FLOAT_F16, FORMAT_IQ2_S, 16}},
    {23, {FLOAT_F16, FORMAT_IQ4_XS, 32}, split_iq4_xs},
    {29, {FLOAT_F16, FORMAT_IQ1_M, 16}},
    {30, {FLOAT_BF16}},
    {39, {FLOAT_BF16, FORMAT_MXFP4, 32}, split_mxfp4},
    {40, {FLOAT_BF16, FORMAT_NVFP4, 16}, split_nvfp4},
    {43, {FLOAT_F32, FORMAT_FP8, 32}},
};

const ggml_layout *ggml_layout_find(uint32_t type) {
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        if (layouts[i].type == type)
            return &layouts[i];
    return NULL;
}

/* ---- Rows ------------------------------------------------------------------------------------ */

static size_t stored_bytes(const weight *matrix) {
    const ggml_layout *layout = matrix->packed;
    return ggml_layout_bytes(layout, (size_t)matrix->columns);
}

static size_t scratch_bytes(const weight *matrix) {
    return RANGES_ARE_COPIED && matrix->mapped ? stored_bytes(matrix) : 0;
}

/* The factors lie in `data.scales`. */
static float factor_of(const weight *matrix, int32_t row) {
    return matrix->data.scales ? float_load(FLOAT_F32, matrix->data.scales, (size_t)row) : 1;
}

static void read_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const ggml_layout *layout = matrix->packed;
    size_t bytes = stored_bytes(matrix);
    uint64_t start = (uint64_t)row * bytes;
    const uint8_t *stored = matrix->mapped ? ranges_read(matrix->data.values, start, bytes, scratch)
                                           : matrix->data.values + start;
    size_t scale_bytes = weight_row_sizes(matrix).scales;
    if (matrix->format.id == FORMAT_FP8) {
        memcpy(draft.values, stored, bytes);
        for (size_t i = 0; i < scale_bytes / sizeof(float); i++)
            float_store(FLOAT_F32, draft.scales, i, factor_of(matrix, row));
        return;
    }
    memset(draft.scales, 0, scale_bytes);
    if (matrix->format.id == FORMAT_NVFP4_SCALED) {
        float_store(FLOAT_F32, draft.scales, 0, factor_of(matrix, row));
        draft.scales += sizeof(float);
    }
    const gguf_type *type = gguf_type_of(layout->type);
    row_sizes each = format_row_sizes(layout->format, type->block);
    const int32_t bits = format_bits(layout->format);
    for (int32_t left = matrix->columns, count; left > 0; left -= count) {
        uint8_t codes[4 * SUPER_COLUMNS];
        count = MIN(left, (int32_t)sizeof codes);
        memset(codes, 0, (size_t)count);
        for (int32_t at = 0; at < count; at += (int32_t)type->block, stored += type->block_bytes) {
            layout->split(stored, (row_draft){codes + at, draft.scales, draft.biases});
            draft.scales += each.scales;
            draft.biases += each.biases;
        }
        format_pack_codes(codes, bits, count, draft.values);
        draft.values += (size_t)(count / 8 * bits);
    }
}

static void forget_rows(const weight *matrix, int32_t first, int32_t count) {
    uint64_t bytes = stored_bytes(matrix);
    if (matrix->mapped)
        ranges_forget(matrix->data.values, (uint64_t)first * bytes, (uint64_t)count * bytes);
}

bool ggml_layout_bind(const ggml_layout *layout, const uint8_t *place, const float *factors,
                      weight *matrix) {
    static const weight_packing packing = {scratch_bytes, read_row, forget_rows};
    weight_format *format = &matrix->format;
    *format = layout->format;
    if (factors && format->id == FORMAT_NVFP4)
        format->id = FORMAT_NVFP4_SCALED;
    bool is_fp8 = format->id == FORMAT_FP8;
    while (is_fp8 && format_has_group(FORMAT_FP8, 2 * format->group) &&
           matrix->columns % (2 * format->group) == 0)
        format->group *= 2;
    matrix->source = layout->split || is_fp8 ? WEIGHT_REPACKED : WEIGHT_STORED;
    matrix->data = (weight_row){place, (const uint8_t *)factors};
    matrix->packing = &packing;
    matrix->packed = layout;
    matrix->stored_as = gguf_type_of(layout->type)->name;
    return matrix->columns % ggml_layout_step(layout) == 0 &&
           (!factors || is_fp8 || format->id == FORMAT_NVFP4_SCALED);
}
