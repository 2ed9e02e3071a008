/* How weights lie on the card, for the host and the kernels alike.
 *
 * A matrix is [rows / 16][depth] tiles of 16 rows by 64 columns, in the order that tensor cores
 * take their left operand. Lane 4g + q of a warp owns 16 pairs of a tile: pair p is in row
 * 2g + p % 2, at columns 8 * (p / 2) + 2q and the next. A tile has its codes, which give each
 * weight a level, and then one or two headers, which scale the levels. Step s is its columns from
 * 16s to 16s + 15. places.cuh finds each number; levels.cuh and tiles.cuh unpack them.
 *
 * Each row is stored times a power of two that brings it into the range of f16, which has bits to
 * spare for bf16 values and scales. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define BOTH_SIDES __host__ __device__ constexpr
#else
#define BOTH_SIDES static inline
#endif

enum { TILE_ROWS = 16, TILE_COLUMNS = 64, BLOCK_TILES = 8, SUPER_TILES = 4 };

/* In a plane of w bits, pair p lies in each half of the lane's word p * w / 16, as pair_shift has
 * it. Words lie [word / 4][lane][word % 4]. */
typedef enum tile_levels {
    LEVELS_WHOLE, /* a low plane and, at 3, 5 and 6 bits, a high one */
    LEVELS_FLOAT, /* a plane of E2M1, E4M3 or f16 */
    LEVELS_IQ4,   /* a plane, but with each word's nibbles in the order that lookups need */
    /* Indices into a codebook of f16 levels: their low bytes, their high bits, and then signs. */
    LEVELS_QUARTETS, /* indices [g][q / 2][p], of four levels each; a plane of signs */
    LEVELS_OCTETS,   /* indices [p % 4][g][p / 4], of eight; a plane of signs */
    LEVELS_NUDGED,   /* the same indices; signs [g][p], of a 1 that is added to all eight */
} tile_levels;

/* Except with SCALING_BIASED, whole levels count from the middle of their range. */
typedef enum tile_scaling {
    SCALING_NONE,
    /* A header is f16 [g][two of one kind, two of another], for the even row and the odd. */
    SCALING_PLAIN,    /* scales of the tile's first half, and of its second */
    SCALING_FINE,     /* scales, and what rounding them to f16 left over */
    SCALING_BIASED,   /* scales and biases */
    SCALING_CENTERED, /* the same, for biases that would lose too much to rounding otherwise */
    /* Headers hold small counts, [g][scales, any minimums][s % headers][row % 2][s / 2]. */
    SCALING_E4M3,
    /* These count units that SUPER_TILES tiles share, which lie apart, as f16
     * [g][of scales, of any minimums][row % 2]. */
    SCALING_STEPPED, /* a count is stored plus 128, or for a codebook, as half of an odd number */
    SCALING_MINIMUM,
} tile_scaling;

typedef struct tile_format {
    tile_levels levels;
    int32_t bits; /* of a code or an index */
    tile_scaling scaling;
} tile_format;

/* X(name, levels, bits, scaling) */
/* clang-format off */
#define FOR_EACH_FORMAT(X)                                                                         \
    X(F16, FLOAT, 16, NONE) X(MXFP4, FLOAT, 4, PLAIN) X(NVFP4, FLOAT, 4, E4M3)                     \
    X(FP8, FLOAT, 8, PLAIN) X(FINE_FP8, FLOAT, 8, FINE)                                            \
    X(AFFINE2, WHOLE, 2, BIASED) X(AFFINE3, WHOLE, 3, BIASED) X(AFFINE4, WHOLE, 4, BIASED)         \
    X(AFFINE5, WHOLE, 5, BIASED) X(AFFINE6, WHOLE, 6, BIASED) X(AFFINE8, WHOLE, 8, BIASED)         \
    X(CENTERED4, WHOLE, 4, CENTERED) X(CENTERED8, WHOLE, 8, CENTERED)                              \
    X(SYMMETRIC4, WHOLE, 4, PLAIN) X(SYMMETRIC5, WHOLE, 5, PLAIN) X(SYMMETRIC8, WHOLE, 8, PLAIN)   \
    X(IQ4_NL, IQ4, 4, PLAIN) X(IQ4_XS, IQ4, 4, STEPPED)                                            \
    X(Q2_K, WHOLE, 2, MINIMUM) X(Q3_K, WHOLE, 3, STEPPED) X(Q4_K, WHOLE, 4, MINIMUM)               \
    X(Q5_K, WHOLE, 5, MINIMUM) X(Q6_K, WHOLE, 6, STEPPED)                                          \
    X(IQ1, NUDGED, 11, STEPPED) X(IQ2_XXS, OCTETS, 8, STEPPED) X(IQ2_XS, OCTETS, 9, STEPPED)       \
    X(IQ2_S, OCTETS, 10, STEPPED) X(IQ3_XXS, QUARTETS, 8, STEPPED) X(IQ3_S, QUARTETS, 9, STEPPED)
/* clang-format on */

#define FORMAT_NUMBER(name, levels, bits, scaling) TILES_##name,
enum { FOR_EACH_FORMAT(FORMAT_NUMBER) TILE_FORMAT_COUNT };

BOTH_SIDES tile_format tile_format_at(int32_t number) {
#define FORMAT_ROW(name, levels, bits, scaling) {LEVELS_##levels, bits, SCALING_##scaling},
    const tile_format all[] = {FOR_EACH_FORMAT(FORMAT_ROW)};
    return all[number];
}

/* A matmul's kernel has a loop for each format of a set, and the rest of its code once. One with
 * all of them serves any mixture, but is so long that each launch waits a microsecond or two for
 * its instructions. So the usual formats, and their usual mixtures, also have sets of their own. */
