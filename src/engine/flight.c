#include "engine/flight.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/system.h"
#include "engine/engine.h"

enum { MOST_MASKERS = 12 };

// NOLINTBEGIN(*-macro-parentheses)
#define EACH_PART(part, self) \
    for (flight_part *part = (self)->parts; part < (self)->parts + (self)->report.sequences; part++)
// NOLINTEND(*-macro-parentheses)

static bool has_positions(const engine *core) {
    return core->options.positions && core->options.positions->rows;
}

bool flight_init(flight *self, engine *core) {
    const step_limits *limits = &core->options.limits;
    step *batch = &self->batch;
    self->core = core;
    self->parts = mem_array((size_t)limits->sequences, sizeof *self->parts);
    batch->tokens = mem_array((size_t)limits->tokens, sizeof *batch->tokens);
    batch->saves = mem_array((size_t)limits->tokens, sizeof *batch->saves);
    batch->sequences = mem_array((size_t)limits->sequences, sizeof *batch->sequences);
    batch->outputs = mem_array((size_t)limits->logits, sizeof *batch->outputs);
    if ((core->options.images.encode || has_positions(core)) &&
        !(self->rows = mem_array((size_t)limits->tokens, sizeof *self->rows)))
        return false;
    return self->parts && batch->tokens && batch->saves && batch->sequences && batch->outputs;
}

void flight_free(flight *self) {
    free(self->parts);
    free(self->rows);
    free(self->batch.tokens);
    free(self->batch.saves);
    free(self->batch.sequences);
    free(self->batch.outputs);
}

static double read_clock(const engine *core) {
    return core->options.clock ? core->options.clock() : system_seconds();
}

bool flight_run_draft(engine *core, step_runner runner, step *batch, double *seconds) {
    ingle_error error = {0};
    batch->op_seconds = NULL; /* a profile is of the model's ops */
    pthread_mutex_unlock(&core->lock);
    encoder_take_turn(&core->encoding);
    double start = read_clock(core);
    bool ok = step_run(runner, batch, &error);
    *seconds = read_clock(core) - start;
    encoder_end_turn(&core->encoding);
    pthread_mutex_lock(&core->lock);
    return ok || engine_fail(core, &error);
}

/* ---- Starting -------------------------------------------------------------------------------- */

static void add_outputs(flight *self, flight_part *part) {
    const engine *core = self->core;
    engine_task *task = part->task;
    step *batch = &self->batch;
    const step_sequence *rows = &batch->sequences[part - self->parts];
    int32_t end = rows->position + task->job.rows;
    part->drafts = task->drafts.count;
    part->end = end - part->drafts;
    part->first_output = batch->output_count;
    for (int32_t position = MAX(rows->position, task->job.wanted_from); position < end;
         position++) {
        step_output *output = &batch->outputs[batch->output_count];
        *output = (step_output){.row = rows->first_row + position - rows->position,
                                .history_count = position + 1};
        if (task->wants_hidden)
            output->hidden =
                core->hidden + (ptrdiff_t)batch->output_count * core->options.hidden_size;
        batch->output_count += task->type->ask(task, position, output);
    }
    part->output_count = batch->output_count - part->first_output;
}

static void add_images(flight *self) {
    const step_sequence *sequences = self->batch.sequences;
    int32_t width = encoder_feature_width(&self->core->options.images);
    bool is_plain = true;
    EACH_PART(part, self) {
        is_plain &=
            task_media_is_plain(&part->task->images, sequences[part - self->parts].position);
    }
    if (is_plain)
        return;
    EACH_PART(part, self) {
        const engine_task *task = part->task;
        const step_sequence *rows = &sequences[part - self->parts];
        for (int32_t i = 0; i < rows->row_count; i++)
            self->rows[rows->first_row + i] =
                task_media_row(&task->images, rows->position + i,
                               task->features ? task->features->rows : NULL, width);
    }
    self->batch.rows = self->rows;
}

static void add_positions(flight *self) {
    const text_positions *table = self->core->options.positions;
    EACH_PART(part, self) {
        const step_sequence *rows = &self->batch.sequences[part - self->parts];
        int32_t second_text = table->types > 1 ? part->task->second_text : 0, next = table->first;
        for (int32_t i = 0, row = rows->first_row; i < rows->row_count; i++, row++) {
            ptrdiff_t index = self->batch.tokens[row] == table->padding ? table->padding : next++;
            index += second_text && i >= second_text ? table->count : 0;
            self->rows[row] = step_plain_row(i);
            self->rows[row].supplied = table->rows + index * table->width;
        }
    }
    self->batch.rows = self->rows;
}

