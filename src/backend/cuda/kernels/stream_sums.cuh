/* How a warp multiplies tiles by one or two tokens.
 *
 * The right operand has room for four slots of two tokens, so one load serves four runs of columns.
 * Lane 4g + q gets the sums of slot q: [the even row, the odd one][token]. */
#pragma once

#include "backend/cuda/kernels/stream_integers.cuh"
#include "backend/cuda/kernels/tiles.cuh"

/* Each step of a tile has a slot, and sums of its own, of which only that slot's count. */
template <class Format> struct step_sums {
    static constexpr int TILES = 1;
    float steps[4][4] = {};

    /* Of the row that a lane names when inputs are loaded. */
    static DEVICE int input_offset(int tokens) {
        const int lane = lane_id();
        return swizzled(min(lane % 2, tokens - 1), lane % 8 / 2 * 2 + lane / 8 % 2);
    }

    DEVICE void add(const uint8_t *start, int headers, const uint8_t *book, uint2 units,
                    const uint8_t *inputs) {
        const tile_share<Format> tile(start, headers, book, units);
        uint32_t left[4], right[2];
        load_matrices(right, inputs);
        UNROLLED
        for (int step = 0; step < 4; step++) {
            tile.unpack(step, left);
            multiply_add(steps[step], left, right);
        }
    }

    DEVICE float own(int i) const {
        const int lane = lane_id();
        return lane & 2 ? (lane & 1 ? steps[3][i] : steps[2][i])
                        : (lane & 1 ? steps[1][i] : steps[0][i]);
    }
};

/* For formats with units, whose operands would take long to scale. Each of four groups has a slot,
 * and its bare levels meet inputs that are zero in the other three. So a lane gets one group's
 * sums, and scales those. */
template <class Format> struct group_sums {
    static constexpr int TILES = Format::fixed_headers() == 1 ? 2 : 1;
    float totals[4] = {};

    /* The second tile's steps are swapped, so that its inputs lie in other banks. */
    static DEVICE int input_offset(int tokens) {
        if (TILES == 1)
            return step_sums<Format>::input_offset(tokens);
        const int lane = lane_id(), tile = lane % 8 / 4, step = (lane & 2) + (lane / 16 ^ tile);
        return tile * tokens * PACKED_ROW_BYTES +
               swizzled(min(lane % 2, tokens - 1), 2 * step + lane / 8 % 2);
    }

    /* The counts of the lane's group as floats, in the lowest bits of `base`'s mantissa. */
    static DEVICE float2 counts(const uint8_t *start, int headers, int kind, float base) {
        constexpr tile_format FORMAT = Format::get();
        const int lane = lane_id(), half = TILES == 2 ? lane % 2 : lane / 2 % 2;
        const int four = (lane / 4 * unit_kinds(FORMAT) + kind) * headers + (lane & (headers - 1));
        start += code_bytes(FORMAT) + lane / 2 % TILES * Format::tile_bytes(headers);
        auto with_base = [&](uint32_t bytes, int at) {
            return __uint_as_float(__byte_perm(bytes, __float_as_uint(base), 0x7650 + at));
        };
        if (count_bits(FORMAT) == 8) {
            const uint32_t bytes = ((const uint32_t *)start)[four];
            return {with_base(bytes, half), with_base(bytes, 2 + half)};
        }
        const uint32_t bytes = ((const uint16_t *)start)[four] >> 4 * half & 0x0F0F;
        return {with_base(bytes, 0), with_base(bytes, 1)};
    }

    DEVICE void add_scaled(const float *sums, float2 counts, float factor, float offset,
                           uint32_t units) {
        const float2 unit = __half22float2(pair_of(units));
        const float scales[] = {(counts.x * factor + offset) * unit.x,
                                (counts.y * factor + offset) * unit.y};
        UNROLLED
        for (int i = 0; i < 4; i++)
            totals[i] += sums[i] * scales[i / 2];
    }

    DEVICE void add(const uint8_t *start, int headers, const uint8_t *book, uint2 units,
                    const uint8_t *inputs) {
        constexpr tile_format FORMAT = Format::get();
        constexpr bool HAS_MINIMUM = FORMAT.scaling == SCALING_MINIMUM;
        uint32_t all[2 * TILES];
        load_matrices(all, inputs);
        float sums[4] = {}, input_sums[4] = {};
        /* Levels that are the same for every column take off the center, or add up the inputs. */
        const half2 same = HAS_MINIMUM ? __float2half2_rn(-0x1p-14f) : centering(FORMAT);
        const uint32_t even = bits_of(__low2half2(same)), odd = bits_of(__high2half2(same));
        const uint32_t flat[] = {even, odd, even, odd};
        UNROLLED
        for (int i = 0; i < TILES && !has_book(FORMAT); i++)
            multiply_add(HAS_MINIMUM ? input_sums : sums, flat, all + 2 * i);
        UNROLLED
        for (int tile = 0; tile < TILES; tile++) {
            const typename Format::codes codes(start + tile * Format::tile_bytes(headers), book);
            UNROLLED
            for (int step = 0; step < 4; step++) {
                const half2 mask = __float2half2_rn(lane_id() / 8 == (4 * tile + step) / TILES);
                const uint32_t *own = all + (step ^ tile) % TILES * 2;
                const uint32_t right[] = {bits_of(pair_of(own[0]) * mask),
                                          bits_of(pair_of(own[1]) * mask)};
                half2 levels[4];
                codes.read(step, levels);
                const uint32_t left[] = {bits_of(levels[0]), bits_of(levels[1]), bits_of(levels[2]),
                                         bits_of(levels[3])};
                multiply_add(sums, left, right);
            }
        }
        constexpr float FACTOR = count_factor(FORMAT);
        add_scaled(sums, counts(start, headers, 0, 0x1p23f), FACTOR,
                   count_offset(FORMAT) - FACTOR * 0x1p23f, units.x);
        if (HAS_MINIMUM) /* whose counts are worth 2^-10 of those levels */
            add_scaled(input_sums, counts(start, headers, 1, 0x1p13f), 1, -0x1p13f, units.y);
    }

    DEVICE float own(int i) const {
        return totals[i];
    }
};

