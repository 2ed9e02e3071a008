/* Products for one or two tokens, which only have to keep memory busy.
 *
 * A block owns some whole rows, and each warp streams an equal, contiguous part of their tiles
 * through a ring of its own. The rings fill while the kernel before this one still runs. */
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/tiles.cuh"

template <int BITS> struct tile_ring {
    static constexpr int SIZE = STREAM_RING_TILES(BITS);
    uint8_t *slots;
    const uint8_t *source; /* this lane's part of the next tile to fetch */
    int tile_bytes;
    int unfetched;

    DEVICE void fetch(uint8_t *slot) {
        if (unfetched > 0) {
            UNROLLED
            for (int at = 0; at < code_bytes(BITS) + (BITS < 16); at += 512)
                if (at + 512 <= code_bytes(BITS) || at + lane_id() * 16 < tile_bytes)
                    copy_async(slot + at + lane_id() * 16, source + at);
        }
        commit_copies();
        source += tile_bytes;
        unfetched--;
    }

    DEVICE void fill(int prefetch_tiles) {
        UNROLLED
        for (int i = 0; i < SIZE; i++)
            fetch(slots + i * tile_bytes);
        const int bytes = min(unfetched, prefetch_tiles) * tile_bytes;
        for (int at = lane_id() * 64; at < bytes; at += 32 * 64)
            prefetch(source - lane_id() * 16 + at);
    }
};

DEVICE void stage_inputs(const cuda_product &job, const cuda_rows &staged) {
    if (!job.input.packed) {
        for (int token = 0; token < job.tokens; token++)
            pack_row<2>(job.input, job.norm, token, staged);
        return;
    }
    const int shift = job.tokens == 1 ? 3 : 4; /* from pieces to tiles */
    const uint4 *source = (const uint4 *)job.input.data;
    const int count = job.matrix.depth << shift;
    for (int first = threadIdx.x; first < count; first += 4 * blockDim.x) {
        uint4 pieces[4];
        UNROLLED
        for (int i = 0, at = first; i < 4; i++, at += blockDim.x)
            if (at < count)
                pieces[i] = source[(at >> shift) * job.input.pitch * 8 + (at & ((1 << shift) - 1))];
        UNROLLED
        for (int i = 0, at = first; i < 4; i++, at += blockDim.x)
            if (at < count)
                ((uint4 *)staged.data)[at] = pieces[i];
    }
}

/* Multiplies `count` tiles, from tile `column` of a row of tiles on, and writes a partial sum for
 * each row of tiles that it meets. One right operand serves a whole tile: its columns 2s and
 * 2s + 1 hold the two tokens' inputs for step s, and only those columns of that step's sums count.
 */
template <int BITS>
DEVICE void multiply_tiles(const cuda_product &job, tile_ring<BITS> &ring, const uint8_t *inputs,
                           int column, int count, float4 *partials) {
    const int lane = lane_id(), input_step = job.tokens * PACKED_ROW_BYTES;
    inputs += swizzled(min(lane % 2, job.tokens - 1), lane % 8 / 2 * 2 + lane / 8 % 2);
    uint8_t *slot = ring.slots, *const last_slot = slot + (ring.SIZE - 1) * ring.tile_bytes;
    for (; count > 0; column = 0, partials += TILE_ROWS / 2) {
        const int run = min(count, job.matrix.depth - column);
        const uint8_t *input = inputs + column * input_step;
        float sums[4][4] = {};
#pragma unroll 2
        for (int i = 0; i < run; i++, input += input_step) {
            await_copies<tile_ring<BITS>::SIZE - 1>();
            __syncwarp();
            tile_share<BITS> tile(slot, job.matrix.headers);
            uint32_t left[4], right[2];
            load_matrices(right, input);
            __syncwarp();
            ring.fetch(slot);
            slot = slot == last_slot ? ring.slots : slot + ring.tile_bytes;
            UNROLLED
            for (int step = 0; step < 4; step++) {
                tile.unpack(step, left);
                multiply_add(sums[step], left, right);
            }
        }
        count -= run;
        float total[4];
        UNROLLED
        for (int i = 0; i < 4; i++) {
            float mine = lane & 2 ? (lane & 1 ? sums[3][i] : sums[2][i])
                                  : (lane & 1 ? sums[1][i] : sums[0][i]);
            total[i] = reduce_lanes<4>(mine, sum_of());
        }
        if (lane % 4 == 0)
            partials[lane / 4] = {total[0], total[1], total[2], total[3]};
    }
}

/* Shared memory holds the rings, the inputs, and partial sums [row of tiles + warp][8 pairs]. */
template <int BITS> DEVICE void stream(const cuda_product &job) {
    release_next();
    const cuda_matrix &matrix = job.matrix;
    const int warp = warp_id(), warps = blockDim.x / 32, depth = matrix.depth;
    const unsigned all_rows = div_up(matrix.rows, TILE_ROWS);
    const int first_row = all_rows * blockIdx.x / gridDim.x;
    const int rows = all_rows * (blockIdx.x + 1) / gridDim.x - first_row;
    const int share = div_up(rows * depth, warps), begin = warp * share;
    const int count = min(share, rows * depth - begin);

    const int ring_bytes = tile_ring<BITS>::SIZE * matrix.tile_bytes;
    tile_ring<BITS> ring = {shared_bytes + warp * ring_bytes,
                            matrix.tiles + ((size_t)first_row * depth + begin) * matrix.tile_bytes +
                                lane_id() * 16,
                            matrix.tile_bytes, count};
    uint8_t *inputs = shared_bytes + warps * ring_bytes;
    float4 *partials = (float4 *)(inputs + depth * job.tokens * PACKED_ROW_BYTES);

    const int row = threadIdx.x / 8, pair = first_row * 8 + threadIdx.x;
    const float4 factors = row < rows ? load_factors(matrix, pair) : float4{};
    const int first_warp = row * depth / share, last_warp = ((row + 1) * depth - 1) / share;
    const int first_column = begin % depth, first_partial = (begin / depth + warp) * 8;
    prefetch_gain(job.norm, job.input.width);
    ring.fill(job.prefetch_tiles);

    await_earlier();
    stage_inputs(job, {inputs, job.tokens, job.input.width, true});
    __syncthreads();
    multiply_tiles(job, ring, inputs, first_column, count, partials + first_partial);
    __syncthreads();
    if (row >= rows)
        return;
    float sums[4] = {};
#pragma unroll 4
    for (int from = first_warp; from <= last_warp; from++) {
        float4 part = partials[from * 8 + threadIdx.x];
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
    deliver<1>(job, sums, factors, pair, 0);
}

#define DEFINE_STREAM(bits)                                                                 \
    KERNEL(STREAM_MAX_THREADS, 2) stream_##bits(const __grid_constant__ cuda_product job) { \
        stream<bits>(job);                                                                  \
    }
FOR_EACH_WIDTH(DEFINE_STREAM)