#define FOR_EACH_SMALL_SET(X) \
    X(affine4) X(wide) X(k) X(low_k) X(iq4) X(symmetric) X(fp4) X(served) X(affine2_3) X(affine5_6)
enum {
    SET_affine4 = 1 << TILES_AFFINE4,
    SET_wide = 1 << TILES_F16 | 1 << TILES_AFFINE8,
    SET_k = 1 << TILES_Q4_K | 1 << TILES_Q5_K | 1 << TILES_Q6_K,
    SET_low_k = 1 << TILES_Q2_K | 1 << TILES_Q3_K | 1 << TILES_Q4_K,
    SET_iq4 = 1 << TILES_IQ4_NL | 1 << TILES_IQ4_XS | 1 << TILES_Q5_K,
    SET_symmetric = 1 << TILES_SYMMETRIC4 | 1 << TILES_SYMMETRIC8,
    SET_fp4 = 1 << TILES_MXFP4 | 1 << TILES_NVFP4,
    SET_served = 1 << TILES_FP8 | 1 << TILES_FINE_FP8 | 1 << TILES_CENTERED4,
    SET_affine2_3 = 1 << TILES_AFFINE2 | 1 << TILES_AFFINE3,
    SET_affine5_6 = 1 << TILES_AFFINE5 | 1 << TILES_AFFINE6,
    SET_all = (1 << TILE_FORMAT_COUNT) - 1,
};

enum { BOOK_LEVEL_UNITS = 256 }; /* a codebook's levels are stored divided by this */

BOTH_SIDES bool has_book(tile_format format) {
    return format.levels >= LEVELS_QUARTETS;
}

BOTH_SIDES int32_t book_entry_levels(tile_format format) {
    return format.levels == LEVELS_QUARTETS ? 4 : 8;
}

BOTH_SIDES int32_t book_bytes(tile_format format) {
    return has_book(format) ? 2 * book_entry_levels(format) << format.bits : 0;
}

/* Of so many bits for each weight. */
BOTH_SIDES int32_t plane_bytes(int32_t bits) {
    return TILE_ROWS * TILE_COLUMNS * bits / 8;
}

BOTH_SIDES int32_t index_bytes(tile_format format, int32_t bits) {
    return plane_bytes(bits) / book_entry_levels(format);
}

BOTH_SIDES int32_t code_bytes(tile_format format) {
    return !has_book(format) ? plane_bytes(format.bits)
                             : index_bytes(format, format.bits) +
                                   plane_bytes(1) / (format.levels == LEVELS_NUDGED ? 8 : 1);
}

/* The kinds of unit that a super-block has. */
BOTH_SIDES int32_t unit_kinds(tile_format format) {
    return format.scaling == SCALING_MINIMUM ? 2 : format.scaling == SCALING_STEPPED;
}

BOTH_SIDES int32_t unit_bytes(tile_format format) {
    return unit_kinds(format) * TILE_ROWS * 2;
}

BOTH_SIDES int32_t count_kinds(tile_format format) {
    return format.scaling == SCALING_E4M3 ? 1 : unit_kinds(format);
}

BOTH_SIDES int32_t count_bits(tile_format format) {
    return has_book(format) || format.bits == 2 ? 4 : 8;
}

BOTH_SIDES int32_t header_bytes(tile_format format) {
    return count_kinds(format) ? count_kinds(format) * TILE_ROWS * 2 * count_bits(format) / 8
           : format.scaling == SCALING_NONE ? 0
                                            : TILE_ROWS * 2 * 2;
}

/* That share a scale, if a tile has one header. */
BOTH_SIDES int32_t header_columns(tile_format format) {
    return count_kinds(format) || format.scaling == SCALING_PLAIN ? TILE_COLUMNS / 2 : TILE_COLUMNS;
}

/* Each warp of the streaming kernel keeps some 3.5 kB on its way. More would queue in front of the
 * loads that the kernel before it is waiting for. */
BOTH_SIDES int32_t stream_batch_tiles(tile_format format) {
    return code_bytes(format) < plane_bytes(4) ? 4 : code_bytes(format) < plane_bytes(8) ? 2 : 1;
}

BOTH_SIDES int32_t stream_ring_batches(tile_format format) {
    return format.bits == 16 || (format.bits == 6 && unit_kinds(format)) ? 2 : 3;
}

/* Consecutive rows of a matrix that share a format. Each member's are padded with zeros to whole
 * blocks of BLOCK_TILES tiles. */
typedef struct cuda_section {
    uint8_t *tiles;
    uint8_t *units;
    float *factors; /* [row][what undoes its power of two, its bias] */
    uint8_t *book;
    tile_format format;
    int32_t format_number;
    int32_t headers;
    int32_t tile_bytes, unit_bytes, book_bytes;
    int32_t rows;        /* of one member */
    int32_t first_row;   /* of their results; even */
    int32_t first_block; /* among the blocks of all of a member's sections */
} cuda_section;

BOTH_SIDES int32_t row_blocks(int32_t rows) {
    return (rows + BLOCK_TILES * TILE_ROWS - 1) / (BLOCK_TILES * TILE_ROWS);
}

enum { MAX_SECTIONS = 4 };

typedef struct cuda_matrix {
    float *table_biases; /* of an embedding: [row][depth][headers], as tiles round the tiniest */
    int32_t members;     /* experts or heads; or 1 */
    int32_t depth;
    int32_t blocks; /* of rows, in a member */
    int32_t section_count;
    cuda_section sections[MAX_SECTIONS];
} cuda_matrix;
