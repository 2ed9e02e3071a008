/* Matmuls for one or two tokens, which only have to keep memory busy.
 *
 * A block owns some whole rows, and each warp streams an equal, contiguous part of their tiles
 * through a ring of its own. The rings fill while the kernel before this one still runs. */
#include "backend/cuda/kernels/results.cuh"
#include "backend/cuda/kernels/route.cuh"
#include "backend/cuda/kernels/stream_arguments.h"
#include "backend/cuda/kernels/stream_sums.cuh"

/* Of numbers below a million. What a kernel does early takes time from the one before it, and a
 * division of integers is five times as long. */
DEVICE int quotient(int dividend, int divisor) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"((float)divisor));
    return (dividend + 0.5f) * inverse;
}

struct tile_ring {
    uint8_t *slots;
    const uint8_t *source; /* this lane's part of the next batch to fetch */
    int unfetched;         /* bytes from there on */

    template <int MOST_BYTES> DEVICE void fetch(uint8_t *slot, int batch_bytes) {
        const int limit = min(unfetched, batch_bytes - lane_id() * 16);
        UNROLLED
        for (int at = 0; at < MOST_BYTES; at += 512)
            if (at < limit)
                copy_async(slot + at + lane_id() * 16, source + at);
        source += batch_bytes;
        unfetched -= batch_bytes;
    }

    DEVICE void fill(const cuda_streaming &way) {
        UNROLLED
        for (int i = 0; i < STREAM_MAX_BATCHES; i++) {
            if (i < 2 || i * way.batch_bytes < way.ring_bytes)
                fetch<plane_bytes(16)>(slots + i * way.batch_bytes, way.batch_bytes);
            commit_copies();
        }
    }
};

DEVICE void stage_inputs(const cuda_rows &input, const cuda_norm &norm, const cuda_rows &staged) {
    const int tokens = staged.pitch;
    if (!input.packed) {
        for (int token = 0; token < tokens; token++)
            pack_row<2>(input, norm, token, staged, token);
        return;
    }
    const int shift = tokens == 1 ? 3 : 4; /* from pieces to tiles */
    const uint4 *source = (const uint4 *)input.data;
    const int count = div_up(input.width, TILE_COLUMNS) << shift;
    for (int first = threadIdx.x; first < count; first += 4 * blockDim.x) {
        uint4 pieces[4];
        UNROLLED
        for (int i = 0, at = first; i < 4; i++, at += blockDim.x)
            if (at < count)
                pieces[i] = source[(at >> shift) * input.pitch * 8 + (at & ((1 << shift) - 1))];
        UNROLLED
        for (int i = 0, at = first; i < 4; i++, at += blockDim.x)
            if (at < count)
                ((uint4 *)staged.data)[at] = pieces[i];
    }
}

/* A warp's tiles, counted from the first of its block's. */
struct warp_share {
    int begin, count;
    int column;  /* of the first, in its row of tiles */
    int partial; /* where the sum of that row goes */
};

/* Writes a partial sum for each row of tiles that the warp meets. With units, rows and shares are
 * whole batches. */
template <class Format>
DEVICE void multiply_tiles(const cuda_stream &job, const cuda_section &section, tile_ring ring,
                           warp_share share) {
    using sums_type = stream_sums<Format>;
    constexpr tile_format FORMAT = Format::get();
    constexpr int TILES = stream_batch_tiles(FORMAT), BATCHES = stream_ring_batches(FORMAT);
    constexpr int UNIT_BYTES = unit_bytes(FORMAT);
    constexpr int MOST_BYTES = TILES * (code_bytes(FORMAT) + 2 * header_bytes(FORMAT));
    const int tokens = job.matmul.tokens, depth = job.matmul.matrix.depth;
    const int headers = Format::headers(section), tile_bytes = Format::tile_bytes(headers);
    const int batch_bytes = TILES * tile_bytes, input_step = tokens * PACKED_ROW_BYTES;
    const uint8_t *inputs = shared_bytes + job.inputs_at + sums_type::input_offset(tokens);
    const uint8_t *input = inputs + share.column * input_step;
    uint8_t *slot = ring.slots, *const last_slot = slot + (BATCHES - 1) * batch_bytes;
    sums_type sums;
    int run = min(share.count, depth - share.column); /* what is left of this row of tiles */
    auto add = [&](int tile) {
        const uint8_t *units =
            shared_bytes + job.units_at + (unsigned)share.begin / SUPER_TILES * UNIT_BYTES;
        sums.add(slot + tile * tile_bytes, headers, shared_bytes + job.book_at,
                 load_units<Format>(units), input);
        input += sums_type::TILES * input_step;
    };
    auto end_run = [&](int done) {
        store_sums(sums, (float4 *)(shared_bytes + job.partials_at) + share.partial++ * 8);
        sums = {};
        input = inputs;
        run = min(share.count - done, depth);
    };
#pragma unroll 1
    for (; share.count > 0; share.count -= TILES, share.begin += TILES) {
        await_copies<BATCHES - 1>();
        __syncwarp();
        const bool is_whole = TILES == 1 || UNIT_BYTES;
        if (is_whole || run > TILES) {
#pragma unroll(UNIT_BYTES ? 2 / sums_type::TILES : TILES)
            for (int i = 0; i < TILES; i += sums_type::TILES)
                add(i);
            if ((run -= TILES) == 0 && is_whole)
                end_run(TILES);
        } else {
#pragma unroll 1
            for (int i = 0; i < min(share.count, TILES); i++) {
                add(i);
                if (--run == 0)
                    end_run(i + 1);
            }
        }
        __syncwarp();
        ring.fetch<MOST_BYTES>(slot, batch_bytes);
        commit_copies();
        slot = slot == last_slot ? ring.slots : slot + batch_bytes;
    }
}

