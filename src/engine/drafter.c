#include "engine/drafter.h"

#include "base/memory.h"

#include <math.h>

static const double PRIOR = 0.75;
static const struct {
    float least_probability; /* that the draft model gives its token */
    double prior;
} classes[DRAFTER_CLASSES] = {{0, 0.4}, {0.3f, 0.65}, {0.7f, 0.85}, {0.9f, 0.95}};

static int32_t class_of(float logprob) {
    int32_t at = DRAFTER_CLASSES - 1;
    while (classes[at].least_probability > expf(logprob))
        at--;
    return at;
}

double drafter_chance(const drafter_job *job) {
    return forecast_chance(job->odds, PRIOR);
}

double drafter_token_chance(const drafter_job *job) {
    return forecast_chance(job->class_odds[job->draft_class], classes[job->draft_class].prior);
}

void drafter_score(drafter_job *job, int32_t draft_class, bool hit) {
    forecast_score(&job->odds, hit);
    forecast_score(&job->class_odds[draft_class], hit);
}

/* Copies the tokens that the job lacks, and leaves at least the last to be computed. It cannot see
 * images, and reads some token in place of each of their rows. */
static bool catch_up(const drafter *self, drafter_job *job, const kv_sequence *text) {
    kv_sequence *sequence = &job->job.sequence;
    drafter_rewind(job, text->count - 1);
    int32_t start = sequence->count;
    if (job->is_unfit || !kv_sequence_catch_up(sequence, text))
        return false;
    for (int32_t i = start; i < text->count; i++)
        if (text->tokens[i] >= self->options.vocab_size) {
            job->is_unfit |= i >= text->spans.end;
            sequence->tokens[i] = 0;
        }
    return !job->is_unfit;
}

int32_t drafter_backlog(const drafter *self, const drafter_job *job, const kv_sequence *text) {
    if (job->is_unfit || text->count > self->options.limits.context)
        return 0;
    return MAX(1, text->count - job->job.sequence.computed);
}

void drafter_rewind(drafter_job *job, int32_t count) {
    if (job->job.sequence.count > count)
        kv_sequence_truncate(&job->job.sequence, count);
}

void drafter_ask(drafter *self, drafter_job *job, const kv_sequence *text,
                 const step_output *question) {
    const ingle_sampling *sampling = question->sampling;
    for (size_t i = 0; i < sampling->logit_bias_count; i++)
        job->is_unfit |= sampling->logit_bias[i].token >= self->options.vocab_size;
    job->draft_token = -1;
    if (!catch_up(self, job, text))
        return;
    job->question = (step_output){.sampling = sampling,
                                  .history = job->job.sequence.tokens,
                                  .history_count = text->count,
                                  .answer_start = question->answer_start,
                                  .draw = question->draw,
                                  .wants_logprob = true};
    job->job.wanted_from = text->count - 1;
    job->job.is_answering = true;
    scheduler_resume(&self->schedule, &job->job);
}

static bool reaches_the_end(const scheduler_job *job) {
    return job->sequence.computed + job->rows == job->sequence.count;
}

bool drafter_plan(drafter *self, step *batch) {
    scheduler *schedule = &self->schedule;
    schedule->short_steps = 1; /* answers wait for every step */
    if (!scheduler_plan(schedule))
        return false;
    scheduler_write_rows(schedule, batch);
    for (int32_t i = 0; i < schedule->batch_count; i++) {
        if (!reaches_the_end(schedule->batch[i]))
            continue;
        step_output *output = &batch->outputs[batch->output_count++];
        *output = ((drafter_job *)schedule->batch[i])->question;
        output->row = batch->sequences[i].first_row + batch->sequences[i].row_count - 1;
    }
    batch->logits_count = batch->output_count;
    return true;
}

void drafter_collect(drafter *self, const step *batch, double seconds) {
    scheduler *schedule = &self->schedule;
    scheduler_record(schedule, schedule->prompt_rows, schedule->work, seconds);
    const step_output *output = batch->outputs;
    for (int32_t i = 0; i < schedule->batch_count; i++) {
        drafter_job *job = (drafter_job *)schedule->batch[i];
        if (reaches_the_end(&job->job)) {
            job->draft_class = class_of(output->logprob);
            job->draft_token = output++->token;
            job->is_unfit = job->draft_token < 0;
        }
        kv_sequence_advance(&job->job.sequence, job->job.rows);
    }
    for (int state = JOB_WAITING; state <= JOB_RUNNING; state++)
        for (scheduler_job *job; (job = scheduler_next(schedule, (job_state)state, NULL));)
            scheduler_pause(schedule, job);
}
