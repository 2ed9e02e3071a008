/* DeltaNet in chunks, first part: the convolution, and each chunk's terms. */
#include "backend/cuda/kernels/delta_arguments.h"
#include "backend/cuda/kernels/delta_net.cuh"
#include "backend/cuda/kernels/split.cuh"

constexpr int ROWS = DELTA_CHUNK_ROWS, USUAL_TAPS = 4;

struct delta_chunk {
    union alignas(16) head {
        float items[DELTA_KEY_SIZE];
        uint16_t parts[2][DELTA_KEY_SIZE];
    };
    struct {
        head heads[2]; /* the query and the key */
        float padding[4];
    } rows[ROWS];
    alignas(16) float dots[2][ROWS][ROWS];     /* of each query, then key, with its span's keys */
    const float *inputs[DELTA_MAX_TAPS][ROWS]; /* [rows back][row] */
    int saves[ROWS];
    unsigned ends; /* a bit for each row that is the last of a span */
    bool plain;    /* there are the usual taps, and all inputs are one sequence's in this step */

    DEVICE void describe(const cuda_delta_net &job, int first, int count) {
        const int own = threadIdx.x % ROWS, back = threadIdx.x / ROWS;
        if (back >= DELTA_MAX_TAPS)
            return;
        const int row = first + min(own, count - 1);
        const cuda_token token = token_at(job, row);
        const cuda_sequence run = sequence_at(job, token.sequence);
        inputs[back][own] = back < job.taps ? input_row(job, run, row - back) : nullptr;
        const unsigned last =
            __ballot_sync(ALL_LANES, own == ROWS - 1 || token.save >= 0 ||
                                         row == run.first_row + run.row_count - 1);
        if (back == 0)
            saves[own] = token.save;
        if (threadIdx.x == ROWS - 1)
            ends = last, plain = count == ROWS && job.taps == USUAL_TAPS &&
                                 run.first_row <= first + 1 - USUAL_TAPS;
    }

    DEVICE int span_of(int row) const {
        return __popc(ends & ((1 << row) - 1));
    }

    /* `window` has the channel's inputs, if the chunk is plain. */
    DEVICE void convolve(const cuda_delta_net &job, int channel, const float *window,
                         float (&items)[ROWS]) const {
        const float *newest = job.filters + (channel + 1) * job.taps - 1;
        if (plain) {
            UNROLLED
            for (int back = 0; back < USUAL_TAPS; back++) {
                UNROLLED
                for (int i = 0; i < ROWS; i++)
                    items[i] += newest[-back] * window[USUAL_TAPS - 1 + i - back];
            }
        } else {
#pragma unroll 1
            for (int back = 0; back < job.taps; back++) {
                UNROLLED
                for (int i = 0; i < ROWS; i++)
                    items[i] += newest[-back] * (inputs[back][i] ? inputs[back][i][channel] : 0);
            }
        }
        UNROLLED
        for (int i = 0; i < ROWS; i++)
            items[i] = __fdividef(items[i], 1 + fast_exp2(items[i] * -1.44269504f));
    }

    /* A warp splits a head where it lies, and in `target` if there is one. */
    DEVICE void normalize(int row, int kind, int key_size, head *target) {
        head &own = rows[row].heads[kind];
        const float4 four = ((const float4 *)own.items)[lane_id()];
        const float scale = head_scale(reduce_lanes(dot(four, four), sum_of()), !kind, key_size);
        const float items[] = {four.x * scale, four.y * scale, four.z * scale, four.w * scale};
        const split<2> parts = split<2>::of(items);
        __syncwarp();
        auto store = [&](head &to) {
            ((uint2 *)to.parts[0])[lane_id()] = {parts.high[0], parts.high[1]};
            ((uint2 *)to.parts[1])[lane_id()] = {parts.low[0], parts.low[1]};
        };
        store(own);
        if (target)
            store(*target);
    }

    DEVICE void multiply(int kind) {
        const int lane = lane_id();
        float sums[8] = {};
        UNROLLED
        for (int at = 0; at < DELTA_KEY_SIZE; at += 16)
            multiply_add(sums,
                         load_split<false>(rows[lane % 16].heads[kind].parts, at + lane / 16 * 8),
                         load_split<false>(rows[lane / 16 * 8 + lane % 8].heads[1].parts,
                                           at + lane / 8 % 2 * 8));
        UNROLLED
        for (int i = 0; i < 8; i++) {
            const int row = lane / 4 + i / 2 % 2 * 8, other = i / 4 * 8 + lane % 4 * 2 + i % 2;
            dots[kind][row][other] = span_of(row) == span_of(other) ? sums[i] : 0;
        }
    }

