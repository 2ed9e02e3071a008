/* Turning tiles of weights into the f16 operands of tensor cores. */
#pragma once

#include "backend/cuda/kernels/levels.cuh"

#include <type_traits>

template <tile_levels LEVELS, int BITS, tile_scaling SCALING> struct known_format {
    using codes =
        std::conditional_t<LEVELS == LEVELS_QUARTETS, quartet_codes<BITS>,
                           std::conditional_t<has_book({LEVELS}), octet_codes<LEVELS, BITS>,
                                              plane_codes<LEVELS, BITS>>>;

    static BOTH_SIDES tile_format get() {
        return {LEVELS, BITS, SCALING};
    }

    /* 0 if the format leaves a choice. */
    static BOTH_SIDES int fixed_headers() {
        if (SCALING == SCALING_NONE || SCALING == SCALING_PLAIN)
            return 1;
        if (SCALING < SCALING_E4M3 || LEVELS == LEVELS_NUDGED)
            return 0;
        const bool by_16 = LEVELS == LEVELS_WHOLE
                               ? SCALING == SCALING_STEPPED || BITS == 2
                               : SCALING == SCALING_E4M3 || (LEVELS == LEVELS_OCTETS && BITS > 8);
        return by_16 ? 2 : 1;
    }

    static DEVICE int headers(const cuda_section &section) {
        return fixed_headers() ? fixed_headers() : section.headers;
    }

    static DEVICE int tile_bytes(int header_count) {
        return code_bytes(get()) + header_count * header_bytes(get());
    }
};

/* Calls `work` with the known_format of a number in the set, which it finds by halving. */
template <uint32_t SET, int FIRST = 0, int END = 32, class Work>
DEVICE void with_format(int number, const Work &work) {
    constexpr int MIDDLE = (FIRST + END) / 2;
    constexpr uint32_t LOWER = SET & ((1u << MIDDLE) - 1), UPPER = SET - LOWER;
    if constexpr (FIRST == MIDDLE) {
        constexpr tile_format FORMAT = tile_format_at(FIRST);
        work(known_format<FORMAT.levels, FORMAT.bits, FORMAT.scaling>{});
    } else if (!UPPER || (LOWER && number < MIDDLE)) {
        if constexpr (LOWER != 0)
            with_format<LOWER, FIRST, MIDDLE>(number, work);
    } else if constexpr (UPPER != 0) {
        with_format<UPPER, MIDDLE, END>(number, work);
    }
}

/* What every row with E4M3 scales is stored times. The largest then stays within f16. */
constexpr float E4M3_MAGNIFICATION = 0x1p-7f;

/* A scale's count is the stored number times the factor, plus the offset. */
BOTH_SIDES float count_factor(tile_format format) {
    return has_book(format) ? 2 : 1;
}

BOTH_SIDES float count_offset(tile_format format) {
    return has_book(format) ? 1 : format.scaling == SCALING_STEPPED ? -128 : 0;
}

/* What is added to the levels of an even row and an odd one. */
DEVICE half2 centering(tile_format format) {
    return pair_of(SIGN_BITS | level_center(format) |
                   level_center(format) << code_place(format, 1) << 16);
}

/* The units of a lane's two rows: of scales, and of any minimums. */
template <class Format> DEVICE uint2 load_units(const uint8_t *units) {
    constexpr int KINDS = unit_kinds(Format::get());
    return KINDS == 2   ? ((const uint2 *)units)[lane_id() / 4]
           : KINDS == 1 ? uint2{((const uint32_t *)units)[lane_id() / 4]}
                        : uint2{};
}

/* Follows a row of tiles with their units, which it loads a super-block ahead. */
template <class Format> struct unit_cursor {
    static constexpr int BYTES = unit_bytes(Format::get());
    const uint8_t *source;
    uint2 current, next;

    DEVICE unit_cursor(const cuda_section &section, size_t tile)
        : source(section.units + tile / SUPER_TILES * BYTES + BYTES),
          current(load_units<Format>(source - BYTES)), next(load_units<Format>(source)) {
    }

    DEVICE void leave(int column) {
        if (BYTES && column % SUPER_TILES == SUPER_TILES - 1) {
            current = next;
            next = load_units<Format>(source += BYTES);
        }
    }
};

