/* No job starves. A share that is kept waiting falls behind until the others must make way for it.
 * Within a share, pages are taken from the last running job, so the first always goes on; the
 * oldest prompt has a part of the rows; the oldest job is passed only so often by more urgent ones;
 * and one that does not fit only a few times, after which the running ones drain until it does. */
#include "engine/scheduler.h"

#include "base/memory.h"
#include "engine/chunks.h"
#include "engine/fairness.h"

#include <assert.h>

bool scheduler_init(scheduler *self, const step_limits *limits, scheduler_pace pace) {
    assert(limits->tokens - limits->span_tokens >= limits->sequences &&
           limits->logits >= limits->sequences);
    *self = (scheduler){.limits = *limits, .pace = pace};
    TAILQ_INIT(&self->shares);
    TAILQ_INIT(&self->holders);
    self->batch = mem_array((size_t)limits->sequences, sizeof(scheduler_job *));
    return pools_init(&self->pools, limits) && self->batch;
}

void scheduler_free(scheduler *self) {
    fairness_tidy(self);
    pools_free(&self->pools);
    free(self->batch);
}

/* ---- The lists ------------------------------------------------------------------------------- */

static bool is_before(const scheduler_job *job, const scheduler_job *other) {
    return job->priority != other->priority ? job->priority < other->priority
                                            : job->ticket < other->ticket;
}

bool scheduler_precedes(const scheduler_job *job, const scheduler_job *other) {
    return job->share == other->share ? is_before(job, other)
                                      : fairness_gets_place_first(job->share, other->share);
}

/* A job is most often the last in its list; one that was evicted is among the first. */
static void enlist(scheduler *self, scheduler_job *job, job_state state) {
    struct scheduler_jobs *list = &job->share->jobs[state];
    job->state = state;
    self->counts[state]++;
    job->share->counts[state]++;
    if (TAILQ_EMPTY(list) || is_before(TAILQ_LAST(list, scheduler_jobs), job)) {
        TAILQ_INSERT_TAIL(list, job, link);
        return;
    }
    scheduler_job *later = TAILQ_FIRST(list);
    while (is_before(later, job))
        later = TAILQ_NEXT(later, link);
    TAILQ_INSERT_BEFORE(later, job, link);
}

static void delist(scheduler *self, scheduler_job *job) {
    TAILQ_REMOVE(&job->share->jobs[job->state], job, link);
    self->counts[job->state]--;
    job->share->counts[job->state]--;
}

scheduler_job *scheduler_next(const scheduler *self, job_state state, const scheduler_job *job) {
    scheduler_job *next = job ? TAILQ_NEXT(job, link) : NULL;
    scheduler_share *share = job ? TAILQ_NEXT(job->share, link) : TAILQ_FIRST(&self->shares);
    for (; !next && share; share = TAILQ_NEXT(share, link))
        next = TAILQ_FIRST(&share->jobs[state]);
    return next;
}

static void set_holding(scheduler *self, scheduler_job *job, bool is_holding) {
    if (is_holding && !job->is_holding && job->state == JOB_ENDING) /* it has nothing to lose */
        TAILQ_INSERT_HEAD(&self->holders, job, holder_link);
    else if (is_holding && !job->is_holding)
        TAILQ_INSERT_TAIL(&self->holders, job, holder_link);
    else if (!is_holding && job->is_holding)
        TAILQ_REMOVE(&self->holders, job, holder_link);
    job->is_holding = is_holding;
}

static void change_state(scheduler *self, scheduler_job *job, job_state state) {
    self->loading = self->loading == job ? NULL : self->loading;
    delist(self, job);
    enlist(self, job, state);
    set_holding(self, job, state != JOB_RUNNING && job->sequence.page_count > 0);
}

bool scheduler_add(scheduler *self, scheduler_job *job, kv_scope scope, scheduler_claim claim) {
    if (!(job->share = fairness_join(self, claim.share)))
        return false;
    job->sequence = kv_sequence_start(&self->pools, scope);
    job->priority = claim.priority;
    job->ticket = self->tickets++;
    enlist(self, job, JOB_PAUSED);
    return true;
}

