/* What becomes of a matmul's sums: adding up splits, scaling, and the epilogue. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"

/* The scales and biases of rows 2 * pair and 2 * pair + 1. */
DEVICE float4 load_factors(const void *all, int pair) {
    float4 factors = ((const float4 *)all)[pair];
    return {factors.x * PACKED_HEADROOM, factors.y, factors.z * PACKED_HEADROOM, factors.w};
}

DEVICE void add_pair(float *target, float2 values) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(values.x),
                 "f"(values.y));
#else
    atomicAdd(target, values.x);
    atomicAdd(target + 1, values.y);
#endif
}

/* Delivers a pair of rows for some tokens. `sums` is [GROUPS][2 rows][2 tokens], and each group is
 * 8 tokens after the one before. Each output has one writer: additions are atomic only so that
 * nothing waits for a load. */
template <int GROUPS>
DEVICE void deliver(const cuda_matmul &job, const float *sums, float4 factors, int pair, int token,
                    int end) {
    const int left = end - token;
    auto swiglu = [&](float2 values) { return open_gate(job.gate, values.x, values.y); };
    auto each = [&](auto write) {
        UNROLLED
        for (int i = 0; i < 2 * GROUPS; i++) {
            const float *sum = sums + i / 2 * 4 + i % 2;
            if (i / 2 * 8 + i % 2 < left)
                write(i / 2 * 8, i % 2,
                      float2{sum[0] * factors.x + factors.y, sum[2] * factors.z + factors.w});
        }
    };
    const cuda_rows &output = job.output;
    if (output.packed) {
        uint8_t *firsts[] = {packed_at(output, token, pair), packed_at(output, token + 1, pair)};
        each([&](int ahead, int odd, float2 values) {
            *(half *)(firsts[odd] + ahead * PACKED_ROW_BYTES) = swiglu(values) * PACKED_SCALE;
        });
        return;
    }
    if (job.targets) {
        each([&](int ahead, int odd, float2 values) {
            const uint2 both = *(const uint2 *)(job.targets + token + ahead + odd);
            const float weight = __uint_as_float(both.y);
            float *target = (float *)output.data + both.x + 2 * pair;
            if (job.epilogue == EPILOGUE_ADD)
                add_pair(target, {values.x * weight, values.y * weight});
            else
                *(float2 *)target = values;
        });
        return;
    }
    float *first = float_row(output, token) + (job.epilogue == EPILOGUE_SWIGLU ? pair : 2 * pair);
    auto at = [&](int ahead, int odd) { return first + (ahead + odd) * output.pitch; };
    if (job.epilogue == EPILOGUE_SWIGLU)
        each([&](int ahead, int odd, float2 values) { *at(ahead, odd) = swiglu(values); });
    else if (job.epilogue == EPILOGUE_ADD)
        each([&](int ahead, int odd, float2 values) { add_pair(at(ahead, odd), values); });
    else
        each([&](int ahead, int odd, float2 values) { *(float2 *)at(ahead, odd) = values; });
}

/* What a block of a tiled kernel does at a time: BLOCK_TILES tiles of rows by TOKENS tokens, over a
 * part of the depth. */
template <int TOKENS> struct matmul_task {
    /* Tasks that run together meet this many runs of tokens, so that both sides stay in L2. */
    static constexpr int BAND = 1024 / TOKENS;
    int place; /* among the tasks of one split */
    int split;
    int section_index;
    int first_tile; /* in the section */
    int own_tile;   /* that, within its member */
    int first_token, end_token;
    int begin, end;

    /* With runs, which are never split, this and the tasks are known only after await_earlier. */
    static DEVICE int count(const cuda_matmul &job) {
        return job.matrix.blocks * (job.runs ? *job.run_count : div_up(job.tokens, TOKENS)) *
               job.splits;
    }

    DEVICE matmul_task(const cuda_matmul &job, int index) {
        const cuda_matrix &matrix = job.matrix;
        int block, member = 0;
        place = index / job.splits;
        split = index % job.splits;
        if (job.runs) {
            const cuda_run run = job.runs[place / matrix.blocks];
            block = place % matrix.blocks;
            member = run.member, first_token = run.first, end_token = run.end;
        } else {
            int band = place / (BAND * matrix.blocks), within = place % (BAND * matrix.blocks);
            int runs = min(BAND, div_up(job.tokens, TOKENS) - band * BAND);
            block = within / runs;
            first_token = (band * BAND + within % runs) * TOKENS, end_token = job.tokens;
        }
        section_index = 0;
        UNROLLED
        for (int i = 1; i < MAX_SECTIONS; i++)
            section_index += i < matrix.section_count && block >= matrix.sections[i].first_block;
        own_tile = (block - section(job).first_block) * BLOCK_TILES;
        first_tile = member * row_blocks(section(job).rows) * BLOCK_TILES + own_tile;
        begin = job.matrix.depth * split / job.splits;
        end = job.matrix.depth * (split + 1) / job.splits;
    }

    DEVICE const cuda_section &section(const cuda_matmul &job) const {
        return job.matrix.sections[section_index];
    }

    /* The number, in the section, of a tile in one of the block's rows of tiles. */
    DEVICE size_t tile_at(const cuda_matmul &job, int tile, int column) const {
        return (size_t)(first_tile + tile) * job.matrix.depth + column;
    }

    static DEVICE int pair(int tile) {
        return tile * (TILE_ROWS / 2) + lane_id() / 4;
    }

    /* Says whether this warp is the last of its splits, and if so leaves their total in `sums`. */
    DEVICE bool join(const cuda_matmul &job, int tile, float *sums) const {
        constexpr int GROUPS = TOKENS / 8;
        const int slot = place * BLOCK_TILES + tile;
        float4 *all = (float4 *)job.partials + (size_t)slot * job.splits * GROUPS * 32 + lane_id();
        UNROLLED
        for (int i = 0; i < GROUPS; i++)
            all[(split * GROUPS + i) * 32] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2],
                                              sums[4 * i + 3]};
        __syncwarp();
        bool last = lane_id() == 0 && arrives_last(job.arrivals + slot, job.splits);
        __syncwarp();
        if (!__any_sync(ALL_LANES, last))
            return false;
        UNROLLED
        for (int i = 0; i < 4 * GROUPS; i++)
            sums[i] = 0;
#pragma unroll(GROUPS <= 4 ? 4 : 1)
        for (int from = 0; from < job.splits; from++, all += GROUPS * 32) {
            UNROLLED
            for (int i = 0; i < GROUPS; i++) {
                float4 part = __ldcg(all + i * 32);
                sums[4 * i] += part.x, sums[4 * i + 1] += part.y;
                sums[4 * i + 2] += part.z, sums[4 * i + 3] += part.w;
            }
        }
        return true;
    }

    /* A warp hands in the sums of one of the block's tiles. */
    DEVICE void finish(const cuda_matmul &job, int tile, float *sums) const {
        const cuda_section &own = section(job);
        const int own_pair = pair(own_tile + tile);
        if (job.splits == 1 || join(job, tile, sums))
            deliver<TOKENS / 8>(job, sums, load_factors(own.factors, pair(first_tile + tile)),
                                own.first_row / 2 + own_pair, first_token + lane_id() % 4 * 2,
                                2 * own_pair < own.rows ? end_token : 0);
    }
};
