/* Matmuls for many tokens, on any card. Each of a block's four warps takes two tiles of rows. */
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/tiles.cuh"

constexpr int WARP_TILES = BLOCK_TILES / (PORTABLE_THREADS / 32);

/* A stage holds 64 columns: the tokens' inputs, then the block's tiles. */
template <int TOKENS>
DEVICE void fetch_stage(const cuda_matmul &job, const matmul_task<TOKENS> &task, int column,
                        uint8_t *stage) {
    const cuda_matrix &matrix = job.matrix;
    if (column < task.end) {
        const uint8_t *inputs = packed_at(job.input, task.first_token, column * TILE_COLUMNS);
        UNROLLED
        for (int at = 0; at < TOKENS * PACKED_ROW_BYTES; at += PORTABLE_THREADS * 16)
            copy_async(stage + at + threadIdx.x * 16, inputs + at + threadIdx.x * 16);
        const int tile = threadIdx.x / 16;
        const uint8_t *source =
            matrix.tiles +
            ((size_t)(task.first_tile + tile) * matrix.depth + column) * matrix.tile_bytes;
        stage += TOKENS * PACKED_ROW_BYTES + tile * matrix.tile_bytes;
        for (int at = threadIdx.x % 16 * 16; at < matrix.tile_bytes; at += 16 * 16)
            copy_async(stage + at, source + at);
    }
    commit_copies();
}

template <int FORMAT, int TOKENS>
DEVICE void multiply_stage(const cuda_matrix &matrix, const uint8_t *stage, int first_tile,
                           float (&sums)[WARP_TILES][TOKENS / 2]) {
    static_assert(WARP_TILES == 2);
    const uint8_t *tile = stage + TOKENS * PACKED_ROW_BYTES + first_tile * matrix.tile_bytes;
    const tile_share<FORMAT> tiles[] = {{tile, matrix.headers},
                                        {tile + matrix.tile_bytes, matrix.headers}};
    const int lane = lane_id();
    UNROLLED
    for (int step = 0; step < 4; step++) {
        uint32_t left[WARP_TILES][4], right[4];
        tiles[0].unpack(step, left[0]);
        tiles[1].unpack(step, left[1]);
        const uint8_t *inputs = stage + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
        UNROLLED
        for (int token = 0; token < TOKENS; token += 16) {
            load_matrices(right, inputs + token * PACKED_ROW_BYTES);
            UNROLLED
            for (int i = 0; i < WARP_TILES; i++) {
                multiply_add(sums[i] + token / 2, left[i], right);
                multiply_add(sums[i] + token / 2 + 4, left[i], right + 2);
            }
        }
    }
}

template <int FORMAT, int TOKENS> DEVICE void matmul(const cuda_matmul &job) {
    start_in_turn();
    if (blockIdx.x >= matmul_task<TOKENS>::count(job))
        return;
    const matmul_task<TOKENS> task(job, blockIdx.x);
    const int first_tile = warp_id() * WARP_TILES;
    const int stage_bytes = TOKENS * PACKED_ROW_BYTES + BLOCK_TILES * job.matrix.tile_bytes;
    auto stage = [&](int column) { return shared_bytes + column % PORTABLE_STAGES * stage_bytes; };
    for (int column = task.begin; column < task.begin + PORTABLE_STAGES - 1; column++)
        fetch_stage(job, task, column, stage(column));
    float sums[WARP_TILES][TOKENS / 2] = {};
    for (int column = task.begin; column < task.end; column++) {
        await_copies<PORTABLE_STAGES - 2>();
        __syncthreads();
        fetch_stage(job, task, column + PORTABLE_STAGES - 1, stage(column + PORTABLE_STAGES - 1));
        multiply_stage<FORMAT, TOKENS>(job.matrix, stage(column), first_tile, sums);
    }
#pragma unroll 1
    for (int i = 0; i < WARP_TILES; i++) { /* one copy of the epilogue's code serves both */
        task.finish(job, first_tile + i, sums[0]);
        UNROLLED
        for (int j = 0; j < TOKENS / 2; j++)
            sums[0][j] = sums[1][j];
    }
}

#define DEFINE_MATMUL(format, tokens)                                     \
    KERNEL(PORTABLE_THREADS)                                              \
    matmul_##format##_##tokens(const __grid_constant__ cuda_matmul job) { \
        matmul<format, tokens>(job);                                      \
    }
#define DEFINE_MATMULS(format) DEFINE_MATMUL(format, 16) DEFINE_MATMUL(format, 64)
FOR_EACH_FORMAT(DEFINE_MATMULS)
DEFINE_MATMUL(4, 128)
DEFINE_MATMUL(8, 128)
DEFINE_MATMUL(16, 128)
