/* Drafts from the text itself: see ngram.h. */
#include "base/memory.h"
#include "engine/proposer.h"

static const double LEAST_DRAIN = 0.01, GAIN_MEMORY = 0.9;

/* It learns its chances from the text, so drafts that are judged otherwise would mislead it. */
static bool is_present(const engine *core) {
    return !core->options.forces_acceptance && !core->options.fixed_depth;
}

static double first_chance(const engine_task *task) {
    return ngram_chance(&task->drafts.ngram, 0);
}

/* Adds the likeliest draft token of any task, again and again. */
static bool propose(engine *core, __attribute__((unused)) step *scratch) {
    while (core->schedule.spare_rows > 0) {
        engine_task *best = NULL;
        double best_chance = 0;
        for (int32_t i = 0; i < core->schedule.batch_count; i++) {
            engine_task *task = engine_batch_task(core, i);
            const task_drafts *drafts = &task->drafts;
            if (!proposer_may_add(&proposer_lookup, task))
                continue;
            double chance = drafts->chance * ngram_chance(&drafts->ngram, drafts->count);
            if (chance > best_chance && !proposer_has_rival(&proposer_lookup, task)) {
                best = task;
                best_chance = chance;
            }
        }
        if (!best || !proposer_pays(core, best_chance, core->drafting.costs.row))
            break;
        const task_drafts *drafts = &best->drafts;
        proposer_add(&proposer_lookup, best,
                     best->job.sequence.tokens[drafts->ngram.source + drafts->count],
                     best_chance / drafts->chance);
    }
    return true;
}

/* The share by which the n-gram drafts that pay for their rows would speed the step up. */
static double expected_gain(const engine *core) {
    const speculation *self = &core->drafting;
    double gain = 0;
    int32_t rows = 0;
    for (int32_t i = 0; i < core->schedule.batch_count; i++) {
        const task_drafts *drafts = &engine_batch_task(core, i)->drafts;
        double chance = 1;
        for (int32_t ahead = 0; ahead < drafts->limit && rows < core->schedule.spare_rows;
             ahead++, rows++) {
            chance *= ngram_chance(&drafts->ngram, ahead);
            if (!proposer_pays(core, chance, self->costs.row))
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
    double gain = expected_gain(core);
    self->usual_gain += (1 - GAIN_MEMORY) * (gain - self->usual_gain);
    return MAX(gain, self->usual_gain) > MAX(self->costs.drain, LEAST_DRAIN);
}

const proposer proposer_lookup = {is_present, first_chance, is_due, propose};
