/* Drafts from a draft head: see draft_head.h. */
#include "base/error.h"
#include "base/memory.h"
#include "engine/proposer.h"

static bool is_present(const engine *core) {
    return core->options.head.name != NULL;
}

static bool has_seed(const engine_task *task) {
    const draft_seed *seed = &task->drafts.head;
    return seed->cycle == task->engine->drafting.head.cycle &&
           seed->position == task->job.sequence.computed;
}

static double first_chance(const engine_task *task) {
    return has_seed(task) ? depths_chance(&task->engine->drafting.head.choices, 0) : 0;
}

static bool is_due(engine *core) {
    return core->drafting.head.depth > 0;
}

static bool wants_draft(const engine_task *task, int32_t round) {
    return task->drafts.count == round && proposer_may_add(&proposer_draft_head, task) &&
           has_seed(task);
}

/* An output of the latest step, as a draft. One whose logits were NaN is any token. */
static bool add_output(engine_task *task, int32_t output) {
    const draft_head *self = &task->engine->drafting.head;
    int32_t token = self->is_running ? step_pending_token(output)
                                     : MAX(self->latest->batch.outputs[output].token, 0);
    return proposer_add(&proposer_draft_head, task, token,
                        depths_chance(&self->choices, task->drafts.count));
}

static void fill_in(int32_t *tokens, int32_t count, const step *results) {
    for (int32_t i = 0; i < count; i++)
        if (tokens[i] < 0)
            tokens[i] = MAX(results->outputs[~tokens[i]].token, 0);
}

/* With `is_planned`, the tasks of the planned step get their pending drafts. */
static bool land(engine *core, step *running, bool is_planned) {
    step_runner runner = core->options.runner;
    ingle_error error = {0};
    core->drafting.head.is_running = false;
    pthread_mutex_unlock(&core->lock);
    bool ok = runner.wait(runner.self, running, &error);
    pthread_mutex_lock(&core->lock);
    for (int32_t i = 0; is_planned && i < core->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(core, i);
        kv_sequence *text = &task->job.sequence;
        fill_in(text->tokens + text->count - task->drafts.count, task->drafts.count, running);
    }
    return ok || engine_fail(core, &error);
}

bool draft_head_land(engine *core, step *submitted) {
    draft_head *self = &core->drafting.head;
    if (!self->is_running)
        return true;
    bool ok = land(core, &self->latest->batch, submitted != NULL);
    if (submitted)
        fill_in(submitted->tokens, submitted->token_count, &self->latest->batch);
    return ok;
}

/* ---- The head's further steps ---------------------------------------------------------------- */

/* The sampling of `count` outputs, for the tokens that follow the task's last. */
static void ask(engine_task *task, step_output *outputs, int32_t count) {
    step_output question;
    proposer_ask(task, task->job.sequence.count - 1, &question);
    for (int32_t i = 0; i < count; i++)
        outputs[i] = (step_output){outputs[i].row,
                                   .sampling = question.sampling,
                                   .history = question.history,
                                   .history_count = question.history_count,
                                   .answer_start = question.answer_start,
                                   .draw = (int32_t)(((int64_t)question.draw + i) & INT32_MAX)};
}

/* Runs the latest step, for the tasks that are chosen, which have `each` outputs at most. The one
 * before may be running still. On a runner that overlaps, this one then is. */
static bool run(engine *core, int32_t each) {
    draft_head *self = &core->drafting.head;
    step *earlier = &self->steps[self->latest == self->steps].batch;
    step_runner runner = core->options.runner;
    step *batch = &self->latest->batch;
    bool ok = true;
    batch->logits_count = batch->output_count;
    if (runner.overlaps) {
        pthread_mutex_unlock(&core->lock);
        runner.submit(runner.self, batch);
        pthread_mutex_lock(&core->lock);
        ok = !self->is_running || land(core, earlier, true);
    }
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(core, i);
        if (task->drafts.is_chosen)
            ask(task, batch->outputs + task->drafts.head.output, MIN(each, task->drafts.limit));
    }
    if (!runner.overlaps)
        return flight_run_draft(core, runner, batch, &(double){0});
    pthread_mutex_unlock(&core->lock);
    runner.sample(runner.self, batch);
    pthread_mutex_lock(&core->lock);
    self->is_running = true;
    return ok;
}

