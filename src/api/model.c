/* Loading, describing and freeing a model. */
#include "api/model.h"

#include "api/checks.h"
#include "api/modules.h"
#include "api/placement.h"
#include "api/profiler.h"
#include "api/purpose.h"
#include "api/sizing.h"
#include "api/sources.h"
#include "api/transcriber.h"
#include "backend/routing.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread.h"
#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <string.h>

enum { SMALL_CACHE_TOKENS = 65536 }; /* of prefixes that no request holds */

typedef struct loader {
    const char *name;
    ingle_model_options options;
    model_sources sources;
    ingle_model *made;
    step_limits limits;
    backend_needs needs;
    char device_name[64];
    bool only_sizes;
    bool shuns_mtp;
    ingle_error text_fault; /* from the thread that loads the text */
} loader;

static bool begin(loader *load, const char *name, const ingle_model_options *options,
                  bool needs_weights, ingle_error *error) {
    *load =
        (loader){name ? name : INGLE_DEFAULT_MODEL, options ? *options : (ingle_model_options){0}};
    return accept_model_options(&load->options, error) &&
           ((load->made = mem_array(1, sizeof *load->made)) || error_memory(error)) &&
           (load->options.text_only || loras_fetch(&load->made->loras, &load->options, error)) &&
           sources_find(load->name, &load->options, !needs_weights, &load->sources, error) &&
           (load->options.text_only ||
            draft_find_head(&load->made->draft, &load->options, !needs_weights, error));
}

static bool has_draft_model(const loader *load) {
    return load->options.draft_model && !load->made->draft.head;
}

static const char *projector_of(const loader *load) {
    return json_get_string(load->sources.modelfile, "projector");
}

static bool open_network(loader *load, bool config_only, ingle_error *error) {
    ingle_model *model = load->made;
    model_options options =
        loras_apply(&model->loras, sources_network_options(&load->options, config_only));
    options.only_sizes = load->only_sizes;
    options.runs_media = options.runs_speech = true;
    options.drafts = !load->options.no_speculation && !load->options.text_only &&
                     !has_draft_model(load) && !load->shuns_mtp;
    options.draft_head = model->draft.head;
    options.projector = projector_of(load);
    model->network =
        model_open(load->sources.folder ? load->sources.folder : load->name, &options, error);
    if (!model->network || !routing_simulate(&model->network->code, load->options.routing, error))
        return false;
    model->info = model->network->info;
    if (model->info.purpose == INGLE_PURPOSE_GENERATE && load->sources.folder)
        model->info.purpose = api_read_purpose(load->sources.folder);
    if (model->network->reading.classifies) /* its head may be in a later part of a GGUF */
        model->info.purpose = INGLE_PURPOSE_RERANK;
    model->senses = model->network->senses;
    model->senses_fault = model->network->senses_fault;
    if (!model->network->code.reads_whole)
        return true;
    load->options.kv_cache_dtype = NULL; /* an encoder's cache lasts for one layer */
    return !file_is_folder(load->sources.folder) ||
           modules_read_limit(load->sources.folder, &model->info.trained_context, error);
}

static bool has_own_mtp(const ingle_model *model) {
    return model->network->head.name && !model->draft.head;
}

static bool place(loader *load, bool only_sizes, ingle_error *error) {
    ingle_model *model = load->made;
    if (model->network->speech)
        return transcriber_place(model, &load->options, only_sizes, error);
    placement where = {.options = &load->options,
                       .code = &model->network->code,
                       .info = &model->info,
                       .draft = &model->draft,
                       .senses = model->senses,
                       .has_files = !model_is_shape(load->name),
                       .only_sizes = only_sizes};
    if (has_own_mtp(model))
        where.optional_bytes = model->network->head_source->weight_bytes;
    bool ok = placement_choose(&where, error);
    model->device = where.device;
    load->limits = where.limits;
    load->needs = where.needs;
    memcpy(load->device_name, where.device_name, sizeof load->device_name);
    return ok;
}