static void build_step(flight *self) {
    scheduler_write_rows(&self->core->schedule, &self->batch);
    if (has_positions(self->core))
        add_positions(self);
    else if (self->rows)
        add_images(self);
    EACH_PART(part, self) {
        if (!part->task->wants_hidden)
            add_outputs(self, part);
    }
    self->batch.logits_count = self->batch.output_count;
    EACH_PART(part, self) {
        if (part->task->wants_hidden)
            add_outputs(self, part);
    }
}

bool flight_start(flight *self) {
    engine *core = self->core;
    const scheduler *schedule = &core->schedule;
    step_runner runner = core->options.runner;
    self->planned_at = system_seconds();
    self->work = schedule->work;
    self->report = (ingle_step_report){.sequences = schedule->batch_count,
                                       .prompt_tokens = schedule->prompt_rows,
                                       .decode_tokens = schedule->decode_rows,
                                       .waiting = schedule->counts[JOB_WAITING]};
    EACH_PART(part, self) {
        *part = (flight_part){engine_batch_task(core, (int32_t)(part - self->parts))};
        part->task->steps++;
    }
    if (!core->ahead_of && !speculation_draft(core, &self->batch)) {
        EACH_PART(part, self) {
            engine_release(part->task);
        }
        return false;
    }
    self->report.drafted_tokens = schedule->draft_rows;
    double start = read_clock(core);
    build_step(self);
    if (runner.sample) {
        pthread_mutex_unlock(&core->lock);
        runner.submit(runner.self, &self->batch);
        self->submitted_at = core->options.works_in_submit ? start : read_clock(core);
        self->host_seconds = self->submitted_at - start;
        pthread_mutex_lock(&core->lock);
    }
    if (core->drafting.head.is_running) { /* if that fails, flight_end will see it */
        draft_head_land(core, &self->batch);
        self->submitted_at = read_clock(core);
    }
    return true;
}

/* ---- Sampling -------------------------------------------------------------------------------- */

static void set_sampling(void *context, int32_t index, __attribute__((unused)) int32_t thread) {
    const flight *self = context;
    const flight_part *part = &self->parts[index];
    engine_task *task = part->task;
    step_output *outputs = self->batch.outputs + part->first_output;
    for (step_output *output = outputs; output < outputs + part->output_count; output++) {
        output->history = task->job.sequence.tokens;
        if (task->retired)
            *output = (step_output){output->row};
        else if (task->type->set_sampling)
            task->type->set_sampling(task, output);
    }
    if (!task->retired && task->type->mask)
        task->type->mask(task, outputs, part->output_count);
}

/* NULL if this thread is to make the masks, as it is when the host's cores run the model. */
static thread_pool *find_maskers(flight *self) {
    engine *core = self->core;
    int32_t grammars = 0;
    EACH_PART(part, self) {
        grammars += part->task->has_grammar && part->output_count > 0;
    }
    if (grammars < 2 || !core->options.runner.sample)
        return NULL;
    if (!core->maskers)
        core->maskers =
            thread_pool_new(MIN(thread_pool_size_for(core->options.threads), MOST_MASKERS), NULL);
    return core->maskers;
}

void flight_sample(flight *self) {
    engine *core = self->core;
    step_runner runner = core->options.runner;
    pthread_mutex_unlock(&core->lock);
    thread_pool *maskers = find_maskers(self);
    if (maskers)
        thread_pool_for(maskers, self->report.sequences, set_sampling, self);
    for (int32_t i = 0; !maskers && i < self->report.sequences; i++)
        set_sampling(self, i, 0);
    if (runner.sample) {
        runner.sample(runner.self, &self->batch);
    } else {
        encoder_take_turn(&core->encoding);
        self->submitted_at = read_clock(core);
        runner.submit(runner.self, &self->batch);
        encoder_end_turn(&core->encoding);
    }
    pthread_mutex_lock(&core->lock);
    draft_head_follow_early(self);
}

/* ---- Going on -------------------------------------------------------------------------------- */

static void advance(engine_task *task, int32_t rows) {
    scheduler_job *job = &task->job;
    kv_sequence_advance(&job->sequence, rows);
    job->wanted_from = MAX(job->wanted_from, job->sequence.computed);
    if (engine_has_disk(task->engine))
        disk_offer(task, false);
    if (task->features)
        features_move_on(task);
}

