/* Matmuls of E4M3 by E4M3, on Hopper. Blocks stay for task after task. Eight warps each multiply a
 * tile of rows; one more fetches the weights, and one the inputs, which a pair of
 * blocks share.
 *
 * Where a scale changes, the sums are brought to the new one in place. So one set of sums is
 * enough, and a block can take 256 tokens. */
#include "backend/cuda/kernels/fp8_results.cuh"
#include "backend/cuda/kernels/hopper.cuh"

constexpr int PAIR = FP8_CLUSTER;

/* Keeps the sums finite in any slab's units. A row's largest scale is at least 2^14. */
constexpr float LEAST_WEIGHT_SCALE = 0x1p-20f;

/* ---- Tasks and stages ------------------------------------------------------------------------ */

/* BLOCK_TILES tiles of rows by TOKENS tokens, over some of the slabs. */
template <int TOKENS> struct fp8_task {
    /* Tasks that run together meet this many runs of tokens, so that both sides stay in L2. */
    static constexpr int BAND = 2048 / TOKENS;
    int place, split;
    int section_index, first_tile;
    int first_token, end_token;
    int begin, end;

    static DEVICE int count(const cuda_matmul &job) {
        return div_up(job.matrix.blocks, PAIR) * PAIR * div_up(job.tokens, TOKENS) * job.splits;
    }

    DEVICE fp8_task(const cuda_matmul &job, int index) {
        const cuda_matrix &matrix = job.matrix;
        const int pairs = div_up(matrix.blocks, PAIR), at = index / PAIR / job.splits;
        const int band = at / (BAND * pairs), within = at % (BAND * pairs);
        const int runs = min(BAND, div_up(job.tokens, TOKENS) - band * BAND);
        const int wanted = within / runs * PAIR + index % PAIR;
        const int block = min(wanted, matrix.blocks - 1); /* an odd one's partner repeats it */
        place = at * PAIR + index % PAIR;
        split = index / PAIR % job.splits;
        first_token = (band * BAND + within % runs) * TOKENS;
        end_token = block == wanted ? job.tokens : 0;
        section_index = 0;
        UNROLLED
        for (int i = 1; i < MAX_SECTIONS; i++)
            section_index += i < matrix.section_count && block >= matrix.sections[i].first_block;
        first_tile = (block - matrix.sections[section_index].first_block) * BLOCK_TILES;
        begin = matrix.depth / SLAB_TILES * split / job.splits;
        end = matrix.depth / SLAB_TILES * (split + 1) / job.splits;
    }
};

template <int TOKENS> struct fp8_stage {
    uint8_t codes[TOKENS * SLAB_COLUMNS];
    uint8_t tiles[BLOCK_TILES][SLAB_TILES][FP8_TILE_BYTES];
    float4 ratios[TOKENS / 4], scales[TOKENS / 4]; /* the scales come with a task's last slab */
};

template <int TOKENS> struct fp8_ring {
    static_assert(sizeof(fp8_stage<TOKENS>) == FP8_STAGE_BYTES(TOKENS));
    static_assert(FP8_STAGE_BYTES(TOKENS) % SWIZZLE_BYTES == 0);
    barrier *filled, *emptied;
    int index = 0, parity = 0;

    DEVICE fp8_stage<TOKENS> &stage(int which) const {
        return ((fp8_stage<TOKENS> *)shared_aligned())[which];
    }

    DEVICE void advance() {
        if (++index == FP8_STAGES(TOKENS))
            index = 0, parity ^= 1;
    }
};

/* To the same place in both blocks of the pair, whose barriers each count the bytes. */
DEVICE void copy_to_both(void *target, const void *source, int bytes, barrier &landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(target)),
                 "l"(source), "r"(bytes), "r"(shared_address(&landed)), "h"((uint16_t)3)
                 : "memory");
}

DEVICE void arrive_in_both(barrier &own) {
    if (lane_id() < PAIR)
        asm volatile("{\n.reg .b32 far;\nmapa.shared::cluster.u32 far, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [far];\n}" ::"r"(shared_address(&own)),
                     "r"(lane_id())
                     : "memory");
}

DEVICE void meet_partner() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

