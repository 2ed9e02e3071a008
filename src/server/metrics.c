#include "server/metrics.h"

#include "base/memory.h"
#include "server/writer.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

enum { MAX_FAMILIES = 48 };

typedef struct reply_count {
    const char *route;
    int status;
    uint64_t count;
} reply_count;

static const double bounds[METRICS_BUCKETS - 1] = {
    0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25,
    0.5,   1,      2.5,   5,    10,    30,    60,   120,   600,
};

void metrics_observe(histogram *self, double seconds) {
    size_t bucket = 0;
    while (bucket < COUNT_OF(bounds) && seconds > bounds[bucket])
        bucket++;
    self->counts[bucket]++;
    self->sum += seconds;
}

void metrics_count_reply(metrics *self, const char *route, int status) {
    for (size_t i = 0; i < self->reply_count; i++)
        if (self->replies[i].status == status && strcmp(self->replies[i].route, route) == 0) {
            self->replies[i].count++;
            return;
        }
    if (MEM_GROW(self->replies, self->reply_capacity, self->reply_count + 1))
        self->replies[self->reply_count++] = (reply_count){route, status, 1};
}

void metrics_free(metrics *self) {
    free(self->replies);
}

/* All the lines of one name must come together, so each name has a buffer that every model adds to.
 * A model's names come in a fixed order, which picks their buffers. */
typedef struct page {
    buffer families[MAX_FAMILIES];
    size_t count;
    const char *label; /* that names the model or the key */
} page;

