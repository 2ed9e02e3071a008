/* Matmuls for many tokens, on any card. Each of a block's four warps takes two tiles of rows. */
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/tiles.cuh"

constexpr int WARP_TILES = BLOCK_TILES / (PORTABLE_THREADS / 32);

template <int TOKENS> using warp_sums = float[WARP_TILES][TOKENS / 2];

/* A stage holds 64 columns: the tokens' inputs, then the block's tiles. Any codebook comes after
 * the last. */
template <int TOKENS> DEVICE uint8_t *stage_at(int index, int tile_bytes) {
    return shared_bytes + index * (TOKENS * PACKED_ROW_BYTES + BLOCK_TILES * tile_bytes);
}

template <int TOKENS>
DEVICE void fetch_stage(const cuda_matmul &job, const matmul_task<TOKENS> &task, int column,
                        int tile_bytes) {
    uint8_t *stage = stage_at<TOKENS>(column % PORTABLE_STAGES, tile_bytes);
    if (column < task.end) {
        const uint8_t *inputs = packed_at(job.input, task.first_token, column * TILE_COLUMNS);
        UNROLLED
        for (int at = 0; at < TOKENS * PACKED_ROW_BYTES; at += PORTABLE_THREADS * 16)
            copy_async(stage + at + threadIdx.x * 16, inputs + at + threadIdx.x * 16);
        const int tile = threadIdx.x / 16;
        const uint8_t *source =
            task.section(job).tiles + task.tile_at(job, tile, column) * tile_bytes;
        stage += TOKENS * PACKED_ROW_BYTES + tile * tile_bytes;
#pragma unroll 1
        for (int at = threadIdx.x % 16 * 16; at < tile_bytes; at += 16 * 16)
            copy_async(stage + at, source + at);
    }
    commit_copies();
}

template <class Format, int TOKENS>
DEVICE void multiply_stage(const tile_share<Format> (&tiles)[WARP_TILES], const uint8_t *stage,
                           warp_sums<TOKENS> &sums) {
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

template <class Format, int TOKENS>
DEVICE void multiply(const cuda_matmul &job, const matmul_task<TOKENS> &task, int first_tile,
                     warp_sums<TOKENS> &sums) {
    static_assert(WARP_TILES == 2);
    const cuda_section &section = task.section(job);
    const int headers = Format::headers(section), tile_bytes = Format::tile_bytes(headers);
    const uint8_t *book = stage_at<TOKENS>(PORTABLE_STAGES, tile_bytes);
    unit_cursor<Format> units[] = {{section, task.tile_at(job, first_tile, task.begin)},
                                   {section, task.tile_at(job, first_tile + 1, task.begin)}};
#pragma unroll 1
    for (int column = task.begin; column < task.end; column++) {
        await_copies<PORTABLE_STAGES - 2>();
        __syncthreads();
        fetch_stage(job, task, column + PORTABLE_STAGES - 1, tile_bytes);
        const uint8_t *stage = stage_at<TOKENS>(column % PORTABLE_STAGES, tile_bytes);
        const uint8_t *tile = stage + TOKENS * PACKED_ROW_BYTES + first_tile * tile_bytes;
        multiply_stage<Format, TOKENS>({{tile, headers, book, units[0].current},
                                        {tile + tile_bytes, headers, book, units[1].current}},
                                       stage, sums);
        units[0].leave(column);
        units[1].leave(column);
    }
}

template <uint32_t SET, int TOKENS> DEVICE void matmul(const cuda_matmul &job) {
    start_in_turn();
    if (blockIdx.x >= matmul_task<TOKENS>::count(job))
        return;
    const matmul_task<TOKENS> task(job, blockIdx.x);
    const cuda_section &section = task.section(job);
    const int first_tile = warp_id() * WARP_TILES;
    copy_together(stage_at<TOKENS>(PORTABLE_STAGES, section.tile_bytes), section.book,
                  section.book_bytes, PORTABLE_THREADS);
    for (int column = task.begin; column < task.begin + PORTABLE_STAGES - 1; column++)
        fetch_stage(job, task, column, section.tile_bytes);
    warp_sums<TOKENS> sums = {};
    with_format<SET>(section.format_number,
                     [&](auto format) { multiply<decltype(format)>(job, task, first_tile, sums); });
#pragma unroll 1
    for (int i = 0; i < WARP_TILES; i++) { /* one copy of the epilogue's code serves both */
        task.finish(job, first_tile + i, sums[0]);
        UNROLLED
        for (int j = 0; j < TOKENS / 2; j++)
            sums[0][j] = sums[1][j];
    }
}

#define DEFINE_MATMUL(set, tokens)                                                              \
    KERNEL(PORTABLE_THREADS) matmul_##tokens##_##set(const __grid_constant__ cuda_matmul job) { \
        matmul<SET_##set, tokens>(job);                                                         \
    }
DEFINE_MATMUL(all, 16)
DEFINE_MATMUL(all, 64)
DEFINE_MATMUL(affine4, 128)
DEFINE_MATMUL(wide, 128)
DEFINE_MATMUL(k, 128)
DEFINE_MATMUL(symmetric, 128)