/* A block's part in a matmul, and what it multiplies the matrix and the bias by. */
struct stream_part {
    int block, blocks;
    cuda_rows input, output;
    int member = 0, kept = 0;
    float weight = 1, bias_weight = 1;
};

/* Each block finds its pair's expert by itself. The gated matmul lets the next kernel start only
 * once the scores are there, so that one can choose, and fetch its weights, without waiting. */
DEVICE cuda_pick choose_member(const cuda_stream &job, int token, int pick) {
    __shared__ cuda_pick chosen;
    prefetch_router(job.router);
    if (job.router.count && job.matmul.epilogue != EPILOGUE_ADD)
        await_earlier();
    release_next();
    if (!job.router.count)
        return {pick, 1};
    if (warp_id() == 0) {
        const cuda_pick own = route(job.router, token, shared_bytes);
        if (lane_id() == pick)
            chosen = {slot_of(job.router, own.member), own.weight};
    }
    __syncthreads();
    return chosen;
}

DEVICE void take_pair(const cuda_stream &job, stream_part &part) {
    const int pairs = job.tokens * job.picks, pair = quotient(part.block * pairs, part.blocks);
    const int first = quotient(pair * part.blocks + pairs - 1, pairs);
    part.blocks = quotient((pair + 1) * part.blocks + pairs - 1, pairs) - first;
    part.block -= first;
    const int token = quotient(pair, job.picks), pick = pair - token * job.picks;
    auto move = [&](cuda_rows &rows, cuda_strides by) {
        rows.data = (uint8_t *)rows.data + token * by.token + pick * by.pick;
    };
    move(part.input, job.input);
    move(part.output, job.output);
    part.kept = part.block ? 0 : job.kept;
    const cuda_pick chosen = choose_member(job, token, pick);
    part.member = chosen.member;
    if ((job.matmul.epilogue != EPILOGUE_ADD) == job.router.weighs_input)
        part.weight = chosen.weight, part.bias_weight = job.router.weighs_input ? 1 : chosen.weight;
}

/* Makes `part` count among the blocks that share its section. */
DEVICE int find_section(const cuda_stream &job, stream_part &part) {
    int index = 0;
    UNROLLED
    for (int i = 1; i < MAX_SECTIONS; i++)
        if (part.block >= job.sections[i].first_block)
            index = i;
        else
            part.blocks = min(part.blocks, job.sections[i].first_block);
    part.block -= job.sections[index].first_block, part.blocks -= job.sections[index].first_block;
    return index;
}

/* What a block needs again at its end. This waits in shared memory, to leave the loops every
 * register. */
struct __align__(16) stream_ending {
    int pairs, first_pair; /* of rows */
    int kept;
    float weight, bias_weight;
    void *output;
    const float *input;
    uchar2 warps[STREAM_MAX_THREADS / 8]; /* the first and last that meet each row of tiles */
};

/* A thread for each pair of rows adds up the partial sums, which are [row of tiles + warp][8
 * pairs]. */
DEVICE void finish(const cuda_stream &job, const stream_ending &ending) {
    const uchar2 warps = ending.warps[threadIdx.x / 8];
    const int pair = ending.first_pair + threadIdx.x;
    const bool delivers = (int)threadIdx.x < ending.pairs;
    float4 factors = delivers ? load_factors(shared_bytes + job.factors_at, threadIdx.x) : float4{};
    factors = {factors.x * ending.weight, factors.y * ending.bias_weight, factors.z * ending.weight,
               factors.w * ending.bias_weight};
    cuda_matmul own = job.matmul;
    own.output.data = ending.output;
    __syncthreads();
    if (!delivers)
        return;
    float sums[4] = {};
#pragma unroll 4
    for (int from = warps.x; from <= warps.y; from++) {
        float4 four = ((const float4 *)(shared_bytes + job.partials_at))[from * 8 + threadIdx.x];
        sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
    }
    deliver<1>(own, sums, factors, pair, 0, own.tokens);
}