void scheduler_remove(scheduler *self, scheduler_job *job) {
    delist(self, job);
    job->share->job_count--;
    self->loading = self->loading == job ? NULL : self->loading;
    set_holding(self, job, false);
    kv_sequence_free(&job->sequence);
}

void scheduler_pause(scheduler *self, scheduler_job *job) {
    job->ticket = self->tickets++;
    change_state(self, job, JOB_PAUSED);
    if (job->is_answering)
        self->short_steps = 2;
}

void scheduler_resume(scheduler *self, scheduler_job *job) {
    assert(job->state == JOB_PAUSED);
    job->ticket = self->tickets++;
    job->charged = MIN(job->charged, job->sequence.count - 1);
    change_state(self, job, JOB_WAITING);
}

void scheduler_end(scheduler *self, scheduler_job *job) {
    job->ticket = self->tickets++;
    job->has_work_to_lose = false;
    change_state(self, job, JOB_ENDING);
}

void scheduler_block(scheduler *self, scheduler_job *job, int32_t awaited) {
    self->has_blocked = true;
    job->awaited_item = awaited;
    change_state(self, job, JOB_BLOCKED);
}

void scheduler_unblock(scheduler *self, scheduler_job *job) {
    assert(job->state == JOB_BLOCKED);
    change_state(self, job, JOB_WAITING);
}

/* ---- Who runs: each running job holds pages for all its tokens ------------------------------- */

/* Sends a running job back to its place in line, with its pages. */
static void displace(scheduler *self, scheduler_job *job) {
    int32_t kept = 0;
    for (int32_t i = 0; i < self->batch_count; i++)
        if (self->batch[i] != job)
            self->batch[kept++] = self->batch[i];
    self->batch_count = kept;
    change_state(self, job, JOB_WAITING);
}

static void evict(scheduler *self, scheduler_job *job) {
    kv_sequence_rewind(&job->sequence, 0);
    self->preemptions += job->has_work_to_lose;
    job->has_work_to_lose = false;
    set_holding(self, job, false);
    if (job->state == JOB_RUNNING)
        displace(self, job);
}

/* Evicts jobs that are not running, other than `needy`, until enough is available. If `is_polite`,
 * it spares those with a better claim that wait between two images or for the disk, or two such
 * jobs could evict each other for ever. */
static bool reclaim(scheduler *self, const scheduler_job *needy, kv_amount needed, bool is_polite) {
    scheduler_job *job = TAILQ_FIRST(&self->holders);
    for (scheduler_job *next; job && !pools_have(&self->pools, needed); job = next) {
        next = TAILQ_NEXT(job, holder_link);
        if (job != needy &&
            !(is_polite && job->state == JOB_BLOCKED &&
              (job->has_work_to_lose || job == self->loading) && scheduler_precedes(job, needy)))
            evict(self, job);
    }
    return pools_have(&self->pools, needed);
}

static void enter_batch(scheduler *self, scheduler_job *job) {
    assert(scheduler_tokens_left(job) > 0);
    kv_sequence_take_missing(&job->sequence);
    job->rows = job->further_rows = 0;
    job->rank = scheduler_tokens_left(job);
    self->batch[self->batch_count++] = job;
}

static void keep_running(scheduler *self, scheduler_share *share) {
    scheduler_job *job;
    TAILQ_FOREACH(job, &share->jobs[JOB_RUNNING], link) {
        while (!reclaim(self, job, kv_sequence_missing(&job->sequence), false)) {
            evict(self, fairness_last_running(self));
            if (job->state != JOB_RUNNING) /* it was the share's last */
                return;
        }
        enter_batch(self, job);
    }
}

/* Takes what the KV cache has of the job's tokens. Returns true if a running job is about to
 * compute more of them, in which case that job is hurried along and this one should wait for it. */
