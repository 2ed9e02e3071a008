/* An engine over fake models, whose steps a test can hold still or make fail, and its clients. */
#pragma once

#include "base/error.h"
#include "engine/request.h"
#include "fake_model.h"
#include "unit.h"

#include <stdatomic.h>
#include <time.h>

enum { CONTEXT = 8192, UNLIMITED = INT32_MAX, CYCLE = 23 };

/* How the engine speculates, and the time that its steps are said to take. */
typedef struct rig_drafting {
    double row_cost;      /* of each row after the first, whose cost is 1 */
    double draft_cost;    /* of the draft model's steps, as a share; 0: there is none */
    int32_t draft_errors; /* in a hundred draft tokens */
    int32_t draft_context, draft_vocab_size; /* 0: the same as the other model's */
    double jitter;                           /* each step takes up to this share more */
    bool draft_has_doubts;                   /* of its wrong draft tokens */
} rig_drafting;

/* Written by the engine's thread alone. */
static double rig_time;

static inline double rig_clock(void) {
    return rig_time;
}

/* The model counts round a cycle for `order` tokens in a hundred, which makes a text that can be
 * looked up. Requests give it as their top_k. */
static inline int32_t next_token(uint64_t state, int32_t last, int32_t order) {
    return (int32_t)(hash_mix(state) % 100) < order ? (last + 1) % CYCLE : fake_token(state);
}

typedef struct rig {
    fake_cache cache, draft_cache;
    rig_drafting drafting;
    uint64_t random;
    engine *core;
    request_rules rules;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int32_t begun, allowed; /* steps, of both models */
    _Atomic bool is_broken, gives_nan, draft_is_broken, draft_gives_nan;
    _Atomic int32_t draft_steps;
    const step *in_flight;
} rig;

static const step_limits roomy = {.tokens = 64,
                                  .sequences = 4,
                                  .logits = 8,
                                  .context = CONTEXT,
                                  .page_size = 16,
                                  .pages = CONTEXT / 16};

static inline void fill_output(const rig *self, const fake_cache *cache, const step *batch,
                               step_output *output) {
    const step_sequence *rows = batch->sequences;
    while (output->row >= rows->first_row + rows->row_count)
        rows++;
    int32_t position = rows->position + output->row - rows->first_row;
    uint64_t state = fake_attend(cache, rows->pages, position);
    output->logprob = (float)fake_token(state);
    if (output->hidden)
        *output->hidden = output->logprob;
    if (output->logits)
        *output->logits = output->logprob;
    if (output->sampling)
        output->token =
            next_token(state, output->history[output->history_count - 1], output->sampling->top_k);
    bool is_draft = cache == &self->draft_cache;
    bool errs = is_draft && (int32_t)(hash_add(state, 1) % 100) < self->drafting.draft_errors;
    if (errs)
        output->token = fake_token((uint64_t)output->token + 1);
    if (is_draft)
        output->logprob = errs && self->drafting.draft_has_doubts ? -3 : -0.2f;
    if (is_draft ? self->draft_gives_nan : self->gives_nan)
        output->token = -1;
}

static inline void compute(rig *self, const fake_cache *cache, double cost, step *batch) {
    rig_time += 1e-3 * cost * (1 + self->drafting.row_cost * (batch->token_count - 1)) *
                (1 + self->drafting.jitter * random_below(&self->random, 100) / 100);
    fake_run(cache, batch);
    for (int32_t i = 0; i < batch->output_count; i++)
        fill_output(self, cache, batch, &batch->outputs[i]);
}