    static DEVICE void store(const float (&weights)[ROWS], uint16_t (&target)[2][ROWS]) {
        UNROLLED
        for (int i = 0; i < 2; i++) {
            const split<4> parts = split<4>::of(weights + 8 * i);
            ((uint4 *)target[0])[i] = {parts.high[0], parts.high[1], parts.high[2], parts.high[3]};
            ((uint4 *)target[1])[i] = {parts.low[0], parts.low[1], parts.low[2], parts.low[3]};
        }
    }

    /* Each of 16 lanes follows one row's surprise through the rest of its span. Whichever way it
     * takes to a row, it decays by as much, so the decays come last. */
    DEVICE void solve(delta_gates gates, cuda_delta_terms *terms) const {
        const int own = threadIdx.x % ROWS, last = own + __ffs(ends >> own) - 1;
        const int begin = 32 - __clz(ends & ((1 << own) - 1));
        float changes[ROWS], results[ROWS], before = 1, after = 1;
        UNROLLED
        for (int row = 0; row < ROWS; row++) {
            const float decay = __shfl_sync(ALL_LANES, gates.decay, row, ROWS);
            const float strength = __shfl_sync(ALL_LANES, gates.strength, row, ROWS);
            const bool reached = row >= own && row <= last;
            before *= row >= begin && row <= own ? decay : 1;
            after *= row > own && reached ? decay : 1;
            float change = row == own, result = 0;
            UNROLLED
            for (int i = 0; i < row; i++) {
                change -= dots[1][row][i] * changes[i];
                result += dots[0][row][i] * changes[i];
            }
            changes[row] = reached ? change * strength : 0;
            results[row] = reached ? (result + dots[0][row][row] * changes[row]) * after : 0;
        }
        UNROLLED
        for (int row = 0; row < ROWS; row++)
            changes[row] *= after;
        if (terms) {
            store(changes, terms->changes);
            store(results, terms->results);
            *(int4 *)&terms->decay = {__float_as_int(before), __float_as_int(before * after), last,
                                      saves[last]};
        }
    }
};

/* A block for each chunk and each key head, or run of DELTA_THREADS values. */
KERNEL(DELTA_THREADS, 4) delta_solve(const __grid_constant__ cuda_delta_net job) {
    static_assert(DELTA_THREADS == 2 * DELTA_KEY_SIZE);
    __shared__ delta_chunk chunk;
    release_next();
    const delta_layout layout(job);
    const int first = blockIdx.y * ROWS, count = min(ROWS, job.step->tokens.count - first);
    const int part = blockIdx.x, warp = warp_id();
    const bool is_value = part >= job.key_heads;
    const int value = (part - job.key_heads) * DELTA_THREADS + threadIdx.x;
    const int kind = threadIdx.x / DELTA_KEY_SIZE, column = threadIdx.x % DELTA_KEY_SIZE;
    const bool real = is_value ? value < layout.values : column < job.key_size;
    const int channel =
        is_value ? 2 * layout.keys + value : kind * layout.keys + part * job.key_size + column;
    await_earlier();
    float window[USUAL_TAPS - 1 + ROWS], items[ROWS] = {};
    if (real && first > 0 && count == ROWS) { /* before it is known whether they are needed */
        const float *input = float_row(job.input, first + 1 - USUAL_TAPS) + channel;
        UNROLLED
        for (int i = 0; i < USUAL_TAPS - 1 + ROWS; i++, input += job.input.pitch)
            window[i] = *input;
    }
    chunk.describe(job, first, count);
    __syncthreads();
    if (real)
        chunk.convolve(job, channel, window, items);
    if (is_value) {
        float *target = float_row(job.mixed, first) + layout.mixed_values + value;
        UNROLLED
        for (int i = 0; i < ROWS; i++, target += job.mixed.pitch)
            if (real && i < count)
                *target = items[i];
        return;
    }
    UNROLLED
    for (int i = 0; i < ROWS; i++)
        chunk.rows[i].heads[kind].items[column] = items[i];
    __syncthreads();
    UNROLLED
    for (int i = 0; i < 2 * ROWS / DELTA_WARPS; i++) {
        const int row = i / 2 * DELTA_WARPS + warp;
        auto *heads = (delta_chunk::head *)float_row(job.mixed, first + row) + 2 * part;
        chunk.normalize(row, i % 2, job.key_size, row < count ? heads + i % 2 : nullptr);
    }
    __syncthreads();
    if (warp >= 2)
        return;
    const int group = job.value_heads / job.key_heads, own = threadIdx.x % ROWS;
    const int row = first + min(own, count - 1);
    chunk.multiply(warp);
    asm volatile("bar.sync 1, 64;" ::: "memory");
    for (int index = 2 * warp; index < group; index += 4) {
        auto *terms = (cuda_delta_terms *)(float_row(job.mixed, row) + layout.mixed_gates);
        const int head = part * group + min(index + lane_id() / ROWS, group - 1);
        const bool wanted = own < count && index + lane_id() / ROWS < group;
        chunk.solve(delta_gates(job, row, head), wanted ? terms + head : nullptr);
    }
}
