#include "server/caller.h"

#include "server/job.h"
#include "server/model_manager.h"

#include <stdio.h>
#include <string.h>

/* The key's names are looked up as a request's would be, so either may be an alias. */
static bool means(const model_manager *models, const char *name, const char *model,
                  const char *lora) {
    if (model_manager_only(models))
        return job_names_match(name, lora ? lora : model);
    const managed_model *meant = model_manager_find(models, name, NULL);
    return meant && strcmp(meant->name, model) == 0;
}

bool caller_may_use(const caller *self, const model_manager *models, const char *model,
                    const char *lora) {
    for (const char *rest = self->limits.models; *rest; rest += *rest == ',') {
        char name[CATALOG_NAME_BYTES];
        size_t size = strcspn(rest, ",");
        catalog_copy_name(name, rest, size);
        if (model && means(models, name, model, lora))
            return true;
        rest += size;
    }
    return !*self->limits.models;
}

bool caller_check_model(const caller *self, const model_manager *models, const char *model,
                        const char *lora, failure *problem) {
    if (caller_may_use(self, models, model, lora))
        return true;
    error_write(&problem->error, INGLE_ERROR_ARGUMENT,
                "the key '%s' may not use that model, or the server has none of that name; the key "
                "may use only: %.300s",
                self->name, self->limits.models);
    failure_write(problem, 403, "model_not_allowed", "model");
    return false;
}