/* A model that fits, or fits on one device, only without its MTP layer runs without. */
static bool place_or_shed(loader *load, bool only_sizes, ingle_error *error) {
    ingle_model *model = load->made;
    ingle_error fault = {0};
    if (place(load, only_sizes, &fault))
        return true;
    if (!has_own_mtp(model))
        return error_pass(&fault, error);
    bool config_only = !model->network->source->has_files && !model_is_shape(load->name);
    backend_close(model->device);
    model_close(model->network);
    model->device = NULL;
    model->senses = NULL;
    load->shuns_mtp = true;
    if (!open_network(load, config_only, error))
        return false;
    snprintf(model->info.drafter_note, sizeof model->info.drafter_note, "with it, %.240s",
             fault.message);
    return place(load, only_sizes, error);
}

static void describe_text(ingle_model *model) {
    model->info.has_chat_template = model->format != NULL;
    model->info.can_think = model->format && chat_format_can_think(model->format);
    model->info.has_sampling_settings = model->has_sampling_settings;
    if (model->draft.network)
        strcpy(model->info.drafter, "model");
    model->info.is_embedder =
        model->info.purpose == INGLE_PURPOSE_EMBED ||
        (model->rules.is_embedder && model->info.purpose != INGLE_PURPOSE_RERANK);
    model->info.sees_images = !senses_lack(model->senses, NULL, MEDIUM_IMAGE);
    model->info.hears_audio = !senses_lack(model->senses, NULL, MEDIUM_AUDIO);
    chat_syntax syntax = model->format ? chat_format_syntax(model->format) : (chat_syntax){0};
    snprintf(model->info.tool_parser, sizeof model->info.tool_parser, "%s",
             syntax.calls ? syntax.calls->name : "none");
    snprintf(model->info.reasoning_parser, sizeof model->info.reasoning_parser, "%s",
             syntax.reasoning ? syntax.reasoning->name : "none");
}

/* ---- Loading --------------------------------------------------------------------------------- */

static void *load_text(void *argument) {
    loader *load = argument;
    sources_load_text(&load->sources, &load->options, load->made, &load->text_fault);
    return NULL;
}

static void load_text_and_wait(loader *load) {
    pthread_t thread;
    if (thread_start(&thread, load_text, load) == 0)
        pthread_join(thread, NULL);
    else
        load_text(load);
}

/* A large vocabulary takes about as long to load as a small model's weights. But under a limit on
 * reserved memory it comes last, so that the cache's size does not hang on a race. */
static bool load_side_by_side(loader *load, ingle_error *error) {
    pthread_t thread;
    bool threaded =
        system_reservable_bytes() == UINT64_MAX && thread_start(&thread, load_text, load) == 0;
    bool ok = open_network(load, false, error) && place_or_shed(load, false, error);
    if (threaded)
        pthread_join(thread, NULL);
    else if (ok)
        load_text_and_wait(load);
    return ok && error_pass(&load->text_fault, error);
}

/* The text comes first, so that a draft model is refused before any weight is read. */
static bool load_with_draft(loader *load, ingle_error *error) {
    ingle_model *model = load->made;
    load_text_and_wait(load);
    return open_network(load, false, error) && error_pass(&load->text_fault, error) &&
           draft_open(&model->draft, &load->options, model->rules.vocabulary,
                      model->info.vocab_size, error) &&
           place(load, false, error);
}

static drafter_options describe_draft(const loader *load) {
    const draft_model *draft = &load->made->draft;
    if (!draft->network)
        return (drafter_options){0};
    const ingle_model_info *info = &draft->network->info, *own = &load->made->network->info;
    return (drafter_options){.runner = backend_runner(draft->device),
                             .limits = draft->limits,
                             .pace = sizing_pace(draft->device, info),
                             .vocab_size = info->vocab_size,
                             .cost_estimate = (double)info->weight_bytes /
                                              (double)(own->weight_bytes - own->lora_bytes)};
}

