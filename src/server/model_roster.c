/* The manager's models by name. */
#include "base/memory.h"
#include "server/model_manager_state.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum { NAMES_SHOWN = 8 };

managed_model *model_manager_only(const model_manager *self) {
    return self->only;
}

managed_model *model_manager_first(const model_manager *self) {
    return TAILQ_FIRST(&self->models);
}

managed_model *roster_make(model_manager *self, const char *name) {
    managed_model *model = mem_array(1, sizeof *model + strlen(name) + 1);
    if (model) {
        memcpy(model->name, name, strlen(name) + 1);
        model->served = (served_model){NULL, model->name, time(NULL), self->store};
        model->counts.name = model->name;
        model->stay_seconds = INFINITY;
    }
    return model;
}

managed_model *roster_place(model_manager *self, const char *name) {
    managed_model *next = model_manager_first(self);
    while (next && strcmp(next->name, name) < 0)
        next = TAILQ_NEXT(next, link);
    if (next && strcmp(next->name, name) == 0)
        return next;
    managed_model *model = roster_make(self, name);
    if (model && next)
        TAILQ_INSERT_BEFORE(next, model, link);
    else if (model)
        TAILQ_INSERT_TAIL(&self->models, model, link);
    return model;
}

static void list_choices(const model_manager *self, buffer *text) {
    size_t count = 0;
    EACH_MANAGED_MODEL(each, self) {
        if (each->latest && count++ < NAMES_SHOWN)
            buffer_add_format(text, "%s%s", count > 1 ? ", " : "there are: ", each->name);
    }
    if (count > NAMES_SHOWN)
        buffer_add_format(text, " and %zu more in /v1/models", count - NAMES_SHOWN);
    if (count == 0)
        buffer_add_string(text, "there are none until `ingle pull` or `ingle link` adds one");
}

static void refuse_name(const model_manager *self, const char *name, failure *problem) {
    const catalog_entry *unfit = catalog_match(&self->known, name);
    buffer choices = {0};
    list_choices(self, &choices);
    if (!*name)
        (void)failure_invalid(problem, "model", "must name a model; %s", buffer_string(&choices));
    else if (unfit)
        error_write(&problem->error, INGLE_ERROR_NOT_FOUND, "the model '%s' is not offered: %s",
                    name, unfit->fault.message);
    else
        error_write(&problem->error, INGLE_ERROR_NOT_FOUND, "there is no model '%.200s'; %s", name,
                    buffer_string(&choices));
    if (*name)
        failure_write(problem, 404, "model_not_found", "model");
    buffer_free(&choices);
}

/* The default model, or else the only one. Other tools' count only if ingle has none. `purpose` may
 * be NULL. */
static managed_model *find_unnamed(const model_manager *self, const ingle_purpose *purpose) {
    managed_model *last = NULL;
    size_t own_count = 0, count = 0;
    EACH_MANAGED_MODEL(each, self) {
        if (!each->latest || (purpose && each->latest->info.purpose != *purpose))
            continue;
        if (strcmp(each->name, INGLE_DEFAULT_MODEL) == 0)
            return each;
        own_count += !*each->latest->tool;
        last = own_count && *each->latest->tool ? last : each;
        count++;
    }
    return own_count == 1 || count == 1 ? last : NULL;
}

static bool offers_any_for(const model_manager *self, ingle_purpose purpose) {
    EACH_MANAGED_MODEL(each, self) {
        if (each->latest && each->latest->info.purpose == purpose)
            return true;
    }
    return false;
}

static managed_model *find(const model_manager *self, const char *name, ingle_purpose purpose,
                           failure *problem) {
    if (self->only)
        return self->only;
    const catalog_entry *meant = *name ? catalog_match(&self->known, name) : NULL;
    managed_model *found =
        *name ? NULL : find_unnamed(self, offers_any_for(self, purpose) ? &purpose : NULL);
    EACH_MANAGED_MODEL(each, self) {
        found = meant && each->latest == meant ? each : found;
    }
    if (!found && problem)
        refuse_name(self, name, problem);
    return found;
}

managed_model *model_manager_find(const model_manager *self, const char *name, failure *problem) {
    return find(self, name, INGLE_PURPOSE_GENERATE, problem);
}

managed_model *roster_find(const model_manager *self, const model_ticket *ticket,
                           failure *problem) {
    return find(self, ticket->name,
                ticket->work ? ticket->work->protocol->purpose : INGLE_PURPOSE_GENERATE, problem);
}

const catalog_entry *model_manager_match(const model_manager *self, const char *name) {
    return catalog_match(&self->known, name);
}

void roster_take_catalog(model_manager *self) {
    catalog_free(&self->known);
    self->known = self->found;
    self->found = (catalog){0};
    EACH_MANAGED_MODEL(each, self) {
        each->latest = NULL;
    }
    for (size_t i = 0; i < self->known.count; i++) {
        const catalog_entry *latest = &self->known.entries[i];
        managed_model *model = latest->fault.status ? NULL : roster_place(self, latest->name);
        if (model) {
            model->latest = latest;
            model->served.created = latest->created;
        }
    }
}
