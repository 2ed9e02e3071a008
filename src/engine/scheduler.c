/* No job starves. Pages are taken from the youngest running job, so the oldest always goes on; the
 * oldest prompt has a share of every step; and the oldest waiting job is passed only a few times,
 * after which the running ones drain until it fits. */
#include "engine/scheduler.h"

#include "base/memory.h"

#include <assert.h>

bool scheduler_init(scheduler *self, const step_limits *limits, scheduler_pace pace) {
    assert(limits->tokens >= limits->sequences && limits->logits >= limits->sequences);
    *self = (scheduler){.limits = *limits, .pace = pace};
    for (int state = 0; state < JOB_STATE_COUNT; state++)
        TAILQ_INIT(&self->jobs[state]);
    TAILQ_INIT(&self->holders);
    self->batch = mem_array((size_t)limits->sequences, sizeof(scheduler_job *));
    return pools_init(&self->pools, limits) && self->batch;
}

void scheduler_free(scheduler *self) {
    pools_free(&self->pools);
    free(self->batch);
}

/* ---- The lists ------------------------------------------------------------------------------- */

/* A job is most often the newest in its list; one that was evicted is among the oldest. */
static void enlist(scheduler *self, scheduler_job *job, job_state state) {
    struct scheduler_jobs *list = &self->jobs[state];
    job->state = state;
    self->counts[state]++;
    if (TAILQ_EMPTY(list) || TAILQ_LAST(list, scheduler_jobs)->ticket < job->ticket) {
        TAILQ_INSERT_TAIL(list, job, link);
        return;
    }
    scheduler_job *later = TAILQ_FIRST(list);
    while (later->ticket < job->ticket)
        later = TAILQ_NEXT(later, link);
    TAILQ_INSERT_BEFORE(later, job, link);
}

static void delist(scheduler *self, scheduler_job *job) {
    TAILQ_REMOVE(&self->jobs[job->state], job, link);
    self->counts[job->state]--;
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
    delist(self, job);
    enlist(self, job, state);
    set_holding(self, job, state != JOB_RUNNING && job->sequence.page_count > 0);
}

void scheduler_add(scheduler *self, scheduler_job *job, kv_scope scope) {
    job->sequence = kv_sequence_start(&self->pools, scope);
    job->ticket = self->tickets++;
    enlist(self, job, JOB_PAUSED);
}

void scheduler_remove(scheduler *self, scheduler_job *job) {
    delist(self, job);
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
    change_state(self, job, JOB_WAITING);
}

void scheduler_end(scheduler *self, scheduler_job *job) {
    job->ticket = self->tickets++;
    job->has_work_to_lose = false;
    change_state(self, job, JOB_ENDING);
}

static int32_t tokens_left(const scheduler_job *job) {
    return job->sequence.count - job->sequence.computed;
}

static bool is_decoding(const scheduler_job *job) {
    return job->is_answering && tokens_left(job) <= SCHEDULER_MAX_DECODE_ROWS;
}

/* ---- Who runs: each running job holds pages for all its tokens ------------------------------- */

static void evict(scheduler *self, scheduler_job *job) {
    kv_sequence_rewind(&job->sequence, 0);
    self->preemptions += job->has_work_to_lose;
    job->has_work_to_lose = false;
    set_holding(self, job, false);
    if (job->state == JOB_RUNNING)
        change_state(self, job, JOB_WAITING);
}

/* Evicts jobs that are not running, other than `needy`, until enough is available. */
static bool reclaim(scheduler *self, const scheduler_job *needy, kv_amount needed) {
    scheduler_job *job = TAILQ_FIRST(&self->holders);
    for (scheduler_job *next; job && !pools_have(&self->pools, needed); job = next) {
        next = TAILQ_NEXT(job, holder_link);
        if (job != needy)
            evict(self, job);
    }
    return pools_have(&self->pools, needed);
}

static void enter_batch(scheduler *self, scheduler_job *job) {
    assert(tokens_left(job) > 0);
    kv_sequence_take_missing(&job->sequence);
    job->rows = 0;
    job->rank = tokens_left(job);
    self->batch[self->batch_count++] = job;
}

