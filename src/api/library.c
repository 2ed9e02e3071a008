/* What ingle.h offers without a model. */
#include "base/error.h"
#include "hub/hub.h"
#include "models/model.h"

const char *ingle_version(void) {
    return INGLE_VERSION;
}

char *ingle_pull(const char *id, ingle_progress_fn *progress, void *user, ingle_error *error) {
    hub_options options = {.refresh = true, .progress = progress, .user = user};
    return hub_resolve(id ? id : INGLE_DEFAULT_MODEL, &options, error);
}

typedef struct visitor {
    void (*visit)(void *user, const ingle_cached_model *entry);
    void *user;
} visitor;

static void visit_with_support(void *user, const ingle_cached_model *entry) {
    const visitor *caller = user;
    ingle_cached_model judged = *entry;
    judged.supported = model_family_is_supported(entry->family);
    caller->visit(caller->user, &judged);
}

bool ingle_list(void (*visit)(void *user, const ingle_cached_model *model), void *user,
                ingle_error *error) {
    return hub_list(visit_with_support, &(visitor){visit, user}, error);
}
