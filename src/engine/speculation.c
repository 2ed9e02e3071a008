/* One rule decides all drafting: a draft is made if it raises the tokens that the step is expected
 * to give for its cost. A full batch already gives nearly a token a row, so few drafts can. */
#include "engine/speculation.h"

#include "base/memory.h"
#include "engine/engine.h"

static const double MARGIN = 1.05; /* by which a draft must beat the step's rate */
static const double LEAST_DRAIN = 0.01, GAIN_MEMORY = 0.9;

static bool has_model(const engine *core) {
    return core->options.draft.runner.submit != NULL;
}

bool speculation_init(engine *core) {
    const drafter_options *draft = &core->options.draft;
    speculation *self = &core->drafting;
    self->costs = forecast_start(draft->cost_estimate);
    self->model.options = *draft;
    return !has_model(core) || scheduler_init(&self->model.schedule, &draft->limits, draft->pace);
}

void speculation_free(engine *core) {
    scheduler_free(&core->drafting.model.schedule);
}

/* The draft model has no adapters. */
bool speculation_add(engine_task *task) {
    return !has_model(task->engine) ||
           scheduler_add(&task->engine->drafting.model.schedule, &task->drafts.model.job,
                         (kv_scope){task->job.sequence.scope.key}, (scheduler_claim){0});
}

void speculation_remove(engine_task *task) {
    if (has_model(task->engine))
        scheduler_remove(&task->engine->drafting.model.schedule, &task->drafts.model.job);
}

void speculation_forget(engine_task *task) {
    task->drafts.ngram.source = 0;
    drafter_rewind(&task->drafts.model, 0);
}

/* ---- Drafting -------------------------------------------------------------------------------- */

static bool pays(const speculation *self, double tokens, double cost) {
    return tokens * self->cost > MARGIN * cost * self->tokens;
}

/* `chance` is that the draft is right, if those before it are. */
static void add_draft(engine_task *task, int32_t token, double chance) {
    speculation *self = &task->engine->drafting;
    task_drafts *drafts = &task->drafts;
    if (!scheduler_add_draft(&task->engine->schedule, &task->job, token)) {
        drafts->limit = drafts->count;
        return;
    }
    drafts->count++;
    drafts->chance *= chance;
    self->tokens += drafts->chance;
    self->cost += self->costs.row;
}

/* Adds the likeliest draft token of any task, again and again. */
static void draft_by_ngram(engine *core, bool yields_to_model) {
    const speculation *self = &core->drafting;
    while (core->schedule.spare_rows > 0) {
        engine_task *best = NULL;
        double best_chance = 0;
        for (int32_t i = 0; i < core->schedule.batch_count; i++) {
            engine_task *task = engine_batch_task(core, i);
            const task_drafts *drafts = &task->drafts;
            if (drafts->count == drafts->limit || drafts->is_from_model ||
                (yields_to_model &&
                 ngram_chance(&drafts->ngram, 0) < drafter_chance(&drafts->model)))
                continue;
            double chance = drafts->chance * ngram_chance(&drafts->ngram, drafts->count);
            if (chance > best_chance) {
                best = task;
                best_chance = chance;
            }
        }
        if (!best || !pays(self, best_chance, self->costs.row))
            return;
        const task_drafts *drafts = &best->drafts;
        add_draft(best, best->job.sequence.tokens[drafts->ngram.source + drafts->count],
                  best_chance / drafts->chance);
    }
}

/* The tokens that a task's draft number `round` should gain, or 0 if it is not worth its rows. */
static double model_gain(engine_task *task, int32_t round) {
    const speculation *self = &task->engine->drafting;
    const task_drafts *drafts = &task->drafts;
    if (drafts->count != round || round == drafts->limit || (round > 0 && !drafts->is_from_model))
        return 0;
    int32_t backlog = drafter_backlog(&self->model, &drafts->model, &task->job.sequence);
    if (backlog == 0)
        return 0;
    /* What the draft model has yet to read must be paid for by the rest of the answer. */
    double rows = 1 + self->costs.draft_step * backlog / task->type->room(task);
    double gain = drafts->chance * drafter_chance(&drafts->model);
    return pays(self, gain, rows * self->costs.row) ? gain : 0;
}

/* Marks the tasks that the next step of the draft model would serve, if that step pays. */
static bool choose_for_model(engine *core, int32_t round) {
    const speculation *self = &core->drafting;
    double gain = 0;
    int32_t count = 0;
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(core, i);
        double own = count < core->schedule.spare_rows ? model_gain(task, round) : 0;
        task->drafts.is_chosen = own > 0;
        count += own > 0;
        gain += own;
    }
    double step_cost = self->costs.draft_step * forecast_step_cost(&self->costs, count);
    return count > 0 && pays(self, gain, step_cost + count * self->costs.row);
}

static bool run_model(engine *core, step *batch) {
    speculation *self = &core->drafting;
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(core, i);
        const kv_sequence *text = &task->job.sequence;
        step_output question = {.history = text->tokens, .history_count = text->count};
        if (!task->drafts.is_chosen || !task->type->ask(task, text->count - 1, &question))
            continue;
        task->type->set_sampling(task, &question);
        drafter_ask(&self->model, &task->drafts.model, text, &question);
    }
    if (!drafter_plan(&self->model, batch))
        return true;
    double seconds;
    if (!flight_run_draft(core, batch, &seconds))
        return false;
    drafter_collect(&self->model, batch, seconds);
    if (self->model.schedule.prompt_rows == 0)
        forecast_time_draft_step(&self->costs, batch->token_count, seconds);
    self->cost += self->costs.draft_step * forecast_step_cost(&self->costs, batch->sequence_count);
    return true;
}

