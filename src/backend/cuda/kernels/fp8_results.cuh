/* What becomes of the sums of an FP8 matmul. They come so fast that results.cuh would take a good
 * part of the time. */
#pragma once

#include "backend/cuda/kernels/fp8_arguments.h"
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/split.cuh"

/* Where a lane's pair of rows goes, for the tokens before `end`. */
struct fp8_destination {
    const cuda_fp8_matmul &whole;
    float4 factors;
    int pair, end;

    DEVICE float2 values(const float *sums) const {
        return {sums[0] * factors.x + factors.y, sums[2] * factors.z + factors.w};
    }

    /* The warp turns each 8 tokens by 8 columns over, to store two columns at once. */
    template <int TOKENS, class Open>
    DEVICE void pack(const float *sums, int token, Open open) const {
        token += lane_id() / 4;
        uint8_t *first = packed_at(whole.matmul.output, token, (pair & ~7) + lane_id() % 4 * 2);
        UNROLLED
        for (int ahead = 0; ahead < TOKENS; ahead += 8, sums += 4) {
            uint32_t columns;
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                         : "=r"(columns)
                         : "r"(round_pair(open(values(sums)) * PACKED_SCALE,
                                          open(values(sums + 1)) * PACKED_SCALE)));
            if (ahead < end - token)
                *(uint32_t *)(first + ahead * PACKED_ROW_BYTES) = columns;
        }
    }

    template <int TOKENS, class Write>
    DEVICE void each_pair(const float *sums, int token, Write write) const {
        const cuda_rows &output = whole.matmul.output;
        token += lane_id() % 4 * 2;
        float *first = float_row(output, token) + 2 * pair;
        UNROLLED
        for (int i = 0; i < TOKENS / 4; i++)
            if (const int ahead = i / 2 * 8 + i % 2; ahead < end - token)
                write(first + ahead * output.pitch, values(sums + i / 2 * 4 + i % 2));
    }

    /* `sums` are as deliver takes them, from `token` on. */
    template <int TOKENS> DEVICE void put(const float *sums, int token) const {
        const cuda_matmul &job = whole.matmul;
        if (job.epilogue == EPILOGUE_ADD)
            each_pair<TOKENS>(sums, token,
                              [](float *target, float2 two) { add_pair(target, two); });
        else if (job.epilogue == EPILOGUE_STORE)
            each_pair<TOKENS>(sums, token,
                              [](float *target, float2 two) { *(float2 *)target = two; });
        else if (whole.is_silu)
            pack<TOKENS>(sums, token, [](float2 two) {
                float slope; /* to 11 bits */
                asm("tanh.approx.f32 %0, %1;" : "=f"(slope) : "f"(two.x / 2));
                return fmaf(slope, two.x / 2, two.x / 2) * two.y;
            });
        else
            pack<TOKENS>(sums, token,
                         [&](float2 two) { return open_gate(job.gate, two.x, two.y); });
    }

    /* The splits of a task trade their sums, as bf16, and each delivers a share of the tokens. They
     * are neighbours in the grid, so waiting for one another keeps none of them from starting. */
    template <int TOKENS>
    DEVICE void join(const float *sums, int token, int slot, int split) const {
        constexpr int SHARE = 64, WORDS = SHARE / 16, SPLIT_WORDS = TOKENS / 16;
        const cuda_matmul &job = whole.matmul;
        uint4 *all = (uint4 *)job.partials + slot * job.splits * SPLIT_WORDS * 32 + lane_id();
        UNROLLED
        for (int i = 0; i < SPLIT_WORDS; i++, sums += 8)
            all[(split * SPLIT_WORDS + i) * 32] = {
                round_to_bf16(sums[0], sums[1]), round_to_bf16(sums[2], sums[3]),
                round_to_bf16(sums[4], sums[5]), round_to_bf16(sums[6], sums[7])};
        await_splits(job.arrivals + slot, job.splits);
#pragma unroll 1
        for (int share = split; share < TOKENS / SHARE; share += job.splits) {
            uint4 words[FP8_MOST_SPLITS][WORDS] = {};
            UNROLLED
            for (int i = 0; i < FP8_MOST_SPLITS * WORDS; i++)
                if (i / WORDS < job.splits)
                    words[i / WORDS][i % WORDS] =
                        __ldcg(all + (i / WORDS * SPLIT_WORDS + share * WORDS + i % WORDS) * 32);
            float totals[SHARE / 2] = {};
            UNROLLED
            for (int i = 0; i < FP8_MOST_SPLITS * SHARE / 4; i++) {
                const uint32_t two = ((const uint32_t *)words)[i];
                totals[i * 2 % (SHARE / 2)] += __uint_as_float(two << 16);
                totals[i * 2 % (SHARE / 2) + 1] += __uint_as_float(two & 0xFFFF0000);
            }
            put<SHARE>(totals, token + share * SHARE);
        }
    }

    /* Each warp counts once as it comes and once as it goes, which brings the counter to zero. */
    static DEVICE void await_splits(uint32_t *counter, int splits) {
        __syncwarp();
        if (lane_id() == 0) {
            uint32_t count;
            asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
            do
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                             : "=r"(count)
                             : "l"(counter)
                             : "memory");
            while (count < splits);
            atomicInc(counter, 2 * splits - 1);
        }
        __syncwarp();
    }
};