static void keep_running(scheduler *self) {
    struct scheduler_jobs *running = &self->jobs[JOB_RUNNING];
    scheduler_job *job;
    TAILQ_FOREACH(job, running, link) {
        while (!reclaim(self, job, kv_sequence_missing(&job->sequence))) {
            evict(self, TAILQ_LAST(running, scheduler_jobs));
            if (job->state != JOB_RUNNING) /* it was the last */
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
        if (kv_sequence_follow(&job->sequence, &leader->sequence, job->wanted_from)) {
            leader->rank = MIN(leader->rank, tokens_left(job));
            return true;
        }
    }
    return false;
}

static void start(scheduler *self, scheduler_job *job) {
    if (!job->has_started)
        job->cached_tokens = job->sequence.computed;
    job->has_started = job->has_work_to_lose = true;
    job->overtaken = 0;
    change_state(self, job, JOB_RUNNING);
    enter_batch(self, job);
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
    return needed;
}

static void admit_waiting(scheduler *self) {
    scheduler_job *blocked = NULL; /* the first that did not fit */
    int32_t refusals = 0;
    for (scheduler_job *job = TAILQ_FIRST(&self->jobs[JOB_WAITING]), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (self->batch_count == self->limits.sequences ||
            (blocked && blocked->overtaken + refusals > SCHEDULER_MAX_OVERTAKES))
            break;
        if (reuse_or_follow(self, job))
            continue;
        kv_amount needed = needed_to_start(self, job);
        if (blocked ? pools_have(&self->pools, needed) : reclaim(self, job, needed)) {
            start(self, job);
            if (blocked)
                blocked->overtaken++;
        } else {
            blocked = blocked ? blocked : job;
            refusals++;
        }
    }
}

/* ---- How many rows each gets ----------------------------------------------------------------- */

typedef struct step_budget {
    int32_t tokens;
    int32_t outputs;
    double work; /* binds prompts alone */
} step_budget;

static int32_t next_position(const scheduler_job *job) {
    return job->sequence.computed + job->rows;
}

static double work_of(const scheduler *self, const scheduler_job *job, int32_t rows) {
    return rows * (1 + (next_position(job) + rows / 2.0) / self->pace.doubling_depth);
}

static int32_t rows_without_output(const scheduler_job *job) {
    return MAX(0, job->wanted_from - next_position(job));
}

/* The most further rows that the budget's tokens and outputs allow, and the SWA pages. */
static int32_t rows_within(const scheduler_job *job, step_budget budget) {
    int32_t rows = MIN(tokens_left(job) - job->rows, budget.tokens);
    rows = MIN(rows, kv_sequence_most_rows(&job->sequence) - job->rows);
    return MIN(rows, rows_without_output(job) + budget.outputs);
}

/* The same within the budget's work too, though not below `least` on that account. */
static int32_t rows_in_time(const scheduler *self, const scheduler_job *job, step_budget budget,
                            int32_t least) {
    int32_t rows = rows_within(job, budget);
    while (rows > least && work_of(self, job, rows) > budget.work)
        rows = (rows - 1) / SCHEDULER_MIN_CHUNK * SCHEDULER_MIN_CHUNK;
    return rows;
}

static void grant(scheduler *self, scheduler_job *job, int32_t rows, step_budget *budget) {
    double work = work_of(self, job, rows);
    budget->tokens -= rows;
    budget->outputs -= MAX(0, rows - rows_without_output(job));
    budget->work -= work;
    self->work += work;
    *(is_decoding(job) ? &self->decode_rows : &self->prompt_rows) += rows;
    job->rows += rows;
    kv_sequence_cover_rows(&job->sequence, job->rows);
}

/* Sorts the batch: decoding jobs first, then prompts by rank; equals stay in order. */
static void sort_batch(scheduler *self) {
    for (int32_t i = 0; i < self->batch_count; i++) {
        scheduler_job *job = self->batch[i];
        if (is_decoding(job))
            job->rank = 0;
        int32_t at = i;
        for (; at > 0 && self->batch[at - 1]->rank > job->rank; at--)
            self->batch[at] = self->batch[at - 1];
        self->batch[at] = job;
    }
}

/* Short prompts go first, but a quarter of the budget is kept for the oldest. */
static void grant_prompts(scheduler *self, int32_t first, step_budget *budget) {
    scheduler_job *oldest = TAILQ_FIRST(&self->jobs[JOB_RUNNING]);
    while (is_decoding(oldest))
        oldest = TAILQ_NEXT(oldest, link);
    if (oldest != self->batch[first]) {
        step_budget part = {DIV_UP(budget->tokens, 4), DIV_UP(budget->outputs, 4),
                            budget->work / 4};
        grant(self, oldest, rows_in_time(self, oldest, part, SCHEDULER_MIN_CHUNK), budget);
    }
    for (int32_t i = first; i < self->batch_count; i++) {
        int32_t least = i == first ? SCHEDULER_MIN_CHUNK : 0;
        grant(self, self->batch[i], rows_in_time(self, self->batch[i], *budget, least), budget);
    }
}

static void grant_rows(scheduler *self) {
    step_budget budget = {self->limits.tokens, self->limits.logits};
    sort_batch(self);
    int32_t decoders = 0;
    while (decoders < self->batch_count && is_decoding(self->batch[decoders]))
        grant(self, self->batch[decoders++], 1, &budget);
    for (int32_t i = 0; i < decoders; i++)
        grant(self, self->batch[i], rows_within(self->batch[i], budget), &budget);

    bool shared = decoders > 0 || self->short_steps > 0;
    self->short_steps -= self->short_steps > 0;
    double seconds = shared ? SCHEDULER_SHARED_SECONDS : SCHEDULER_ALONE_SECONDS;
    /* However slow the answers are, prompts may take as long again. */
    budget.work = MAX(seconds / self->pace.seconds_per_work, self->work);
    if (decoders < self->batch_count)
        grant_prompts(self, decoders, &budget);
    self->spare_rows = MIN(budget.tokens, budget.outputs);
}

bool scheduler_plan(scheduler *self) {
    self->batch_count = self->prompt_rows = self->decode_rows = self->draft_rows = 0;
    self->work = 0;
    keep_running(self);
    admit_waiting(self);
    if (self->batch_count == 0)
        return false;
    grant_rows(self);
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
    assert(next_position(job) == sequence->count && sequence->count < self->limits.context);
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
    batch->sequence_count = self->batch_count;
    for (int32_t i = 0; i < self->batch_count; i++) {
        const scheduler_job *job = self->batch[i];
        const kv_sequence *sequence = &job->sequence;
        batch->sequences[i] =
            kv_sequence_describe(sequence, batch->token_count, job->rows, batch->saves);
        for (int32_t row = 0; row < job->rows; row++)
            batch->tokens[batch->token_count++] = sequence->tokens[sequence->computed + row];
    }
}

void scheduler_record(scheduler *self, int32_t prompt_rows, double work, double seconds) {
    /* Fewer rows wait on memory, and say little about the speed of a prompt. */
    if (prompt_rows >= SCHEDULER_MIN_CHUNK)
        self->pace.seconds_per_work = (self->pace.seconds_per_work + seconds / work) / 2;
}
