/* Products for one or two tokens, which only have to keep memory busy.
 *
 * A block owns some whole rows, and each warp streams an equal, contiguous part of their tiles
 * through a ring of its own. The rings fill while the kernel before this one still runs. */
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/tiles.cuh"

template <int BITS> struct tile_ring {
    static constexpr int SIZE = STREAM_RING_BATCHES(BITS), TILES = STREAM_BATCH_TILES(BITS);
    static constexpr int MOST_BYTES =
        TILES * (code_bytes(BITS) + (BITS < 16) * 2 * TILE_HEADER_BYTES);
    uint8_t *slots;
    const uint8_t *source; /* this lane's part of the next batch to fetch */
    int batch_bytes;
    int unfetched; /* bytes from there on */

    DEVICE void fetch(uint8_t *slot) {
        const int limit = min(unfetched, batch_bytes - lane_id() * 16);
        UNROLLED
        for (int at = 0; at < MOST_BYTES; at += 512)
            if (at < limit)
                copy_async(slot + at + lane_id() * 16, source + at);
        commit_copies();
        source += batch_bytes;
        unfetched -= batch_bytes;
    }

    DEVICE void fill() {
        UNROLLED
        for (int i = 0; i < SIZE; i++)
            fetch(slots + i * batch_bytes);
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

/* One right operand serves a whole tile: its columns 2s and 2s + 1 hold the two tokens' inputs for
 * step s, and only those columns of that step's sums count. */
struct tile_sums {
    float steps[4][4] = {};

    template <int BITS> DEVICE void add(const tile_share<BITS> &tile, const uint8_t *inputs) {
        uint32_t left[4], right[2];
        load_matrices(right, inputs);
        UNROLLED
        for (int step = 0; step < 4; step++) {
            tile.unpack(step, left);
            multiply_add(steps[step], left, right);
        }
    }

    DEVICE void store(float4 *partials) const {
        const int lane = lane_id();
        float total[4];
        UNROLLED
        for (int i = 0; i < 4; i++) {
            float mine = lane & 2 ? (lane & 1 ? steps[3][i] : steps[2][i])
                                  : (lane & 1 ? steps[1][i] : steps[0][i]);
            total[i] = reduce_lanes<4>(mine, sum_of());
        }
        if (lane % 4 == 0)
            partials[lane / 4] = {total[0], total[1], total[2], total[3]};
    }
};

/* Multiplies `count` tiles, from tile `column` of a row of tiles on, and writes a partial sum for
 * each row of tiles that it meets. */
template <int BITS>
DEVICE void multiply_tiles(const cuda_product &job, tile_ring<BITS> &ring, const uint8_t *inputs,
                           int column, int count, float4 *partials) {
    const cuda_matrix &matrix = job.matrix;
    const int lane = lane_id(), input_step = job.tokens * PACKED_ROW_BYTES;
    inputs += swizzled(min(lane % 2, job.tokens - 1), lane % 8 / 2 * 2 + lane / 8 % 2);
    const uint8_t *input = inputs + column * input_step;
    uint8_t *slot = ring.slots, *const last_slot = slot + (ring.SIZE - 1) * ring.batch_bytes;
    tile_sums sums;
    int run = min(count, matrix.depth - column); /* what is left of this row of tiles */
    auto add = [&](int tile) {
        sums.add(tile_share<BITS>(slot + tile * matrix.tile_bytes, matrix.headers), input);
        input += input_step;
    };
    for (; count > 0; count -= ring.TILES) {
        await_copies<tile_ring<BITS>::SIZE - 1>();
        __syncwarp();
        if (run > ring.TILES) {
            UNROLLED
            for (int i = 0; i < ring.TILES; i++)
                add(i);
            run -= ring.TILES;
        } else {
#pragma unroll 1
            for (int i = 0; i < min(count, ring.TILES); i++) {
                add(i);
                if (--run == 0) {
                    sums.store(partials);
                    partials += TILE_ROWS / 2;
                    sums = {};
                    input = inputs;
                    run = min(count - i - 1, matrix.depth);
                }
            }
        }
        __syncwarp();
        ring.fetch(slot);
        slot = slot == last_slot ? ring.slots : slot + ring.batch_bytes;
    }
}

/* Shared memory holds the rings, the inputs, and partial sums [row of tiles + warp][8 pairs]. */
template <int BITS> DEVICE void stream(const cuda_product &job) {
    using ring_type = tile_ring<BITS>;
    release_next();
    const cuda_matrix &matrix = job.matrix;
    const int warp = warp_id(), warps = blockDim.x / 32, depth = matrix.depth;
    const unsigned all_rows = div_up(matrix.rows, TILE_ROWS);
    const int first_row = all_rows * blockIdx.x / gridDim.x;
    const int rows = all_rows * (blockIdx.x + 1) / gridDim.x - first_row;
    const int share = max(div_up(rows * depth, warps), 1), begin = warp * share;
    const int count = min(share, rows * depth - begin);

    const int batch_bytes = ring_type::TILES * matrix.tile_bytes,
              ring_bytes = ring_type::SIZE * batch_bytes;
    ring_type ring = {shared_bytes + warp * ring_bytes,
                      matrix.tiles + ((size_t)first_row * depth + begin) * matrix.tile_bytes +
                          lane_id() * 16,
                      batch_bytes, count * matrix.tile_bytes - lane_id() * 16};
    uint8_t *inputs = shared_bytes + warps * ring_bytes;
    float4 *partials = (float4 *)(inputs + depth * job.tokens * PACKED_ROW_BYTES);

    const int row = threadIdx.x / 8, pair = first_row * 8 + threadIdx.x;
    const float4 factors = row < rows ? load_factors(matrix, pair) : float4{};
    const int first_warp = row * depth / share, last_warp = ((row + 1) * depth - 1) / share;
    const int first_column = begin % depth, first_partial = (begin / depth + warp) * 8;
    prefetch_gain(job.norm, job.input.width);
    ring.fill();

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
