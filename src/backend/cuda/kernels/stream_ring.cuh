/* A warp streams a contiguous run of tiles through a ring in shared memory, and multiplies them. */
#pragma once

#include "backend/cuda/kernels/stream_arguments.h"
#include "backend/cuda/kernels/stream_sums.cuh"

DEVICE uint8_t *shared_at(uint32_t address) {
    return (uint8_t *)__cvta_shared_to_generic(address);
}

/* A warp's tiles, and its way through them. Places in shared memory are addresses. */
struct warp_share {
    const uint8_t *source; /* the lane's part of the next batch to fetch */
    int count;
    int column; /* of the first, in the window */
    int unit;   /* its number among those whose units the block has */
    uint32_t ring;
    uint32_t inputs;  /* the lane's part of the window's first tile */
    uint32_t partial; /* where the sums of its row go */
};

/* If IS_WHOLE, rows and shares are whole batches. */
template <class Format, int TOKENS> struct tile_ring {
    using sums_type = stream_sums<Format, TOKENS>;
    static constexpr int TILES = TOKENS == 1 ? INTEGER_TILES : stream_batch_tiles(Format::get());
    static constexpr int BATCHES =
        TOKENS == 1 ? INTEGER_BATCHES : stream_ring_batches(Format::get());
    static constexpr bool IS_WHOLE = TILES == 1 || TOKENS == 1 || unit_bytes(Format::get());
    static constexpr int UNIT_BYTES = unit_bytes(Format::get());
    static constexpr int MOST_BYTES =
        TILES * (code_bytes(Format::get()) + 2 * header_bytes(Format::get()));

    const cuda_stream &job;
    const uint32_t base;
    const int tokens, headers;
    warp_share &share;
    const int tile_bytes = Format::tile_bytes(headers), batch_bytes = TILES * tile_bytes;

    DEVICE void fetch(uint32_t slot, int unfetched) const {
        const int own = lane_id() * 16;
        if (unfetched >= TILES) {
            UNROLLED
            for (int at = 0; at < MOST_BYTES; at += 512)
                if (at + own < batch_bytes)
                    copy_async(shared_at(slot + own + at), share.source + at);
        } else if (!IS_WHOLE && unfetched > 0) {
#pragma unroll 1
            for (int at = 0; at + own < unfetched * tile_bytes; at += 512)
                copy_async(shared_at(slot + own + at), share.source + at);
        }
        commit_copies();
        share.source += batch_bytes;
    }

    DEVICE void fill() const {
        UNROLLED
        for (int i = 0; i < BATCHES; i++)
            fetch(share.ring + i * batch_bytes, share.count - i * TILES);
    }

    DEVICE void find_inputs() const {
        share.inputs = base + job.inputs_at + sums_type::input_offset(tokens);
    }

    /* Writes a partial sum for each row of tiles that the warp meets. */
    DEVICE void multiply() const {
        const int input_step = TOKENS == 1 ? INTEGER_TILE_BYTES : tokens * PACKED_ROW_BYTES;
        uint32_t input = share.inputs + share.column * input_step, slot = share.ring;
        int run = min(share.count, job.span - share.column); /* what is left of this row */
        sums_type sums;
        auto add = [&](int tile) {
            const uint32_t units =
                base + job.units_at + (unsigned)share.unit / SUPER_TILES * UNIT_BYTES;
            sums.add(shared_at(slot + tile * tile_bytes), headers, shared_at(base + job.book_at),
                     load_units<Format>(shared_at(units)), shared_at(input));
            input += sums_type::TILES * input_step;
        };
        auto end_run = [&](int left) {
            store_sums<TOKENS>(sums, (float4 *)shared_at(share.partial));
            share.partial += 8 * token_pairs(TOKENS) * sizeof(float4);
            sums = {};
            input = share.inputs;
            run = min(left, job.span);
        };
#pragma unroll 1
        while (true) {
            await_copies<BATCHES - 1>();
            __syncwarp();
            if (__builtin_expect(run >= TILES, true)) {
#pragma unroll(UNIT_BYTES ? 2 / sums_type::TILES : TILES)
                for (int i = 0; i < TILES; i += sums_type::TILES)
                    add(i);
                run -= TILES;
            } else if constexpr (!IS_WHOLE) {
#pragma unroll 1
                for (int i = 0; i < min(share.count, TILES); i++, run--) {
                    if (run == 0)
                        end_run(share.count - i);
                    add(i);
                }
            }
            share.count -= TILES, share.unit += TILES;
            __syncwarp();
            fetch(slot, share.count - (BATCHES - 1) * TILES);
            slot =
                slot == share.ring + (BATCHES - 1) * batch_bytes ? share.ring : slot + batch_bytes;
            if (run <= 0) {
                end_run(share.count);
                if (share.count <= 0)
                    return;
            }
        }
    }
};
