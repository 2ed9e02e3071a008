#include "cli/workload.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "cli/console.h"

#include <pthread.h>

enum { WARM_UP_PROMPT_TOKENS = 32, WARM_UP_ANSWER_TOKENS = 2, USUAL_PAGE_SIZE = 32 };

typedef struct lane {
    int32_t *tokens;         /* [depth], which stay, then room for those of one request */
    ingle_sequence *context; /* holds the first `depth` in the cache, where requests find them */
    ingle_request *request;  /* NULL once it has finished */
} lane;

struct workload {
    workload_sizes sizes;
    ingle_model *model;
    double load_seconds;
    lane *lanes;
    uint64_t random;

    /* Guards the rest. It is held while a batch is submitted, which keeps the engine from getting
     * more than a step ahead with the first requests. */
    pthread_mutex_t lock;
    int32_t steps_wanted;
    int32_t steps_timed; /* in which the whole batch decoded, and nothing else ran */
    int64_t steps_tokens;
    double steps_seconds;
    uint64_t expert_hits, expert_misses; /* of the steps that count */
    double last_step_end;
    profile *ops; /* or NULL */
};

/* Times from the end of one step to the end of the next, so that the scheduler's work counts. */
static void on_step(void *user, const ingle_step_report *report) {
    workload *self = user;
    pthread_mutex_lock(&self->lock);
    double now = system_seconds();
    bool timed = report->decode_tokens == self->sizes.batch && report->prompt_tokens == 0 &&
                 self->steps_timed < self->steps_wanted;
    if (timed) {
        self->steps_timed++;
        self->steps_tokens += report->decode_tokens + report->accepted_tokens;
        self->steps_seconds += now - self->last_step_end;
    }
    if (self->ops && (timed || self->steps_wanted == 0)) {
        profile_add(self->ops, report);
        self->expert_hits += report->expert_hits;
        self->expert_misses += report->expert_misses;
    }
    self->last_step_end = now;
    pthread_mutex_unlock(&self->lock);
}

static bool has_timed_enough(workload *self) {
    pthread_mutex_lock(&self->lock);
    bool enough = self->steps_wanted > 0 && self->steps_timed == self->steps_wanted;
    pthread_mutex_unlock(&self->lock);
    return enough;
}

/* ---- Running a batch ------------------------------------------------------------------------- */

typedef struct batch_plan {
    int32_t depth;
    int32_t new_tokens; /* of each prompt, after the depth */
    int32_t max_tokens;
    int32_t timed_steps;
    profile *ops;
} batch_plan;

static void randomize(workload *self, int32_t *tokens, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        tokens[i] = random_below(&self->random, workload_model(self)->vocab_size);
}

static bool submit_batch(workload *self, batch_plan plan, ingle_error *error) {
    ingle_request_options options = {.sampling = {.top_p = 1, .repetition_penalty = 1},
                                     .max_tokens = plan.max_tokens,
                                     .ignore_eos = true};
    pthread_mutex_lock(&self->lock);
    self->steps_wanted = plan.timed_steps;
    self->steps_timed = 0;
    self->steps_tokens = 0;
    self->steps_seconds = 0;
    self->expert_hits = self->expert_misses = 0;
    self->ops = plan.ops;
    bool ok = true;
    for (lane *at = self->lanes; ok && at < self->lanes + self->sizes.batch; at++) {
        randomize(self, at->tokens + plan.depth, plan.new_tokens);
        ingle_prompt prompt = {at->tokens, (size_t)plan.depth + (size_t)plan.new_tokens};
        ok = (at->request = ingle_submit(self->model, &prompt, &options, error)) != NULL;
    }
    pthread_mutex_unlock(&self->lock);
    return ok;
}

