/* A source of draft tokens. speculation.c has the table of them. An answer's drafts in one step are
 * all from one source. */
#pragma once

#include "engine/engine.h"

/* All are called with the lock. */
typedef struct proposer {
    bool (*is_present)(const engine *core);
    /* That its first draft for a task would be right; 0 if it has none to offer. */
    double (*chance)(const engine_task *task);
    /* Whether it is likely to gain more in the next step than waiting for the host would lose. */
    bool (*is_due)(engine *core);
    /* Adds drafts to the planned step. It may let go of the lock, and use `scratch` for steps of
     * its own. Fails, and stops the engine, if a device does. */
    bool (*propose)(engine *core, step *scratch);
    /* NULL, or learns from a task's part in any step, which had its drafts if `are_own`. */
    void (*settle)(engine_task *task, bool are_own);
} proposer;

extern const proposer proposer_lookup, proposer_draft_model, proposer_draft_head;

/* Whether a task may have a further draft from this source. */
static inline bool proposer_may_add(const proposer *self, const engine_task *task) {
    const task_drafts *drafts = &task->drafts;
    return drafts->count < drafts->limit && (drafts->count == 0 || drafts->source == self);
}

/* Whether a source whose turn is yet to come has a better chance. */
bool proposer_has_rival(const proposer *self, const engine_task *task);
/* Whether so many more tokens for that cost raise the rate of the planned step. */
bool proposer_pays(const engine *core, double tokens, double cost);
/* `chance` is that the draft is right, if those before it are. Returns false if there is no room.
 */
bool proposer_add(const proposer *self, engine_task *task, int32_t token, double chance);
/* How the token after the task's last would be sampled, but for any mask. */
bool proposer_ask(engine_task *task, int32_t position, step_output *question);
