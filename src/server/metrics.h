/* What the server has counted, in Prometheus's text format. Zeroed, it has counted nothing. */
#pragma once

#include "base/buffer.h"

enum { METRICS_BUCKETS = 20 };

typedef struct histogram {
    uint64_t counts[METRICS_BUCKETS]; /* each of its own range; the last has no upper bound */
    double sum;
} histogram;

typedef struct metrics {
    histogram first_token, between_tokens, duration;
    struct reply_count *replies;
    size_t reply_count, reply_capacity;
} metrics;

void metrics_observe(histogram *self, double seconds);
/* `route` must be static. */
void metrics_count_reply(metrics *self, const char *route, int status);
void metrics_write(const metrics *self, const char *model_name, const ingle_stats *stats,
                   buffer *out);
void metrics_free(metrics *self);
