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
 * stages' inputs, and then all their weights, as [row of tiles][stage_depth]. Any codebook
 * follows. */
template <int TOKENS> struct stage_cursor {
    static constexpr int INPUT_BYTES = TOKENS * PACKED_ROW_BYTES;
    const cuda_matmul &job;
    int index = 0, parity = 0;

    DEVICE uint8_t *inputs() const {
        return shared_aligned() + index * job.stage_depth * INPUT_BYTES;
    }

    DEVICE uint8_t *weights(int tile) const {
        return shared_aligned() + job.stages * job.stage_depth * INPUT_BYTES +
               (index * BLOCK_TILES + tile) * job.stage_depth * job.most_tile_bytes;
    }

    DEVICE uint8_t *book() const {
        return stage_cursor{job, job.stages}.weights(0);
    }

    DEVICE void advance() {
        if (++index == job.stages)
            index = 0, parity ^= 1;
    }
};

template <int TOKENS>
DEVICE void fetch(const cuda_matmul &job, stage_barriers &barriers, bool weights) {
    if (job.runs)
        await_earlier();
    const int lane = lane_id(), tasks = matmul_task<TOKENS>::count(job);
    stage_cursor<TOKENS> stage = {job};
    for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
        const matmul_task<TOKENS> task(job, index);
        const cuda_section &section = task.section(job);
        const int tile_bytes = section.tile_bytes, units = section.unit_bytes;
        if (weights && lane < BLOCK_TILES)
            prefetch(section.factors + (size_t)(task.first_tile + lane) * TILE_ROWS * 2);
        if (!weights)
            await_earlier();
        for (int column = task.begin; column < task.end; column += job.stage_depth) {
            const int depth = min(job.stage_depth, task.end - column);
            barrier &filled = barriers.filled[stage.index];
            barriers.emptied[stage.index].await(stage.parity ^ 1);
            if (lane == 0)
                filled.arrive_expecting(depth *
                                        (weights ? BLOCK_TILES * tile_bytes : stage.INPUT_BYTES));
            __syncwarp();
            const size_t tile = task.tile_at(job, lane, column);
            if (weights && lane < BLOCK_TILES) {
                copy_bulk(stage.weights(lane), section.tiles + tile * tile_bytes,
                          depth * tile_bytes, filled);
                if (units)
                    prefetch(section.units + (tile / SUPER_TILES + 2) * units);
            }
            if (!weights && lane < depth)
                copy_bulk(stage.inputs() + lane * stage.INPUT_BYTES,
                          packed_at(job.input, task.first_token, (column + lane) * TILE_COLUMNS),
                          stage.INPUT_BYTES, filled);
            stage.advance();
        }
    }
}

template <int TOKENS> DEVICE void start_half(float *sums, uint32_t *left, uint64_t inputs) {
    pin<8>(left);
    begin_matmuls();
    group_multiply<TOKENS>(sums, left, inputs);
    group_multiply<TOKENS>(sums, left + 4, inputs + 2);
    commit_matmuls();
}

/* Unpacks half a tile while the half before it is being multiplied.
 *
 * If a matmul runs as the loop turns, the compiler keeps its operand's registers from every other
 * format's loop. Unless the kernel can SPARE them, a tile's second half starts in the next turn,
 * and the last one is left to the caller. */
