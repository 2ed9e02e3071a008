/* Attention for long runs of tokens, with Hopper's warp-group matmuls. */
#include "backend/cuda/kernels/attend_long.cuh"
#include "backend/cuda/kernels/hopper.cuh"

template <int SIZE, int KEYS> struct group_attention : warp_attention<SIZE, KEYS> {
    static constexpr int SLAB_PIECES = KEYS * PACKED_ROW_BYTES / 16; /* in 64 columns of a tile */
    static constexpr bool IN_GROUPS = true;

    DEVICE void attend(const uint8_t *stage, int position) {
        const uint64_t keys = describe_operand(stage), values = keys + SIZE / 64 * SLAB_PIECES;
        float scores[KEYS / 2];
        /* ptxas 13.0 reuses the registers of a left operand that a loop never changes. So this
         * changes them, by a zero that it cannot see. */
        UNROLLED
        for (int i = 0; i < SIZE / 4; i++)
            this->queries[i / 4][i % 4] ^= position >> 31;
        pin<SIZE / 4>(this->queries[0]);
        begin_matmuls();
        group_multiply<KEYS, false>(scores, this->queries[0], keys);
        UNROLLED
        for (int step = 1; step < SIZE / 16; step++)
            group_multiply<KEYS>(scores, this->queries[step],
                                 keys + step / 4 * SLAB_PIECES + step % 4 * 2);
        commit_matmuls();
        await_matmuls<0>();
        pin<KEYS / 2>(scores);

        uint32_t weights[KEYS / 4];
        this->exponentiate(scores, position, weights);
        pin<KEYS / 4>(weights);
        pin<SIZE / 2>(this->results);
        begin_matmuls();
        UNROLLED
        for (int key = 0; key < KEYS; key += 16) {
            UNROLLED
            for (int slab = 0; slab < SIZE / 64; slab++)
                group_multiply<64, true, true>(this->results + 32 * slab, weights + key / 4,
                                               values + slab * SLAB_PIECES + key * 8);
        }
        commit_matmuls();
        await_matmuls<0>();
        pin<SIZE / 2>(this->results);
    }

    static DEVICE void publish() {
        publish_shared();
    }
};

#define DEFINE_LONG(size)                                                   \
    KERNEL(LONG_WARPS(size, true) * 32, 1)                                  \
    hopper_attend_long_##size(const __grid_constant__ cuda_attention job) { \
        attend_long<size, group_attention<size, LONG_KEYS(size)>>(job);     \
    }
FOR_EACH_HEAD_SIZE(DEFINE_LONG)
