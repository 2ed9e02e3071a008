/* The parts of sampling that are defined once for the back ends that run on the host.
 *
 * A token is drawn by the Gumbel-max rule: of the tokens that the filters keep, the one with the
 * highest logit / temperature + noise. Every filter keeps all the tokens at or above some logit,
 * ties included. At temperature 0 it is the highest logit, and of equals the lowest id. */
#pragma once

#include "base/hash.h"
#include "program/step.h"

#include <math.h>

/* Applies the logit bias and then the penalties. `counts` is one zero for each logit, and is left
 * so. */
void sampling_adjust(const step_output *output, float *logits, int32_t *counts);

enum { SAMPLING_ROOM_BYTES = sizeof(int32_t) + sizeof(float) + sizeof(ingle_token_value) };

/* Fills in an output's results from logits that are already on the host, as the CPU back end would.
 * `room` has SAMPLING_ROOM_BYTES for each logit, and is zeroed before its first use. */
void sampling_run(step_output *output, const float *logits, int32_t count, void *room);

static inline uint64_t sampling_noise_key(const step_output *output) {
    return hash_add(hash_mix(output->sampling->seed), (uint64_t)output->draw);
}

/* In (0, 1). */
static inline double sampling_uniform(uint64_t key, int32_t token) {
    return ((double)(hash_add(key, (uint64_t)token) >> 12) + 0.5) * 0x1p-52;
}

static inline double sampling_noise(double uniform) {
    return -log(-log(uniform));
}
