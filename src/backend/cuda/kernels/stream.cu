/* Matmuls for one or two tokens, which only have to keep memory busy.
 *
 * A block owns some whole rows, and each warp streams an equal, contiguous part of their tiles
 * through a ring of its own. The rings fill while the kernel before this one still runs. */
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/route.cuh"
#include "backend/cuda/kernels/tiles.cuh"

template <int FORMAT> struct tile_ring {
    static constexpr int BITS = FORMAT % FLOAT_CODES;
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

DEVICE void stage_inputs(const cuda_matmul &job, const cuda_rows &staged) {
    if (!job.input.packed) {
        for (int token = 0; token < job.tokens; token++)
            pack_row<2>(job.input, job.norm, token, staged, token);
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

    template <int FORMAT> DEVICE void add(const tile_share<FORMAT> &tile, const uint8_t *inputs) {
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
template <int FORMAT>
DEVICE void multiply_tiles(const cuda_matmul &job, tile_ring<FORMAT> &ring, const uint8_t *inputs,
                           int column, int count, float4 *partials) {
    const cuda_matrix &matrix = job.matrix;
    const int lane = lane_id(), input_step = job.tokens * PACKED_ROW_BYTES;
    inputs += swizzled(min(lane % 2, job.tokens - 1), lane % 8 / 2 * 2 + lane / 8 % 2);
    const uint8_t *input = inputs + column * input_step;
    uint8_t *slot = ring.slots, *const last_slot = slot + (ring.SIZE - 1) * ring.batch_bytes;
    tile_sums sums;
    int run = min(count, matrix.depth - column); /* what is left of this row of tiles */
    auto add = [&](int tile) {
        sums.add(tile_share<FORMAT>(slot + tile * matrix.tile_bytes, matrix.headers), input);
        input += input_step;
    };
    for (; count > 0; count -= ring.TILES) {
        await_copies<tile_ring<FORMAT>::SIZE - 1>();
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

/* A block's part in a matmul, and what it multiplies the matrix and the bias by. */
struct stream_part {
    unsigned block, blocks;
    float weight = 1, bias_weight = 1;
};

/* Shared memory holds the rings, the inputs, and partial sums [row of tiles + warp][8 pairs]. */
template <int FORMAT> DEVICE void stream(const cuda_matmul &job, stream_part part) {
    using ring_type = tile_ring<FORMAT>;
    const cuda_matrix &matrix = job.matrix;
    const int warp = warp_id(), warps = blockDim.x / 32, depth = matrix.depth;
    const unsigned all_rows = div_up(matrix.rows, TILE_ROWS);
    const int first_row = all_rows * part.block / part.blocks;
    const int rows = all_rows * (part.block + 1) / part.blocks - first_row;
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
        float4 four = partials[from * 8 + threadIdx.x];
        sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
    }
    deliver<1>(job, sums,
               {factors.x * part.weight, factors.y * part.bias_weight, factors.z * part.weight,
                factors.w * part.bias_weight},
               pair, 0, job.tokens);
}

/* Each block finds its pair's expert by itself. The gated matmul lets the next kernel start only
 * once the scores are there, so that one can choose, and fetch its weights, without waiting. */
DEVICE cuda_pick choose_member(const cuda_moe &job, int token, int pick) {
    __shared__ cuda_pick chosen;
    prefetch_router(job.router);
    if (job.matmul.epilogue == EPILOGUE_SWIGLU)
        await_earlier();
    release_next();
    if (!job.router.count)
        return {pick, 1};
    if (warp_id() == 0) {
        const cuda_pick own = route(job.router, token, shared_bytes);
        if (lane_id() == pick)
            chosen = own;
    }
    __syncthreads();
    return chosen;
}

template <int FORMAT> DEVICE void stream_moe(const cuda_moe &job) {
    const unsigned pairs = job.tokens * job.picks, pair = blockIdx.x * pairs / gridDim.x;
    const unsigned first = div_up(pair * gridDim.x, pairs),
                   end = div_up((pair + 1) * gridDim.x, pairs);
    const int token = pair / job.picks, pick = pair % job.picks;
    cuda_matmul own = job.matmul;
    auto move = [&](cuda_rows &rows, cuda_strides by) {
        rows.data = (uint8_t *)rows.data + token * by.token + pick * by.pick;
    };
    move(own.input, job.input);
    move(own.output, job.output);
    prefetch_gain(own.norm, own.input.width);

    const cuda_pick chosen = choose_member(job, token, pick);
    const size_t first_row = (size_t)chosen.member * member_rows(own.matrix);
    own.matrix.tiles += first_row / TILE_ROWS * own.matrix.depth * own.matrix.tile_bytes;
    own.matrix.factors += 2 * first_row;
    stream_part part = {blockIdx.x - first, end - first};
    if ((own.epilogue == EPILOGUE_SWIGLU) == job.router.weighs_input)
        part.weight = chosen.weight, part.bias_weight = job.router.weighs_input ? 1 : chosen.weight;
    stream<FORMAT>(own, part);
    for (int at = threadIdx.x - job.kept; part.block == 0 && at < 0; at += blockDim.x)
        float_row(own.output, 0)[at] = float_row(own.input, 0)[at];
}

#define DEFINE_STREAM(format)                                                                 \
    KERNEL(STREAM_MAX_THREADS, 2) stream_##format(const __grid_constant__ cuda_matmul job) {  \
        release_next();                                                                       \
        stream<format>(job, {blockIdx.x, gridDim.x});                                         \
    }                                                                                         \
    KERNEL(STREAM_MAX_THREADS, 2) stream_moe_##format(const __grid_constant__ cuda_moe job) { \
        stream_moe<format>(job);                                                              \
    }
FOR_EACH_FORMAT(DEFINE_STREAM)
