/* Matmuls for a few tokens, which only have to keep memory busy.
 *
 * A block owns some whole rows, and each warp streams an equal, contiguous part of their tiles
 * through a ring of its own. The rings fill while the kernel before this one still runs. What a
 * kernel does early takes time from that one, so it does little. */
#pragma once

#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/route.cuh"
#include "backend/cuda/kernels/stream_inputs.cuh"
#include "backend/cuda/kernels/stream_ring.cuh"

/* Of numbers below a million, given the divisor's inverse. */
DEVICE int quotient(int dividend, float inverse) {
    return (dividend + 0.5f) * inverse;
}

/* The most usual matrices have kernels of their own, which need not ask how they are laid out. */
constexpr uint32_t SET_usual = SET_affine4, SET_integers = SET_affine4;

template <uint32_t SET, bool USUAL, bool PAIRED, int TOKENS> struct stream_block {
    static constexpr bool WIDE = TOKENS > STREAM_TOKENS;
    static constexpr bool TAKES_TWO = TOKENS > 1 && (!PAIRED || SET == SET_all);
    static constexpr int EACH = token_pairs(TOKENS); /* threads that deliver a pair of rows */
    static constexpr int PARTIAL_BYTES = 8 * EACH * sizeof(float4);

    const cuda_stream &job;
    const cuda_matmul &matmul = job.matmul;
    /* Of shared memory. The compiler would otherwise read a slow register for it at each use. */
    const uint32_t base = uniform(shared_address(shared_bytes));
    int worker = blockIdx.x, turn = 0; /* among those of a pair or a split, and which that is */
    int token = 0, pick = 0;
    int tokens = matmul.tokens, member = 0; /* of a run, `token` is the first */
    int index = 0;                          /* of the section */
    int first_row, rows;                    /* of tiles, in a member */
    warp_share share;
    uint32_t own_partials = 0;

    static DEVICE cuda_pick &chosen() {
        __shared__ cuda_pick own;
        return own;
    }

    /* Each warp's sum, for a norm whose scale is applied to the results. */
    static DEVICE float *squares() {
        __shared__ __align__(16) float own[STREAM_MAX_THREADS / 32];
        return own;
    }

    static DEVICE cuda_target *targets() {
        __shared__ __align__(16) cuda_target own[TOKENS];
        return own;
    }

    DEVICE const cuda_section &section() const {
        return matmul.matrix.sections[index];
    }

    DEVICE const cuda_streaming &way() const {
        return job.sections[index];
    }

    DEVICE bool is_routed() const {
        return PAIRED && job.router.count;
    }

    /* A gated matmul lets the next kernel start only once the scores are there, so that one can
     * choose, and fetch its weights, without waiting. */
    DEVICE bool awaits_scores() const {
        return is_routed() && matmul.epilogue != EPILOGUE_ADD;
    }

    DEVICE bool has_runs() const {
        return WIDE && matmul.runs;
    }

    DEVICE bool is_split() const {
        return WIDE && job.window < matmul.matrix.depth;
    }

    DEVICE int first_column() const {
        return is_split() ? turn * job.window : 0;
    }

    DEVICE int window() const {
        return WIDE ? min(job.window, matmul.matrix.depth - first_column()) : job.window;
    }

    /* Returns false if the block has no work. */
    DEVICE bool find_rows() {
        if (PAIRED || WIDE) {
            turn = quotient(worker, job.per_workers);
            worker -= turn * job.workers;
        }
        if (PAIRED) {
            token = quotient(turn, job.per_picks), pick = turn - token * job.picks;
            member = pick;
            if (job.real_tokens && token >= uniform(*job.real_tokens))
                return false;
        }
        if (has_runs()) {
            if (!job.knows_runs)
                await_earlier(), release_next();
            const cuda_run *run = matmul.runs + min(turn, job.shares - 1);
            member = uniform(__ldcg(&run->member)), token = uniform(__ldcg(&run->first));
            tokens = uniform(__ldcg(&run->end)) - token;
            if (turn >= uniform(__ldcg(matmul.run_count)))
                return false;
        }
        UNROLLED
        for (int i = 1; i < MAX_SECTIONS && !USUAL; i++)
            index += worker >= job.sections[i].first_block;
        const int own = worker - way().first_block;
        first_row = own * way().rows + min(own, way().longer);
        rows = way().rows + (own < way().longer);
        return rows > 0 && turn < job.shares;
    }

    template <class Work> DEVICE void with_ring(Work work) {
        with_format<SET>(section().format_number, [&](auto format) {
            using Format = decltype(format);
            const int headers = USUAL ? 1 : Format::headers(section());
            work(tile_ring<Format, TOKENS>{job, base, tokens, headers, share});
        });
    }

    DEVICE void find_share() {
        const int warp = warp_id(), begin = warp * way().each;
        const int row = quotient(begin, job.per_span);
        share.column = begin - row * job.span;
        share.count = min(way().each, rows * job.span - begin);
        if (is_split())
            share.count = min(share.count, window() - share.column);
        share.unit = row * matmul.matrix.depth + first_column() + share.column;
        share.ring = base + warp * way().ring_bytes;
        share.partial = base + job.partials_at + (min(row, rows) + warp) * PARTIAL_BYTES;
        with_ring([](const auto &ring) { ring.find_inputs(); });
        if (warp * 4 < rows * EACH) /* the shuffle keeps the compiler from putting this off */
            own_partials = __shfl_sync(ALL_LANES, find_partials(threadIdx.x), lane_id());
    }

    DEVICE void fetch() {
        const cuda_section &own = section();
        const unsigned stored_row = member * way().member_rows + first_row;
        const size_t first_tile = (size_t)stored_row * matmul.matrix.depth;
        share.source = own.tiles + (first_tile + share.unit) * own.tile_bytes + lane_id() * 16;
        copy_together(shared_at(base + job.factors_at),
                      (const float4 *)own.factors + (size_t)stored_row * 8,
                      rows * 8 * sizeof(float4), blockDim.x);
        if (!USUAL && own.unit_bytes) {
            copy_together(shared_at(base + job.units_at),
                          own.units + first_tile / SUPER_TILES * own.unit_bytes,
                          rows * matmul.matrix.depth / SUPER_TILES * own.unit_bytes, blockDim.x);
            copy_together(shared_at(base + job.book_at), own.book, own.book_bytes, blockDim.x);
        }
        commit_copies();
        with_ring([](const auto &ring) { ring.fill(); });
    }

    /* Each block finds its pair's expert by itself. */
    DEVICE void choose_member() const {
        if (warp_id() != 0)
            return;
        const bool weighs = (matmul.epilogue != EPILOGUE_ADD) == job.router.weighs_input;
        const cuda_pick own = route(job.router, token, shared_at(base), weighs);
        if (lane_id() == pick)
            chosen() = {slot_of(job.router, own.member), weighs ? own.weight : 1};
    }

    DEVICE uint8_t *of_pair(const cuda_rows &all, cuda_strides by) const {
        return (uint8_t *)all.data + (PAIRED || WIDE ? token * by.token + pick * by.pick : 0);
    }

    /* Follows a barrier after choose_member. */
    DEVICE void fetch_chosen() {
        if ((member = uniform(chosen().member)) >= 0)
            fetch();
    }

    DEVICE void choose_if_due() const {
        if (awaits_scores())
            release_next(), choose_member();
    }

    DEVICE void stage_integers(const uint8_t *input, uint8_t *staged) {
        integer_inputs inputs = {matmul.input, matmul.norm, input, staged, job.window};
        if (matmul.input.packed) {
            await_earlier();
            inputs.stage_packed();
        } else {
            inputs.load_gains();
            await_earlier();
            const float own = inputs.stage_floats([&] { choose_if_due(); });
            if (lane_id() == 0)
                squares()[threadIdx.x / 32] = own;
        }
        __syncthreads();
        if (awaits_scores())
            fetch_chosen();
    }

    DEVICE void stage_packed(const uint8_t *input, uint8_t *staged) const {
        input += first_column() * matmul.input.pitch * PACKED_ROW_BYTES;
        await_earlier();
        copy_packed(input, matmul.input.pitch, window(), tokens, staged);
        if (WIDE && matmul.targets && threadIdx.x < EACH)
            copy_async(targets() + 2 * threadIdx.x, matmul.targets + token + 2 * threadIdx.x);
        commit_copies();
        await_copies<0>();
        __syncthreads();
    }

    DEVICE void stage_floats(const uint8_t *input, uint8_t *staged) {
        float_inputs floats = {matmul.input, matmul.norm, (const float *)input};
        float *room = (float *)shared_at(base + job.partials_at);
        floats.load_gains();
        await_earlier();
        auto nothing = [] {};
        if constexpr (WIDE)
            floats.stage<STREAM_FLOAT_TOKENS>(staged, tokens, room, nothing, nothing);
        else if (TAKES_TWO && tokens == 2)
            floats.stage<2>(staged, 2, room, nothing, nothing);
        else
            floats.stage<1>(
                staged, 1, room, [&] { choose_if_due(); },
                [&] {
                    if (awaits_scores())
                        fetch_chosen();
                });
        await_copies<2>(); /* all that came before the ring */
        __syncthreads();
    }

    /* Returns false if the host has the expert. */
    DEVICE bool start() {
        find_share();
        if (awaits_scores()) {
            prefetch_router(job.router);
        } else if (is_routed()) {
            choose_member();
            __syncthreads();
            fetch_chosen();
        } else {
            fetch();
        }
        const uint8_t *input = of_pair(matmul.input, job.input);
        uint8_t *staged = shared_at(base + job.inputs_at);
        if constexpr (TOKENS == 1)
            stage_integers(input, staged);
        else if (matmul.input.packed)
            stage_packed(input, staged);
        else
            stage_floats(input, staged);
        return member >= 0;
    }

    /* What the inputs should have been multiplied by. */
    DEVICE float input_scale() const {
        if (TOKENS > 1 || matmul.input.packed)
            return 1;
        float total = 0;
        UNROLLED
        for (int i = 0; i < STREAM_MAX_THREADS / 32 / 4; i++) {
            const float4 four = ((const float4 *)squares())[i];
            total += (four.x + four.y) + (four.z + four.w);
        }
        return PACKED_SCALE *
               (matmul.norm.gain ? rsqrtf(total * job.per_width + matmul.norm.epsilon) : 1);
    }

    /* Partial sums are [row of tiles + warp], and `at` counts the block's pairs of rows and of
     * tokens. Returns the address of its first, with the count of the others in the lowest bits. */
    DEVICE uint32_t find_partials(unsigned at) const {
        const int begin = at / (8 * EACH) * job.span, first = quotient(begin, way().per_each);
        const int others = quotient(begin + job.span - 1, way().per_each) - first;
        return base + job.partials_at + first * PARTIAL_BYTES + at * sizeof(float4) + others;
    }

    static DEVICE float4 add_partials(uint32_t found) {
        static_assert(STREAM_MAX_THREADS / 32 <= sizeof(float4));
        const float4 *partials = (const float4 *)shared_at(found & -sizeof(float4));
        float4 sum = {};
#pragma unroll 1
        for (int others = found % sizeof(float4); others >= 0; others -= 8, partials += 64 * EACH) {
            float4 fours[8];
            UNROLLED
            for (int i = 0; i < 8; i++)
                if (i <= others)
                    fours[i] = partials[i * 8 * EACH];
            UNROLLED
            for (int i = 0; i < 8; i++)
                if (i <= others)
                    sum = {sum.x + fours[i].x, sum.y + fours[i].y, sum.z + fours[i].z,
                           sum.w + fours[i].w};
        }
        return sum;
    }

    /* Says whether this warp is the last of its splits, and if so leaves their total in `sum`. */
    DEVICE bool join(int at, float4 &sum) const {
        const int row = first_row + at / 32;
        float4 *all = (float4 *)matmul.partials + row * job.shares * 32 + lane_id();
        all[turn * 32] = sum;
        __syncwarp();
        const bool is_last = lane_id() == 0 && arrives_last(matmul.arrivals + row, job.shares);
        __syncwarp();
        if (!__any_sync(ALL_LANES, is_last))
            return false;
        sum = {};
#pragma unroll 1
        for (int from = 0; from < job.shares; from += 8) {
            UNROLLED
            for (int i = 0; i < 8; i++) {
                const float4 four =
                    from + i < job.shares ? __ldcg(all + (from + i) * 32) : float4{};
                sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
            }
        }
        return true;
    }

    /* As `deliver`, with few branches. */
    DEVICE void write(uint8_t *output, int pair, int row, float2 values) const {
        float *floats = (float *)output + row * matmul.output.pitch;
        if (matmul.epilogue == EPILOGUE_SWIGLU) {
            const float value = open_gate(matmul.gate, values.x, values.y);
            if (matmul.output.packed)
                *(half *)packed_at({output, matmul.output.pitch}, row, pair) = value * PACKED_SCALE;
            else
                floats[pair] = value;
            return;
        }
        if (WIDE && matmul.targets) {
            const cuda_target target = targets()[row];
            floats = (float *)matmul.output.data + target.offset;
            if (matmul.epilogue == EPILOGUE_ADD)
                values = {values.x * target.weight, values.y * target.weight};
        }
        if (matmul.epilogue == EPILOGUE_ADD)
            add_pair(floats + 2 * pair, values);
        else
            ((float2 *)floats)[pair] = values;
    }

    DEVICE void finish() {
        uint8_t *output = of_pair(matmul.output, job.output);
        const int first_pair = section().first_row / 2 + first_row * 8;
        const int pairs = (section().rows + 1) / 2 - first_row * 8;
        const float weight = is_routed() ? chosen().weight : 1;
        const float bias_weight = PAIRED && job.router.weighs_input ? 1 : weight;
        __syncthreads();
#pragma unroll 1
        for (unsigned at = threadIdx.x; at < rows * 8 * EACH; at += blockDim.x) {
            const int pair = at / EACH, row = at % EACH * 2;
            const float4 factors = load_factors(shared_at(base + job.factors_at), pair);
            if (at != threadIdx.x)
                own_partials = find_partials(at);
            float4 sum = add_partials(own_partials);
            if (is_split() && !join(at, sum))
                continue;
            const float scale = weight * input_scale();
            const float2 scales = {factors.x * scale, factors.z * scale};
            const float2 biases = {factors.y * bias_weight, factors.w * bias_weight};
            if (pair < pairs && row < tokens)
                write(output, first_pair + pair, row,
                      {sum.x * scales.x + biases.x, sum.z * scales.y + biases.y});
            if (TAKES_TWO && pair < pairs && row + 1 < tokens)
                write(output, first_pair + pair, row + 1,
                      {sum.y * scales.x + biases.x, sum.w * scales.y + biases.y});
        }
        if (PAIRED && worker == 0) {
#pragma unroll 1
            for (int at = threadIdx.x - blockDim.x; at >= -job.kept; at -= blockDim.x)
                ((float *)output)[at] = ((const float *)of_pair(matmul.input, job.input))[at];
        }
    }

    DEVICE void run() {
        if (has_runs() ? job.knows_runs : !awaits_scores())
            release_next();
        if (!find_rows())
            return await_earlier();
        if (!start())
            return;
        with_ring([](const auto &ring) { ring.multiply(); });
        finish();
    }
};

#define DEFINE_STREAM(name, set, usual, paired, tokens)                                   \
    KERNEL(STREAM_MAX_THREADS, 2) name##_##set(const __grid_constant__ cuda_stream job) { \
        stream_block<SET_##set, usual, paired, tokens>{job}.run();                        \
    }
