#include "checkpoint/weight.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"

#include <math.h>

/* Inner loops run over a fixed count of items in a local array, which compilers vectorize at -O2.
 * Words are little-endian, as in the files. */
enum { BLOCK = 32, LANES = 8, MAX_GROUP = 128, WORD_BYTES = sizeof(uint64_t) };

static size_t float_row_bytes(const weight *matrix) {
    return (size_t)matrix->columns * float_bytes(matrix->format.type);
}

static size_t value_row_bytes(const weight *matrix) {
    size_t bits = (size_t)matrix->format.bits;
    return bits ? (size_t)matrix->columns * bits / 8 : float_row_bytes(matrix);
}

static size_t scale_row_bytes(const weight *matrix) {
    return matrix->format.bits ? float_row_bytes(matrix) / (size_t)matrix->format.group : 0;
}

static size_t row_bytes(const weight *matrix) {
    return value_row_bytes(matrix) + 2 * scale_row_bytes(matrix);
}

uint64_t weight_bytes(const weight *matrix) {
    return (uint64_t)matrix->rows * row_bytes(matrix);
}

size_t weight_scratch_bytes(const weight *matrix) {
    /* Values are written a word at a time, and the last word may reach past them. */
    return matrix->source == WEIGHT_STORED ? 0 : ROUND_UP(row_bytes(matrix) + WORD_BYTES, 16);
}

static void widen_block(float_type type, const uint8_t *source, float *restrict values) {
    if (type == FLOAT_F32) {
        memcpy(values, source, BLOCK * sizeof *values);
        return;
    }
    uint16_t halves[BLOCK];
    memcpy(halves, source, sizeof halves);
    if (type == FLOAT_BF16)
        for (int i = 0; i < BLOCK; i++)
            values[i] = float_from_bf16(halves[i]);
    else
        for (int i = 0; i < BLOCK; i++)
            values[i] = float_from_f16(halves[i]);
}

static void widen(float_type type, const uint8_t *source, size_t count, float *values) {
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        widen_block(type, source + at * float_bytes(type), values + at);
    for (; at < count; at++)
        values[at] = float_load(type, source, at);
}

/* ---- Streams of codes: eight codes fill `bits` bytes ----------------------------------------- */

/* Overwrites up to a word past the codes. */
static void pack_block(const uint8_t codes[BLOCK], int32_t bits, uint8_t *stream) {
    for (int at = 0; at < BLOCK; at += 8, stream += bits) {
        uint64_t word;
        memcpy(&word, codes + at, sizeof word);
        word = (word & 0x00FF00FF00FF00FFu) | (word & 0xFF00FF00FF00FF00u) >> (8 - bits);
        word = (word & 0x0000FFFF0000FFFFu) | (word & 0xFFFF0000FFFF0000u) >> (16 - 2 * bits);
        word = (word & 0x00000000FFFFFFFFu) | (word & 0xFFFFFFFF00000000u) >> (32 - 4 * bits);
        memcpy(stream, &word, sizeof word);
    }
}

/* Moves the eight codes at the bottom of a word to one byte each. */
static uint64_t spread_codes(uint64_t word, int32_t bits) {
    uint64_t fours = ((uint64_t)1 << 4 * bits) - 1;
    uint64_t twos = (((uint64_t)1 << 2 * bits) - 1) * 0x0000000100000001u;
    uint64_t ones = (((uint64_t)1 << bits) - 1) * 0x0001000100010001u;
    word = (word & fours) | (word >> 4 * bits & fours) << 32;
    word = (word & twos) | (word >> 2 * bits & twos) << 16;
    return (word & ones) | (word >> bits & ones) << 8;
}

static void unpack_nibbles(const uint8_t *restrict stream, uint8_t *restrict codes) {
    for (size_t i = 0; i < BLOCK / 2; i++) {
        codes[2 * i] = stream[i] & 15;
        codes[2 * i + 1] = stream[i] >> 4;
    }
}

