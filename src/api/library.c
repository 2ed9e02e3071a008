/* What ingle.h offers without a model. */
#include "api/fetching.h"
#include "base/error.h"
#include "hub/hub.h"
#include "models/model.h"

#include <stdlib.h>

const char *ingle_version(void) {
    return INGLE_VERSION;
}

char *ingle_pull(const char *id, ingle_progress_fn *progress, void *user, ingle_error *error) {
    return ingle_pull_with(id, &(ingle_model_options){.progress = progress, .user = user}, error);
}

/* Only the weights' own headers show that they are what the configuration says. */
char *ingle_pull_with(const char *id, const ingle_model_options *options, ingle_error *error) {
    ingle_model_options given = {0};
    if (options)
        given = (ingle_model_options){.tokenizer = options->tokenizer,
                                      .progress = options->progress,
                                      .user = options->user,
                                      .on_notice = options->on_notice};
    id = id ? id : INGLE_DEFAULT_MODEL;
    char *folder = fetching_resolve(id, &given, FETCH_UPDATE, error);
    if (!folder || model_check(folder, &(model_options){0}, error))
        return folder;
    error_write_prefix(error, "cannot run %.400s", id);
    free(folder);
    return NULL;
}

typedef struct visitor {
    void (*visit)(void *user, const ingle_cached_model *entry);
    void *user;
} visitor;

static void visit_with_support(void *user, const ingle_cached_model *entry) {
    const visitor *caller = user;
    ingle_cached_model judged = *entry;
    /* A family that is not known may wrap one that is, and a download may have been refused. */
    judged.supported =
        (entry->complete && model_family_is_supported(entry->family)) ||
        model_check(entry->folder, &(model_options){.config_only = !entry->complete}, NULL);
    caller->visit(caller->user, &judged);
}

bool ingle_list(void (*visit)(void *user, const ingle_cached_model *model), void *user,
                ingle_error *error) {
    return hub_list(visit_with_support, &(visitor){visit, user}, error);
}