/* A lane's share of a tile, in registers. */
template <class Format> struct tile_share {
    static constexpr int KINDS = count_kinds(Format::get());
    typename Format::codes codes;
    uint2 headers[2] = {}; /* or the counts of [kind][even steps, odd steps] */
    uint2 units;

    DEVICE tile_share(const uint8_t *tile, int count, const uint8_t *book, uint2 own_units)
        : codes(tile, book), units(own_units) {
        constexpr tile_format FORMAT = Format::get();
        tile += code_bytes(FORMAT);
        if constexpr (KINDS > 0) {
            load_counts(tile + lane_id() / 4 * count * header_bytes(FORMAT) / 8, count);
        } else if constexpr (FORMAT.scaling != SCALING_NONE) {
            const uint2 *header = (const uint2 *)tile + lane_id() / 4;
            headers[0] = header[0];
            headers[1] = header[(count - 1) * 8];
        }
    }

    /* Counts of 8 bits stay [row][s / 2]. Those of 4 become [row][s % 2][s / 2], in one word. */
    DEVICE void load_counts(const uint8_t *own, int count) {
        if constexpr (has_book(Format::get())) {
            const uint16_t *fours = (const uint16_t *)own;
            headers[0].x = __byte_perm(fours[0], fours[count - 1], 0x5140);
        } else if (KINDS * count == 1) {
            headers[0].x = headers[0].y = *(const uint32_t *)own;
        } else if (const uint2 two = *(const uint2 *)own; KINDS == 1) {
            headers[0] = two;
        } else if (count_bits(Format::get()) == 8) {
            headers[0] = {two.x, two.x}, headers[1] = {two.y, two.y};
        } else {
            headers[0].x = __byte_perm(two.x, 0, 0x3120);
            headers[1].x = __byte_perm(two.y, 0, 0x3120);
        }
    }

    /* Both rows' counts for a step, as the low bits of two f16 whose other bits are `rest`. */
    DEVICE half2 counts(int kind, int step, uint32_t rest) const {
        const uint2 own = headers[kind];
        if (count_bits(Format::get()) == 4)
            return pair_of((own.x >> (step % 2 * 8 + step / 2 * 4) & 15 * BOTH_HALVES) | rest);
        return pair_of(__byte_perm(step % 2 ? own.y : own.x, rest, step / 2 ? 0x7351 : 0x7250));
    }

    /* Scales a step's pair of an even row or an odd one. Each way is ordered so that only its last
     * operation rounds anything as large as the weight. */
    DEVICE half2 scaled(half2 level, int step, bool odd) const {
        constexpr tile_format FORMAT = Format::get();
        auto own = [&](half2 both) { return odd ? __high2half2(both) : __low2half2(both); };
        const half2 first = pair_of(headers[step / 2].x), second = pair_of(headers[step / 2].y);
        if constexpr (FORMAT.scaling == SCALING_PLAIN) {
            const half2 scales = step / 2 ? second : first;
            if (!level_center(FORMAT))
                return level * own(scales);
            return __hfma2(level, own(scales), own(__hmul2_rn(scales, centering(FORMAT))));
        } else if constexpr (FORMAT.scaling == SCALING_E4M3) {
            const half2 scales = widen_floats(bits_of(counts(0, step, 0)), 8, 0);
            return level * own(__hmul2_rn(scales, __float2half2_rn(E4M3_MAGNIFICATION * 0x1p22f)));
        } else if constexpr (FORMAT.scaling == SCALING_FINE) {
            return __hfma2(level, own(first), __hmul2_rn(level, own(second)));
        } else if constexpr (FORMAT.scaling == SCALING_BIASED) {
            return __hfma2(level, own(first), own(second));
        } else if constexpr (FORMAT.scaling == SCALING_CENTERED) {
            return __hfma2(__hadd2_rn(level, own(centering(FORMAT))), own(first), own(second));
        } else if constexpr (unit_kinds(FORMAT) > 0) {
            const half2 count = scale_counts(step), offset = __hmul2_rn(count, centering(FORMAT));
            /* A whole number that f16 holds, but for the largest in Q6_K and IQ4_XS. */
            const half2 steps = has_book(FORMAT) ? __hmul2_rn(level, own(count))
                                                 : __hfma2(level, own(count), own(offset));
            if constexpr (KINDS == 2)
                return __hfma2(steps, own(pair_of(units.x)), own(middles(step, offset)));
            else
                return __hmul2_rn(steps, own(pair_of(units.x)));
        } else {
            return level;
        }
    }

    DEVICE half2 scale_counts(int step) const {
        constexpr float FACTOR = count_factor(Format::get()), OFFSET = count_offset(Format::get());
        return __hfma2(counts(0, step, bits_of(__float2half2_rn(1024))), __float2half2_rn(FACTOR),
                       __float2half2_rn(OFFSET - 1024 * FACTOR));
    }

    /* The value of the middle level, which is small, without rounding the minimum, which is not. */
    DEVICE half2 middles(int step, half2 offset) const {
        const half2 count = counts(1, step, 0), unit = pair_of(units.y),
                    minimum = __hmul2_rn(count, unit);
        return __hsub2_rn(__hfma2(-offset, pair_of(units.x), -minimum),
                          __hfma2(count, unit, -minimum));
    }

    /* The operand for a step. Its rows g and g + 8 are the tile's 2g and 2g + 1. */
    DEVICE void unpack(int step, uint32_t *operand) const {
        half2 levels[4];
        codes.read(step, levels);
        UNROLLED
        for (int i = 0; i < 4; i++)
            operand[i] = bits_of(scaled(levels[i], step, i % 2));
    }
};
