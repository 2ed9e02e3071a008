#include "engine/chunks.h"

#include "base/memory.h"
#include "engine/fairness.h"

typedef struct step_budget {
    int32_t tokens;
    int32_t outputs;
    double work; /* binds prompts alone */
} step_budget;

static bool is_decoding(const scheduler_job *job) {
    return job->is_answering && scheduler_tokens_left(job) <= SCHEDULER_MAX_DECODE_ROWS &&
           job->sequence.computed >= job->sequence.spans.end;
}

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
    int32_t rows = MIN(scheduler_tokens_left(job) - job->rows, budget.tokens);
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

/* Stops before an image whose features are not at hand. A chunk that would end inside a two-way
 * span stops before that too, unless it begins there: then it has all the span, with the help of
 * limits.span_tokens, although it keeps only the rows for which there are enough outputs. */
static void grant_chunk(scheduler *self, scheduler_job *job, int32_t rows, step_budget *budget) {
    const kv_sequence *sequence = &job->sequence;
    const kv_span *span = spans_from(&sequence->spans, sequence->computed);
    if (rows <= 0 || job->further_rows)
        return;
    int32_t start = next_position(job), end = start + rows, further = 0;
    if (span)
        end = MIN(end, spans_next_item(&sequence->spans, span));
    span = spans_two_way_at(&sequence->spans, end);
    if (span && span->first > sequence->computed) {
        end = span->first;
    } else if (span) {
        end = MIN(span->end, start + rows_without_output(job) + budget->outputs);
        further = span->end - end;
    }
    grant(self, job, end - start, budget);
    kv_sequence_cover_rows(&job->sequence, job->rows + further);
    job->further_rows = further;
    budget->tokens -= further;
    self->prompt_rows += further;
    self->work += work_of(self, job, further);
}

/* Decoding jobs have the rank 0. */
static bool goes_first(const scheduler_job *job, const scheduler_job *other) {
    if (job->rank && other->rank && job->share != other->share)
        return fairness_gets_rows_first(job->share, other->share);
    if (job->rank && other->rank && job->priority != other->priority)
        return job->priority < other->priority;
    return job->rank < other->rank;
}

/* Decoding jobs first, then prompts by share, priority and rank; equals stay in order. */
static void sort_batch(scheduler *self) {
    for (int32_t i = 0; i < self->batch_count; i++) {
        scheduler_job *job = self->batch[i];
        if (is_decoding(job))
            job->rank = 0;
        int32_t at = i;
        for (; at > 0 && goes_first(job, self->batch[at - 1]); at--)
            self->batch[at] = self->batch[at - 1];
        self->batch[at] = job;
    }
}

/* The oldest of the share that has been served least. */
static scheduler_job *find_oldest(const scheduler *self, int32_t first) {
    scheduler_job *oldest = self->batch[first];
    for (int32_t i = first + 1; i < self->batch_count; i++) {
        scheduler_job *job = self->batch[i];
        if (job->share == oldest->share ? job->ticket < oldest->ticket
                                        : job->share->served < oldest->share->served)
            oldest = job;
    }
    return oldest;
}

/* Prompts go in the batch's order, but a quarter of the budget is kept for the oldest. */
static void grant_prompts(scheduler *self, int32_t first, step_budget *budget) {
    scheduler_job *oldest = find_oldest(self, first);
    if (oldest != self->batch[first]) {
        step_budget part = {DIV_UP(budget->tokens, 4), DIV_UP(budget->outputs, 4),
                            budget->work / 4};
        grant_chunk(self, oldest, rows_in_time(self, oldest, part, SCHEDULER_MIN_CHUNK), budget);
    }
    for (int32_t i = first; i < self->batch_count; i++) {
        scheduler_job *job = self->batch[i];
        int32_t least = i == first ? SCHEDULER_MIN_CHUNK : 0;
        grant_chunk(self, job, rows_in_time(self, job, *budget, least), budget);
        job->share->is_passed_over = true;
    }
    for (int32_t i = first; i < self->batch_count; i++)
        self->batch[i]->share->is_passed_over &= self->batch[i]->rows == 0;
}

/* The oldest always goes, however long it is. Then those that fit, in the batch's order. */
static void grant_whole_prompts(scheduler *self, step_budget *budget) {
    scheduler_job *oldest = find_oldest(self, 0);
    grant(self, oldest, scheduler_tokens_left(oldest), budget);
    for (int32_t i = 0; i < self->batch_count; i++) {
        scheduler_job *job = self->batch[i];
        int32_t rows = scheduler_tokens_left(job);
        if (job != oldest && rows <= budget->tokens && work_of(self, job, rows) <= budget->work)
            grant(self, job, rows, budget);
    }
}

void chunks_grant(scheduler *self) {
    step_budget budget = {self->limits.tokens - self->limits.span_tokens, self->limits.logits};
    sort_batch(self);
    int32_t decoders = 0;
    while (decoders < self->batch_count && is_decoding(self->batch[decoders]))
        grant(self, self->batch[decoders++], 1, &budget);
    for (int32_t i = 0; i < decoders; i++)
        grant(self, self->batch[i], rows_within(self->batch[i], budget), &budget);

    bool shared = decoders > 0 || self->short_steps > 0 ||
                  self->batch[0]->share->counts[JOB_RUNNING] < self->batch_count;
    self->short_steps -= self->short_steps > 0;
    double seconds = shared ? SCHEDULER_SHARED_SECONDS : SCHEDULER_ALONE_SECONDS;
    /* However slow the answers are, prompts may take as long again. */
    budget.work = MAX(seconds / self->pace.seconds_per_work, self->work);
    if (self->limits.reads_whole)
        grant_whole_prompts(self, &budget);
    else if (decoders < self->batch_count)
        grant_prompts(self, decoders, &budget);
    self->spare_rows = MAX(0, MIN(budget.tokens, budget.outputs));
}
