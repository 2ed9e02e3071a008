/* A scheduler over a fake model, with no threads or clock, and its clients. */
#pragma once

#include "engine/scheduler.h"
#include "fake_model.h"
#include "unit.h"

#include <string.h>

enum { MAX_CLIENTS = 48, MAX_CROWD = 256, MAX_TOKENS = 4096 };

typedef struct client {
    scheduler_job job;
    bool is_active;
    int32_t answer_left;
    int32_t drafts, right_drafts;         /* at the end of the sequence */
    int32_t text[MAX_TOKENS], text_count; /* once it has left */
} client;

typedef struct world {
    scheduler schedule;
    fake_cache cache;
    client clients[MAX_CROWD];
    uint64_t random;
    bool drafting;
    double row_seconds; /* what steps are said to take; 0 leaves the pace alone */
    int64_t rows;
    int64_t accepted; /* drafts */
} world;

static const step_limits roomy = {
    .tokens = 512, .sequences = 16, .logits = 16, .context = 4096, .page_size = 16, .pages = 1024};
static const scheduler_pace fast = {1e-6, 1e9};

static inline world *world_new(step_limits limits, scheduler_pace pace) {
    world *self = mem_array(1, sizeof *self);
    assert_true(scheduler_init(&self->schedule, &limits, pace));
    self->cache = fake_cache_new(&limits);
    return self;
}

static inline void leave(world *self, client *who) {
    who->text_count = who->job.sequence.count;
    memcpy(who->text, who->job.sequence.tokens, (size_t)who->text_count * sizeof *who->text);
    scheduler_remove(&self->schedule, &who->job);
    who->is_active = false;
}

/* Every page comes back, and each can be taken exactly once. */
static inline void world_free(world *self) {
    for (client *who = self->clients; who < self->clients + MAX_CROWD; who++)
        if (who->is_active)
            leave(self, who);
    int32_t pages = self->schedule.limits.pages;
    assert_true(fake_all_returned(&self->schedule.pools));
    bool *taken = mem_array((size_t)pages, sizeof *taken);
    for (int32_t i = 0; i < pages; i++) {
        int32_t page = pool_take(self->schedule.pools.pages);
        assert_false(taken[page]);
        taken[page] = true;
    }
    assert_int_equal(pool_cached(self->schedule.pools.pages), 0);
    free(taken);
    scheduler_free(&self->schedule);
    fake_cache_free(&self->cache);
    free(self);
}

typedef struct arrival {
    int32_t prompt, answer, family, shared;
    uint64_t scope;
    bool every_row;
    int32_t mark;
    const client *after; /* NULL, or one whose text has the `shared` tokens */
    scheduler_claim claim;
} arrival;

static inline client *arrive(world *self, int32_t index, arrival what) {
    client *who = &self->clients[index];
    assert_false(who->is_active);
    int32_t tokens[MAX_TOKENS];
    fake_prompt(tokens, what.prompt, what.family, what.shared, &self->random);
    if (what.after)
        memcpy(tokens, what.after->text, (size_t)what.shared * sizeof *tokens);
    *who = (client){.is_active = true, .answer_left = what.answer};
    assert_true(scheduler_add(&self->schedule, &who->job,
                              (kv_scope){what.scope / 2, (int32_t)(what.scope % 2)}, what.claim));
    assert_true(kv_sequence_append(&who->job.sequence, tokens, what.prompt));
    kv_sequence_mark(&who->job.sequence, what.mark);
    who->job.wanted_from = what.every_row ? 0 : what.prompt - 1;
    scheduler_resume(&self->schedule, &who->job);
    return who;
}

/* Some right drafts, and then some wrong ones, which must leave no trace. */
static inline void add_drafts(world *self, client *who) {
    scheduler_job *job = &who->job;
    const kv_sequence *sequence = &job->sequence;
    bool reaches_end = sequence->computed + job->rows == sequence->count;
    int32_t count = reaches_end ? random_below(&self->random, who->answer_left) : 0;
    int32_t right = random_below(&self->random, count + 1);
    for (who->drafts = 0; who->drafts < count; who->drafts++) {
        int32_t token = who->drafts < right
                            ? fake_token(fake_expected(sequence->tokens, sequence->count))
                            : FAKE_VOCABULARY;
        if (!scheduler_add_draft(&self->schedule, job, token))
            break;
    }
    who->right_drafts = MIN(right, who->drafts);
}

