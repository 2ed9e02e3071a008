#include "models/model.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf/source.h"
#include "checkpoint/names.h"
#include "models/encoding.h"
#include "models/families.h"
#include "models/passes.h"
#include "models/senses.h"
#include "models/shapes.h"
#include "models/whisper.h"

#include <stdio.h>

typedef enum type_kind {
    TYPE_PLAIN,
    TYPE_WITH_TEXT, /* its language model alone has the name with "_text" after it */
    TYPE_WRAPPER,   /* its text_config may name any family, and `build` is the usual one */
    TYPE_ENCODER,
} type_kind;

typedef struct family_row {
    const char *name; /* config.json's model_type */
    void (*build)(builder *build);
    type_kind kind;
    tied_by tied_by;
    bool is_bare_in_mlx;
} family_row;

static const family_row registry[] = {
    {"bert", bert_build, TYPE_ENCODER},
    {"camembert", roberta_build, TYPE_ENCODER},
    {"distilbert", distilbert_build, TYPE_ENCODER},
    {"gemma3", gemma3_build, TYPE_WITH_TEXT},
    {"gemma4", gemma4_build, TYPE_WITH_TEXT},
    {"gemma4_unified", gemma4_unified_build, TYPE_WITH_TEXT},
    {"glm", glm_build},
    {"glm4", glm4_build},
    {"glm46v", glm4v_build, TYPE_WRAPPER},
    {"glm4_moe", glm4_moe_build},
    {"glm4_moe_lite", glm4_moe_lite_build},
    {"glm4v", glm4v_build, TYPE_WITH_TEXT, TIED_BY_EITHER},
    {"glm4v_moe", glm4v_moe_build, TYPE_WITH_TEXT, TIED_BY_EITHER},
    {"gpt_oss", gpt_oss_build},
    {"idefics3", llama_build, TYPE_WRAPPER, .is_bare_in_mlx = true},
    {"llama", llama_build},
    {"llama4", llama4_build, TYPE_WITH_TEXT, TIED_BY_INNER},
    {"ministral3", ministral3_build},
    {"mistral", mistral_build},
    {"mistral3", mistral_build, TYPE_WRAPPER},
    {"modernbert", modernbert_build, TYPE_ENCODER},
    {"mpnet", mpnet_build, TYPE_ENCODER},
    {"nomic_bert", nomic_bert_build, TYPE_ENCODER},
    {"qwen2", qwen2_build},
    {"qwen2_5_vl", qwen2_vl_build, TYPE_WITH_TEXT, TIED_BY_EITHER},
    {"qwen2_moe", qwen2_moe_build},
    {"qwen2_vl", qwen2_vl_build, TYPE_WITH_TEXT, TIED_BY_EITHER},
    {"qwen3", qwen3_build},
    {"qwen3_5", qwen3_5_build, TYPE_WITH_TEXT},
    {"qwen3_5_moe", qwen3_5_moe_build, TYPE_WITH_TEXT},
    {"qwen3_moe", qwen3_moe_build},
    {"qwen3_next", qwen3_next_build},
    {"qwen3_omni_moe", qwen3_omni_moe_build, TYPE_WITH_TEXT},
    {"qwen3_vl", qwen3_vl_build, TYPE_WITH_TEXT},
    {"qwen3_vl_moe", qwen3_vl_moe_build, TYPE_WITH_TEXT},
    {"roberta", roberta_build, TYPE_ENCODER},
    {"smolvlm", llama_build, TYPE_WRAPPER, .is_bare_in_mlx = true},
    {"whisper", whisper_build},
    {"xlm-roberta", roberta_build, TYPE_ENCODER},
};

static const family_row *find_family(const char *name) {
    for (const family_row *row = registry; row < registry + COUNT_OF(registry); row++) {
        const char *rest = string_starts_with(name, row->name) ? name + strlen(row->name) : "?";
        if (!*rest || (row->kind == TYPE_WITH_TEXT && strcmp(rest, "_text") == 0))
            return row;
    }
    return NULL;
}