/* The token that a task is sampling gets a row, unless it is known to be the last. */
static void expect_token(const flight_part *part) {
    engine_task *task = part->task;
    int32_t pending = step_pending_token(part->first_output + part->output_count - 1);
    if (task->type->room(task) > 1 && kv_sequence_append(&task->job.sequence, &pending, 1))
        task->job.is_answering = true;
    else
        scheduler_end(&task->engine->schedule, &task->job);
}

bool flight_can_overlap(const flight *self) {
    const step *batch = &self->batch;
    for (int32_t i = 0; i < batch->output_count; i++)
        if (batch->outputs[i].hidden || batch->outputs[i].logits)
            return false;
    return self->core->options.runner.overlaps;
}

bool flight_go_ahead(flight *self) {
    if (!flight_can_overlap(self) || self->report.drafted_tokens > 0 ||
        self->core->drafting.head.depth > 0 || speculation_is_due(self->core))
        return false;
    EACH_PART(part, self) {
        engine_task *task = part->task;
        if (task->retired)
            continue;
        speculation_settle(task);
        advance(task, task->job.rows);
        if (task->abandoned)
            engine_retire(task);
        else if (part->end == task->job.sequence.count)
            expect_token(part);
    }
    return true;
}

/* ---- Ending ---------------------------------------------------------------------------------- */

static void read_results(flight *self, flight_part *part) {
    engine_task *task = part->task;
    const step_output *outputs = self->batch.outputs + part->first_output;
    int32_t accepted = part->drafts ? speculation_check(task, &self->batch, outputs) : 0;
    int32_t count = part->output_count - part->drafts + accepted;
    self->report.accepted_tokens += accepted;
    part->used_outputs =
        task->type->read ? task->type->read(task, outputs, count, part->end) : count;
}

/* Advances over the task's own rows, and over those of the drafts that it has used. */
static void keep_rows(const flight *self, const flight_part *part) {
    scheduler_job *job = &part->task->job;
    speculation_settle(part->task);
    advance(part->task, job->rows);
    if (part->drafts == 0)
        return;
    const step_output *outputs = self->batch.outputs + part->first_output;
    for (int32_t i = 1; i < part->used_outputs; i++) {
        (void)kv_sequence_append(&job->sequence, &outputs[i - 1].token, 1); /* it has had room */
        advance(part->task, 1);
    }
    kv_sequence_rewind(&job->sequence, job->sequence.computed);
}

static void hand_over(const flight *self, const flight_part *part) {
    engine_task *task = part->task;
    task->type->take(task, self->batch.outputs + part->first_output, part->used_outputs);
    if (!task->retired && task->job.state == JOB_ENDING) { /* memory was short, for a moment */
        engine_pause(task);
        engine_resume(task);
    }
}

static void learn(const flight *self, double seconds) {
    engine *core = self->core;
    const ingle_step_report *report = &self->report;
    core->totals.steps++;
    core->totals.expert_hits += report->expert_hits;
    core->totals.expert_misses += report->expert_misses;
    scheduler_record(&core->schedule, report->prompt_tokens, self->work, seconds);
    forecast_time_step(&core->drafting.costs, report->prompt_tokens ? 0 : report->sequences,
                       self->batch.token_count, seconds);
    forecast_time_host(&core->drafting.costs,
                       self->host_seconds + read_clock(core) - core->landed_at);
}

void flight_end(flight *self, bool went_ahead) {
    engine *core = self->core;
    const engine_options *options = &core->options;
    ingle_error error = {0};
    pthread_mutex_unlock(&core->lock);
    bool ok = options->runner.wait(options->runner.self, &self->batch, &error);
    double started_at = MAX(self->submitted_at, core->landed_at), before = core->now;
    core->landed_at = read_clock(core);
    ok = (!options->check_weights || options->check_weights(options->weights, &error)) && ok &&
         core->failure.status == INGLE_OK;
    core->now = system_seconds();
    self->report.seconds = core->now - MAX(self->planned_at, before);
    EACH_PART(part, self) {
        if (ok && !part->task->retired)
            read_results(self, part);
    }
    self->report.expert_hits = self->batch.expert_hits;
    self->report.expert_misses = self->batch.expert_misses;
    self->batch.expert_hits = self->batch.expert_misses = 0;
    if (ok && options->on_step)
        options->on_step(options->user, &self->report);
    pthread_mutex_lock(&core->lock);
    draft_head_follow(self, went_ahead, ok);
    EACH_PART(part, self) {
        if (ok && !part->task->retired && !went_ahead)
            keep_rows(self, part);
        if (ok && !part->task->retired && !part->task->abandoned)
            hand_over(self, part);
        engine_release(part->task);
    }
    if (ok)
        learn(self, core->landed_at - started_at);
    else
        engine_fail(core, &error);
}