template <int TOKENS>
DEVICE void fetch(const cuda_fp8_matmul &whole, fp8_ring<TOKENS> ring, bool weights) {
    constexpr int ROW_BYTES = SLAB_TILES * FP8_TILE_BYTES, SHARE = TOKENS * SLAB_COLUMNS / PAIR;
    const cuda_matmul &job = whole.matmul;
    const cuda_fp8_rows &input = whole.input;
    const int lane = lane_id(), tasks = fp8_task<TOKENS>::count(job);
    const int share = blockIdx.x % PAIR * SHARE;
    for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
        const fp8_task<TOKENS> task(job, index);
        const uint8_t *tiles = job.matrix.sections[task.section_index].tiles +
                               (size_t)(task.first_tile + lane) * job.matrix.depth * FP8_TILE_BYTES;
        if (!weights)
            await_earlier();
        for (int slab = task.begin; slab < task.end; slab++, ring.advance()) {
            fp8_stage<TOKENS> &stage = ring.stage(ring.index);
            barrier &filled = ring.filled[ring.index];
            const bool is_first = slab % SPAN_SLABS == 0, is_last = slab + 1 == task.end;
            const size_t row = (size_t)slab * input.pitch + task.first_token;
            const int span_row = slab / SPAN_SLABS * input.pitch + task.first_token;
            ring.emptied[ring.index].await(ring.parity ^ 1);
            if (lane == 0)
                filled.arrive_expecting(weights ? sizeof stage.tiles
                                                : sizeof stage.codes +
                                                      sizeof stage.ratios * (is_first + is_last));
            __syncwarp();
            if (weights && lane < BLOCK_TILES)
                copy_bulk(stage.tiles[lane], tiles + slab * ROW_BYTES, ROW_BYTES, filled);
            if (weights || lane > 0)
                continue;
            copy_to_both(stage.codes + share, input.codes + row * SLAB_COLUMNS + share, SHARE,
                         filled);
            if (is_first)
                copy_bulk(stage.ratios, input.ratios + span_row, sizeof stage.ratios, filled);
            if (is_last)
                copy_bulk(stage.scales, input.scales + span_row, sizeof stage.scales, filled);
        }
    }
}

/* ---- Multiplying ----------------------------------------------------------------------------- */

#define FP8_MATMUL(tokens, count, operands)                                                      \
    if constexpr (TOKENS == tokens)                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k32.f32.e4m3.e4m3 {" NAMES_##count \
                 "}, " operands ", 1, 1, 1;"                                                     \
                 : SUMS_##count(0)                                                               \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))

/* As group_multiply, over 32 columns. */
template <int TOKENS> DEVICE void multiply_fp8(float *sums, const uint32_t *left, uint64_t right) {
    FP8_MATMUL(128, 64, "{%64, %65, %66, %67}, %68");
    FP8_MATMUL(256, 128, "{%128, %129, %130, %131}, %132");
}

/* Of a lane's even row and its odd one, from a tile's header. */
DEVICE float2 weight_scales(uint2 header, bool is_fine) {
    const float2 most = __half22float2(pair_of(header.x));
    const float2 rest = __half22float2(pair_of(is_fine ? header.y : 0));
    auto floored = [](float scale) {
        return fabsf(scale) < LEAST_WEIGHT_SCALE ? LEAST_WEIGHT_SCALE : scale;
    };
    return {floored(most.x + rest.x), floored(most.y + rest.y)};
}

template <int TOKENS> DEVICE void scale_tokens(float *sums, const float4 *factors) {
    UNROLLED
    for (int i = 0; i < TOKENS / 16; i++) {
        const float4 four = factors[4 * i + lane_id() % 4];
        const float tokens[] = {four.x, four.y, four.z, four.w};
        UNROLLED
        for (int j = 0; j < 8; j++)
            sums[8 * i + j] *= tokens[j / 4 * 2 + j % 2];
    }
}

template <int TOKENS> DEVICE void scale_rows(float *sums, float2 factors) {
    UNROLLED
    for (int i = 0; i < TOKENS / 2; i++)
        sums[i] *= i / 2 % 2 ? factors.y : factors.x;
}