bool model_family_is_supported(const char *family) {
    return find_family(family) != NULL;
}

bool model_is_encoder(const json_object *settings) {
    const char *name = json_get_string(settings, "model_type");
    const family_row *family = name ? find_family(name) : NULL;
    json_object *two_way = json_get(settings, "use_bidirectional_attention");
    return family &&
           (family->kind == TYPE_ENCODER ||
            (family->build == gemma3_build && json_object_is_type(two_way, json_type_boolean) &&
             json_object_get_boolean(two_way)));
}

bool model_classifies(const json_object *settings) {
    return encoding_classifies(settings);
}

bool model_is_shape(const char *name) {
    return string_starts_with(name, SHAPE_PREFIX);
}

bool model_is_draft_head(const char *path) {
    return !model_is_shape(path) && head_kind_at(path) != HEAD_NONE;
}

/* Of a multimodal checkpoint, the language model runs. */
static const family_row *choose_family(checkpoint *source, const char **name) {
    config_require(source->root, "model_type");
    const char *outer = config_string(source->root, "model_type", "");
    const char *inner = config_string(source->text, "model_type", outer);
    const family_row *known = find_family(outer);
    const family_row *family = !known || known->kind == TYPE_WRAPPER ? find_family(inner) : known;
    *name = known ? outer : inner;
    source->is_wrapped = !known || (known->kind != TYPE_PLAIN && !string_ends_with(outer, "_text"));
    source->tied_by = known ? known->tied_by : TIED_BY_EITHER;
    source->is_bare_in_mlx = known && known->is_bare_in_mlx;
    if (family)
        return family;
    buffer remedy = {0};
    for (size_t i = 0; i < COUNT_OF(registry); i++)
        buffer_add_format(&remedy, "%s%s", i ? ", " : "use a model of one of the families ",
                          registry[i].name);
    config_refuse(known ? source->text : source->root, "model_type", buffer_string(&remedy));
    buffer_free(&remedy);
    return NULL;
}

static ingle_model_info describe(const builder *build, const char *family) {
    decoder_sizes sizes = build->sizes;
    ingle_model_info info = {.layers = build->kept_layers,
                             .hidden_size = sizes.hidden,
                             .heads = sizes.heads,
                             .kv_heads = sizes.kv_heads,
                             .head_size = sizes.head_size,
                             .vocab_size = sizes.vocab,
                             .trained_context = sizes.context,
                             .parameters = build->source->parameters,
                             .weight_bytes = build->source->weight_bytes};
    snprintf(info.family, sizeof info.family, "%s", family);
    checkpoint_describe_format(build->source, info.format, sizeof info.format);
    return info;
}

static void note_idle_rule(const scheme *rounding, ingle_model_info *info) {
    for (size_t i = rounding->rule_count; i-- > 0;)
        if (!rounding->rules[i].has_matched)
            snprintf(info->quantize_note, sizeof info->quantize_note,
                     "the rule \"%.150s\" applies to no matrix", rounding->rules[i].text);
}

/* Of all that can be wrong with an encoder, only a lack of memory stops the language model. */
static void open_senses(model_network *network, const char *name, model_options options) {
    network->senses =
        senses_open_adapted(name, options.projector, options.config_only, options.loras,
                            options.lora_count, &network->senses_fault);
    if (network->senses_fault.status == INGLE_ERROR_MEMORY)
        network->source->fault = network->senses_fault;
}

static void settle_senses(model_network *network) {
    if (network->senses_fault.status != INGLE_OK) {
        senses_close(network->senses);
        network->senses = NULL;
    }
    network->info.sees_images = !senses_lack(network->senses, NULL, MEDIUM_IMAGE);
    network->info.hears_audio = !senses_lack(network->senses, NULL, MEDIUM_AUDIO);
}

