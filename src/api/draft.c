#include "api/draft.h"

#include "api/fetching.h"
#include "api/sources.h"
#include "base/memory.h"

#include <string.h>

/* Models of one series often differ in a few control tokens at the end. */
enum { MAX_EXTRA_TOKENS = 256 };

#define REMEDY "; choose a smaller model of the same series"

static bool refuse_size(int32_t own, int32_t other, ingle_error *error) {
    return error_set(error, INGLE_ERROR_ARGUMENT,
                     "its vocabulary has %d tokens, but the main model's has %d" REMEDY, own,
                     other);
}

static bool compare_tokenizers(const tokenizer *own, const tokenizer *other, ingle_error *error) {
    int32_t own_count = tokenizer_size(own), other_count = tokenizer_size(other);
    if (abs(own_count - other_count) > MAX_EXTRA_TOKENS)
        return refuse_size(own_count, other_count, error);
    for (int32_t id = 0; id < MIN(own_count, other_count); id++) {
        size_t own_size, other_size;
        const char *own_bytes = tokenizer_bytes(own, id, &own_size);
        const char *other_bytes = tokenizer_bytes(other, id, &other_size);
        bool is_same = own_size == other_size &&
                       (own_size == 0 || memcmp(own_bytes, other_bytes, own_size) == 0);
        if (!is_same && !tokenizer_is_special(own, id) && !tokenizer_is_special(other, id))
            return error_set(
                error, INGLE_ERROR_ARGUMENT,
                "its vocabulary is not the main model's: they differ at token %d" REMEDY, id);
    }
    return true;
}

/* Leaves *folder NULL for a shape. */
static bool open_network(draft_model *self, const ingle_model_options *options, bool config_only,
                         char **folder, ingle_error *error) {
    const char *name = options->draft_model;
    ingle_model_options whole = *options;
    whole.layers = 0;
    fetch_purpose purpose = config_only ? FETCH_TEXT : FETCH_WEIGHTS;
    if (!model_is_shape(name) && !(*folder = fetching_resolve(name, &whole, purpose, error)))
        return false;
    model_options settings = sources_network_options(&whole, config_only);
    model_close(self->network);
    return (self->network = model_open(*folder ? *folder : name, &settings, error)) != NULL;
}

/* Without two tokenizers, there are only the sizes to go by. */
static bool check_vocabulary(const draft_model *self, const char *folder, const tokenizer *other,
                             int32_t vocab_size, ingle_error *error) {
    tokenizer *own = NULL;
    if (folder && other && !sources_load_tokenizer(folder, &own, error))
        return false;
    int32_t own_size = self->network->info.vocab_size;
    bool ok = own ? compare_tokenizers(own, other, error)
                  : own_size == vocab_size || refuse_size(own_size, vocab_size, error);
    tokenizer_free(own);
    return ok;
}

static bool blame(const ingle_model_options *options, ingle_error *error) {
    return error_prefix(error, "cannot use the draft model %s", options->draft_model);
}

bool draft_find_head(draft_model *self, const ingle_model_options *options, bool config_only,
                     ingle_error *error) {
    const char *name = options->draft_model;
    if (!name || model_is_shape(name))
        return true;
    if (model_is_draft_head(name))
        return (self->head = mem_string(name)) || error_memory(error);
    ingle_model_options whole = *options;
    whole.layers = 0;
    char *folder = fetching_resolve(name, &whole, FETCH_TEXT, error);
    bool ok = folder && (!model_is_draft_head(folder) ||
                         (self->head = fetching_resolve(
                              name, &whole, config_only ? FETCH_TEXT : FETCH_WEIGHTS, error)));
    free(folder);
    return ok || blame(options, error);
}

bool draft_open(draft_model *self, const ingle_model_options *options, const tokenizer *vocabulary,
                int32_t vocab_size, ingle_error *error) {
    char *text_folder = NULL, *folder = NULL;
    bool ok = open_network(self, options, true, &text_folder, error) &&
              check_vocabulary(self, text_folder, vocabulary, vocab_size, error) &&
              open_network(self, options, false, &folder, error) &&
              (!self->network->code.reads_whole || model_can_predict(self->network, error));
    free(text_folder);
    free(folder);
    return ok || blame(options, error);
}

bool draft_inspect(draft_model *self, const ingle_model_options *options, ingle_error *error) {
    char *folder = NULL;
    bool ok = open_network(self, options, true, &folder, error);
    free(folder);
    return ok || blame(options, error);
}

void draft_close(draft_model *self) {
    backend_close(self->device);
    model_close(self->network);
    free(self->head);
}
