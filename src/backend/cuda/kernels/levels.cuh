/* Turning the codes of a tile into levels, as pairs of f16. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

constexpr uint32_t BOTH_HALVES = 0x00010001, SIGN_BITS = 0x8000 * BOTH_HALVES;
constexpr float SUBNORMAL_UNIT = 0x1p-24f;

/* The magnitudes of iq4_levels, a byte each. */
constexpr uint64_t IQ4_NEGATIVES = 0x0A1623314153687F, IQ4_POSITIVES = 0x7159453526190D01;

BOTH_SIDES int low_plane(int bits) {
    return bits >= 8 ? bits : bits >= 4 ? 4 : 2;
}

/* A whole code is read as a subnormal f16, from this bit of the mantissa up. Odd rows' codes lie
 * just above even rows', and so need no shift of their own. */
BOTH_SIDES int code_place(tile_format format, int row) {
    return format.levels == LEVELS_WHOLE && format.bits < 8 ? row % 2 * low_plane(format.bits) : 0;
}

/* Where a pair starts in the halves of its word. An odd row's lies `gap` bits above the even row's.
 */
BOTH_SIDES int pair_shift(int pair, int width, int gap) {
    const int even = pair / 2 * width;
    return (even / gap * 2 * gap + even % gap + pair % 2 * gap) % 16;
}

/* What a level of one is worth as it is read. Stored scales make up for it. */
BOTH_SIDES float level_unit(tile_format format, int row) {
    if (format.levels == LEVELS_FLOAT)
        return format.bits == 4 ? 0x1p-14f : format.bits == 8 ? 0x1p-8f : 1;
    return has_book(format) ? 1.0f / BOOK_LEVEL_UNITS
                            : SUBNORMAL_UNIT * (1 << code_place(format, row));
}

/* What is taken off each level as it is read. */
BOTH_SIDES int level_center(tile_format format) {
    if (format.levels == LEVELS_IQ4)
        return 128;
    return format.levels == LEVELS_WHOLE && format.scaling != SCALING_BIASED
               ? 1 << (format.bits - 1)
               : 0;
}

/* The small floats that start at a bit of each half of a word. They become f16 by gaining zeros at
 * the top of their exponent. */
DEVICE half2 widen_floats(uint32_t word, int bits, int shift) {
    const int up = 16 - bits - shift, gap = bits == 4 ? 3 : 1;
    const uint32_t magnitudes = (((1 << (bits - 1)) - 1) << (16 - bits - gap)) * BOTH_HALVES;
    return pair_of((word << up & SIGN_BITS) |
                   ((up >= gap ? word << (up - gap) : word >> (gap - up)) & magnitudes));
}

/* Eight constant bytes below 128, of which a selector's nibbles pick four; 8 or more picks a zero.
 */
template <uint64_t BYTES> struct byte_table {
    uint32_t low;

    /* Adding a zero that the compiler does not know keeps this in a register from use to use. */
    DEVICE byte_table() {
        asm volatile("add.u32 %0, %1, %2;" : "=r"(low) : "r"(threadIdx.y), "n"((uint32_t)BYTES));
    }

    DEVICE uint32_t pick(uint32_t selector) const {
        uint32_t picked;
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(picked)
            : "r"(low), "n"((uint32_t)(BYTES >> 32)), "r"(selector));
        return picked;
    }
};

