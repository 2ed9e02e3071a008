/* Keeping a model's MTP layer in its quantized copy. It is rounded plainly, in the copy's formats,
 * and goes into a file that mlx-lm ignores. */
#pragma once

#include "quantize/shards.h"
#include "quantize/subject.h"

typedef struct kept_mtp {
    model_network *network; /* the model again, with the layer; NULL if that is not kept */
    uint64_t bytes;
    char note[256]; /* why one that it has is not; or empty */
} kept_mtp;

/* Call once the model's own entries have been written. Adds the layer's to them, for config.json,
 * and those last until the result's network is closed. */
bool mtp_keep(kept_mtp *self, const subject *model, const ingle_model_options *loading,
              bool is_rotated, const char *folder, thread_pool *workers, reporter progress,
              ingle_error *error);
