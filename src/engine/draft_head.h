/* Running a draft head (program/draft_head.h). Each of the model's steps is followed by one of the
 * head's, over the same rows and before their pages are published. That only fills the head's KV
 * caches, unless the next step is to have drafts: then it also gives each answer's first, its seed.
 * The others take a step each, once the next step has been planned.
 *
 * On a runner that overlaps, the follower is submitted before the model's results are in, with a
 * row and an output for every draft, as any may prove to be the last that was right. The device
 * runs it while the host reads those results and plans. Each later step is submitted while the one
 * before it runs, and takes its token from that, so the device never waits for the host.
 *
 * The head's entry for a page's last position depends on the token after it. A text that shares the
 * page and goes on otherwise has that one entry wrong, which can cost a draft and no more.
 *
 * All but the first two functions need the engine's lock, and may let go of it. */
#pragma once

#include "engine/depths.h"
#include "engine/flight.h"
#include "program/draft_head.h"

/* A task's part: which output of the head's latest step is its next draft. */
typedef struct draft_seed {
    uint64_t cycle;   /* in which that holds */
    int32_t position; /* of the token that it follows */
    int32_t output;
} draft_seed;

typedef struct head_step {
    step batch;
    int32_t *recalled;
    step_row *rows;
} head_step;

typedef struct draft_head {
    depths choices;
    head_step steps[2];
    head_step *latest;
    bool is_running;  /* the latest has yet to be waited for */
    uint64_t cycle;   /* counts the model's steps */
    int32_t depth;    /* for the next of those */
    double landed_at; /* by the engine's clock: when the last one's results came */
} draft_head;

/* Fails only if memory runs out. Free it either way. */
bool draft_head_init(struct engine *core);
void draft_head_free(struct engine *core);

/* Once a step of the model's has been sampled; and once its results have been read. One of the two
 * submits the follower. `is_sound`: the step has not failed. */
void draft_head_follow_early(flight *model);
void draft_head_follow(flight *model, bool went_ahead, bool is_sound);
/* Waits for any step that is still running, and puts its tokens in place of the pending ones in the
 * planned step. `submitted` is that step, or NULL. Fails, and stops the engine, if the device does.
 */
bool draft_head_land(struct engine *core, step *submitted);

/* ---- Between its own files ------------------------------------------------------------------- */

/* Makes the other step the latest, and empties it. */
head_step *head_step_begin(struct engine *core, program_part part);
/* Adds rows for a task, and returns the first. The caller gives each its token and `recalled`. */
int32_t head_step_add(head_step *self, const struct engine_task *task, int32_t position,
                      int32_t count);
