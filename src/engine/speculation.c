/* One rule decides all drafting: a draft is made if it raises the tokens that the step is expected
 * to give for its cost. A full batch already gives nearly a token a row, so few drafts can. */
#include "engine/speculation.h"

#include "base/hash.h"
#include "base/memory.h"
#include "engine/proposer.h"

static const double MARGIN = 1.05; /* by which a draft must beat the step's rate */

/* In turn. Lookup costs nothing to run, so it has first the tasks for which it is the likeliest to
 * be right, and last those that are left. */
static const proposer *const proposers[] = {&proposer_lookup, &proposer_draft_model,
                                            &proposer_draft_head, &proposer_lookup};

enum { PROPOSER_KINDS = COUNT_OF(proposers) - 1 };

static bool has_model(const engine *core) {
    return proposer_draft_model.is_present(core);
}

bool speculation_init(engine *core) {
    const drafter_options *draft = &core->options.draft;
    speculation *self = &core->drafting;
    self->costs = forecast_start(draft->cost_estimate);
    self->model.options = *draft;
    return draft_head_init(core) &&
           (!has_model(core) || scheduler_init(&self->model.schedule, &draft->limits, draft->pace));
}

void speculation_free(engine *core) {
    scheduler_free(&core->drafting.model.schedule);
    draft_head_free(core);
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
    task->drafts.head.cycle = 0;
    drafter_rewind(&task->drafts.model, 0);
}

/* ---- For proposers --------------------------------------------------------------------------- */

bool proposer_has_rival(const proposer *self, const engine_task *task) {
    const engine *core = task->engine;
    for (size_t i = core->drafting.turn + 1; i < COUNT_OF(proposers); i++)
        if (proposers[i]->is_present(core) && self->chance(task) < proposers[i]->chance(task))
            return true;
    return false;
}

bool proposer_pays(const engine *core, double tokens, double cost) {
    return tokens * core->drafting.cost > MARGIN * cost * core->drafting.tokens;
}

bool proposer_add(const proposer *self, engine_task *task, int32_t token, double chance) {
    speculation *drafting = &task->engine->drafting;
    task_drafts *drafts = &task->drafts;
    if (!scheduler_add_draft(&task->engine->schedule, &task->job, token)) {
        drafts->limit = drafts->count;
        return false;
    }
    drafts->source = self;
    drafts->count++;
    drafts->chance *= chance;
    drafting->tokens += drafts->chance;
    drafting->cost += drafting->costs.row;
    return true;
}

bool proposer_ask(engine_task *task, int32_t position, step_output *question) {
    *question = (step_output){.history = task->job.sequence.tokens, .history_count = position + 1};
    if (!task->type->ask(task, position, question))
        return false;
    task->type->set_sampling(task, question);
    return true;
}

/* ---- Drafting -------------------------------------------------------------------------------- */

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

static bool is_due(engine *core) {
    for (size_t i = 0; i < PROPOSER_KINDS; i++)
        if (proposers[i]->is_present(core) && proposers[i]->is_due(core))
            return true;
    return false;
}

bool speculation_is_due(engine *core) {
    return prepare_all(core) && is_due(core);
}

bool speculation_draft(engine *core, step *scratch) {
    if (!prepare_all(core) || (core->options.runner.overlaps && !is_due(core)))
        return true;
    for (size_t i = 0; i < COUNT_OF(proposers); i++) {
        core->drafting.turn = i;
        if (proposers[i]->is_present(core) && !proposers[i]->propose(core, scratch))
            return false;
    }
    return true;
}

/* ---- After the step -------------------------------------------------------------------------- */

static bool is_accepted(engine *core, int32_t draft, int32_t sampled) {
    if (!core->options.forces_acceptance)
        return draft == sampled;
    return (double)(random_next(&core->drafting.forced_random) >> 11) <
           core->options.forced_acceptance * 0x1p53;
}

int32_t speculation_check(engine_task *task, const step *batch, const step_output *outputs) {
    int32_t right = 0;
    while (right < task->drafts.count &&
           is_accepted(task->engine, batch->tokens[outputs[right].row + 1], outputs[right].token))
        right++;
    return task->drafts.accepted = right;
}

void speculation_settle(engine_task *task) {
    task_drafts *drafts = &task->drafts;
    ingle_stats *totals = &task->engine->totals;
    drafts->all_drafted += drafts->count;
    drafts->all_accepted += drafts->accepted;
    totals->drafted_tokens += (uint64_t)drafts->count;
    totals->accepted_tokens += (uint64_t)drafts->accepted;
    if (drafts->source != &proposer_lookup) {
        totals->draft_model_drafted += (uint64_t)drafts->count;
        totals->draft_model_accepted += (uint64_t)drafts->accepted;
    }
    scheduler_drop_drafts(&task->job, drafts->count);
    for (size_t i = 0; i < PROPOSER_KINDS; i++)
        if (proposers[i]->settle && proposers[i]->is_present(task->engine))
            proposers[i]->settle(task, drafts->source == proposers[i]);
    drafts->count = drafts->accepted = 0;
    drafts->source = NULL;
}