static void describe(buffer *out, const char *name, const char *type, const char *help) {
    buffer_add_format(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static buffer *next_family(page *to, const char *name, const char *type, const char *help) {
    assert(to->count < MAX_FAMILIES);
    buffer *out = &to->families[to->count++];
    if (out->size == 0)
        describe(out, name, type, help);
    return out;
}

static void write_value(page *to, const char *name, double value, const char *help) {
    buffer *out =
        next_family(to, name, string_ends_with(name, "_total") ? "counter" : "gauge", help);
    buffer_add_format(out, "%s{%s} %.16g\n", name, to->label, value);
}

static void write_histogram(page *to, const char *name, const histogram *values, const char *help) {
    buffer *out = next_family(to, name, "histogram", help);
    uint64_t count = 0;
    for (size_t i = 0; i < METRICS_BUCKETS; i++) {
        count += values->counts[i];
        buffer_add_format(out, "%s_bucket{%s,le=\"", name, to->label);
        if (i < COUNT_OF(bounds))
            buffer_add_format(out, "%g", bounds[i]);
        else
            buffer_add_string(out, "+Inf");
        buffer_add_format(out, "\"} %" PRIu64 "\n", count);
    }
    buffer_add_format(out, "%s_sum{%s} %.6f\n%s_count{%s} %" PRIu64 "\n", name, to->label,
                      values->sum, name, to->label, count);
}

static double share_of(int32_t part, int32_t whole) {
    return whole ? (double)part / whole : 0;
}

static void write_engine(page *to, const ingle_stats *stats) {
    write_value(to, "vllm:num_requests_running", stats->running, "Answers that are being made.");
    write_value(to, "vllm:num_requests_waiting", stats->waiting, "Answers in the queue.");
    write_value(to, "vllm:kv_cache_usage_perc",
                MAX(share_of(stats->pages_used, stats->pages_total),
                    share_of(stats->window_pages.used, stats->window_pages.total)),
                "The share of the cache that requests hold, from 0 to 1.");
    buffer *config = next_family(to, "vllm:cache_config_info", "gauge",
                                 "The tokens in a page, and the pages in all.");
    if (stats->page_size)
        buffer_add_format(config,
                          "vllm:cache_config_info{%s,block_size=\"%d\",num_gpu_blocks=\"%d\"} 1\n",
                          to->label, stats->page_size, stats->pages_total);
    write_value(to, "ingle_healthy", stats->healthy, "0 once the engine has stopped.");
    write_value(to, "ingle_cache_pages", stats->pages_total, "Pages in all.");
    write_value(to, "ingle_cache_pages_used", stats->pages_used, "Pages that requests hold.");
    write_value(to, "ingle_cache_pages_cached", stats->pages_cached,
                "Pages that keep a prefix until they are needed.");
    write_value(to, "ingle_cache_pages_free", stats->pages_free, "Pages that hold nothing.");
    write_value(to, "ingle_window_pages", stats->window_pages.total,
                "Pages for sliding-window layers.");
    write_value(to, "ingle_window_pages_used", stats->window_pages.used,
                "Sliding-window pages that requests hold.");
    write_value(to, "ingle_state_snapshots", stats->states.cached,
                "Recurrent states that keep a prefix.");
    write_value(to, "ingle_prompt_tokens_total", (double)stats->prompt_tokens, "Prompt tokens.");
    write_value(to, "ingle_cached_tokens_total", (double)stats->cached_tokens,
                "Prompt tokens that were found in the cache.");
    write_value(to, "ingle_generated_tokens_total", (double)stats->generated_tokens,
                "Generated tokens.");
    write_value(to, "ingle_preemptions_total", (double)stats->preemptions,
                "Times that a request gave up its pages, to be computed again.");
    write_value(to, "ingle_drafted_tokens_total", (double)stats->drafted_tokens,
                "Draft tokens that speculative decoding has checked.");
    write_value(to, "ingle_accepted_tokens_total", (double)stats->accepted_tokens,
                "Draft tokens that were right.");
    write_value(to, "ingle_steps_total", (double)stats->steps, "Steps of the engine.");
    write_value(to, "ingle_expert_cache_hits_total", (double)stats->expert_hits,
                "Times that a GPU's cache held an expert that a token picked.");
    write_value(to, "ingle_expert_cache_misses_total", (double)stats->expert_misses,
                "Times that it did not, so that the CPU computed the expert or it was streamed.");
    write_value(to, "ingle_encoded_images_total", (double)stats->encoded_images,
                "Images that the encoder has run on.");
    write_value(to, "ingle_encoded_audio_total", (double)stats->encoded_audio,
                "Recordings in conversations that the encoder has run on.");
    write_value(to, "ingle_disk_cached_tokens_total", (double)stats->disk_cached_tokens,
                "Cached prompt tokens that were read from the disk cache.");
    write_value(to, "ingle_disk_written_bytes_total", (double)stats->disk_written_bytes,
                "Bytes written to the disk cache.");
    write_value(to, "ingle_disk_faults_total", (double)stats->disk_faults,
                "Entries of the disk cache that could not be written, or were found damaged.");
}

static void add_label(buffer *labels, const char *name, const char *value) {
    buffer_add_format(labels, "%s%s=\"", labels->size ? "," : "", name);
    for (const char *at = value; *at; at++)
        buffer_add_format(labels, "%s%c", strchr("\\\"\n", *at) ? "\\" : "",
                          *at == '\n' ? 'n' : *at);
    buffer_add_byte(labels, '"');
}

static void write_model(page *to, const model_metrics *model, bool has_budget) {
    buffer label = {0};
    add_label(&label, "model_name", model->name);
    to->label = buffer_string(&label);
    to->count = 0;
    write_engine(to, &model->stats);
    write_histogram(to, "ingle_first_token_seconds", &model->first_token,
                    "From a request's arrival to an answer's first token.");
    write_histogram(to, "ingle_between_tokens_seconds", &model->between_tokens,
                    "From one token of an answer to the next.");
    write_histogram(to, "ingle_request_seconds", &model->duration,
                    "From arrival to end, of requests that ran the model and succeeded.");
    if (has_budget) {
        write_value(to, "ingle_model_loaded", model->is_loaded, "1 while it is loaded.");
        write_value(to, "ingle_model_loads_total", (double)model->loads,
                    "Times that it was loaded.");
        write_value(to, "ingle_model_memory_bytes", (double)model->budget_bytes,
                    "The part of the memory budget that it holds.");
    }
    to->families[0].failed |= label.failed;
    buffer_free(&label);
}

void metrics_write(const metrics *self, const model_metrics *first, uint64_t budget_bytes,
                   buffer *out) {
    page to = {0};
    for (const model_metrics *each = first; each; each = each->next)
        write_model(&to, each, budget_bytes > 0);
    for (size_t i = 0; i < to.count; i++)
        write_moved(out, &to.families[i]);
    if (budget_bytes) {
        describe(out, "ingle_memory_budget_bytes", "gauge", "What the server keeps within.");
        buffer_add_format(out, "ingle_memory_budget_bytes %" PRIu64 "\n", budget_bytes);
    }
    describe(out, "ingle_requests_total", "counter", "Requests; 499 means that the client left.");
    for (size_t i = 0; i < self->reply_count; i++)
        buffer_add_format(out, "ingle_requests_total{route=\"%s\",status=\"%d\"} %" PRIu64 "\n",
                          self->replies[i].route, self->replies[i].status, self->replies[i].count);
}

static void write_key(page *to, const key_metrics *key) {
    buffer label = {0};
    add_label(&label, "key", key->name);
    add_label(&label, "key_id", key->id.text);
    to->label = buffer_string(&label);
    to->count = 0;
    write_value(to, "ingle_key_requests_total", (double)key->usage.requests,
                "A key's requests for a model that were admitted.");
    write_value(to, "ingle_key_limited_total", (double)key->refused,
                "Those that its limits refused.");
    write_value(to, "ingle_key_requests_under_way", (double)key->under_way,
                "Those that have not ended.");
    write_value(to, "ingle_key_prompt_tokens_total", (double)key->usage.prompt_tokens,
                "Its prompt tokens.");
    write_value(to, "ingle_key_cached_tokens_total", (double)key->usage.cached_tokens,
                "Those that were found in the cache.");
    write_value(to, "ingle_key_generated_tokens_total", (double)key->usage.generated_tokens,
                "Its generated tokens.");
    to->families[0].failed |= label.failed;
    buffer_free(&label);
}

void metrics_write_keys(const key_metrics *first, buffer *out) {
    page to = {0};
    for (const key_metrics *each = first; each; each = each->next)
        write_key(&to, each);
    for (size_t i = 0; i < to.count; i++)
        write_moved(out, &to.families[i]);
}
