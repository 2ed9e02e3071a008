#include "quantize/mtp.h"

#include "api/sources.h"
#include "base/memory.h"
#include "base/model_files.h"

#include <stdio.h>

static bool add_entries(checkpoint *model, const checkpoint *layer) {
    if (!MEM_GROW(model->entries, model->entry_capacity, model->entry_count + layer->entry_count))
        return false;
    for (size_t i = 0; i < layer->entry_count; i++) {
        checkpoint_entry *entry = &model->entries[model->entry_count++];
        *entry = layer->entries[i];
        entry->is_encoder = true; /* in that no figure of the model's counts it */
        entry->is_free = false;
    }
    return true;
}

bool mtp_keep(kept_mtp *self, const subject *model, const ingle_model_options *loading,
              bool is_rotated, const char *folder, thread_pool *workers, reporter progress,
              ingle_error *error) {
    model_options settings = sources_network_options(loading, false);
    settings.only_plans = settings.only_sizes = settings.drafts = true;
    ingle_error fault = {0};
    /* Some checkpoints open only with their adapter, which turns them to floats. */
    if (!(self->network = model_open(model->folder, &settings, &fault)))
        return fault.status != INGLE_ERROR_MEMORY || error_memory(error);
    const char *reason = is_rotated && self->network->head.name
                             ? "it would read the model's states unrotated"
                             : self->network->info.drafter_note;
    if (*reason)
        snprintf(self->note, sizeof self->note, "the copy has no MTP layer: %.220s", reason);
    if (*reason || !self->network->head.name)
        return true;
    const checkpoint *layer = self->network->head_source;
    shard_writer output;
    bool ok = shards_open_beside(&output, layer, folder, MODEL_MTP_FILE, error) &&
              shards_finish(&output, workers, progress, error) &&
              model_check_files(self->network, error) &&
              (add_entries(model->network->source, layer) || error_memory(error));
    self->bytes = output.bytes;
    shards_close(&output);
    return ok;
}