static void settle_speech(model_network *network, whisper *speech, model_options options) {
    network->speech = speech;
    if (!speech)
        return;
    network->info.purpose = INGLE_PURPOSE_TRANSCRIBE;
    if (!options.runs_speech && !options.only_sizes && !options.config_only)
        fault_set(&network->source->fault, INGLE_ERROR_UNSUPPORTED,
                  "this is a Whisper, which only transcribes; `ingle transcribe` and `ingle serve` "
                  "run it, and quantize it as they load it with --quantize");
}

/* Returns false if the head is at fault. */
static bool settle_head(model_network *network, head_builder *head, ingle_error *error) {
    const checkpoint *source = head->source;
    network->head_source = head->source;
    network->head_is_inside = head->is_borrowed;
    if (!source || !checkpoint_ok(network->source) || network->code.failed)
        return true;
    if (!checkpoint_ok(source))
        return error_set(error, source->fault.status, "%s%s%s%s",
                         head->path ? "cannot use the draft model " : "",
                         head->path ? head->path : "", head->path ? ": " : "",
                         source->fault.message);
    head_finish(head, &network->code);
    network->head = head->traits;
    network->info.weight_bytes += source->weight_bytes;
    snprintf(network->info.drafter, sizeof network->info.drafter, "%s", head->traits.name);
    return true;
}

static bool build_program(model_network *network, const char *path, model_options options,
                          scheme *rounding, ingle_error *error) {
    checkpoint *source = network->source;
    const char *name;
    const family_row *family = choose_family(source, &name);
    source->only_plans = options.only_plans;
    source->only_sizes = options.only_sizes;
    source->threads = options.threads;
    adapter_set adapters;
    adapter_set_open(&adapters, source, options.loras, options.lora_count, options.lora_use);
    checkpoint_open_weights(source, model_is_shape(path) || options.config_only ? NULL : path,
                            rounding);
    if (family && checkpoint_ok(source))
        open_senses(network, path, options);
    builder build = {source, source->text, &network->code, options.layers, .layer = -1};
    build.images = network->senses && options.runs_media ? senses_needs(network->senses) : NULL;
    build.senses_fault = &network->senses_fault;
    head_builder head = {options.draft_head, path, options.config_only, model_is_shape(path),
                         rounding};
    build.drafter = options.drafts ? &head : NULL;
    build.reading = &network->reading;
    network->code.reads_whole = network->code.may_round_floats =
        model_is_encoder(source->root.object);
    if (options.only_plans &&
        (network->code.reads_whole || encoding_classifies(source->root.object)))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "ingle writes no quantized copy of an encoder or a classifier; run it with "
                  "--quantize 8");
    if (family && checkpoint_ok(source)) {
        family->build(&build);
        head_build(&build);
    }
    if (family && checkpoint_ok(source) && (!head.source || checkpoint_ok(head.source))) {
        uint64_t lora_bytes = pass_adapt(&build, &adapters);
        pass_order_inputs(&network->code, source);
        network->info = describe(&build, name);
        network->info.lora_bytes = lora_bytes;
        network->lacks_head = network->code.reads_whole || network->reading.classifies ||
                              names_lack_head(source, build.sizes.tied);
        note_idle_rule(rounding, &network->info);
        settle_senses(network);
        settle_speech(network, build.speech, options);
        if (!network->code.cache_count)
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "ingle needs a layer with attention, and the model's first %d have none",
                      build.kept_layers);
    }
    bool has_sound_head = settle_head(network, &head, error);
    if (source->gguf)
        gguf_source_finish(source, build.kept_layers);
    adapter_set_close(&adapters);
    /* A program that ran out of memory has views of no width, which would be blamed on the files.
     */
    if (!checkpoint_ok(source) && !network->code.failed)
        return error_set(error, source->fault.status, "%s", source->fault.message);
    return has_sound_head && program_check(&network->code, error);
}

/* A shape is made at a plain width at once, and rounded to any other format. */
static bool make_shape(const char *name, const scheme *rounding, json_object **settings,
                       ingle_error *error) {
    weight_format usual = rounding->usual;
    bool is_plain = !rounding->rule_count && usual.group == format_usual(usual.id).group &&
                    format_mode(usual) == MODE_AFFINE;
    return shapes_make_config(name + strlen(SHAPE_PREFIX),
                              is_plain ? format_bits(usual) : SHAPE_FLOATS, settings, error);
}