static bool reuse_or_follow(scheduler *self, scheduler_job *job) {
    kv_sequence_reuse(&job->sequence, job->wanted_from);
    set_holding(self, job, job->sequence.page_count > 0);
    for (int32_t i = 0; i < self->batch_count; i++) {
        scheduler_job *leader = self->batch[i];
        if (leader->priority <= job->priority &&
            kv_sequence_follow(&job->sequence, &leader->sequence, job->wanted_from)) {
            leader->rank = MIN(leader->rank, scheduler_tokens_left(job));
            return true;
        }
    }
    return false;
}

/* Now and then, the oldest of the jobs that a more urgent one passes becomes the most urgent. */
static void count_pass(scheduler *self, const scheduler_job *job) {
    scheduler_share *share = job->share;
    scheduler_job *oldest = NULL;
    bool is_due = share->passes >= SCHEDULER_MAX_PASSES;
    for (int state = JOB_BLOCKED; state <= JOB_WAITING; state++)
        for (scheduler_job *other = TAILQ_LAST(&share->jobs[state], scheduler_jobs);
             other && other->priority > job->priority && (is_due || !oldest);
             other = TAILQ_PREV(other, scheduler_jobs, link))
            oldest = !oldest || other->ticket < oldest->ticket ? other : oldest;
    share->passes = oldest && !is_due ? share->passes + 1 : 0;
    if (!oldest || !is_due)
        return;
    delist(self, oldest);
    oldest->priority = INT32_MIN;
    enlist(self, oldest, oldest->state);
    share->candidate = NULL; /* its line has changed */
}

static void start(scheduler *self, scheduler_job *job) {
    if (!job->has_started)
        job->cached_tokens = job->sequence.computed;
    job->has_started = job->has_work_to_lose = true;
    job->has_loaded = false;
    job->overtaken = 0;
    job->rows_at_start = scheduler_tokens_left(job);
    job->charged = MAX(job->charged, job->sequence.computed);
    change_state(self, job, JOB_RUNNING);
    enter_batch(self, job);
    count_pass(self, job);
}

/* Leaves a page for each running job to grow into, or this one would soon be evicted; and SWA
 * pages for a long prompt's chunks, or they would be short. */
static kv_amount needed_to_start(const scheduler *self, const scheduler_job *job) {
    kv_amount needed = kv_sequence_missing(&job->sequence);
    if (needed.pages)
        needed.pages += self->batch_count;
    if (needed.swa_pages)
        needed.swa_pages +=
            self->batch_count + kv_sequence_chunk_pages(&job->sequence, self->limits.tokens);
    kv_amount kept = self->loading ? self->reserved : (kv_amount){0};
    return (kv_amount){needed.pages + kept.pages, needed.swa_pages + kept.swa_pages,
                       needed.states + kept.states};
}

static bool is_full(const scheduler *self) {
    return self->batch_count == self->limits.sequences;
}

/* Takes a place and pages from those that are not running, and then from other shares. */
static bool make_room(scheduler *self, const scheduler_job *job) {
    for (bool is_first = true;
         !reclaim(self, job, needed_to_start(self, job), is_first) || is_full(self);
         is_first = false) {
        if (!fairness_choose_yielding(self, job, needed_to_start(self, job)))
            return false;
        scheduler_share *share;
        TAILQ_FOREACH(share, &self->shares, link) {
            for (; share->yielding > 0; share->yielding--) {
                displace(self, TAILQ_LAST(&share->jobs[JOB_RUNNING], scheduler_jobs));
                share->candidate = NULL;
            }
        }
    }
    return true;
}

/* Beside others it costs the job a step or two, which a few tokens of text do not repay. */
static bool is_worth_loading(const scheduler *self, const scheduler_job *job) {
    bool is_alone = self->batch_count == 0 && !self->loading;
    int32_t least = is_alone || scheduler_next_item(job) ? 1 : SCHEDULER_MIN_LOAD;
    return job->stored - job->sequence.computed >= least && !job->has_loaded;
}

