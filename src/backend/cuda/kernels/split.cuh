/* Products on tensor cores that keep 16 bits: each operand is split into two bf16, and three of
 * their four products are added. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

DEVICE uint32_t round_to_bf16(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <int PAIRS> struct split {
    uint32_t high[PAIRS], low[PAIRS];

    /* The sums of two neighbouring products make a left operand. */
    static DEVICE split of(const float *values) {
        split parts;
        UNROLLED
        for (int i = 0; i < PAIRS; i++) {
            const uint32_t high = parts.high[i] = round_to_bf16(values[2 * i], values[2 * i + 1]);
            parts.low[i] = round_to_bf16(values[2 * i] - __uint_as_float(high << 16),
                                         values[2 * i + 1] - __uint_as_float(high & 0xFFFF0000));
        }
        return parts;
    }
};

template <bool TRANSPOSED, int WIDTH>
DEVICE split<4> load_split(const uint16_t (&row)[2][WIDTH], int column) {
    split<4> parts;
    if constexpr (TRANSPOSED)
        load_transposed(parts.high, row[0] + column), load_transposed(parts.low, row[1] + column);
    else
        load_matrices(parts.high, row[0] + column), load_matrices(parts.low, row[1] + column);
    return parts;
}

DEVICE void multiply_add_bf16(float *sums, const uint32_t *left, const uint32_t *right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

/* As multiply_add, for COLUMNS columns. */
template <int COLUMNS = 16>
DEVICE void multiply_add(float *sums, const split<4> &left, const split<4> &right) {
    UNROLLED
    for (int term = 0; term < 3; term++) {
        UNROLLED
        for (int i = 0; i < COLUMNS / 8; i++)
            multiply_add_bf16(sums + 4 * i, term == 2 ? left.low : left.high,
                              (term == 1 ? right.low : right.high) + 2 * i);
    }
}