template <int WIDTH> DEVICE void load_plane(uint32_t *words, const uint8_t *plane) {
    if constexpr (WIDTH == 1)
        words[0] = ((const uint32_t *)plane)[lane_id()];
    if constexpr (WIDTH == 2) {
        uint2 two = ((const uint2 *)plane)[lane_id()];
        words[0] = two.x, words[1] = two.y;
    }
    UNROLLED
    for (int i = 0; i + 4 <= WIDTH; i += 4) {
        uint4 four = ((const uint4 *)plane)[i * 8 + lane_id()];
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
}

/* Each of these holds a lane's share of a tile's codes, and reads its four pairs of a step. The
 * tile and any codebook are in shared memory. */

template <tile_levels LEVELS, int BITS> struct plane_codes {
    static constexpr int LOW = low_plane(BITS), HIGH = BITS - LOW;
    uint32_t words[BITS];

    DEVICE plane_codes(const uint8_t *tile, const uint8_t *) {
        load_plane<LOW>(words, tile);
        load_plane<HIGH>(words + LOW, tile + plane_bytes(LOW));
    }

    DEVICE half2 whole(int pair) const {
        const int place = code_place({LEVELS, BITS}, pair);
        uint32_t bits = words[pair * LOW / 16] >> (pair * LOW % 16 - place) &
                        (((1 << LOW) - 1) << place) * BOTH_HALVES;
        if constexpr (HIGH > 0) {
            const int down = pair_shift(pair, HIGH, LOW) - LOW - place;
            const uint32_t word = words[LOW + pair * HIGH / 16];
            bits |= (down >= 0 ? word >> down : word << -down) &
                    (((1 << HIGH) - 1) << (LOW + place)) * BOTH_HALVES;
        }
        return pair_of(bits);
    }

    DEVICE void read(int step, half2 *levels) const {
        UNROLLED
        for (int i = 0, pair = 4 * step; i < 4; i++, pair++)
            if constexpr (LEVELS == LEVELS_FLOAT)
                levels[i] = widen_floats(words[pair * BITS / 16], BITS, pair * BITS % 16);
            else
                levels[i] = whole(pair);
    }
};

/* Floats go straight into an operand's registers, so they must not be loaded ahead of time: one of
 * Hopper's matmuls may still be reading those. */
template <> struct plane_codes<LEVELS_FLOAT, 16> {
    const uint8_t *tile;

    DEVICE plane_codes(const uint8_t *start, const uint8_t *) : tile(start) {
    }

    DEVICE void read(int step, half2 *levels) const {
        uint32_t words[4];
        load_plane<4>(words, tile + step * plane_bytes(4));
        UNROLLED
        for (int i = 0; i < 4; i++)
            levels[i] = pair_of(words[i]);
    }
};

/* Four codes are looked up at once, in both halves of the table, one of which gives zero. */
template <> struct plane_codes<LEVELS_IQ4, 4> {
    byte_table<IQ4_NEGATIVES> negatives;
    byte_table<IQ4_POSITIVES> positives;
    uint32_t words[4];

    DEVICE plane_codes(const uint8_t *tile, const uint8_t *) {
        load_plane<4>(words, tile);
    }

    DEVICE void read(int step, half2 *levels) const {
        UNROLLED
        for (int i = 0; i < 2; i++) {
            const uint32_t four = 0x80808080 +
                                  positives.pick((words[step] ^ 0x88888888) >> 16 * i) -
                                  negatives.pick(words[step] >> 16 * i);
            levels[2 * i] = pair_of(four & 0xFF * BOTH_HALVES);
            levels[2 * i + 1] = pair_of(__byte_perm(four, 0, 0x4341));
        }
    }
};

DEVICE half2 with_signs(uint32_t levels, uint32_t signs, int pair) {
    return pair_of(levels ^ (signs << (15 - pair) & SIGN_BITS));
}

/* A lane loads its half of an entry. A dot product picks out the index and scales it at once. */
template <int BITS> struct quartet_codes {
    const uint8_t *halves;
    uint32_t lows[4], highs, signs;

    DEVICE quartet_codes(const uint8_t *tile, const uint8_t *book)
        : halves(book + lane_id() % 2 * 4) {
        constexpr tile_format FORMAT = {LEVELS_QUARTETS};
        const uint4 four = ((const uint4 *)tile)[lane_id() / 2];
        lows[0] = four.x, lows[1] = four.y, lows[2] = four.z, lows[3] = four.w;
        highs = BITS > 8 ? ((const uint16_t *)(tile + index_bytes(FORMAT, 8)))[lane_id() / 2] : 0;
        load_plane<1>(&signs, tile + index_bytes(FORMAT, BITS));
    }

    DEVICE void read(int step, half2 *levels) const {
        const uint32_t tops = (highs >> 4 * step & 15) * 0x10204080 & 0x80808080; /* one a byte */
        UNROLLED
        for (int i = 0; i < 4; i++) {
            uint32_t address = __dp4a(lows[step], 8u << 8 * i, shared_address(halves));
            if (BITS > 8)
                address = __dp4a(tops, 16u << 8 * i, address);
            levels[i] = with_signs(*(const uint32_t *)__cvta_shared_to_generic(address), signs,
                                   4 * step + i);
        }
    }
};

/* An entry is a row of an 8-by-8 matrix, so one instruction looks up a whole step. */
template <tile_levels LEVELS, int BITS> struct octet_codes {
    static constexpr int HIGH = BITS - 8;
    const uint8_t *book;
    uint32_t lows, highs = 0, signs;

    DEVICE octet_codes(const uint8_t *tile, const uint8_t *entries) : book(entries) {
        constexpr tile_format FORMAT = {LEVELS};
        load_plane<1>(&lows, tile);
        const uint8_t *high = tile + index_bytes(FORMAT, 8) + lane_id() * HIGH / 2;
        if (HIGH > 0)
            highs = (high[0] | (HIGH > 2 ? high[1] << 8 : 0)) >> lane_id() * HIGH % 2 * 4;
        tile += index_bytes(FORMAT, BITS);
        if (LEVELS == LEVELS_NUDGED)
            signs = ((const uint16_t *)tile)[lane_id() / 4] * BOTH_HALVES;
        else
            load_plane<1>(&signs, tile);
    }

    DEVICE void read(int step, half2 *levels) const {
        const uint32_t one = bits_of(__float2half2_rn(1.0f / BOOK_LEVEL_UNITS));
        const uint32_t high = highs >> HIGH * step & ((1 << HIGH) - 1);
        uint32_t entries[4];
        load_matrices(entries, __cvta_shared_to_generic(__dp4a(
                                   lows, 16u << 8 * step, shared_address(book) + (high << 12))));
        UNROLLED
        for (int i = 0, pair = 4 * step; i < 4; i++, pair++)
            levels[i] = LEVELS == LEVELS_NUDGED ? pair_of(entries[i]) + with_signs(one, signs, pair)
                                                : with_signs(entries[i], signs, pair);
    }
};
