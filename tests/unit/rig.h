/* An engine over fake models, whose steps a test can hold still or make fail, and its clients. */
#pragma once

#include "base/error.h"
#include "engine/request.h"
#include "fake_model.h"
#include "unit.h"

#include <stdatomic.h>
#include <string.h>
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
    double host_cost;                        /* of submitting a step that may overlap */
} rig_drafting;

/* Whether the rigs that are started take a step while another is in flight. */
static bool rig_overlaps;

/* NULL, or adds to the options of the rigs that are started. */
static void (*rig_amend)(engine_options *options);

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

    /* If it overlaps. */
    const step *queued; /* behind that one */
    step copy;          /* of the last step's rows, and of the outputs that were last sampled */
    int32_t *page_tables;
    _Atomic int32_t overlapped_steps;
} rig;

static const step_limits roomy = {.tokens = 64,
                                  .sequences = 4,
                                  .logits = 8,
                                  .context = CONTEXT,
                                  .page_size = 16,
                                  .pages = CONTEXT / 16};

static inline bool may_sample(const step_output *output, int32_t token) {
    for (size_t i = 0; i < output->sampling->logit_bias_count; i++)
        if (output->sampling->logit_bias[i].token == token &&
            output->sampling->logit_bias[i].value < 0)
            return false;
    return !output->mask || output->mask[token / 32] >> token % 32 & 1;
}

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
    for (int32_t tries = 0;
         output->sampling && !may_sample(output, output->token) && tries < FAKE_VOCABULARY; tries++)
        output->token = (output->token + 7) % FAKE_VOCABULARY;
    if (rig_overlaps && output->sampling && !rig_amend) /* penalties would see the right history */
        assert_true(state == fake_expected(output->history, output->history_count));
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
    assert_null(batch->rows);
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

/* ---- A device with two steps in flight, which keeps only what step_runner lets it -------------
 */

static inline void make_copy_room(rig *self, const step_limits *limits) {
    size_t pages = (size_t)DIV_UP(limits->context, limits->page_size);
    self->copy = (step){.tokens = mem_array((size_t)limits->tokens, sizeof(int32_t)),
                        .sequences = mem_array((size_t)limits->sequences, sizeof(step_sequence)),
                        .outputs = mem_array((size_t)limits->logits, sizeof(step_output)),
                        .saves = mem_array((size_t)limits->tokens, sizeof(int32_t))};
    self->page_tables = mem_array(2 * pages * (size_t)limits->sequences, sizeof(int32_t));
}

static inline void copy_pages(const int32_t **pages, int32_t count, int32_t **room) {
    if (*pages)
        *pages = memcpy(*room, *pages, (size_t)count * sizeof **pages);
    *room += count;
}

static inline void submit_early(void *argument, step *batch) {
    rig *self = argument;
    step *copy = &self->copy;
    assert_null(self->queued);
    *(self->in_flight ? &self->queued : &self->in_flight) = batch;
    self->overlapped_steps += self->queued != NULL;
    for (int32_t i = 0; self->queued && i < copy->output_count; i++)
        assert_true(!copy->outputs[i].hidden && !copy->outputs[i].logits);
    rig_time += 1e-3 * self->drafting.host_cost;
    copy->token_count = batch->token_count;
    copy->sequence_count = batch->sequence_count;
    copy->rows = batch->rows; /* which last until `sample` */
    for (int32_t row = 0; row < batch->token_count; row++) {
        int32_t token = batch->tokens[row];
        assert_true(token >= 0 || (self->queued && ~token < copy->output_count));
        copy->tokens[row] = token >= 0 ? token : MAX(copy->outputs[~token].token, 0);
        copy->saves[row] = batch->saves[row];
    }
    int32_t *room = self->page_tables;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        step_sequence *rows = memcpy(&copy->sequences[i], &batch->sequences[i], sizeof *rows);
        int32_t count = DIV_UP(rows->position + rows->row_count, self->cache.limits.page_size);
        copy_pages(&rows->pages, count, &room);
        copy_pages(&rows->swa_pages, count, &room);
    }
}

static inline void sample_early(void *argument, step *batch) {
    rig *self = argument;
    assert_true(self->in_flight == batch && !self->queued);
    self->copy.output_count = batch->output_count;
    memcpy(self->copy.outputs, batch->outputs, (size_t)batch->output_count * sizeof(step_output));
    compute(self, &self->cache, 1, &self->copy);
}

static inline bool collect(void *argument, step *batch, ingle_error *error) {
    rig *self = land(argument, batch);
    self->in_flight = self->queued;
    self->queued = NULL;
    wait_for_leave(self);
    for (int32_t i = 0; i < batch->output_count; i++) {
        batch->outputs[i].token = self->copy.outputs[i].token;
        batch->outputs[i].logprob = self->copy.outputs[i].logprob;
    }
    return !self->is_broken || error_set(error, INGLE_ERROR_DEVICE, "unplugged");
}

/* ---- The rig --------------------------------------------------------------------------------- */

/* For cmocka, around a test. */
static inline int start_overlapping(__attribute__((unused)) void **state) {
    rig_overlaps = true;
    return 0;
}

static inline int stop_overlapping(__attribute__((unused)) void **state) {
    rig_overlaps = false;
    return 0;
}

#define WITH_OVERLAP(test) \
    { #test ", with overlap", test, start_overlapping, stop_overlapping }
#define BOTH_WAYS(test) cmocka_unit_test(test), WITH_OVERLAP(test)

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
                              .clock = rig_clock,
                              .threads = 3};
    if (rig_overlaps) {
        options.runner = (step_runner){submit_early, collect, self, sample_early, true};
        make_copy_room(self, &limits);
    }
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
    if (rig_amend)
        rig_amend(&options);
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
    assert_null(self->in_flight);
    free(self->copy.tokens);
    free(self->copy.sequences);
    free(self->copy.outputs);
    free(self->copy.saves);
    free(self->page_tables);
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