/* The row of a task's last draft, which goes on from the row that gave it. */
static void add_link(head_step *next, const step *earlier, engine_task *task) {
    const kv_sequence *text = &task->job.sequence;
    draft_seed *seed = &task->drafts.head;
    step *batch = &next->batch;
    int32_t position = task->engine->options.head.stays ? text->computed - 1 : text->count - 2;
    int32_t row = head_step_add(next, task, position, 1);
    batch->tokens[row] = text->tokens[text->count - 1];
    next->recalled[row] = earlier->outputs[seed->output].row;
    seed->output = batch->output_count++;
    batch->outputs[seed->output] = (step_output){row};
}

static bool draft_chain(engine *core) {
    draft_head *self = &core->drafting.head;
    for (int32_t round = 0; round < self->depth; round++) {
        bool goes_on = false;
        for (int32_t i = 0; i < core->schedule.batch_count; i++) {
            engine_task *task = engine_batch_task(core, i);
            task->drafts.is_chosen = wants_draft(task, round) &&
                                     add_output(task, task->drafts.head.output) &&
                                     round + 1 < MIN(self->depth, task->drafts.limit);
            goes_on |= task->drafts.is_chosen;
        }
        if (!goes_on || core->schedule.spare_rows == 0)
            break;
        step *earlier = &self->latest->batch;
        head_step *next = head_step_begin(core, PART_DRAFT);
        for (int32_t i = 0; i < core->schedule.batch_count; i++)
            if (engine_batch_task(core, i)->drafts.is_chosen)
                add_link(next, earlier, engine_batch_task(core, i));
        if (!run(core, 1))
            return false;
    }
    return true;
}

/* The whole block is computed, in pages that are lent for it, however few drafts are wanted. */
static bool add_block(head_step *next, engine_task *task, int32_t depth) {
    const engine_options *options = &task->engine->options;
    kv_sequence *text = &task->job.sequence;
    step *batch = &next->batch;
    int32_t count = MIN(options->head.block, options->limits.context - text->computed);
    int32_t wanted = MIN(depth, task->drafts.limit);
    if (batch->token_count + count > options->limits.tokens ||
        batch->output_count + wanted > options->limits.logits ||
        !kv_sequence_borrow_pages(text, count - 1))
        return false;
    int32_t first = head_step_add(next, task, text->computed, count);
    for (int32_t i = 0; i < count; i++)
        batch->tokens[first + i] = i ? options->head.mask_token : text->tokens[text->computed];
    task->drafts.head.output = batch->output_count;
    for (int32_t i = 1; i <= wanted; i++)
        batch->outputs[batch->output_count++] = (step_output){first + i};
    return true;
}

static bool draft_blocks(engine *core) {
    int32_t depth = core->drafting.head.depth;
    head_step *next = head_step_begin(core, PART_DRAFT);
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(core, i);
        task->drafts.is_chosen = wants_draft(task, 0) && add_block(next, task, depth);
    }
    bool ok = next->batch.token_count == 0 || run(core, depth);
    for (int32_t i = 0; i < core->schedule.batch_count; i++)
        kv_sequence_return_pages(&engine_batch_task(core, i)->job.sequence);
    for (int32_t round = 0; ok && round < depth; round++)
        for (int32_t i = 0; i < core->schedule.batch_count; i++) {
            engine_task *task = engine_batch_task(core, i);
            if (task->drafts.is_chosen && wants_draft(task, round))
                add_output(task, task->drafts.head.output + round);
        }
    return ok;
}

static bool propose(engine *core, __attribute__((unused)) step *scratch) {
    return !is_due(core) || (core->options.head.block ? draft_blocks(core) : draft_chain(core));
}

static void settle(engine_task *task, bool are_own) {
    if (are_own)
        depths_score(&task->engine->drafting.head.choices, task->drafts.count,
                     task->drafts.accepted);
}

const proposer proposer_draft_head = {is_present, first_chance, is_due, propose, settle};
