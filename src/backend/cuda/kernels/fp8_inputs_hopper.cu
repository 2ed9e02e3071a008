/* Rounds a matmul's inputs to E4M3, as fp8_arguments.h has them. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/fp8_arguments.h"

#include <cuda_fp8.h>

/* Keeps a matmul's sums finite in any span's units. */
constexpr float LEAST_PEAK = 0x1p-30f;

DEVICE uint32_t round_two(float first, float second) {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

/* The eight highest values of E4M3, which have every mantissa. */
DEVICE float top_level(int index) {
    return max(448 - 32 * index, 240);
}

/* A few large values make most of the error. The span's largest gets one of the top levels, and so
 * is exact; this is the one that best suits each lane's largest, given as a share of the span's. */
DEVICE float choose_top(float share) {
    uint32_t best = UINT32_MAX;
    UNROLLED
    for (int i = 0; i < 8; i++) {
        const float level = share * top_level(i);
        const half2 rounded = __nv_cvt_fp8x2_to_halfraw2(round_two(level, 0), __NV_E4M3);
        const float error = (__low2float(rounded) - level) * (0x1p15f / top_level(i));
        best = min(best, __reduce_add_sync(ALL_LANES, (uint32_t)(error * error)) * 8 + i);
    }
    return top_level(best % 8);
}

/* A warp takes a span, and a lane four columns of each of its slabs. */
struct span_share {
    float4 fours[SPAN_SLABS] = {};
    float squares = 0; /* before any gain */

    /* No load waits behind a branch, so that all are in flight at once. */
    DEVICE span_share(const cuda_fp8_rounding &job, int row, int first_slab, int slabs) {
        auto column = [&](int i) {
            return (first_slab + min(i, slabs - 1)) * SLAB_COLUMNS + 4 * lane_id();
        };
        if (job.input.packed) {
            UNROLLED
            for (int i = 0; i < SPAN_SLABS; i++) {
                const uint2 pairs = *(const uint2 *)packed_at(job.input, row, column(i));
                const float2 low = __half22float2(pair_of(pairs.x)),
                             high = __half22float2(pair_of(pairs.y));
                fours[i] = {low.x, low.y, high.x, high.y};
            }
            return;
        }
        const float *values = float_row(job.input, row);
        float4 gains[SPAN_SLABS];
        UNROLLED
        for (int i = 0; i < SPAN_SLABS; i++) {
            fours[i] = *(const float4 *)(values + column(i));
            gains[i] = *(const float4 *)((job.norm.gain ? job.norm.gain : values) + column(i));
        }
        UNROLLED
        for (int i = 0; i < SPAN_SLABS; i++) {
            const float4 x = fours[i], gain = job.norm.gain ? gains[i] : float4{1, 1, 1, 1};
            squares += i < slabs ? x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w : 0;
            fours[i] = {x.x * gain.x, x.y * gain.y, x.z * gain.z, x.w * gain.w};
        }
    }

    /* From a value to its code. */
    DEVICE float choose_factor() const {
        float own = LEAST_PEAK;
        UNROLLED
        for (const float4 x : fours)
            own = fmaxf(own, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
        const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own)));
        return __fdividef(choose_top(__fdividef(own, peak)), peak);
    }

    /* Lanes two apart trade a pair of codes. */
    DEVICE void store(const cuda_fp8_rows &output, int row, int first_slab, int slabs,
                      float factor) const {
        const int lane = lane_id();
        uint8_t *first = output.codes + (size_t)first_slab * output.pitch * SLAB_COLUMNS +
                         swizzled(row, lane / 4) + lane % 2 * 8 + lane / 2 % 2 * 4;
        UNROLLED
        for (int i = 0; i < SPAN_SLABS; i++) {
            const float4 x = fours[i];
            const uint32_t own =
                round_two(x.x * factor, x.y * factor) | round_two(x.z * factor, x.w * factor) << 16;
            const uint32_t word =
                __byte_perm(own, __shfl_xor_sync(ALL_LANES, own, 2), lane & 2 ? 0x3276 : 0x5410);
            if (i < slabs)
                *(uint32_t *)(first + i * output.pitch * SLAB_COLUMNS) = word;
        }
    }
};

/* A block takes a row. Its norm changes only the scales, so the row is read once. */
KERNEL(FP8_MOST_ROUNDERS) hopper_round_fp8(const __grid_constant__ cuda_fp8_rounding job) {
    release_next();
    prefetch_gain(job.norm, job.input.width);
    await_earlier();
    const cuda_fp8_rows &output = job.output;
    const int row = blockIdx.x, spans = div_up(job.input.width, SPAN_COLUMNS);
    float *scales = (float *)shared_bytes, *squares = scales + spans;
    for (int span = warp_id(); span < spans; span += blockDim.x / 32) {
        const int first_slab = span * SPAN_SLABS,
                  slabs = job.input.width / SLAB_COLUMNS - first_slab;
        const span_share share(job, row, first_slab, slabs);
        const float factor = share.choose_factor();
        share.store(output, row, first_slab, slabs, factor);
        const float total = job.norm.gain ? reduce_lanes(share.squares, sum_of()) : 0;
        if (lane_id() == 0)
            scales[span] = __fdividef(1, factor), squares[span] = total;
    }
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    float unit = job.input.packed ? 1 : PACKED_SCALE, total = 0;
    for (int span = threadIdx.x; span < spans; span += 32)
        total += squares[span];
    if (job.norm.gain)
        unit *=
            rsqrtf(__fdividef(reduce_lanes(total, sum_of()), job.input.width) + job.norm.epsilon);
    const int place = (row & ~15) + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    for (int span = threadIdx.x; span < spans; span += 32) {
        output.scales[span * output.pitch + place] = scales[span] * unit;
        output.ratios[span * output.pitch + place] =
            __fdividef(scales[max(span - 1, 0)], scales[span]);
    }
}
