#include "api/fetching.h"

#include "api/sources.h"
#include "checkpoint/names.h"
#include "hub/hub.h"

typedef struct demands {
    const ingle_model_options *options;
    fetch_purpose purpose;
} demands;

static bool check_tokenizer(const char *folder, ingle_model_options options, ingle_error *error) {
    options.text_only = true;
    ingle_model *text = ingle_model_load(folder, &options, error);
    bool loads = text != NULL;
    ingle_model_free(text);
    return loads;
}

static bool check_fit(const char *folder, const ingle_model_options *options, ingle_error *error) {
    ingle_model_info info;
    return ingle_inspect(folder, options, &info, error) &&
           (info.context ||
            error_set(error, INGLE_ERROR_MEMORY,
                      "its weights (%s) and cache do not fit in the share of %s of memory that it "
                      "may use; choose a smaller or more quantized model, or lower --max-model-len",
                      string_bytes(info.weight_bytes).text, string_bytes(info.memory_bytes).text));
}

static bool vet(const void *context, const char *folder, ingle_error *error) {
    const demands *asked = context;
    if (model_is_draft_head(folder)) /* it is checked against the model that it serves */
        return true;
    model_options network = sources_network_options(asked->options, true);
    return model_check(folder, &network, error) &&
           (asked->purpose == FETCH_WEIGHTS || check_tokenizer(folder, *asked->options, error)) &&
           (asked->purpose != FETCH_TO_RUN || check_fit(folder, asked->options, error));
}

char *fetching_resolve_model(const char *name, const ingle_model_options *options,
                             fetch_purpose purpose, json_object **modelfile, ingle_error *error) {
    if (modelfile)
        *modelfile = NULL;
    hub_options hub = {.text_only = purpose == FETCH_TEXT || purpose == FETCH_TOKENIZER,
                       .refresh = purpose == FETCH_UPDATE,
                       .wants_tokenizer = purpose == FETCH_TOKENIZER,
                       .wants_adapter = purpose == FETCH_ADAPTER,
                       .modelfile = modelfile,
                       .progress = options->progress,
                       .on_notice = options->on_notice,
                       .user = options->user,
                       .vet = vet,
                       .vet_context = &(demands){options, purpose},
                       .vet_tensors = names_check_index};
    return hub_resolve(name, &hub, error);
}

char *fetching_resolve(const char *name, const ingle_model_options *options, fetch_purpose purpose,
                       ingle_error *error) {
    return fetching_resolve_model(name, options, purpose, NULL, error);
}
