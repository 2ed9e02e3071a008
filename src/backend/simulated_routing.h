/* Routing that is made up, for timing a model whose weights are random. GPU kernels use this too.
 *
 * Even routing picks experts at random. Sticky routing has the recency that trained models show:
 * 45% of a token's picks repeat the last token's, 35% those of one of the seven before that, and
 * the rest are random. A token's picks are distinct since each has its own share of the experts. */
#pragma once

#include "base/hash.h"

#include <stdbool.h>

enum { SIMULATED_SCORE = 4 }; /* of a pick; the others get its negative */

typedef struct simulated_token {
    int32_t layer, sequence;
    /* Its row in its run, plus the longest run of each earlier step. By position, a sequence would
     * repeat the picks of the one before it. */
    uint32_t time;
} simulated_token;

HASH_FUNCTION int32_t simulated_pick(simulated_token token, bool is_sticky, int32_t count,
                                     int32_t chosen, int32_t pick) {
    const uint64_t seed =
        hash_add(hash_add((uint64_t)token.layer, (uint64_t)token.sequence), (uint64_t)pick);
    for (uint32_t time = token.time;;) {
        const uint64_t bits = hash_add(seed, time);
        const uint32_t percent = (uint32_t)bits % 100, draw = (uint32_t)(bits >> 32);
        if (!is_sticky || percent >= 45 + 35)
            return pick + chosen * (int32_t)(draw % (uint32_t)((count - pick - 1) / chosen + 1));
        time -= percent < 45 ? 1 : 2 + draw % 7;
    }
}
