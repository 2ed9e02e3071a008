/* The limits on what all calls hold together, and each key's part of that. */
#include "base/memory.h"
#include "server/call.h"

/* The memory for all small grammars, and for all that are larger than SMALL_GRAMMAR. */
enum { SMALL_GRAMMARS_BYTES = 750000000, LARGE_GRAMMARS_BYTES = 250000000 };

int32_t queue_measure(calls *self, bool counts_preparing) {
    model_manager_measure(self->models);
    EACH_MANAGED_MODEL(model, self->models) {
        model->counts.stats.waiting = -model->counts.stats.running;
    }
    int32_t waiting = 0;
    const call *each;
    TAILQ_FOREACH(each, &self->all, link) {
        managed_model *model = each->ticket.model;
        int32_t *count = model ? &model->counts.stats.waiting : &waiting;
        if (each->is_preparing && each->is_admitted)
            *count += each->work.choice_count;
        else if (each->is_preparing || !each->work.served)
            *count += counts_preparing && !each->listing && !each->next_step;
        else
            *count += each->work.submitted - each->work.finished;
    }
    EACH_MANAGED_MODEL(model, self->models) {
        model->counts.stats.waiting = MAX(model->counts.stats.waiting, 0);
        waiting += model->counts.stats.waiting;
    }
    return waiting;
}

/* What one key's requests hold. */
typedef struct holding {
    uint64_t answers, threads, grammar_bytes[2];
} holding;

static holding holding_of(const calls *self, const caller *who) {
    holding sum = {0};
    const call *each;
    TAILQ_FOREACH(each, &self->all, link) {
        if (each->about.who.scope != who->scope || each->listing || each->next_step)
            continue;
        const job *work = &each->work;
        sum.answers += each->is_preparing ? (each->is_admitted ? (uint64_t)work->choice_count : 1)
                       : work->served     ? (uint64_t)(work->submitted - work->finished)
                                          : 1;
        sum.threads += each->has_thread;
        sum.grammar_bytes[each->grammar_bytes > SMALL_GRAMMAR] += each->grammar_bytes;
    }
    return sum;
}

uint64_t queue_threads_of(const calls *self, const caller *who) {
    return holding_of(self, who).threads;
}

/* A key that fills the queue shuts out only itself. */
bool queue_has_room(calls *self, const caller *who, bool counts_preparing, failure *problem) {
    return queue_measure(self, counts_preparing) < self->max_queue ||
           accounts_is_below_share(self->books, who, holding_of(self, who).answers,
                                   (uint64_t)self->max_queue) ||
           failure_set(problem, 429, "queue_full",
                       "the queue is at its limit of %d, which --max-queue sets; try again shortly",
                       self->max_queue);
}

bool queue_charge_grammar(call *self) {
    uint64_t bytes = ingle_grammar_bytes(self->work.grammar, 0);
    uint64_t most = bytes > SMALL_GRAMMAR ? LARGE_GRAMMARS_BYTES : SMALL_GRAMMARS_BYTES;
    uint64_t *total = &self->owner->grammar_bytes[bytes > SMALL_GRAMMAR];
    const caller *who = &self->about.who;
    if (*total > 0 && *total + bytes > most &&
        !accounts_is_below_share(self->owner->books, who,
                                 holding_of(self->owner, who).grammar_bytes[bytes > SMALL_GRAMMAR],
                                 most))
        return failure_set(&self->work.problem, 429, "schemas_full",
                           "the schemas and tools of requests under way are at their limit of %s "
                           "of memory; try again shortly",
                           string_bytes(most).text);
    self->grammar_bytes = bytes;
    *total += bytes;
    return true;
}