/* Checks each wanted row. */
static inline void take_rows(world *self, client *who, int32_t rows) {
    scheduler_job *job = &who->job;
    kv_sequence *sequence = &job->sequence;
    assert_true(sequence->computed <= job->wanted_from);
    kv_sequence_advance(sequence, rows);
    uint64_t state = 0;
    while (job->wanted_from < sequence->computed) {
        state = fake_attend(&self->cache, sequence->page_table, job->wanted_from++);
        assert_true(state == fake_expected(sequence->tokens, job->wanted_from));
    }
    if (sequence->computed < sequence->count)
        return;
    assert_true(kv_sequence_append(sequence, &(int32_t){fake_token(state)}, 1));
    job->is_answering = true;
    if (--who->answer_left == 0)
        leave(self, who);
}

static inline void take_step(world *self, client *who) {
    scheduler_drop_drafts(&who->job, who->drafts);
    take_rows(self, who, who->job.rows);
    for (int32_t i = 0; i < who->right_drafts; i++, self->accepted++)
        take_rows(self, who, 1);
    if (who->drafts)
        kv_sequence_rewind(&who->job.sequence, who->job.sequence.computed);
}

/* No slot is written twice, or written by one sequence and read by another. */
static inline void check_saves(const step *batch) {
    for (int32_t row = 0; row < batch->token_count; row++) {
        int32_t slot = batch->saves[row];
        for (int32_t other = 0; slot >= 0 && other < row; other++)
            assert_int_not_equal(batch->saves[other], slot);
        for (int32_t i = 0; slot >= 0 && i < batch->sequence_count; i++) {
            const step_sequence *rows = &batch->sequences[i];
            assert_true(rows->state != slot ||
                        (row >= rows->first_row && row < rows->first_row + rows->row_count));
        }
    }
}

static inline void check_plan(const scheduler *schedule) {
    int32_t rows = 0, outputs = 0;
    assert_in_range(schedule->batch_count, 1, schedule->limits.sequences);
    assert_true(schedule->counts[JOB_RUNNING] <= schedule->limits.sequences);
    for (int32_t i = 0; i < schedule->batch_count; i++) {
        const scheduler_job *job = schedule->batch[i];
        assert_int_equal(job->state, JOB_RUNNING);
        assert_in_range(job->rows, 1, job->sequence.count - job->sequence.computed);
        assert_int_equal(kv_sequence_missing(&job->sequence).pages, 0);
        rows += job->rows;
        outputs += MAX(0, job->sequence.computed + job->rows - job->wanted_from);
    }
    assert_int_equal(rows, schedule->prompt_rows + schedule->decode_rows + schedule->draft_rows);
    assert_true(rows <= schedule->limits.tokens && outputs <= schedule->limits.logits);
}

static inline bool run_step(world *self) {
    scheduler *schedule = &self->schedule;
    if (!scheduler_plan(schedule)) {
        assert_int_equal(schedule->counts[JOB_WAITING] + schedule->counts[JOB_RUNNING], 0);
        return false;
    }
    for (int32_t i = 0; self->drafting && i < schedule->batch_count; i++)
        add_drafts(self, (client *)schedule->batch[i]);
    check_plan(schedule);
    int32_t tokens[MAX_TOKENS], saves[MAX_TOKENS];
    step_sequence sequences[MAX_CLIENTS];
    step batch = {.tokens = tokens, .sequences = sequences, .saves = saves};
    scheduler_write_rows(schedule, &batch);
    if (schedule->limits.state_slots)
        check_saves(&batch);
    fake_run(&self->cache, &batch);
    self->rows += batch.token_count;
    if (self->row_seconds > 0)
        scheduler_record(schedule, schedule->prompt_rows, schedule->work,
                         self->row_seconds * (schedule->prompt_rows + schedule->decode_rows));
    for (int32_t i = 0; i < schedule->batch_count; i++)
        take_step(self, (client *)schedule->batch[i]);
    return true;
}

/* Returns the rows that it took. */
static inline int64_t run_to_the_end(world *self) {
    int64_t before = self->rows;
    for (int32_t steps = 0; run_step(self); steps++)
        assert_true(steps < 20000);
    return self->rows - before;
}

static inline int64_t rows_for(world *self, arrival what) {
    arrive(self, 0, what);
    return run_to_the_end(self);
}
