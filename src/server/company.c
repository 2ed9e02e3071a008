#include "server/company.h"

#include "base/memory.h"
#include "base/system.h"

enum {
    IN_USE_SECONDS = 600, /* after its last request */
    GENERATOR_WEIGHT = 4, /* as its cache is its context window, and the others' only a batch */
    SMALL_PART = 8,       /* of the room */
};

static uint64_t least_of(const managed_model *model) {
    bool is_recent = system_seconds() - model->needed_at < IN_USE_SECONDS;
    return catalog_entry_least(model->latest, is_recent ? model->needed_context : 0);
}

/* ---- Who belongs ----------------------------------------------------------------------------- */

static bool may_join(const company *self, const managed_model *model) {
    for (size_t i = 0; i < self->count; i++)
        if (self->members[i] == model)
            return false;
    return model->latest && self->count < COMPANY_MAX_MODELS &&
           self->least_bytes + least_of(model) <= self->room_bytes;
}

static void join(company *self, const managed_model *model) {
    self->members[self->count++] = model;
    self->least_bytes += least_of(model);
}

static const managed_model *latest_in_use(const company *self, const model_manager *models) {
    const managed_model *best = NULL;
    double now = system_seconds();
    EACH_MANAGED_MODEL(each, models) {
        bool is_in_use =
            each->users ||
            (each->last_use && now - each->idle_since < MIN(each->stay_seconds, IN_USE_SECONDS));
        if (is_in_use && may_join(self, each) && (!best || each->last_use > best->last_use))
            best = each;
    }
    return best;
}

/* The one that was used last; or else the largest that is small, or the smallest. */
static bool is_likelier(const company *self, const managed_model *one, const managed_model *other) {
    uint64_t bytes = one->latest->least_bytes, others = other->latest->least_bytes;
    if (one->last_use != other->last_use)
        return one->last_use > other->last_use;
    return MAX(bytes, others) <= self->room_bytes / SMALL_PART ? bytes > others : bytes < others;
}

static void join_one_for(company *self, const model_manager *models, ingle_purpose purpose) {
    for (size_t i = 0; i < self->count; i++)
        if (self->members[i]->latest->info.purpose == purpose)
            return;
    const managed_model *best = NULL;
    EACH_MANAGED_MODEL(each, models) {
        if (may_join(self, each) && each->latest->info.purpose == purpose &&
            (!best || is_likelier(self, each, best)))
            best = each;
    }
    if (best)
        join(self, best);
}

/* An app uses one model of each kind. Two of a kind are expected only if all weights are light. */
company company_of(const model_manager *models, const managed_model *model) {
    company self = {.room_bytes = model_manager_rules(models)->room_bytes};
    join(&self, model);
    for (const managed_model *next; (next = latest_in_use(&self, models));)
        join(&self, next);
    for (int purpose = 0; purpose <= INGLE_PURPOSE_TRANSCRIBE; purpose++)
        join_one_for(&self, models, (ingle_purpose)purpose);
    uint64_t weight_bytes = 0;
    EACH_MANAGED_MODEL(each, models) {
        weight_bytes += each->latest ? each->latest->info.weight_bytes : 0;
    }
    EACH_MANAGED_MODEL(each, models) {
        if (weight_bytes <= self.room_bytes / 2 && may_join(&self, each))
            join(&self, each);
    }
    return self;
}

/* ---- Their shares ---------------------------------------------------------------------------- */

static double claim_of(const managed_model *model) {
    return (double)(model->latest->bytes - least_of(model)) *
           (model->latest->info.purpose == INGLE_PURPOSE_GENERATE ? GENERATOR_WEIGHT : 1);
}

static uint64_t share_of(const company *self, const managed_model *model) {
    double claims = 1;
    uint64_t wanted_bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        claims += claim_of(self->members[i]);
        wanted_bytes += self->members[i]->latest->bytes;
    }
    if (wanted_bytes <= self->room_bytes)
        return model->latest->bytes;
    double spare = (double)(self->room_bytes - MIN(self->least_bytes, self->room_bytes));
    return MIN(model->latest->bytes,
               least_of(model) + (uint64_t)(spare * claim_of(model) / claims));
}

/* Where those that are loaded have more than their shares, it rather does with less than its own
 * than have one of them leave. */
uint64_t company_grant(const company *self) {
    const managed_model *own = self->members[0];
    uint64_t held = 0, promised = 0, least = 0;
    for (size_t i = 1; i < self->count; i++) {
        const managed_model *other = self->members[i];
        bool is_in = other->state == MODEL_LOADED || other->state == MODEL_LOADING;
        held += is_in ? other->bytes : 0;
        promised += is_in ? other->bytes : share_of(self, other);
        least += is_in ? other->bytes : least_of(other);
    }
    uint64_t room = self->room_bytes, share = share_of(self, own);
    if (held + least_of(own) > room)
        return share;
    if (promised + share <= room)
        return MIN(own->latest->bytes, room - promised);
    return least + least_of(own) <= room ? MIN(share, room - least) : least_of(own);
}

bool company_is_crowded_by(const company *self, const managed_model *other) {
    for (size_t i = 1; i < self->count; i++)
        if (self->members[i] == other)
            return other->bytes > share_of(self, other);
    return false;
}
