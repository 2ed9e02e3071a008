/* One sequence's slots for a recurrent model's state.
 *
 * A state cannot be cut back, so a step saves it in further slots wherever the sequence may have to
 * resume: after each draft, and at the end of some pages. The latter are snapshots. They are
 * published under the name of that page, and are read but never written. */
#pragma once

#include "kv_cache/pool.h"

enum {
    STATES_MAX_SAVES = 32,    /* for one sequence in a step */
    STATES_FEW_SNAPSHOTS = 3, /* so many give way only to what is needed, or is marked */
};

typedef struct state_save {
    int32_t position; /* the tokens that the state has read */
    int32_t slot;
} state_save;

typedef struct sequence_states {
    page_pool *pool;
    int32_t own;    /* the slot that it may write, or POOL_NO_PAGE */
    int32_t source; /* the slot that has the present state, or POOL_NO_PAGE if that is `own` */
    state_save saves[STATES_MAX_SAVES]; /* that the step makes, in order */
    int32_t save_count, passed_count;
} sequence_states;

sequence_states states_start(page_pool *pool);

/* Whether a snapshot is due after so many pages, wherever they come from. */
bool states_at_interval(int32_t pages, int32_t page_size);

/* Plans a save in a further slot, if there is one to spare. One that `matters` may take any that
 * nobody holds. */
bool states_plan_save(sequence_states *states, int32_t position, bool matters);
/* Plans the save after the last row that is not a draft, in its own slot unless there is one. */
void states_plan_end(sequence_states *states, int32_t position);
/* Fills in step.saves for rows from `position` on, and returns the slot that they start from. */
int32_t states_describe(const sequence_states *states, int32_t position, int32_t rows,
                        int32_t *saves);

/* After the step, takes up the saves as far as `position`, and publishes those that end a page. */
void states_advance(sequence_states *states, const uint64_t *names, int32_t page_size,
                    int32_t position);
/* A growing text has snapshots at the ends of its last two pages, as it may end at any token or go
 * back by a few. Once it has one after so many pages, this forgets the third, unless it is kept. */
void states_thin_out(const sequence_states *states, const uint64_t *names, int32_t page_size,
                     int32_t pages);
/* Releases the saves that have not been taken up. */
void states_drop_saves(sequence_states *states);
/* Releases every slot, and takes up the snapshot after so many pages, which must exist, or be 0. */
void states_move(sequence_states *states, const uint64_t *names, int32_t pages);
