#include "quantize/subject.h"

#include "api/checks.h"
#include "api/fetching.h"
#include "api/sources.h"
#include "base/memory.h"
#include "checkpoint/widening.h"
#include "models/senses.h"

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

bool subject_keep_encoder(model_network *network, ingle_error *error) {
    const checkpoint *tower = network->senses ? senses_checkpoint(network->senses) : NULL;
    checkpoint *source = network->source;
    if (tower && !MEM_GROW(source->entries, source->entry_capacity,
                           source->entry_count + tower->entry_count))
        return error_memory(error);
    for (size_t i = 0; tower && i < tower->entry_count; i++) {
        checkpoint_entry entry = tower->entries[i];
        entry.is_encoder = true;
        entry.is_free = false;
        if (format_is_quantized(entry.format) && !tower->quantization.object) {
            entry.format = (weight_format){FLOAT_BF16}; /* MLX has no other maker's formats */
            entry.values = view_widen(source, entry.values, entry.format.type);
        }
        source->entries[source->entry_count++] = entry;
    }
    return error_pass(&source->fault, error);
}

bool subject_check_files(const subject *self, ingle_error *error) {
    return !self->network || model_check_files(self->network, error);
}

void subject_close(subject *self) {
    model_close(self->network);
    ingle_model_free(self->text);
    loras_free(&self->loras);
    free(self->folder);
    *self = (subject){0};
}
