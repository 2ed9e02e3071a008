#include "api/transcriber.h"

#include "api/model.h"
#include "api/placement.h"
#include "backend/split.h"
#include "base/memory.h"

#include <string.h>

/* A sequence's cache is taken whole, and is 25 MB for whisper-base and 335 MB for the large ones.
 */
enum { FEW_SEQUENCES = 4, MANY_SEQUENCES = 16, USUAL_CACHE_BYTES = 1500000000 };

static int32_t choose_sequences(const model_network *network, const ingle_model_options *options) {
    step_limits one = batcher_decoder_limits(network->speech, 1);
    uint64_t each = (uint64_t)one.pages * (uint64_t)one.page_size * network->code.cache_count *
                    (uint64_t)program_kv_cache_width(network->code.caches) * sizeof(uint16_t);
    uint64_t usual = options->memory_budget_bytes ? FEW_SEQUENCES
                                                  : MIN(USUAL_CACHE_BYTES / each, MANY_SEQUENCES);
    uint64_t wanted = options->max_num_seqs ? (uint64_t)options->max_num_seqs : usual;
    if (options->memory_budget_bytes) /* the number may be meant for a chat model beside it */
        wanted = MIN(wanted, MANY_SEQUENCES);
    if (options->kv_cache_bytes)
        wanted = MIN(wanted, options->kv_cache_bytes / each);
    return (int32_t)MAX(wanted, 1);
}

/* Chooses the device and the number of sequences, with the weights of both programs. */
static bool try_out(ingle_model *model, const ingle_model_options *options, placement *trial,
                    ingle_error *error) {
    const model_network *network = model->network;
    for (int32_t sequences = choose_sequences(network, options);; sequences /= 2) {
        ingle_error fault = {0};
        model->info = network->info;
        model->info.sequences = sequences;
        *trial = (placement){.options = options,
                             .code = &network->code,
                             .info = &model->info,
                             .only_sizes = true,
                             .keeps_limits = true,
                             .stays_whole = true,
                             .limits = batcher_decoder_limits(network->speech, sequences)};
        bool ok = placement_choose(trial, &fault);
        if (ok || fault.status != INGLE_ERROR_MEMORY || sequences == 1)
            return ok || error_pass(&fault, error);
        backend_close(trial->device);
    }
}

static bool place_both(ingle_model *model, const placement *trial, bool only_sizes,
                       ingle_error *error) {
    const whisper *network = model->network->speech;
    ingle_model_options options = *trial->options;
    options.device = trial->device_name;
    ingle_model_info *info = &model->info,
                     sizes[2] = {{.weight_bytes = info->weight_bytes - network->encoder_bytes},
                                 {.weight_bytes = network->encoder_bytes}};
    placement decoder = {.options = &options,
                         .code = trial->code,
                         .info = sizes,
                         .only_sizes = only_sizes,
                         .keeps_limits = true,
                         .stays_whole = true,
                         .limits = trial->limits};
    placement other = decoder;
    other.code = &network->encoder;
    other.info++;
    other.limits = batcher_encoder_limits(network);
    bool ok = placement_choose(&decoder, error) && placement_choose(&other, error);
    model->device = decoder.device;
    model->speech->encoder = other.device;
    info->context = ok ? network->context : 0;
    info->cache_bytes_per_token =
        info->cache_bytes / (uint64_t)decoder.limits.pages / (uint64_t)decoder.limits.page_size;
    info->scratch_bytes += sizes[1].scratch_bytes + sizes[1].cache_bytes;
    info->total_bytes = info->weight_bytes + info->scratch_bytes + info->cache_bytes;
    return ok;
}

bool transcriber_place(ingle_model *model, const ingle_model_options *options, bool only_sizes,
                       ingle_error *error) {
    if (options->draft_model || options->lora_count)
        return error_set(error, INGLE_ERROR_UNSUPPORTED, "Whisper takes no %s",
                         options->draft_model ? "draft model" : "adapters; merge this one first");
    ingle_model_options own = *options;
    char first_device[64]; /* of a list */
    if (own.device && split_next_name(&own.device, first_device, sizeof first_device))
        own.device = first_device;
    placement trial = {0};
    bool ok = ((model->speech = mem_array(1, sizeof *model->speech)) || error_memory(error)) &&
              try_out(model, &own, &trial, error) && place_both(model, &trial, only_sizes, error);
    backend_close(trial.device); /* only now, so that a GPU's driver is started once */
    return ok;
}

static bool check_files(const void *network, ingle_error *error) {
    return model_check_files(network, error);
}

bool transcriber_start(ingle_model *model, const char *folder, ingle_error *error) {
    transcriber *self = model->speech;
    const whisper *network = model->network->speech;
    memcpy(model->info.device, model->device->description, sizeof model->info.device);
    batcher_options options = {network,
                               self->encoder,
                               model->device,
                               model->info.sequences,
                               model->info.cache_bytes_per_token,
                               check_files,
                               model->network};
    return api_has_tokenizer(model, error) &&
           speech_rules_read(&self->rules, folder, model->rules.vocabulary, network->vocab,
                             network->context, error) &&
           (self->bank = mel_new(mel_whisper_settings(network->bands), error)) &&
           (self->windows = batcher_new(options, error));
}

void transcriber_free(transcriber *self) {
    if (!self)
        return;
    batcher_free(self->windows);
    backend_close(self->encoder);
    speech_rules_free(&self->rules);
    free(self->bank);
    free(self);
}