/* Waits for a lane's next token or its finish, and then adds the prompt tokens that it computed. */
static bool advance(workload *self, lane *at, int32_t depth, int64_t *computed_tokens,
                    ingle_error *error) {
    ingle_event event = {.kind = INGLE_EVENT_TEXT};
    while (event.kind != INGLE_EVENT_TOKEN && event.kind != INGLE_EVENT_FINISH)
        ingle_request_next(at->request, -1, &event);
    if (event.kind == INGLE_EVENT_TOKEN)
        return true;
    if (event.finish == INGLE_FINISH_ERROR)
        return error_set(error, event.error->status, "%s", event.error->message);
    ingle_request_free(at->request);
    at->request = NULL;
    *computed_tokens += event.usage.prompt_tokens - event.usage.cached_tokens;
    ingle_stats stats;
    ingle_model_stats(self->model, &stats);
    return event.usage.cached_tokens >= depth - depth % stats.page_size ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the cache kept %d of a sequence's %d tokens of depth; raise --kv-cache-size",
                     event.usage.cached_tokens, depth);
}

/* Takes the lanes' events in turn, since the engine pauses a request that nobody reads. */
static bool run_batch(workload *self, batch_plan plan, int64_t *computed_tokens,
                      ingle_error *error) {
    *computed_tokens = 0;
    bool ok = submit_batch(self, plan, error);
    for (bool running = true; ok && running;) {
        running = false;
        bool enough = has_timed_enough(self);
        for (lane *at = self->lanes; ok && at < self->lanes + self->sizes.batch; at++) {
            if (!at->request)
                continue;
            if (enough)
                ingle_request_cancel(at->request);
            ok = advance(self, at, plan.depth, computed_tokens, error);
            running = true;
        }
    }
    return ok;
}

/* The first token comes of the prompt, and sequences may start up to a step apart each. */
static int32_t decode_max_tokens(workload_sizes sizes) {
    return 1 + sizes.decode_tokens + (sizes.batch - 1);
}

bool workload_prefill(workload *self, workload_timing *timing, profile *ops, ingle_error *error) {
    double start = system_seconds();
    batch_plan plan = {self->sizes.depth, self->sizes.prompt_tokens, .max_tokens = 1, .ops = ops};
    bool ok = run_batch(self, plan, &timing->tokens, error);
    timing->seconds = system_seconds() - start;
    timing->expert_hits = self->expert_hits;
    timing->expert_misses = self->expert_misses;
    return ok;
}

bool workload_decode(workload *self, workload_timing *timing, profile *ops, ingle_error *error) {
    workload_sizes sizes = self->sizes;
    batch_plan plan = {sizes.depth, 1, decode_max_tokens(sizes), sizes.decode_tokens, ops};
    int64_t prompt_tokens;
    if (!run_batch(self, plan, &prompt_tokens, error))
        return false;
    *timing = (workload_timing){self->steps_tokens, self->steps_seconds, self->expert_hits,
                                self->expert_misses};
    return timing->tokens > 0 ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the %d sequences never decoded together; raise --decode-tokens, "
                     "--max-num-seqs or --kv-cache-size",
                     sizes.batch);
}

/* ---- Setting up ------------------------------------------------------------------------------ */

static int32_t context_needed(workload_sizes sizes) {
    return sizes.depth +
           MAX(sizes.prompt_tokens + 1, sizes.decode_tokens ? 1 + decode_max_tokens(sizes) : 0);
}