static bool check_files(const void *network, ingle_error *error) {
    return !network || checkpoint_check_files(((const model_network *)network)->source, error);
}

static bool check_weights(const void *argument, ingle_error *error) {
    const ingle_model *model = argument;
    return (model->device->needs_no_files || check_files(model->network, error)) &&
           sensing_check_files(&model->encoder, error);
}

static bool has_disk_cache(const loader *load) {
    return DISK_CACHE_IS_BUILT && load->options.disk_cache;
}

static bool describe_disk(loader *load, disk_options *result, ingle_error *error) {
    ingle_model *model = load->made;
    disk_subject subject = {load->name,    load->sources.folder, &load->options, &model->loras,
                            model->device, model->network,       &load->limits,  &load->needs};
    return !has_disk_cache(load) || disk_cache_describe(&model->disk, subject, result, error);
}

/* A draft model's files are not watched from here on: its drafts change only the speed. */
static bool start_engine(loader *load, ingle_error *error) {
    ingle_model *model = load->made;
    engine_options options = {.runner = backend_runner(model->device),
                              .limits = load->limits,
                              .pace = sizing_pace(model->device, &model->info),
                              .hidden_size = model->info.hidden_size,
                              .vocab_size = model->info.vocab_size,
                              .on_step = load->options.on_step,
                              .user = load->options.user,
                              .speculates = !load->options.no_speculation,
                              .works_in_submit = model->info.is_split,
                              .draft = describe_draft(load),
                              .head = model->network->head,
                              .forces_acceptance = load->options.forces_acceptance,
                              .forced_acceptance = load->options.forced_acceptance,
                              .positions = &model->network->reading.positions,
                              .check_weights = check_weights,
                              .weights = model,
                              .threads = load->options.threads};
    if (options.forces_acceptance && !options.head.name && !model->draft.network)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "forced acceptance needs a drafter, and this model has no MTP layer in "
                         "use; add --draft-model, or try shape:qwen3.5-4b");
    /* A card's cache is taken whole. Elsewhere a long run would touch all of it, page by page. */
    if (load->options.small_cache && !load->options.kv_cache_bytes && !model->info.memory_is_free)
        options.most_cached_tokens = SMALL_CACHE_TOKENS;
    if (model->senses)
        options.images = sensing_start(&model->encoder, model->senses, model->device,
                                       load->device_name, load->options.threads);
    memcpy(model->info.device, model->device->description, sizeof model->info.device);
    uint64_t own_cache_bytes =
        model->info.cache_bytes_per_token - model->draft.needs.cache_bytes_per_token;
    if (load->options.profile && !(model->profile = profiler_attach(&options, &model->network->code,
                                                                    own_cache_bytes, error)))
        return false;
    return describe_disk(load, &options.disk, error) &&
           (model->core = engine_new(&options, error)) != NULL;
}

static bool load_to_run(loader *load, ingle_error *error) {
    ingle_model *model = load->made;
    if (has_disk_cache(load) &&
        !disk_cache_begin(&model->disk, &load->options, load->sources.folder, &model->loras, error))
        return false;
    bool ok = has_draft_model(load) ? load_with_draft(load, error) : load_side_by_side(load, error);
    return check_files(model->network, error) && check_files(model->draft.network, error) && ok &&
           (model->speech
                ? transcriber_start(model, load->sources.folder, error)
                : reader_prepare(model, load->sources.folder, error) && start_engine(load, error));
}

/* A tokenizer serves even if its model is of a family that ingle does not run. */
static bool load_text_alone(loader *load, ingle_error *error) {
    ingle_model *model = load->made;
    if (!sources_load_text(&load->sources, &load->options, model, error))
        return false;
    if (!open_network(load, true, NULL))
        model->info.vocab_size = tokenizer_size(model->rules.vocabulary);
    model_close(model->network);
    model->network = NULL;
    model->senses = senses_open(load->sources.folder ? load->sources.folder : load->name,
                                projector_of(load), true, &model->senses_fault);
    return model->senses || model->senses_fault.status != INGLE_ERROR_MEMORY || error_memory(error);
}

