/* Where each number of a tile lies, and what it means, for a format that is known only at run time.
 * Loading and embeddings use this; matmuls have tiles.cuh. */
#pragma once

#include "backend/cuda/kernels/tiles.cuh"

/* Some bits of a little-endian string of words. */
struct bit_field {
    uint32_t *word;
    int shift, width;

    DEVICE bit_field(uint8_t *start, int bit, int bits)
        : word((uint32_t *)start + bit / 32), shift(bit % 32), width(bits) {
    }

    DEVICE uint32_t read() const {
        return __funnelshift_r(word[0], shift + width > 32 ? word[1] : 0, shift) & mask();
    }

    /* It must hold zeros. Other threads may be writing its neighbours. */
    DEVICE void write(uint32_t value) const {
        if (value &= mask())
            atomicOr(word, value << shift);
        if (shift + width > 32)
            atomicOr(word + 1, value >> (32 - shift));
    }

    DEVICE uint32_t mask() const {
        return (1 << width) - 1;
    }
};

struct weight_place {
    const cuda_section &section;
    const tile_format format;
    size_t index; /* of its tile */
    uint8_t *tile;
    int g, q, pair, half_index;

    DEVICE weight_place(const cuda_section &own, int depth, int row, int column)
        : section(own), format(own.format),
          index((size_t)(row / TILE_ROWS) * depth + column / TILE_COLUMNS),
          tile(own.tiles + index * own.tile_bytes), g(row % TILE_ROWS / 2), q(column % 8 / 2),
          pair(column % TILE_COLUMNS / 8 * 2 + row % 2), half_index(column % 2) {
    }

    DEVICE bit_field in_plane(int offset, int width, int gap) const {
        const int word = pair * width / 16;
        const int shift = format.levels == LEVELS_IQ4
                              ? pair / 2 % 2 * 16 + half_index * 8 + pair % 2 * 4
                              : pair_shift(pair, width, gap) + 16 * half_index;
        return {tile + offset,
                (word / 4 * 128 + (4 * g + q) * min(width, 4) + word % 4) * 32 + shift, width};
    }

    /* The low bits of its code or index, or the high ones. */
    DEVICE bit_field code(bool high) const {
        const int low = has_book(format) ? 8 : low_plane(format.bits);
        const int width = high ? format.bits - low : low;
        if (!has_book(format))
            return in_plane(high * plane_bytes(low), width, low);
        const int entry = format.levels == LEVELS_QUARTETS ? (2 * g + q / 2) * 16 + pair
                                                           : (pair % 4 * 8 + g) * 4 + pair / 4;
        return {tile + high * index_bytes(format, low), entry * width, width};
    }

    DEVICE bit_field sign() const {
        const int offset = index_bytes(format, format.bits);
        return format.levels == LEVELS_NUDGED ? bit_field(tile + offset, 16 * g + pair, 1)
                                              : in_plane(offset, 1, 1);
    }

    DEVICE int header() const {
        return pair / 8 % section.headers;
    }

    /* Any bias or remainder is two further on. */
    DEVICE half *scale() const {
        const bool is_second = format.scaling == SCALING_PLAIN && pair / 8;
        return (half *)(tile + code_bytes(format) + header() * header_bytes(format)) + 4 * g +
               2 * is_second + pair % 2;
    }

    /* Kind 0 is the scale's, and kind 1 the minimum's. */
    DEVICE bit_field count(int kind) const {
        const int four =
            (g * count_kinds(format) + kind) * section.headers + pair / 4 % section.headers;
        return {tile + code_bytes(format),
                (4 * four + pair % 2 * 2 + pair / 8) * count_bits(format), count_bits(format)};
    }

    DEVICE half *unit(int kind) const {
        return (half *)(section.units + index / SUPER_TILES * unit_bytes(format)) +
               2 * (g * unit_kinds(format) + kind) + pair % 2;
    }
};

DEVICE float *table_bias(const cuda_matrix &table, int row, int column) {
    const int headers = table.sections[0].headers;
    return table.table_biases + (size_t)row * table.depth * headers +
           column * headers / TILE_COLUMNS;
}

DEVICE float small_float(uint32_t code, int bits) {
    return __low2float(widen_floats(code, bits, 0)) / level_unit({LEVELS_FLOAT, bits}, 0);
}

DEVICE int iq4_level(uint32_t code) {
    const int magnitude = (code < 8 ? IQ4_NEGATIVES : IQ4_POSITIVES) >> code % 8 * 8 & 0xFF;
    return code < 8 ? -magnitude : magnitude;
}

/* A whole number, unless the format's levels are floats. */
DEVICE float stored_level(const weight_place &place) {
    const tile_format format = place.format;
    const bit_field low = place.code(false);
    const uint32_t code =
        low.read() | (format.bits > low.width ? place.code(true).read() << low.width : 0);
    if (format.levels == LEVELS_WHOLE)
        return code;
    if (format.levels == LEVELS_IQ4)
        return iq4_level(code);
    if (format.levels == LEVELS_FLOAT)
        return format.bits == 16 ? (float)__ushort_as_half(code) : small_float(code, format.bits);
    const int size = book_entry_levels(format), at = (2 * place.q + place.half_index) % size;
    const float level = (float)((half *)place.section.book)[code * size + at] * BOOK_LEVEL_UNITS;
    const float sign = place.sign().read() ? -1 : 1;
    return format.levels == LEVELS_NUDGED ? level + sign : level * sign;
}

/* Without the roundings of a matmul's operand. */
DEVICE float stored_weight(const cuda_matrix &table, int row, int column) {
    const cuda_section &section = table.sections[0];
    const weight_place place(section, table.depth, row, column);
    const tile_format format = section.format;
    const float unit = level_unit(format, row);
    float level = stored_level(place), scale = 1, bias = 0;
    if (unit_kinds(format))
        scale = (float)*place.unit(0) * unit *
                (place.count(0).read() * count_factor(format) + count_offset(format));
    else if (format.scaling == SCALING_E4M3)
        scale = small_float(place.count(0).read(), 8) * E4M3_MAGNIFICATION;
    else if (format.scaling != SCALING_NONE)
        scale = (float)place.scale()[0] * unit;
    if (format.scaling == SCALING_FINE)
        scale += (float)place.scale()[2] * unit;
    else if (format.scaling == SCALING_MINIMUM)
        bias = (float)*place.unit(1) * -SUBNORMAL_UNIT * place.count(1).read();
    else if (table.table_biases)
        bias = *table_bias(table, row, column);
    else if (format.levels == LEVELS_WHOLE)
        level -= level_center(format);
    return (scale * level + bias) * section.factors[2 * row];
}
