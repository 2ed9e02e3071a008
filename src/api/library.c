/* What ingle.h offers without a model. */
#include "api/fetching.h"
#include "api/purpose.h"
#include "base/gguf.h"
#include "hub/hub.h"
#include "models/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

typedef struct verdict {
    char family[sizeof((ingle_model_info){0}).family];
    ingle_error fault;
    bool is_damaged; /* or cut short */
} verdict;

/* One that cannot run is shown with GGUF's own name for its family. */
static bool judge_gguf(const char *path, verdict *found) {
    model_network *network = model_open(path, &(model_options){.only_sizes = true}, &found->fault);
    gguf_file file = {0};
    const char *family = network ? network->info.family : "";
    ingle_error fault = {0};
    if (!network && gguf_open(path, &file, &fault))
        gguf_get_string(&file, "general.architecture", &family, NULL);
    found->is_damaged = fault.status == INGLE_ERROR_FORMAT;
    size_t size = strspn(family, "abcdefghijklmnopqrstuvwxyz0123456789_-."); /* it is shown */
    snprintf(found->family, sizeof found->family, "%.*s", (int)size, family);
    bool runs = network != NULL;
    gguf_close(&file);
    model_close(network);
    return runs;
}

static void visit_with_support(void *user, const ingle_cached_model *entry) {
    const visitor *caller = user;
    ingle_cached_model judged = *entry;
    verdict found = {0};
    if (file_is_folder(entry->folder)) {
        /* A family that is not known may wrap one that is, and a download may have been refused. */
        judged.supported =
            (entry->complete && model_family_is_supported(entry->family)) ||
            model_check(entry->folder, &(model_options){.config_only = !entry->complete}, NULL);
    } else if (entry->complete) {
        judged.supported = judge_gguf(entry->folder, &found) && !entry->fault;
        judged.family = found.family;
        if (!judged.supported && !entry->fault) {
            judged.fault = found.fault.message;
            judged.complete = !found.is_damaged;
        }
    }
    judged.purpose = api_read_purpose(entry->folder);
    caller->visit(caller->user, &judged);
}

bool ingle_list(void (*visit)(void *user, const ingle_cached_model *model), void *user,
                ingle_error *error) {
    return hub_list(visit_with_support, &(visitor){visit, user}, error);
}