/* For up to eight tokens, which fill the right operand. Lane 4g + q gets tokens 2q and 2q + 1. */
template <class Format> struct token_sums {
    static constexpr int TILES = 1;
    float halves[2][4] = {};

    static DEVICE int input_offset(int tokens) {
        return swizzled(min(lane_id() % 8, tokens - 1), lane_id() / 8);
    }

    DEVICE void add(const uint8_t *start, int headers, const uint8_t *book, uint2 units,
                    const uint8_t *inputs) {
        const tile_share<Format> tile(start, headers, book, units);
        uint32_t left[4], right[2][4];
        load_matrices(right[0], inputs);
        load_matrices(right[1], __cvta_shared_to_generic(shared_address(inputs) ^ 64));
        UNROLLED
        for (int step = 0; step < 4; step++) {
            tile.unpack(step, left);
            multiply_add(halves[step % 2], left, right[step / 2] + step % 2 * 2);
        }
    }

    DEVICE float own(int i) const {
        return halves[0][i] + halves[1][i];
    }
};

template <class Format, int TOKENS>
using float_sums = std::conditional_t<
    (TOKENS > STREAM_TOKENS), token_sums<Format>,
    std::conditional_t<(unit_kinds(Format::get()) > 0), group_sums<Format>, step_sums<Format>>>;

template <class Format, int TOKENS>
using stream_sums = std::conditional_t<TOKENS == 1, integer_sums, float_sums<Format, TOKENS>>;

BOTH_SIDES int token_pairs(int tokens) {
    return (tokens + 1) / 2;
}

/* Partial sums are [8 pairs of rows][pairs of tokens]. */
template <int TOKENS, class Sums> DEVICE void store_sums(const Sums &sums, float4 *partials) {
    constexpr int SLOTS = 4 / token_pairs(TOKENS);
    float total[4];
    UNROLLED
    for (int i = 0; i < 4; i++)
        total[i] = TOKENS == 1 && i % 2 ? 0 : reduce_lanes<SLOTS>(sums.own(i), sum_of());
    if (lane_id() % SLOTS == 0)
        partials[lane_id() / SLOTS] = {total[0], total[1], total[2], total[3]};
}
