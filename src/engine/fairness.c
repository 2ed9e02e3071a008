#include "engine/fairness.h"

#include "base/memory.h"

/* How far a share can fall behind by asking for little. */
enum { MOST_LAG = 2 * FAIRNESS_SLICE };

scheduler_share *fairness_join(scheduler *self, uint64_t id) {
    scheduler_share *share = TAILQ_FIRST(&self->shares);
    while (share && share->id != id)
        share = TAILQ_NEXT(share, link);
    if (!share) {
        if (!(share = mem_array(1, sizeof *share)))
            return NULL;
        share->id = id;
        for (int state = 0; state < JOB_STATE_COUNT; state++)
            TAILQ_INIT(&share->jobs[state]);
        TAILQ_INSERT_TAIL(&self->shares, share, link);
    }
    if (share->job_count++ == 0) {
        share->served = share->joined_at = self->most_served;
        share->ticket = self->tickets;
        share->encoder_turn = self->encoded_rows;
    }
    return share;
}

void fairness_tidy(scheduler *self) {
    for (scheduler_share *share = TAILQ_FIRST(&self->shares), *next; share; share = next) {
        next = TAILQ_NEXT(share, link);
        if (share->job_count == 0) {
            TAILQ_REMOVE(&self->shares, share, link);
            free(share);
        }
    }
}

/* ---- Order ----------------------------------------------------------------------------------- */

static int32_t places(const scheduler_share *share) {
    return share->counts[JOB_RUNNING] - share->yielding;
}

/* What it has been served, and what its places are about to be. */
static int64_t standing(const scheduler_share *share) {
    return share->served + (int64_t)places(share) * FAIRNESS_SLICE;
}

static bool is_new(const scheduler_share *share) {
    return share->served < share->joined_at + FAIRNESS_SLICE;
}

bool fairness_gets_place_first(const scheduler_share *share, const scheduler_share *other) {
    if (!places(share) != !places(other))
        return !places(share);
    return standing(share) != standing(other) ? standing(share) < standing(other)
                                              : share->ticket < other->ticket;
}

bool fairness_gets_rows_first(const scheduler_share *share, const scheduler_share *other) {
    if (is_new(share) != is_new(other))
        return is_new(share);
    return share->served != other->served ? share->served < other->served
                                          : share->ticket > other->ticket;
}

/* ---- Making way ------------------------------------------------------------------------------ */

scheduler_job *fairness_last_running(const scheduler *self) {
    scheduler_share *last = TAILQ_FIRST(&self->shares), *share;
    TAILQ_FOREACH(share, &self->shares, link) {
        if (fairness_gets_place_first(last, share))
            last = share;
    }
    return TAILQ_LAST(&last->jobs[JOB_RUNNING], scheduler_jobs);
}

static bool is_newcomer(const scheduler_job *job) {
    return is_new(job->share) && !places(job->share) && !job->has_started;
}

/* Places are evened out. A share's only place goes to one that has none: at once for a newcomer's
 * first token, and otherwise after a turn that was worth the rows that it began with. */
static bool must_yield(const scheduler_share *giver, const scheduler_job *job) {
    const scheduler_share *taker = job->share;
    if (giver == taker || places(giver) <= places(taker))
        return false;
    if (places(taker) > 0)
        return places(giver) > places(taker) + 1 &&
               standing(giver) - standing(taker) >= 2 * (int64_t)FAIRNESS_SLICE;
    if (places(giver) > 1)
        return true;
    int64_t lead = giver->served - taker->served;
    if (is_newcomer(job) && giver->ticket < taker->ticket)
        return lead > -FAIRNESS_SLICE;
    return lead > FAIRNESS_SLICE + TAILQ_FIRST(&giver->jobs[JOB_RUNNING])->rows_at_start;
}

static scheduler_share *find_giver(const scheduler *self, const scheduler_job *job) {
    scheduler_share *giver = NULL, *share;
    TAILQ_FOREACH(share, &self->shares, link) {
        if (must_yield(share, job) && (!giver || fairness_gets_place_first(giver, share)))
            giver = share;
    }
    return giver;
}

/* Once one is refused a place, so are those like it that have a worse claim, or a step would cost
 * the square of the number of shares. */
scheduler_job *fairness_next_candidate(scheduler *self) {
    for (;;) {
        scheduler_share *first = NULL, *share;
        TAILQ_FOREACH(share, &self->shares, link) {
            if (share->candidate && (!first || fairness_gets_place_first(share, first)))
                first = share;
        }
        if (!first)
            return NULL;
        scheduler_job *job = first->candidate;
        if (self->batch_count < self->limits.sequences || find_giver(self, job)) {
            first->candidate = TAILQ_NEXT(job, link);
            return job;
        }
        TAILQ_FOREACH(share, &self->shares, link) {
            if (share->candidate && is_newcomer(share->candidate) == is_newcomer(job))
                share->candidate = NULL;
        }
    }
}

bool fairness_choose_yielding(scheduler *self, const scheduler_job *job, kv_amount needed) {
    int32_t staying = self->batch_count;
    while (staying == self->limits.sequences || (staying && !pools_have(&self->pools, needed))) {
        scheduler_share *giver = find_giver(self, job);
        if (!giver) {
            TAILQ_FOREACH(giver, &self->shares, link) {
                giver->yielding = 0;
            }
            return false;
        }
        giver->last_yielding = giver->yielding++
                                   ? TAILQ_PREV(giver->last_yielding, scheduler_jobs, link)
                                   : TAILQ_LAST(&giver->jobs[JOB_RUNNING], scheduler_jobs);
        kv_amount freed = kv_sequence_unshared(&giver->last_yielding->sequence);
        needed = (kv_amount){needed.pages - freed.pages, needed.swa_pages - freed.swa_pages,
                             needed.states - freed.states};
        staying--;
    }
    return staying < self->batch_count;
}

/* ---- Counting -------------------------------------------------------------------------------- */

/* Neither cached tokens count, nor those that are computed again. */
void fairness_charge(scheduler *self) {
    for (int32_t i = 0; i < self->batch_count; i++) {
        scheduler_job *job = self->batch[i];
        int32_t tokens = MAX(0, job->sequence.computed + job->rows - job->charged);
        job->charged += tokens;
        job->share->served += tokens;
        self->most_served = MAX(self->most_served, job->share->served);
    }
    scheduler_share *share;
    TAILQ_FOREACH(share, &self->shares, link) {
        bool has_no_place = !places(share) && share->counts[JOB_WAITING];
        if (!has_no_place && !share->is_passed_over)
            share->served = MAX(share->served, self->most_served - MOST_LAG);
        share->is_passed_over = false;
    }
}

void fairness_charge_encoding(scheduler *self, scheduler_share *share, int32_t rows) {
    self->encoded_rows += rows;
    share->encoder_turn = self->encoded_rows + rows;
}