/* A larger cache would keep every repetition's pages, and they would count as peak memory. */
static bool load(workload *self, model_settings settings, ingle_error *error) {
    ingle_model_options *options = &settings.options;
    int32_t batch = self->sizes.batch, context = context_needed(self->sizes);
    if (options->max_model_len && options->max_model_len < context)
        return error_set(
            error, INGLE_ERROR_ARGUMENT,
            "these sizes need a context window of %d tokens; raise or omit --max-model-len",
            context);
    options->max_model_len = MAX(options->max_model_len, context);
    options->max_num_seqs = options->max_num_seqs ? options->max_num_seqs : batch;
    options->on_step = on_step;
    options->user = self;
    ingle_model_info info;
    if (!model_inspect(&settings, &info, error)) {
        options->max_model_len = 0; /* an encoder's is short, but that is not why it is refused */
        if (error->status == INGLE_ERROR_ARGUMENT &&
            ingle_inspect(model_name(&settings), options, &info, NULL))
            ingle_purpose_check(info.purpose, INGLE_PURPOSE_GENERATE, model_name(&settings), error);
        return false;
    }
    /* Each context's last page is not shared, and the engine leaves a spare one for a request. */
    int32_t page_size = options->page_size ? options->page_size : USUAL_PAGE_SIZE;
    uint64_t tokens = (uint64_t)ROUND_UP(options->max_model_len, page_size) + 2U * page_size;
    /* Room for all the snapshots that a small cache takes, so that they displace no pages. */
    uint64_t snapshots = 4 * (uint64_t)options->max_num_seqs + 32;
    options->small_cache = true;
    if (!options->kv_cache_bytes)
        options->kv_cache_bytes =
            tokens * (uint64_t)batch * info.cache_bytes_per_token + snapshots * info.state_bytes;
    double start = system_seconds();
    self->model = model_load(&settings, error);
    self->load_seconds = system_seconds() - start;
    return self->model != NULL;
}

static bool warm_up(workload *self, ingle_error *error) {
    int32_t context = context_needed(self->sizes);
    for (int32_t i = 0; i < self->sizes.batch; i++)
        if (!(self->lanes[i].tokens = mem_array((size_t)context, sizeof(int32_t))))
            return error_memory(error);
    console_status("Warming up");
    int32_t each = MIN(DIV_UP(WARM_UP_PROMPT_TOKENS, self->sizes.batch), context / 2);
    int64_t computed_tokens;
    return run_batch(self, (batch_plan){0, each, WARM_UP_ANSWER_TOKENS}, &computed_tokens, error);
}

static bool fill_contexts(workload *self, ingle_error *error) {
    workload_sizes sizes = self->sizes;
    for (int32_t i = 0; i < sizes.batch && sizes.depth > 0; i++) {
        console_status("Filling sequence %d of %d to its depth", i + 1, sizes.batch);
        lane *at = &self->lanes[i];
        randomize(self, at->tokens, sizes.depth);
        if (!(at->context = ingle_sequence_new(self->model, error)) ||
            !ingle_sequence_feed(at->context, at->tokens, (size_t)sizes.depth, error) ||
            !ingle_sequence_logits(at->context, error))
            return false;
    }
    return true;
}

workload *workload_new(const model_settings *settings, workload_sizes sizes, ingle_error *error) {
    workload *self = mem_array(1, sizeof *self);
    if (!self) {
        error_memory(error);
        return NULL;
    }
    *self = (workload){.sizes = sizes, .lock = PTHREAD_MUTEX_INITIALIZER};
    self->lanes = mem_array((size_t)sizes.batch, sizeof *self->lanes);
    if ((self->lanes || error_memory(error)) && load(self, *settings, error) &&
        warm_up(self, error) && fill_contexts(self, error))
        return self;
    workload_free(self);
    return NULL;
}

void workload_free(workload *self) {
    if (!self)
        return;
    for (int32_t i = 0; self->lanes && i < self->sizes.batch; i++) {
        ingle_request_free(self->lanes[i].request);
        ingle_sequence_free(self->lanes[i].context);
        free(self->lanes[i].tokens);
    }
    ingle_model_free(self->model);
    pthread_mutex_destroy(&self->lock);
    free(self->lanes);
    free(self);
}

const ingle_model_info *workload_model(const workload *self) {
    return ingle_model_describe(self->model);
}

ingle_stats workload_stats(const workload *self) {
    ingle_stats stats;
    ingle_model_stats(self->model, &stats);
    return stats;
}

double workload_load_seconds(const workload *self) {
    return self->load_seconds;
}
