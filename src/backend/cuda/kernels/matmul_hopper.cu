/* Matmuls for many tokens, on Hopper. Blocks stay for task after task. Eight warps each unpack a
 * tile of rows in registers and multiply; one more fetches the weights, and one the inputs. */
#include "backend/cuda/kernels/hopper.cuh"
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/tiles.cuh"

struct stage_barriers {
    barrier filled[HOPPER_MAX_STAGES];
    barrier emptied[HOPPER_MAX_STAGES];
};

/* A warp's way round the stages. Each holds `stage_depth` tiles' worth of columns: first come all
 * stages' inputs, and then all their weights, as [row of tiles][stage_depth]. */
template <int TOKENS> struct stage_cursor {
    static constexpr int INPUT_BYTES = TOKENS * PACKED_ROW_BYTES;
    const cuda_matmul &job;
    int index = 0, parity = 0;

    DEVICE uint8_t *inputs() const {
        return shared_aligned() + index * job.stage_depth * INPUT_BYTES;
    }

    DEVICE uint8_t *weights(int tile) const {
        return shared_aligned() + job.stages * job.stage_depth * INPUT_BYTES +
               (index * BLOCK_TILES + tile) * job.stage_depth * job.matrix.tile_bytes;
    }

    DEVICE void advance() {
        if (++index == job.stages)
            index = 0, parity ^= 1;
    }
};

template <int TOKENS>
DEVICE void fetch(const cuda_matmul &job, stage_barriers &barriers, bool weights) {
    const cuda_matrix &matrix = job.matrix;
    if (!weights || job.runs)
        await_earlier();
    const int lane = lane_id(), tasks = matmul_task<TOKENS>::count(job);
    stage_cursor<TOKENS> stage = {job};
    for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
        const matmul_task<TOKENS> task(job, index);
        if (weights && lane < BLOCK_TILES)
            prefetch(matrix.factors + (size_t)(task.first_tile + lane) * TILE_ROWS * 2);
        for (int column = task.begin; column < task.end; column += job.stage_depth) {
            const int depth = min(job.stage_depth, task.end - column);
            barrier &filled = barriers.filled[stage.index];
            barriers.emptied[stage.index].await(stage.parity ^ 1);
            if (lane == 0)
                filled.arrive_expecting(
                    depth * (weights ? BLOCK_TILES * matrix.tile_bytes : stage.INPUT_BYTES));
            __syncwarp();
            const size_t tile = (size_t)(task.first_tile + lane) * matrix.depth + column;
            if (weights && lane < BLOCK_TILES)
                copy_bulk(stage.weights(lane), matrix.tiles + tile * matrix.tile_bytes,
                          depth * matrix.tile_bytes, filled);
            if (!weights && lane < depth)
                copy_bulk(stage.inputs() + lane * stage.INPUT_BYTES,
                          packed_at(job.input, task.first_token, (column + lane) * TILE_COLUMNS),
                          stage.INPUT_BYTES, filled);
            stage.advance();
        }
    }
}

/* Unpacks half a tile while the half before it is being multiplied. */
template <int FORMAT, int TOKENS>
DEVICE void multiply_half(float *sums, uint32_t *left, const tile_share<FORMAT> &tile, int step,
                          uint64_t inputs) {
    tile.unpack(step, left);
    tile.unpack(step + 1, left + 4);
    pin<8>(left);
    begin_matmuls();
    group_multiply<TOKENS>(sums, left, inputs + 2 * step);
    group_multiply<TOKENS>(sums, left + 4, inputs + 2 * step + 2);
    commit_matmuls();
    await_matmuls<1>();
}

template <int FORMAT, int TOKENS>
DEVICE void multiply(const cuda_matmul &job, stage_barriers &barriers, int warp) {
    await_earlier();
    const int tasks = matmul_task<TOKENS>::count(job);
    stage_cursor<TOKENS> stage = {job};
    for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
        const matmul_task<TOKENS> task(job, index);
        float sums[TOKENS / 2] = {};
        uint32_t left[2][8];
        int spent = -1; /* a stage whose last matmuls may still be running */
        auto release = [&] {
            if (spent >= 0 && lane_id() == 0)
                barriers.emptied[spent].arrive();
            spent = -1;
        };
        pin<TOKENS / 2>(sums);
        for (int remaining = task.end - task.begin; remaining > 0; remaining -= job.stage_depth) {
            const uint8_t *weights = stage.weights(warp);
            uint64_t inputs = describe_operand(stage.inputs());
            barriers.filled[stage.index].await(stage.parity);
#pragma unroll 1
            for (int i = min(job.stage_depth, remaining); i > 0; i--) {
                const tile_share<FORMAT> tile(weights, job.matrix.headers);
                multiply_half<FORMAT, TOKENS>(sums, left[0], tile, 0, inputs);
                release();
                multiply_half<FORMAT, TOKENS>(sums, left[1], tile, 2, inputs);
                weights += job.matrix.tile_bytes;
                inputs += stage.INPUT_BYTES / 16;
            }
            spent = stage.index;
            stage.advance();
        }
        await_matmuls<0>();
        pin<TOKENS / 2>(sums);
        release();
        task.finish(job, warp, sums);
    }
}

template <int FORMAT, int TOKENS> DEVICE void matmul(const cuda_matmul &job) {
    __shared__ stage_barriers barriers;
    release_next();
    if (threadIdx.x < job.stages) {
        barriers.filled[threadIdx.x].start(2);
        barriers.emptied[threadIdx.x].start(BLOCK_TILES);
        publish_shared();
    }
    __syncthreads();
    const int warp = warp_id();
    if (warp < BLOCK_TILES) {
        if constexpr (TOKENS == 256)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        multiply<FORMAT, TOKENS>(job, barriers, warp);
    } else {
        if constexpr (TOKENS == 256)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (warp < BLOCK_TILES + 2)
            fetch<TOKENS>(job, barriers, warp == BLOCK_TILES);
    }
}

#define DEFINE_MATMUL(format, tokens)                                            \
    KERNEL(HOPPER_THREADS(tokens), HOPPER_BLOCKS(tokens))                        \
    hopper_matmul_##format##_##tokens(const __grid_constant__ cuda_matmul job) { \
        matmul<format, tokens>(job);                                             \
    }
#define DEFINE_MATMULS(format) \
    DEFINE_MATMUL(format, 16) DEFINE_MATMUL(format, 64) DEFINE_MATMUL(format, 128)
#define DEFINE_TUNED(format) DEFINE_MATMUL(format, 32) DEFINE_MATMUL(format, 256)
FOR_EACH_FORMAT(DEFINE_MATMULS)
DEFINE_TUNED(4)
DEFINE_TUNED(8)
DEFINE_TUNED(16)
