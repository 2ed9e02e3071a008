/* A row's values as floats. In a stream of codes, eight codes fill `bits` bytes. */
#include "checkpoint/rows.h"

#include "base/memory.h"
#include "checkpoint/codebook.h"
#include "checkpoint/small_floats.h"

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

void decode_floats(weight_format format, weight_row row, size_t first, size_t count,
                   float *values) {
    float_type type = format.type;
    const uint8_t *source = row.values + first * float_bytes(type);
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        widen_block(type, source + at * float_bytes(type), values + at);
    for (; at < count; at++)
        values[at] = float_load(type, source, at);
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

void format_unpack_codes(const uint8_t *stream, int32_t bits, int32_t count, uint8_t *codes) {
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

static void scale_affine(const uint8_t *codes, float scale, float bias, float *restrict values) {
    for (int i = 0; i < BLOCK; i++)
        values[i] = scale * (float)codes[i] + bias;
}

/* Unpacks the codes from column `at` to the end of its group, or to `end`, and returns how many. */
static size_t unpack_group(weight_format format, weight_row row, size_t at, size_t end,
                           uint8_t *codes) {
    size_t count = MIN((size_t)format.group - at % (size_t)format.group, end - at);
    int32_t bits = format_bits(format);
    format_unpack_codes(row.values + at / 8 * (size_t)bits, bits, (int32_t)count, codes);
    return count;
}

void decode_affine(weight_format format, weight_row row, size_t first, size_t count,
                   float *values) {
    uint8_t codes[MAX_GROUP] = {0};
    for (size_t at = first, size; at < first + count; at += size) {
        size_t group = at / (size_t)format.group;
        size = unpack_group(format, row, at, first + count, codes);
        for (size_t done = 0; done < size; done += BLOCK, values += BLOCK)
            scale_affine(codes + done, float_load(format.type, row.scales, group),
                         float_load(format.type, row.biases, group), values);
    }
}

static group_map stepped_map(weight_format format, const uint8_t *scales, size_t group) {
    size_t groups = SUPER_COLUMNS / (size_t)format.group, at = SUPER_UNIT_BYTES + group % groups;
    scales += group / groups * format_row_sizes(format, SUPER_COLUMNS).scales;
    float unit = float_load(FLOAT_F16, scales, 0), low_unit = float_load(FLOAT_F16, scales, 1);
    if (format_table[format.id].offset != OFFSET_MINIMUM)
        return (group_map){unit * (float)(int8_t)scales[at]};
    if (format.group == 16)
        return (group_map){unit * (float)(scales[at] & 15), -low_unit * (float)(scales[at] >> 4)};
    return (group_map){unit * (float)scales[at], -low_unit * (float)scales[at + groups]};
}

group_map format_group_map(weight_format format, weight_row row, size_t group) {
    const format_traits *traits = &format_table[format.id];
    switch (traits->scales) {
    case SCALES_E8M0:
        return (group_map){float_from_e8m0(row.scales[group])};
    case SCALES_E4M3:
        return (group_map){float_from_e4m3(row.scales[group])};
    case SCALES_E4M3_TIMES:
        return (group_map){float_from_e4m3(row.scales[sizeof(float) + group]) *
                           float_load(FLOAT_F32, row.scales, 0)};
    case SCALES_STEPPED:
        return stepped_map(format, row.scales, group);
    case SCALES_FLOAT:
        break;
    }
    return (group_map){float_load(format.type, row.scales, group),
                       traits->bias_bytes ? float_load(format.type, row.biases, group) : 0};
}

enum { HALF_BLOCK = BLOCK / 2 }; /* the smallest group */

static void scale_codes(weight_format format, const uint8_t *codes, group_map map,
                        float *restrict values) {
    code_kind kind = format_table[format.id].codes;
    int32_t center = format_center(format);
    if (kind == CODES_E4M3)
        for (int i = 0; i < HALF_BLOCK; i++)
            values[i] = float_from_e4m3(codes[i]) * map.scale;
    else if (kind == CODES_E2M1)
        for (int i = 0; i < HALF_BLOCK; i++)
            values[i] = float_from_e2m1(codes[i]) * map.scale;
    else if (kind == CODES_IQ4)
        for (int i = 0; i < HALF_BLOCK; i++)
            values[i] = (float)iq4_levels[codes[i]] * map.scale;
    else
        for (int i = 0; i < HALF_BLOCK; i++)
            values[i] = (float)(codes[i] - center) * map.scale + map.bias;
}

void decode_codes(weight_format format, weight_row row, size_t first, size_t count, float *values) {
    uint8_t codes[MAX_GROUP] = {0};
    for (size_t at = first, size; at < first + count; at += size) {
        group_map map = format_group_map(format, row, at / (size_t)format.group);
        size = unpack_group(format, row, at, first + count, codes);
        for (size_t done = 0; done < size; done += HALF_BLOCK, values += HALF_BLOCK)
            scale_codes(format, codes + done, map, values);
    }
}

void decode_book(weight_format format, weight_row row, size_t first, size_t count, float *values) {
    size_t block_bytes = (size_t)format_table[format.id].block_bytes;
    codebook_block block;
    for (size_t at = first; at < first + count; at += HALF_BLOCK, values += HALF_BLOCK) {
        size_t column = at % SUPER_COLUMNS;
        if (at == first || !column)
            codebook_expand(format.id, row.values + at / SUPER_COLUMNS * block_bytes, &block);
        int8_t step = block.steps[column / HALF_BLOCK];
        float scale = block.unit * (float)step;
        for (size_t i = 0; i < HALF_BLOCK; i++)
            values[i] = scale * (float)block.levels[column + i];
    }
}