static inline void wait_for_leave(rig *self) {
    pthread_mutex_lock(&self->lock);
    self->begun++;
    pthread_cond_broadcast(&self->changed);
    while (self->begun > self->allowed)
        pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

/* The work is done only when it is waited for, so results that are read early are wrong. */
static inline void submit_step(void *argument, step *batch) {
    rig *self = argument;
    assert_null(self->in_flight);
    self->in_flight = batch;
}

static inline rig *land(void *argument, const step *batch) {
    rig *self = argument;
    assert_ptr_equal(self->in_flight, batch);
    self->in_flight = NULL;
    return self;
}

static inline bool run_draft(void *argument, step *batch, ingle_error *error) {
    rig *self = land(argument, batch);
    const drafter_options *options = &self->core->options.draft;
    for (int32_t i = 0; i < batch->token_count; i++)
        assert_true(batch->tokens[i] < options->vocab_size);
    for (int32_t i = 0; i < batch->sequence_count; i++)
        assert_true(batch->sequences[i].position + batch->sequences[i].row_count <=
                    options->limits.context);
    self->draft_steps++;
    wait_for_leave(self);
    compute(self, &self->draft_cache, self->drafting.draft_cost, batch);
    return !self->draft_is_broken || error_set(error, INGLE_ERROR_DEVICE, "draft unplugged");
}

static inline bool run(void *argument, step *batch, ingle_error *error) {
    rig *self = land(argument, batch);
    wait_for_leave(self);
    compute(self, &self->cache, 1, batch);
    return !self->is_broken || error_set(error, INGLE_ERROR_DEVICE, "unplugged");
}

/* Lets this many steps run in all. Unless that is UNLIMITED, waits for the next to begin. */
static inline void allow(rig *self, int32_t steps) {
    pthread_mutex_lock(&self->lock);
    self->allowed = steps;
    pthread_cond_broadcast(&self->changed);
    while (steps != UNLIMITED && self->begun <= steps)
        pthread_cond_wait(&self->changed, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

/* With NULL `drafting`, the engine does not speculate. */
static inline rig *rig_start(step_limits limits, int32_t allowed, const rig_drafting *drafting) {
    rig *self = mem_array(1, sizeof *self);
    *self = (rig){fake_cache_new(&limits),
                  fake_cache_new(&limits),
                  drafting ? *drafting : (rig_drafting){0},
                  .lock = PTHREAD_MUTEX_INITIALIZER,
                  .changed = PTHREAD_COND_INITIALIZER,
                  .allowed = allowed};
    engine_options options = {{submit_step, run, self},
                              limits,
                              {1e-6, 1e9},
                              .hidden_size = 1,
                              .vocab_size = FAKE_VOCABULARY,
                              .speculates = drafting,
                              .clock = rig_clock};
    if (drafting && drafting->draft_cost > 0) {
        options.draft = (drafter_options){{submit_step, run_draft, self},
                                          limits,
                                          options.pace,
                                          FAKE_VOCABULARY,
                                          drafting->draft_cost};
        if (drafting->draft_context)
            options.draft.limits.context = drafting->draft_context;
        if (drafting->draft_vocab_size)
            options.draft.vocab_size = drafting->draft_vocab_size;
    }
    rig_time = 0;
    self->core = engine_new(&options, NULL);
    assert_non_null(self->core);
    return self;
}

static inline rig *rig_new(step_limits limits, int32_t allowed) {
    return rig_start(limits, allowed, NULL);
}

static inline ingle_stats stats_of(rig *self) {
    ingle_stats stats;
    engine_stats(self->core, &stats);
    assert_int_equal(stats.pages_used + stats.pages_cached + stats.pages_free, stats.pages_total);
    return stats;
}

static inline void nap(long milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
}

static inline void wait_until_idle(rig *self) {
    for (ingle_stats stats; stats = stats_of(self), stats.running + stats.waiting > 0;)
        nap(1);
}

static inline void rig_free(rig *self) {
    allow(self, UNLIMITED);
    wait_until_idle(self);
    assert_int_equal(stats_of(self).pages_used, 0);
    const scheduler *draft = &self->core->drafting.model.schedule;
    assert_true(fake_all_returned(&self->core->schedule.pools));
    assert_true(!draft->pools.pages || fake_all_returned(&draft->pools));
    engine_free(self->core);
    fake_cache_free(&self->draft_cache);
    fake_cache_free(&self->cache);
    free(self);
}

/* A request, and all the tokens that it has seen. */
typedef struct client {
    ingle_request *request;
    int32_t tokens[CONTEXT];
    int32_t count, scored, order;
    bool is_wrong;
    ingle_event last;
} client;

static inline void write_prompt(client *who, int32_t count, int32_t family) {
    *who = (client){.count = count};
    fake_prompt(who->tokens, count, family, count, NULL);
}

static inline bool submit(rig *self, client *who, ingle_request_options options,
                          ingle_error *error) {
    options.sampling.top_k = who->order;
    options.logprobs = true;
    ingle_prompt prompt = {who->tokens, (size_t)who->count};
    return (who->request = request_submit(self->core, &self->rules, &prompt, &options, 0, error));
}

static inline void ask(rig *self, client *who, int32_t count, int32_t family, int32_t max_tokens) {
    write_prompt(who, count, family);
    assert_true(submit(self, who, (ingle_request_options){.max_tokens = max_tokens}, NULL));
}

/* Takes an event and checks it. Returns false at a finish or a full context window. */
static inline bool read_event(client *who, int timeout_ms) {
    ingle_event *event = &who->last;
    if (!ingle_request_next(who->request, timeout_ms, event))
        return timeout_ms >= 0;
    if (event->kind == INGLE_EVENT_TOKEN) {
        uint64_t state = fake_expected(who->tokens, who->count);
        who->is_wrong |=
            event->token != next_token(state, who->tokens[who->count - 1], who->order) ||
            event->logprob != (float)fake_token(state);
        who->tokens[who->count++] = event->token;
    } else if (event->kind == INGLE_EVENT_PROMPT_TOKEN) {
        who->scored++;
        who->is_wrong |=
            event->token != who->tokens[who->scored] ||
            event->logprob != (float)fake_token(fake_expected(who->tokens, who->scored));
    }
    return event->kind != INGLE_EVENT_FINISH && event->kind != INGLE_EVENT_WINDOW_FULL;
}

static inline void read_events(client *who) {
    while (read_event(who, -1)) {
    }
    assert_false(who->is_wrong);
}

static inline void expect_finish(client *who, ingle_finish finish, int32_t generated) {
    read_events(who);
    assert_int_equal(who->last.finish, finish);
    assert_int_equal(who->last.usage.generated_tokens, generated);
    assert_int_equal(who->last.usage.prompt_tokens + generated, who->count);
    assert_false(ingle_request_next(who->request, -1, &(ingle_event){0}));
    ingle_request_free(who->request);
}