template <class Format, bool SPARE, int TOKENS>
DEVICE void multiply_task(const cuda_matmul &job, const matmul_task<TOKENS> &task,
                          stage_barriers &barriers, stage_cursor<TOKENS> &stage, int warp,
                          float *sums, uint32_t *second, uint64_t &inputs) {
    const cuda_section &section = task.section(job);
    const uint8_t *weights = nullptr, *book = stage.book();
    unit_cursor<Format> units(section, task.tile_at(job, warp, task.begin));
    const int headers = Format::headers(section);
    int column = task.begin, stage_end = column;
#pragma unroll 1
    while (true) {
        int spent = -1;
        if (!SPARE && column > task.begin)
            start_half<TOKENS>(sums, second, inputs + 4);
        weights += Format::tile_bytes(headers);
        inputs += stage.INPUT_BYTES / 16;
        if (column == stage_end) {
            if (column > task.begin)
                spent = stage.index, stage.advance();
            weights = stage.weights(warp), inputs = describe_operand(stage.inputs());
            stage_end += job.stage_depth;
            barriers.filled[stage.index].await(stage.parity);
        }
        const tile_share<Format> tile(weights, headers, book, units.current);
        uint32_t first[8];
        tile.unpack(0, first);
        tile.unpack(1, first + 4);
        start_half<TOKENS>(sums, first, inputs);
        await_matmuls<1>();
        if (spent >= 0 && lane_id() == 0)
            barriers.emptied[spent].arrive();
        tile.unpack(2, second);
        tile.unpack(3, second + 4);
        units.leave(column);
        pin<8>(second);
        if (SPARE) {
            start_half<TOKENS>(sums, second, inputs + 4);
            await_matmuls<1>();
        }
        if (++column == task.end)
            break;
        if (!SPARE)
            await_matmuls<0>();
    }
    await_matmuls<0>();
    pin<TOKENS / 2>(sums);
}

/* The warps that multiply do this together, once all have finished with the one before. */
DEVICE void change_book(const cuda_section &section, uint8_t *book) {
    constexpr int THREADS = BLOCK_TILES * 32;
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
    copy_together(book, section.book, section.book_bytes, THREADS);
    commit_copies();
    await_copies<0>();
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

template <uint32_t SET, int TOKENS>
DEVICE void multiply(const cuda_matmul &job, stage_barriers &barriers, int warp) {
    stage_cursor<TOKENS> stage = {job};
    constexpr bool SPARE = SET != SET_all && TOKENS == 128;
    int book_section = 0;
    if (job.matrix.sections[0].book_bytes)
        change_book(job.matrix.sections[0], stage.book());
    if (job.runs)
        await_earlier();
    const int tasks = matmul_task<TOKENS>::count(job);
    for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
        const matmul_task<TOKENS> task(job, index);
        const cuda_section &section = task.section(job);
        if (task.section_index != book_section && section.book_bytes) {
            change_book(section, stage.book());
            book_section = task.section_index;
        }
        float sums[TOKENS / 2] = {};
        uint32_t second[8] = {};
        uint64_t inputs = 0;
        pin<TOKENS / 2>(sums);
        with_format<SET>(section.format_number, [&](auto format) {
            multiply_task<decltype(format), SPARE>(job, task, barriers, stage, warp, sums, second,
                                                   inputs);
        });
        if (!SPARE)
            start_half<TOKENS>(sums, second, inputs + 4);
        await_matmuls<0>();
        pin<TOKENS / 2>(sums);
        if (lane_id() == 0)
            barriers.emptied[stage.index].arrive();
        stage.advance();
        await_earlier();
        task.finish(job, warp, sums);
    }
}

template <uint32_t SET, int TOKENS> DEVICE void matmul(const cuda_matmul &job) {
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
        multiply<SET, TOKENS>(job, barriers, warp);
    } else {
        if constexpr (TOKENS == 256)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (warp < BLOCK_TILES + 2)
            fetch<TOKENS>(job, barriers, warp == BLOCK_TILES);
    }
}

#define DEFINE_MATMUL(set, tokens)                                            \
    KERNEL(HOPPER_THREADS(tokens), HOPPER_BLOCKS(tokens))                     \
    hopper_matmul_##tokens##_##set(const __grid_constant__ cuda_matmul job) { \
        matmul<SET_##set, tokens>(job);                                       \
    }
#define DEFINE_SHORT(set) \
    DEFINE_MATMUL(set, 16) DEFINE_MATMUL(set, 32) DEFINE_MATMUL(set, 64) DEFINE_MATMUL(set, 128)
DEFINE_MATMUL(all, 16)
DEFINE_MATMUL(all, 64)
DEFINE_MATMUL(all, 128)
DEFINE_MATMUL(all, 256)
DEFINE_SHORT(affine4)
DEFINE_SHORT(wide)
DEFINE_SHORT(k)