ingle_model *ingle_model_load(const char *name, const ingle_model_options *options,
                              ingle_error *error) {
    bool text_only = options && options->text_only;
    loader load;
    bool ok = begin(&load, name, options, !text_only, error) &&
              (text_only ? load_text_alone(&load, error) : load_to_run(&load, error)) &&
              chat_bar_media_tokens(load.made->senses, load.made->rules.vocabulary, error);
    if (ok) {
        describe_text(load.made);
        load.made->info.folder = load.made->folder = load.sources.folder;
        load.sources.folder = NULL;
        load.made->info.loras = load.made->loras.items;
        load.made->info.lora_count = load.made->loras.count;
    } else {
        ingle_model_free(load.made);
    }
    sources_free(&load.sources);
    return ok ? load.made : NULL;
}

void ingle_model_free(ingle_model *model) {
    if (!model)
        return;
    engine_free(model->core);
    transcriber_free(model->speech);
    free(model->profile);
    free(model->disk.folder);
    free(model->disk.models);
    sensing_stop(&model->encoder);
    if (!model->network)
        senses_close(model->senses);
    draft_close(&model->draft);
    backend_close(model->device);
    model_close(model->network);
    loras_free(&model->loras);
    pair_format_free(&model->pairs);
    chat_format_free(model->format);
    request_rules_free(&model->rules);
    free(model->folder);
    free(model);
}

/* ---- Describing ------------------------------------------------------------------------------ */

/* The weights' headers know more than config.json does, but need not have been downloaded. */
static bool open_for_inspection(loader *load, ingle_error *error) {
    ingle_error fault = {0};
    load->only_sizes = true;
    if (open_network(load, false, &fault))
        return true;
    return fault.status == INGLE_ERROR_NOT_FOUND ? open_network(load, true, error)
                                                 : error_pass(&fault, error);
}

static bool size_for_inspection(loader *load, ingle_error *error) {
    ingle_error fault = {0};
    return place_or_shed(load, true, &fault) ||
           (fault.status == INGLE_ERROR_MEMORY && load->made->info.memory_bytes) ||
           error_pass(&fault, error);
}

bool ingle_inspect(const char *name, const ingle_model_options *options, ingle_model_info *info,
                   ingle_error *error) {
    loader load;
    bool ok = begin(&load, name, options, false, error) && open_for_inspection(&load, error) &&
              (!has_draft_model(&load) || draft_inspect(&load.made->draft, &load.options, error)) &&
              size_for_inspection(&load, error) &&
              sources_load_format(&load.sources, &load.options, &load.made->format, error);
    if (ok) {
        describe_text(load.made);
        *info = load.made->info;
        info->cache_bytes = 0;
    }
    sources_free(&load.sources);
    ingle_model_free(load.made);
    return ok;
}

const ingle_model_info *ingle_model_describe(const ingle_model *model) {
    return &model->info;
}

void ingle_model_stats(ingle_model *model, ingle_stats *stats) {
    if (model->core)
        engine_stats(model->core, stats);
    else if (model->speech)
        batcher_stats(model->speech->windows, stats);
    else
        *stats = (ingle_stats){.healthy = true};
    stats->weights_changed = !stats->healthy && !check_weights(model, NULL);
}

bool api_has_tokenizer(const ingle_model *model, ingle_error *error) {
    return error_pass(&model->tokenizer_fault, error);
}

bool api_has_engine(const ingle_model *model, ingle_error *error) {
    if (model->speech)
        return ingle_purpose_check(model->info.purpose, INGLE_PURPOSE_GENERATE, NULL, error);
    return model->core || error_set(error, INGLE_ERROR_ARGUMENT,
                                    "the model was loaded with text_only, so it cannot run");
}
