/* The two halves of a low-rank product, in float32. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/lora_arguments.h"

/* Rows of a block's tile that have one adapter, and what it does to the block's piece. */
struct lora_run {
    int first, count, share;
    gpu_lora_piece piece;
    gpu_lora_term term;
    const float *floats;
    float *inner; /* of the first row */
    size_t inner_pitch;
};

template <int TILE, class Work> DEVICE void each_run(const cuda_lora &job, Work work) {
    release_next();
    const cuda_step *step = job.step;
    const int32_t *adapters =
        step_array<int32_t>(step, step->loras.offset) + (job.of_outputs ? step->tokens.count : 0);
    const int rows = min(job.rows, job.of_outputs ? step->outputs.count : step->tokens.count);
    const int piece = blockIdx.y / job.shares, stop = min(rows, int(blockIdx.x + 1) * TILE);
    const gpu_lora_piece *pieces = (const gpu_lora_piece *)job.factors;
    const gpu_lora_term *terms = (const gpu_lora_term *)(pieces + job.pieces);
    lora_run run;
    run.share = blockIdx.y % job.shares;
    run.piece = pieces[piece];
    run.floats = (const float *)job.factors;
    run.inner_pitch = (size_t)job.pieces * job.max_rank;
    await_earlier();
    for (run.first = blockIdx.x * TILE; run.first < stop; run.first += run.count) {
        const int adapter = adapters[run.first];
        for (run.count = 1; run.first + run.count < stop; run.count++)
            if (adapters[run.first + run.count] != adapter)
                break;
        run.term = terms[adapter * job.pieces + piece];
        run.inner = job.inner + run.first * run.inner_pitch + piece * job.max_rank;
        if (run.term.rank)
            work(run);
    }
}

/* A tile that reaches past the run's rows or ranks does the last again. */
template <int TILE> DEVICE void shrink_tile(const cuda_lora &job, const lora_run &run, int first) {
    constexpr int WARPS = LORA_THREADS / 32, DEPTH = TILE == 1 ? 8 : 1;
    __shared__ float of_warps[WARPS][TILE * TILE];
    const int rank = run.term.rank, count = run.piece.inputs;
    const float *rows[TILE], *down[TILE];
    float sums[TILE * TILE] = {};
    UNROLLED
    for (int i = 0; i < TILE; i++) {
        rows[i] = float_row(job.input, run.first + min(i, run.count - 1)) + run.piece.input;
        down[i] = run.floats + run.term.down + (size_t)min(first + i, rank - 1) * count;
    }
#pragma unroll DEPTH
    for (int at = threadIdx.x; at < count; at += LORA_THREADS) {
        float values[TILE], weights[TILE];
        UNROLLED
        for (int i = 0; i < TILE; i++) {
            values[i] = rows[i][at];
            weights[i] = __ldg(down[i] + at);
        }
        UNROLLED
        for (int i = 0; i < TILE * TILE; i++)
            sums[i] += values[i / TILE] * weights[i % TILE];
    }
    UNROLLED
    for (int i = 0; i < TILE * TILE; i++) {
        const float sum = reduce_lanes(sums[i], sum_of());
        if (lane_id() == 0)
            of_warps[threadIdx.x / 32][i] = sum;
    }
    __syncthreads();
    const int row = threadIdx.x / TILE, k = first + threadIdx.x % TILE;
    if (row < run.count && k < rank) {
        float total = 0;
        UNROLLED
        for (int warp = 0; warp < WARPS; warp++)
            total += of_warps[warp][threadIdx.x];
        run.inner[row * run.inner_pitch + k] = total;
    }
    __syncthreads();
}

DEVICE void look_up_run(const cuda_lora &job, const lora_run &run) {
    const cuda_token *tokens = step_array<cuda_token>(job.step, job.step->tokens.offset);
    for (int at = threadIdx.x; !run.share && at < run.count * (int)run.term.rank;
         at += LORA_THREADS) {
        const int row = at / run.term.rank, k = at % run.term.rank;
        run.inner[row * run.inner_pitch + k] =
            run.floats[run.term.down + (size_t)k * run.piece.inputs +
                       tokens[run.first + row].token];
    }
}

template <int TILE> DEVICE void shrink(const cuda_lora &job) {
    each_run<TILE>(job, [&](const lora_run &run) {
        if (!job.input.width)
            return look_up_run(job, run);
        for (int k = run.share * TILE; k < (int)run.term.rank; k += job.shares * TILE)
            shrink_tile<TILE>(job, run, k);
    });
}

template <int TILE> DEVICE void expand(const cuda_lora &job) {
    each_run<TILE>(job, [&](const lora_run &run) {
        const uint32_t column = run.share * LORA_THREADS + threadIdx.x;
        if (column >= run.piece.outputs)
            return;
        const float *own = run.floats + column;
        float sums[TILE] = {};
#pragma unroll 8
        for (int k = 0; k < (int)run.term.rank; k++) {
            const float weight = __ldg(own + run.term.up + (size_t)k * run.piece.outputs);
            UNROLLED
            for (int i = 0; i < TILE; i++)
                sums[i] += run.inner[min(i, run.count - 1) * run.inner_pitch + k] * weight;
        }
        const float gain = run.term.gain ? own[run.term.gain] : 1;
        const float bias = run.term.bias ? own[run.term.bias] : 0;
        float *output = float_row(job.output, run.first) + run.piece.output + column;
        UNROLLED
        for (int i = 0; i < TILE; i++, output += job.output.pitch)
            if (i < run.count)
                *output = *output * gain + bias + sums[i];
    });
}

#define LORA_KERNEL(name, half, tile)                                  \
    KERNEL(LORA_THREADS) name(const __grid_constant__ cuda_lora job) { \
        half<tile>(job);                                               \
    }

LORA_KERNEL(shrink_few, shrink, 1)
LORA_KERNEL(shrink_many, shrink, LORA_TILE)
LORA_KERNEL(expand_few, expand, 1)
LORA_KERNEL(expand_many, expand, LORA_TILE)