void weight_unpack_codes(const uint8_t *stream, int32_t bits, int32_t count, uint8_t *codes) {
    const uint8_t *end = stream + (size_t)count / 8 * (size_t)bits;
    if (bits == 8) {
        memcpy(codes, stream, (size_t)count);
        return;
    }
    if (bits == 4)
        for (; end - stream >= BLOCK / 2; stream += BLOCK / 2, codes += BLOCK)
            unpack_nibbles(stream, codes);
    for (; stream < end; stream += bits, codes += 8) {
        uint64_t word = 0;
        if (end - stream >= WORD_BYTES)
            memcpy(&word, stream, WORD_BYTES);
        else
            for (int32_t i = 0; i < bits; i++)
                word |= (uint64_t)stream[i] << 8 * i;
        word = spread_codes(word, bits);
        memcpy(codes, &word, sizeof word);
    }
}

/* ---- Rows that are made in scratch memory ---------------------------------------------------- */

typedef struct row_draft {
    uint8_t *scales, *biases, *values;
} row_draft;

typedef struct affine {
    float scale, bias;
} affine;

/* MLX's rule: the end of the range that is further from zero is code 0, and the scale is then
 * nudged so that zero has a code too. */
static affine choose_affine(const float *values, int32_t count, float top_code) {
    float lows[LANES], highs[LANES];
    memcpy(lows, values, sizeof lows);
    memcpy(highs, values, sizeof highs);
    for (const float *next = values + LANES; next < values + count; next += LANES)
        for (int i = 0; i < LANES; i++) {
            lows[i] = MIN(lows[i], next[i]);
            highs[i] = MAX(highs[i], next[i]);
        }
    float low = lows[0], high = highs[0];
    for (int i = 1; i < LANES; i++) {
        low = MIN(low, lows[i]);
        high = MAX(high, highs[i]);
    }
    bool from_low = fabsf(low) > fabsf(high);
    float edge = from_low ? low : high, spacing = MAX((high - low) / top_code, 1e-7f);
    float scale = from_low ? spacing : -spacing, steps = rintf(edge / scale);
    return steps != 0 ? (affine){edge / steps, edge} : (affine){scale, 0};
}

static void round_block(const float *values, affine map, float top_code, uint8_t *restrict codes) {
    float clamped[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        float code = (values[i] - map.bias) / map.scale;
        code = MIN(code, top_code);
        clamped[i] = MAX(code, 0.0f);
    }
    for (int i = 0; i < BLOCK; i++) /* adding 2^23 rounds to the nearest integer, ties to even */
        codes[i] = (uint8_t)float_to_bits(clamped[i] + 0x1p23f);
}

static void round_row(const weight *matrix, int32_t row, row_draft draft) {
    weight_format format = matrix->format;
    const uint8_t *source = matrix->data.values + (size_t)row * float_row_bytes(matrix);
    size_t size = (size_t)format.group, groups = (size_t)matrix->columns / size;
    float top_code = (float)((1 << format.bits) - 1), values[MAX_GROUP] = {0};
    for (size_t group = 0; group < groups; group++) {
        widen(format.type, source + group * size * float_bytes(format.type), size, values);
        affine map = choose_affine(values, format.group, top_code);
        float_store(format.type, draft.scales, group, map.scale);
        float_store(format.type, draft.biases, group, map.bias);
        for (size_t at = 0; at < size; at += BLOCK) {
            uint8_t codes[BLOCK];
            round_block(values + at, map, top_code, codes);
            pack_block(codes, format.bits, draft.values);
            draft.values += (size_t)format.bits * (BLOCK / 8);
        }
    }
}

/* Values come to about 1 / sqrt(columns), so that a product keeps the size of its input. Floats
 * all have one exponent, and so none is denormal. */
