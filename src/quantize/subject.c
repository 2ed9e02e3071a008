#include "quantize/subject.h"

#include "api/checks.h"
#include "api/fetching.h"
#include "api/sources.h"
#include "checkpoint/checkpoint.h"

#include <stdlib.h>

bool subject_open(subject *self, const char *name, const ingle_model_options *given, unsigned flags,
                  ingle_error *error) {
    ingle_model_options options = *given;
    *self = (subject){0};
    name = name ? name : INGLE_DEFAULT_MODEL;
    if (model_is_shape(name))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "%.64s has only random weights; name a checkpoint", name);
    fetch_purpose purpose = flags & SUBJECT_TEXT ? FETCH_WITH_TOKENIZER : FETCH_WEIGHTS;
    if (!accept_model_options(&options, error) || !loras_fetch_one(&self->loras, &options, error) ||
        !(self->folder = fetching_resolve(name, &options, purpose, error)))
        return false;
    model_options settings = loras_apply(&self->loras, sources_network_options(&options, false));
    settings.only_plans = flags & SUBJECT_ONLY_PLANS;
    if (settings.only_plans)
        settings.lora_use = flags & SUBJECT_TEXT ? LORA_MERGE_TO_FLOATS : LORA_MERGE;
    options.text_only = true;
    return (self->network = model_open(self->folder, &settings, error)) &&
           (!(flags & SUBJECT_TEXT) ||
            (self->text = ingle_model_load(self->folder, &options, error)));
}

bool subject_check_files(const subject *self, ingle_error *error) {
    return !self->network || checkpoint_check_files(self->network->source, error);
}

void subject_close(subject *self) {
    model_close(self->network);
    ingle_model_free(self->text);
    loras_free(&self->loras);
    free(self->folder);
    *self = (subject){0};
}
