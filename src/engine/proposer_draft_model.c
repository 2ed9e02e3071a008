/* Drafts from a separate, smaller model: see drafter.h. */
#include "base/memory.h"
#include "engine/proposer.h"

static bool is_present(const engine *core) {
    return core->options.draft.runner.submit != NULL;
}

static double first_chance(const engine_task *task) {
    return drafter_chance(&task->drafts.model);
}

/* The tokens that a task's draft number `round` should gain, or 0 if it is not worth its rows. */
static double model_gain(engine_task *task, int32_t round) {
    const speculation *self = &task->engine->drafting;
    const task_drafts *drafts = &task->drafts;
    if (drafts->count != round || !proposer_may_add(&proposer_draft_model, task))
        return 0;
    int32_t backlog = drafter_backlog(&self->model, &drafts->model, &task->job.sequence);
    if (backlog == 0)
        return 0;
    /* What the draft model has yet to read must be paid for by the rest of the answer. */
    double rows = 1 + self->costs.draft_step * backlog / task->type->room(task);
    double gain = drafts->chance * drafter_chance(&drafts->model);
    return proposer_pays(task->engine, gain, rows * self->costs.row) ? gain : 0;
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
    return count > 0 && proposer_pays(core, gain, step_cost + count * self->costs.row);
}

static bool run_model(engine *core, step *batch) {
    speculation *self = &core->drafting;
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        engine_task *task = engine_batch_task(core, i);
        const kv_sequence *text = &task->job.sequence;
        step_output question;
        if (task->drafts.is_chosen && proposer_ask(task, text->count - 1, &question))
            drafter_ask(&self->model, &task->drafts.model, text, &question);
    }
    if (!drafter_plan(&self->model, batch))
        return true;
    double seconds;
    if (!flight_run_draft(core, self->model.options.runner, batch, &seconds))
        return false;
    drafter_collect(&self->model, batch, seconds);
    if (self->model.schedule.prompt_rows == 0)
        forecast_time_draft_step(&self->costs, batch->token_count, seconds);
    self->cost += self->costs.draft_step * forecast_step_cost(&self->costs, batch->sequence_count);
    return true;
}

static bool propose(engine *core, step *scratch) {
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
            drafts->classes[round] = (uint8_t)drafts->model.draft_class;
            proposer_add(&proposer_draft_model, task, draft_token,
                         drafter_token_chance(&drafts->model));
        }
    }
    return true;
}

static bool is_due(engine *core) {
    return choose_for_model(core, 0);
}

static void settle(engine_task *task, bool are_own) {
    task_drafts *drafts = &task->drafts;
    for (int32_t i = 0; are_own && i < MIN(drafts->accepted + 1, drafts->count); i++)
        drafter_score(&drafts->model, drafts->classes[i], i < drafts->accepted);
    if (!are_own)
        forecast_fade(&drafts->model.odds);
    drafter_rewind(&drafts->model, task->job.sequence.count + drafts->accepted);
}

const proposer proposer_draft_model = {is_present, first_chance, is_due, propose, settle};
