/* What the server has counted, in Prometheus's text format. Zeroed, it has counted nothing. */
#pragma once

#include "server/keys.h"

enum { METRICS_BUCKETS = 20 };

typedef struct histogram {
    uint64_t counts[METRICS_BUCKETS]; /* each of its own range; the last has no upper bound */
    double sum;
} histogram;

typedef struct model_metrics {
    const char *name;
    ingle_stats stats; /* with the totals of all its loads */
    bool is_loaded;
    uint64_t loads;
    uint64_t budget_bytes; /* that it holds now */
    histogram first_token, between_tokens, duration;
    const struct model_metrics *next; /* for metrics_write */
} model_metrics;

typedef struct key_metrics {
    char name[KEYS_MAX_NAME_BYTES + 1];
    short_string id;
    key_usage usage;
    int64_t refused, under_way;
    const struct key_metrics *next; /* for metrics_write_keys */
} key_metrics;

typedef struct metrics {
    struct reply_count *replies;
    size_t reply_count, reply_capacity;
} metrics;

void metrics_observe(histogram *self, double seconds);
/* `route` must be static. */
void metrics_count_reply(metrics *self, const char *route, int status);
/* A budget of 0 means that there is none. */
void metrics_write(const metrics *self, const model_metrics *first, uint64_t budget_bytes,
                   buffer *out);
void metrics_write_keys(const key_metrics *first, buffer *out);
void metrics_free(metrics *self);