static bool draft_by_model(engine *core, step *scratch) {
    for (int32_t round = 0; choose_for_model(core, round); round++) {
        if (!run_model(core, scratch))
            return false;
        for (int32_t i = 0; i < core->schedule.batch_count; i++) {
            engine_task *task = engine_batch_task(core, i);
            task_drafts *drafts = &task->drafts;
            int32_t draft_token = drafts->model.draft_token;
            if (!drafts->is_chosen || draft_token < 0)
                continue;
            if (draft_token >= core->options.vocab_size) {
                drafter_score(&drafts->model, drafts->model.draft_class, false);
                continue;
            }
            drafts->is_from_model = true;
            drafts->classes[round] = (uint8_t)drafts->model.draft_class;
            add_draft(task, draft_token, drafter_token_chance(&drafts->model));
        }
    }
    return true;
}

/* The last token that an answer has room for needs no row. */
static void prepare(engine_task *task) {
    task_drafts *drafts = &task->drafts;
    const kv_sequence *sequence = &task->job.sequence;
    bool can_draft =
        task->type->room && !drafts->is_forced && sequence->computed == sequence->count - 1;
    drafts->limit = can_draft ? MIN(task->type->room(task) - 1, SPECULATION_MAX_DRAFTS) : 0;
    drafts->chance = 1;
    if (drafts->limit > 0)
        ngram_follow(&drafts->ngram, sequence->tokens, sequence->count);
}

/* Returns false if the planned step can take no drafts. */
static bool prepare_all(engine *core) {
    speculation *self = &core->drafting;
    const scheduler *schedule = &core->schedule;
    /* With a prompt in the step, the device has no arithmetic to spare. */
    if (!core->options.speculates || schedule->prompt_rows > 0 || schedule->spare_rows == 0)
        return false;
    self->tokens = schedule->batch_count;
    self->cost = forecast_step_cost(&self->costs, schedule->decode_rows);
    for (int32_t i = 0; i < schedule->batch_count; i++)
        prepare(engine_batch_task(core, i));
    return true;
}

/* The share by which the n-gram drafts that pay for their rows would speed the step up. */
static double ngram_gain(const engine *core) {
    const speculation *self = &core->drafting;
    double gain = 0;
    int32_t rows = 0;
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        const task_drafts *drafts = &engine_batch_task(core, i)->drafts;
        double chance = 1;
        for (int32_t ahead = 0; ahead < drafts->limit && rows < core->schedule.spare_rows;
             ahead++, rows++) {
            chance *= ngram_chance(&drafts->ngram, ahead);
            if (!pays(self, chance, self->costs.row))
                break;
            gain += chance;
        }
    }
    return gain / self->tokens - rows * self->costs.row / self->cost;
}

/* The next step's drafts depend on a token that is not known yet, so this goes by those that this
 * step and the last few could have had. */
static bool is_due(engine *core) {
    speculation *self = &core->drafting;
    double gain = ngram_gain(core);
    self->usual_gain += (1 - GAIN_MEMORY) * (gain - self->usual_gain);
    return MAX(gain, self->usual_gain) > MAX(self->costs.drain, LEAST_DRAIN) ||
           (has_model(core) && choose_for_model(core, 0));
}

bool speculation_is_due(engine *core) {
    return prepare_all(core) && is_due(core);
}

bool speculation_draft(engine *core, step *scratch) {
    if (!prepare_all(core) || (core->options.runner.overlaps && !is_due(core)))
        return true;
    if (has_model(core)) {
        draft_by_ngram(core, true);
        if (!draft_by_model(core, scratch))
            return false;
    }
    draft_by_ngram(core, false);
    return true;
}

/* ---- After the step -------------------------------------------------------------------------- */

int32_t speculation_check(engine_task *task, const step *batch, const step_output *outputs) {
    int32_t right = 0;
    while (right < task->drafts.count &&
           outputs[right].token == batch->tokens[outputs[right].row + 1])
        right++;
    return task->drafts.accepted = right;
}

void speculation_settle(engine_task *task) {
    task_drafts *drafts = &task->drafts;
    ingle_stats *totals = &task->engine->totals;
    totals->drafted_tokens += (uint64_t)drafts->count;
    totals->accepted_tokens += (uint64_t)drafts->accepted;
    if (drafts->is_from_model) {
        totals->draft_model_drafted += (uint64_t)drafts->count;
        totals->draft_model_accepted += (uint64_t)drafts->accepted;
        for (int32_t i = 0; i < MIN(drafts->accepted + 1, drafts->count); i++)
            drafter_score(&drafts->model, drafts->classes[i], i < drafts->accepted);
    } else {
        forecast_fade(&drafts->model.odds);
    }
    scheduler_drop_drafts(&task->job, drafts->count);
    drafter_rewind(&drafts->model, task->job.sequence.count + drafts->accepted);
    drafts->count = drafts->accepted = 0;
    drafts->is_from_model = false;
}
