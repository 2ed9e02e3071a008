/* What `ingle bench` times: batches of random tokens, through the public API. */
#pragma once

#include "cli/model_flags.h"
#include "cli/profile.h"

typedef struct workload_sizes {
    int32_t prompt_tokens; /* for each sequence, like the next two */
    int32_t decode_tokens;
    int32_t depth;
    int32_t batch;
} workload_sizes;

/* Summed over the batch. */
typedef struct workload_timing {
    int64_t tokens;
    double seconds;
    uint64_t expert_hits, expert_misses; /* as in ingle_stats */
} workload_timing;

typedef struct workload workload;

/* Loads the model, with a context window and a cache that just suffice unless `settings` gives
 * others; warms it up; and fills each sequence to its depth. */
workload *workload_new(const model_settings *settings, workload_sizes sizes, ingle_error *error);
void workload_free(workload *self);

const ingle_model_info *workload_model(const workload *self);
ingle_stats workload_stats(const workload *self);
double workload_load_seconds(const workload *self);

/* Each call uses new tokens, starts at the depth, and adds the steps that it times to `ops`. */
bool workload_prefill(workload *self, workload_timing *timing, profile *ops, ingle_error *error);
bool workload_decode(workload *self, workload_timing *timing, profile *ops, ingle_error *error);