static bool load(model_network *network, const char *name, model_options options, scheme *rounding,
                 ingle_error *error) {
    bool is_shape = model_is_shape(name);
    if (!is_shape && gguf_source_is_meant(name)) {
        gguf_need need = options.config_only  ? GGUF_NEEDS_HEADERS
                         : options.only_sizes ? GGUF_WANTS_DATA
                                              : GGUF_NEEDS_DATA;
        return (network->source = gguf_source_open(name, need, error)) &&
               build_program(network, name, options, rounding, error);
    }
    json_object *settings = NULL;
    if (is_shape ? !make_shape(name, rounding, &settings, error)
                 : !folder_read_config(name, &settings, error))
        return false;
    if (!(network->source = checkpoint_new(settings)))
        return error_memory(error);
    return build_program(network, name, options, rounding, error);
}

/* `has_head` says whether one was found, even if it fails. */
static model_network *open_once(const char *folder, model_options given, bool *has_head,
                                ingle_error *error) {
    model_network *network = mem_array(1, sizeof *network);
    scheme rounding = {0};
    bool ok = (network || error_memory(error)) &&
              scheme_open(&rounding, given.quantize, given.rules, given.rule_count, error) &&
              load(network, folder, given, &rounding, error);
    scheme_close(&rounding);
    *has_head = network && network->head_source;
    if (ok)
        return network;
    model_close(network);
    return NULL;
}

/* An MTP layer that nobody asked for never keeps the model from running. */
model_network *model_open(const char *folder, const model_options *options, ingle_error *error) {
    model_options given = options ? *options : (model_options){0};
    ingle_error fault = {0};
    bool has_head;
    model_network *network = open_once(folder, given, &has_head, &fault);
    if (network)
        return network;
    if (has_head && !given.draft_head && fault.status != INGLE_ERROR_MEMORY) {
        given.drafts = false;
        if ((network = open_once(folder, given, &has_head, error)))
            snprintf(network->info.drafter_note, sizeof network->info.drafter_note, "%.255s",
                     fault.message);
    } else if (file_is_folder(folder) && model_is_draft_head(folder)) {
        error_write(error, INGLE_ERROR_UNSUPPORTED,
                    "%s is a drafter, not a whole model; give it with --draft-model, and the "
                    "model that it was made for as the model",
                    folder);
    } else {
        (void)error_pass(&fault, error);
    }
    return network;
}

bool model_check_files(const model_network *network, ingle_error *error) {
    return checkpoint_check_files(network->source, error) &&
           (!network->head_source || checkpoint_check_files(network->head_source, error)) &&
           (!network->senses || senses_check_files(network->senses, error));
}

bool model_can_predict(const model_network *network, ingle_error *error) {
    return !network->lacks_head ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the checkpoint has no output head, as it was saved for embeddings; use it "
                     "for those, or choose a model that generates");
}

bool model_check(const char *folder, const model_options *options, ingle_error *error) {
    char *path = string_format("%s%s", model_is_shape(folder) ? "./" : "", folder);
    if (!path)
        return error_memory(error);
    model_options sizing = *options;
    sizing.only_sizes = true;
    model_network *network = model_open(path, &sizing, error);
    json_object *index = NULL;
    bool ok =
        network && (!options->config_only || network->source->gguf ||
                    (json_read_object(path, "model.safetensors.index.json", false, &index, error) &&
                     names_check_index(json_get(index, "weight_map"), error)));
    json_object_put(index);
    free(path);
    model_close(network);
    return ok;
}

void model_close(model_network *network) {
    if (!network)
        return;
    senses_close(network->senses);
    if (network->speech)
        program_free(&network->speech->encoder);
    program_free(&network->code);
    head_free_source(network->head_source, network->head_is_inside);
    arena_free(&network->reading.head.memory);
    checkpoint_free(network->source);
    free(network);
}