static void start_loading(scheduler *self, scheduler_job *job) {
    scheduler_block(self, job, 0);
    self->reserved = kv_sequence_missing(&job->sequence);
    self->loading = job;
    job->has_loaded = true;
}

/* Returns false if no later job of its share can start either. */
static bool admit(scheduler *self, scheduler_job *job) {
    scheduler_share *share = job->share;
    scheduler_job *unfit = share->unfit;
    if (unfit && (is_full(self) || unfit->overtaken + share->refusals > SCHEDULER_MAX_OVERTAKES))
        return false;
    if (reuse_or_follow(self, job))
        return true;
    bool loads = is_worth_loading(self, job);
    if (loads && self->loading)
        return true;
    int32_t next = loads ? 0 : scheduler_next_item(job);
    if (next && next != job->image) {
        scheduler_block(self, job, next);
    } else if (unfit ? pools_have(&self->pools, needed_to_start(self, job))
                     : make_room(self, job)) {
        (loads ? start_loading : start)(self, job);
        if (unfit)
            unfit->overtaken++;
    } else {
        share->unfit = unfit ? unfit : job;
        share->refusals++;
    }
    return true;
}

static void admit_waiting(scheduler *self) {
    scheduler_share *share;
    TAILQ_FOREACH(share, &self->shares, link) {
        share->candidate = TAILQ_FIRST(&share->jobs[JOB_WAITING]);
        share->unfit = NULL;
        share->refusals = 0;
    }
    for (scheduler_job *job; (job = fairness_next_candidate(self));)
        if (!admit(self, job))
            job->share->candidate = NULL;
}

/* ---- The step -------------------------------------------------------------------------------- */

bool scheduler_plan(scheduler *self) {
    self->batch_count = self->prompt_rows = self->decode_rows = self->draft_rows = 0;
    self->work = 0;
    fairness_tidy(self);
    scheduler_share *share;
    TAILQ_FOREACH(share, &self->shares, link) {
        keep_running(self, share);
    }
    admit_waiting(self);
    if (self->batch_count == 0)
        return false;
    chunks_grant(self);
    fairness_charge(self);
    int32_t kept = 0;
    for (int32_t i = 0; i < self->batch_count; i++)
        if (self->batch[i]->rows > 0)
            self->batch[kept++] = self->batch[i];
    self->batch_count = kept;
    for (int32_t i = 0; i < kept; i++)
        kv_sequence_plan_saves(&self->batch[i]->sequence, self->batch[i]->rows);
    return true;
}

bool scheduler_add_draft(scheduler *self, scheduler_job *job, int32_t token) {
    kv_sequence *sequence = &job->sequence;
    assert(sequence->computed + job->rows == sequence->count &&
           sequence->count < self->limits.context);
    if (self->spare_rows == 0 || !kv_sequence_add_draft(sequence, token))
        return false;
    job->rows++;
    self->draft_rows++;
    self->spare_rows--;
    return true;
}

void scheduler_drop_drafts(scheduler_job *job, int32_t count) {
    job->sequence.count -= count;
    job->rows -= count;
}

void scheduler_write_rows(const scheduler *self, step *batch) {
    batch->token_count = batch->output_count = 0;
    batch->rows = NULL;
    batch->sequence_count = self->batch_count;
    for (int32_t i = 0; i < self->batch_count; i++) {
        const scheduler_job *job = self->batch[i];
        const kv_sequence *sequence = &job->sequence;
        int32_t rows = job->rows + job->further_rows;
        batch->sequences[i] =
            kv_sequence_describe(sequence, batch->token_count, rows, batch->saves);
        for (int32_t row = 0; row < rows; row++)
            batch->tokens[batch->token_count++] = sequence->tokens[sequence->computed + row];
    }
}

void scheduler_record(scheduler *self, int32_t prompt_rows, double work, double seconds) {
    /* Fewer rows wait on memory, and say little about the speed of a prompt. */
    if (prompt_rows >= SCHEDULER_MIN_CHUNK)
        self->pace.seconds_per_work = (self->pace.seconds_per_work + seconds / work) / 2;
}