/* Returns what each row's sums are yet to be multiplied by. */
template <int TOKENS>
DEVICE float2 multiply_task(const cuda_fp8_matmul &whole, const fp8_task<TOKENS> &task,
                            fp8_ring<TOKENS> &ring, int warp, float *sums) {
    const bool is_fine =
        whole.matmul.matrix.sections[task.section_index].format.scaling == SCALING_FINE;
    uint2 header = {};
    float2 scales = weight_scales(header, is_fine);
    int spent = -1;
#pragma unroll 1
    for (int slab = task.begin; slab < task.end; slab++, ring.advance()) {
        const fp8_stage<TOKENS> &stage = ring.stage(ring.index);
        ring.filled[ring.index].await(ring.parity);
        const uint2 own = ((const uint2 *)(stage.tiles[warp][0] + plane_bytes(8)))[lane_id() / 4];
        uint4 words[4];
        UNROLLED
        for (int step = 0; step < 4; step++)
            words[step] = ((const uint4 *)stage.tiles[warp][step / 2])[step % 2 * 32 + lane_id()];
        const bool changes = __any_sync(ALL_LANES, own.x != header.x || own.y != header.y);
        float2 ratios = {};
        if (changes) {
            const float2 before = scales;
            scales = weight_scales(header = own, is_fine);
            ratios = {__fdividef(before.x, scales.x), __fdividef(before.y, scales.y)};
            pin<2>(&ratios.x);
        }
        await_matmuls<0>();
        pin<TOKENS / 2>(sums);
        if (spent >= 0) {
            arrive_in_both(ring.emptied[spent]);
            if (changes)
                scale_rows<TOKENS>(sums, ratios);
            pin<TOKENS / 2>(sums);
            if (slab % SPAN_SLABS == 0)
                scale_tokens<TOKENS>(sums, stage.ratios);
        }
        spent = ring.index;
        uint32_t left[16];
        UNROLLED
        for (int step = 0; step < 4; step++) { /* a word has two columns of both rows */
            left[4 * step] = __byte_perm(words[step].x, words[step].y, 0x6420);
            left[4 * step + 1] = __byte_perm(words[step].x, words[step].y, 0x7531);
            left[4 * step + 2] = __byte_perm(words[step].z, words[step].w, 0x6420);
            left[4 * step + 3] = __byte_perm(words[step].z, words[step].w, 0x7531);
        }
        const uint64_t inputs = describe_operand(stage.codes);
        pin<16>(left);
        pin<TOKENS / 2>(sums);
        begin_matmuls();
        UNROLLED
        for (int step = 0; step < 4; step++)
            multiply_fp8<TOKENS>(sums, left + 4 * step, inputs + 2 * step);
        commit_matmuls();
    }
    await_matmuls<0>();
    pin<TOKENS / 2>(sums);
    scale_tokens<TOKENS>(sums, ring.stage(spent).scales);
    pin<TOKENS / 2>(sums);
    __syncwarp();
    arrive_in_both(ring.emptied[spent]);
    constexpr float LEVEL_UNIT = 0x1p-8f; /* what stored scales make up for, in levels.cuh */
    return {scales.x * LEVEL_UNIT, scales.y * LEVEL_UNIT};
}

template <int TOKENS>
DEVICE void multiply(const cuda_fp8_matmul &whole, fp8_ring<TOKENS> ring, int warp) {
    const cuda_matmul &job = whole.matmul;
    const int tasks = fp8_task<TOKENS>::count(job);
    for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
        const fp8_task<TOKENS> task(job, index);
        const cuda_section &section = job.matrix.sections[task.section_index];
        const int pair = matmul_task<TOKENS>::pair(task.first_tile + warp);
        fp8_destination results = {whole, load_factors(section.factors, pair),
                                   section.first_row / 2 + pair,
                                   2 * pair < section.rows ? task.end_token : 0};
        float sums[TOKENS / 2] = {};
        pin<TOKENS / 2>(sums);
        const float2 scales = multiply_task(whole, task, ring, warp, sums);
        await_earlier();
        if (job.splits > 1) {
            scale_rows<TOKENS>(sums, scales);
            results.join<TOKENS>(sums, task.first_token, task.place * BLOCK_TILES + warp,
                                 task.split);
        } else {
            results.factors.x *= scales.x, results.factors.z *= scales.y;
            results.put<TOKENS>(sums, task.first_token);
        }
    }
}

template <int TOKENS> DEVICE void matmul(const cuda_fp8_matmul &job) {
    __shared__ barrier filled[FP8_STAGES(TOKENS)], emptied[FP8_STAGES(TOKENS)];
    release_next();
    if (threadIdx.x < FP8_STAGES(TOKENS)) {
        filled[threadIdx.x].start(2);
        emptied[threadIdx.x].start(PAIR * BLOCK_TILES);
        publish_shared();
    }
    meet_partner();
    const int warp = warp_id();
    if (warp < BLOCK_TILES) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply<TOKENS>(job, {filled, emptied}, warp);
        meet_partner();
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp < BLOCK_TILES + 2)
            fetch<TOKENS>(job, {filled, emptied}, warp == BLOCK_TILES);
        __syncwarp();
        meet_partner(); /* which may yet arrive at this block's barriers */
    }
}

#define DEFINE_MATMUL(tokens)                                                                 \
    KERNEL(FP8_THREADS, 1)                                                                    \
    __cluster_dims__(PAIR) hopper_fp8_##tokens(const __grid_constant__ cuda_fp8_matmul job) { \
        matmul<tokens>(job);                                                                  \
    }
DEFINE_MATMUL(128)
DEFINE_MATMUL(256)
