/* Turning tiles of weights into the f16 operands of tensor cores. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

__host__ __device__ constexpr int low_plane(int bits) {
    return bits >= 8 ? bits : bits >= 4 ? 4 : 2;
}

__host__ __device__ constexpr int code_bytes(int bits) {
    return TILE_ROWS * TILE_COLUMNS * bits / 8;
}

/* A code is read as a subnormal f16, from this bit of the mantissa up. Odd rows' codes lie just
 * above even rows', and so need no shift of their own. */
__host__ __device__ constexpr int code_place(int bits, int row) {
    return bits < 8 ? row % 2 * low_plane(bits) : 0;
}

/* Small floats become f16 by gaining this many zeros at the top of their exponent. */
__host__ __device__ constexpr int exponent_gap(int bits) {
    return bits == 4 ? 3 : 1;
}

/* What a code of one is worth as it is read. Stored scales make up for it. */
DEVICE float code_unit(const cuda_matrix &matrix, int row) {
    if (matrix.format > FLOAT_CODES)
        return matrix.bits == 4 ? 0x1p-14f : 0x1p-8f;
    return 0x1p-24f * (1 << code_place(matrix.bits, row));
}

/* The small floats that start at a bit of each half of a word. */
DEVICE half2 widen_floats(uint32_t word, int bits, int shift) {
    const int up = 16 - bits - shift, gap = exponent_gap(bits);
    const uint32_t magnitudes = (((1 << (bits - 1)) - 1) << (16 - bits - gap)) * 0x00010001;
    return pair_of((word << up & 0x80008000) |
                   ((up >= gap ? word << (up - gap) : word >> (gap - up)) & magnitudes));
}

DEVICE int member_rows(const cuda_matrix &matrix) {
    return div_up(matrix.rows, BLOCK_TILES * TILE_ROWS) * BLOCK_TILES * TILE_ROWS;
}

/* The byte at which a lane's word lies in a plane. */
DEVICE int word_offset(int width, int lane, int word) {
    return (word / 4 * 128 + lane * min(width, 4) + word % 4) * 4;
}

/* Where one weight of a matrix lies. */
struct weight_place {
    uint8_t *tile;
    int lane, pair, half_index;
    half *scale; /* the bias is two further on */
    float *table_bias;

    DEVICE weight_place(const cuda_matrix &matrix, int row, int column) {
        size_t index = (size_t)(row / TILE_ROWS) * matrix.depth + column / TILE_COLUMNS;
        int g = row % TILE_ROWS / 2, header = matrix.headers == 2 ? column / 32 % 2 : 0;
        tile = matrix.tiles + index * matrix.tile_bytes;
        lane = 4 * g + column % 8 / 2;
        pair = column % TILE_COLUMNS / 8 * 2 + row % 2;
        half_index = column % 2;
        scale =
            (half *)(tile + code_bytes(matrix.bits) + header * TILE_HEADER_BYTES) + 4 * g + row % 2;
        if (matrix.format > FLOAT_CODES)
            scale += column * matrix.headers / 32 % 2 * 2;
        table_bias = matrix.table_biases +
                     ((size_t)row * matrix.depth + column / TILE_COLUMNS) * matrix.headers + header;
    }

    /* In the plane of `width` bits that has `below` bits before it. */
    DEVICE uint32_t *word(int below, int width) const {
        return (uint32_t *)(tile + code_bytes(below) + word_offset(width, lane, pair * width / 16));
    }

    DEVICE int shift(int width) const {
        return pair * width % 16 + 16 * half_index;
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

/* A lane's share of a tile, in registers. */
template <int FORMAT> struct tile_share {
    static constexpr int BITS = FORMAT % FLOAT_CODES, LOW = low_plane(BITS), HIGH = BITS - LOW;
    uint32_t words[BITS];
    uint2 headers[2];

    DEVICE tile_share(const uint8_t *tile, int header_count) {
        load_plane<LOW>(words, tile);
        load_plane<HIGH>(words + LOW, tile + code_bytes(LOW));
        const uint2 *header = (const uint2 *)(tile + code_bytes(BITS)) + lane_id() / 4;
        headers[0] = header[0];
        headers[1] = header[(header_count - 1) * 8];
        if (FORMAT > FLOAT_CODES && header_count == 1)
            headers[0].y = headers[0].x, headers[1].x = headers[1].y;
    }

    DEVICE half2 codes(int pair) const {
        constexpr uint32_t BOTH = 0x00010001;
        const int place = code_place(BITS, pair);
        uint32_t bits = words[pair * LOW / 16] >> (pair * LOW % 16 - place) &
                        (((1 << LOW) - 1) << place) * BOTH;
        if constexpr (HIGH > 0) {
            const int down = pair * HIGH % 16 - LOW - place;
            const uint32_t word = words[LOW + pair * HIGH / 16];
            bits |= (down >= 0 ? word >> down : word << -down) &
                    (((1 << HIGH) - 1) << (LOW + place)) * BOTH;
        }
        return pair_of(bits);
    }

    /* The operand for columns 16 * step to 16 * step + 15. Its rows g and g + 8 are the tile's 2g
     * and 2g + 1. */
    DEVICE void unpack(int step, uint32_t *operand) const {
        const half2 scales = pair_of(headers[step / 2].x), biases = pair_of(headers[step / 2].y);
        UNROLLED
        for (int i = 0; i < 4; i++) {
            const int pair = 4 * step + i;
            auto of_row = [&](half2 both) {
                return i % 2 ? __high2half2(both) : __low2half2(both);
            };
            if constexpr (FORMAT > FLOAT_CODES)
                operand[i] = bits_of(widen_floats(words[pair * BITS / 16], BITS, pair * BITS % 16) *
                                     of_row(step % 2 ? biases : scales));
            else
                operand[i] = bits_of(__hfma2(codes(pair), of_row(scales), of_row(biases)));
        }
    }
};

/* Floats go straight into an operand's registers, so they must not be loaded ahead of time: one of
 * Hopper's matmuls may still be reading those. */
template <> struct tile_share<16> {
    const uint8_t *tile;

    DEVICE tile_share(const uint8_t *start, int) : tile(start) {
    }

    DEVICE void unpack(int step, uint32_t *operand) const {
        load_plane<4>(operand, tile + step * code_bytes(4));
    }
};