template <uint32_t SET, bool PAIRED> DEVICE void stream(const cuda_stream &job) {
    __shared__ stream_ending ending;
    const cuda_matmul &matmul = job.matmul;
    stream_part part = {(int)blockIdx.x, (int)gridDim.x, matmul.input, matmul.output};
    if (!PAIRED || !job.picks)
        release_next();
    prefetch_gain(matmul.norm, matmul.input.width);
    if (PAIRED && job.picks)
        take_pair(job, part);
    if (PAIRED && part.member < 0) /* the host has the expert */
        return await_earlier();
    const int index = uniform(find_section(job, part));
    const cuda_section &section = matmul.matrix.sections[index];
    const cuda_streaming &way = job.sections[index];

    const int warp = warp_id(), depth = matmul.matrix.depth;
    const int all_rows = (unsigned)(section.rows + TILE_ROWS - 1) / TILE_ROWS;
    const int fewest = quotient(all_rows, part.blocks), others = all_rows - fewest * part.blocks;
    const int first_row = part.block * fewest + min(part.block, others);
    const int rows = uniform(fewest + (part.block < others));
    const int each = (quotient(rows * depth - 1, blockDim.x / 32) + way.grain) & -way.grain;
    const int begin = warp * each, row = quotient(begin, depth);
    const warp_share share = {begin, min(each, rows * depth - begin), begin - row * depth,
                              row + warp};

    const unsigned stored_row = part.member * row_blocks(section.rows) * BLOCK_TILES + first_row;
    const unsigned first_tile = stored_row * depth;
    copy_together(shared_bytes + job.factors_at, (const float4 *)section.factors + stored_row * 8,
                  rows * 8 * sizeof(float4), blockDim.x);
    if (section.unit_bytes) {
        copy_together(shared_bytes + job.units_at,
                      section.units + (size_t)(first_tile / SUPER_TILES) * section.unit_bytes,
                      rows * depth / SUPER_TILES * section.unit_bytes, blockDim.x);
        copy_together(shared_bytes + job.book_at, section.book, section.book_bytes, blockDim.x);
    }
    commit_copies();
    tile_ring ring = {shared_bytes + warp * way.ring_bytes,
                      section.tiles + (size_t)(first_tile + begin) * section.tile_bytes +
                          lane_id() * 16,
                      share.count * section.tile_bytes - lane_id() * 16};
    ring.fill(way);
    if (threadIdx.x < rows)
        ending.warps[threadIdx.x] = make_uchar2(quotient(threadIdx.x * depth, each),
                                                quotient((threadIdx.x + 1) * depth - 1, each));
    if (threadIdx.x == 0) {
        ending.pairs = min(rows * 8, (section.rows + 1) / 2 - first_row * 8);
        ending.first_pair = section.first_row / 2 + first_row * 8;
        ending.kept = part.kept, ending.weight = part.weight, ending.bias_weight = part.bias_weight;
        ending.output = part.output.data, ending.input = (const float *)part.input.data;
    }
    const int format_number = section.format_number;

    await_earlier();
    stage_inputs(part.input, matmul.norm,
                 {shared_bytes + job.inputs_at, matmul.tokens, matmul.input.width, true});
    await_copies<STREAM_MAX_BATCHES>();
    __syncthreads();
    with_format<SET>(format_number, [&](auto format) {
        multiply_tiles<decltype(format)>(job, section, ring, share);
    });
    finish(job, ending);
    if (PAIRED)
        for (int at = threadIdx.x - ending.kept; at < 0; at += blockDim.x)
            ((float *)ending.output)[at] = ending.input[at];
}

#define DEFINE_STREAM(name, set, paired)                                                  \
    KERNEL(STREAM_MAX_THREADS, 2) name##_##set(const __grid_constant__ cuda_stream job) { \
        stream<SET_##set, paired>(job);                                                   \
    }
#define DEFINE_STREAMS(set) DEFINE_STREAM(stream, set, false) DEFINE_STREAM(stream_moe, set, true)
FOR_EACH_SMALL_SET(DEFINE_STREAMS)
DEFINE_STREAM(stream_moe, all, true) /* which serves matmuls without pairs too */