static void invent_row(const weight *matrix, int32_t row, row_draft draft) {
    static const uint64_t exponents[] = {[FLOAT_F32] = 0x7F8000007F800000u,
                                         [FLOAT_F16] = 0x7C007C007C007C00u,
                                         [FLOAT_BF16] = 0x7F807F807F807F80u};
    weight_format format = matrix->format;
    uint64_t state = hash_add(matrix->seed, (uint64_t)row), fixed = 0, mask = 0;
    float size = 1 / sqrtf((float)matrix->columns);
    if (format.bits) {
        float top_code = (float)((1 << format.bits) - 1);
        for (size_t group = 0; group < (size_t)(matrix->columns / format.group); group++) {
            float reach = size * (1.5f + 0.5f * random_signed(&state));
            float_store(format.type, draft.scales, group, 2 * reach / top_code);
            float_store(format.type, draft.biases, group, -reach);
        }
    } else {
        for (size_t i = 0; i < WORD_BYTES / float_bytes(format.type); i++)
            float_store(format.type, &fixed, i, size);
        mask = exponents[format.type];
    }
    for (size_t at = 0, end = value_row_bytes(matrix); at < end; at += WORD_BYTES) {
        uint64_t word = (random_next(&state) & ~mask) | (fixed & mask);
        memcpy(draft.values + at, &word, sizeof word);
    }
}

/* ---- Reading --------------------------------------------------------------------------------- */

static weight_row stored_row(const weight *matrix, int32_t row) {
    weight_row found = matrix->data;
    found.values += (size_t)row * value_row_bytes(matrix);
    if (matrix->format.bits) {
        found.scales += (size_t)row * scale_row_bytes(matrix);
        found.biases += (size_t)row * scale_row_bytes(matrix);
    }
    return found;
}

weight_row weight_read_row(const weight *matrix, int32_t row, void *scratch) {
    if (matrix->source == WEIGHT_STORED)
        return stored_row(matrix, row);
    uint8_t *room = scratch;
    row_draft draft = {room, room + scale_row_bytes(matrix), room + 2 * scale_row_bytes(matrix)};
    if (matrix->source == WEIGHT_ROUNDED)
        round_row(matrix, row, draft);
    else
        invent_row(matrix, row, draft);
    return (weight_row){draft.values, draft.scales, draft.biases};
}

static void decode_block(const uint8_t *codes, affine map, float *restrict values) {
    for (int i = 0; i < BLOCK; i++)
        values[i] = map.scale * (float)codes[i] + map.bias;
}

void weight_read_floats(const weight *matrix, int32_t row, void *scratch, float *values) {
    weight_format format = matrix->format;
    weight_row found = weight_read_row(matrix, row, scratch);
    if (!format.bits) {
        widen(format.type, found.values, (size_t)matrix->columns, values);
        return;
    }
    size_t size = (size_t)format.group, group_bytes = size * (size_t)format.bits / 8;
    uint8_t codes[MAX_GROUP] = {0};
    for (size_t group = 0; group < (size_t)matrix->columns / size; group++) {
        affine map = {float_load(format.type, found.scales, group),
                      float_load(format.type, found.biases, group)};
        weight_unpack_codes(found.values + group * group_bytes, format.bits, format.group, codes);
        for (size_t at = 0; at < size; at += BLOCK)
            decode_block(codes + at, map, values + group * size + at);
    }
}

void weight_forget_rows(const weight *matrix, int32_t first, int32_t count) {
    if (!matrix->mapped)
        return;
    weight stored = *matrix;
    if (matrix->source == WEIGHT_ROUNDED)
        stored.format.bits = 0;
    weight_row start = stored_row(&stored, first);
    file_map_forget(start.values, (size_t)count * value_row_bytes(&stored));
    file_map_forget(start.scales, (size_t)count * scale_row_bytes(&stored));
    file_map_forget(start.biases, (size_t)count * scale_row_bytes(&stored));
}
