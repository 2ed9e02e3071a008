/* Opening a checkpoint's encoders. */
#include "models/vision/tower.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf/projector.h"
#include "checkpoint/lora/adapter.h"
#include "models/passes.h"
#include "models/shapes.h"

#define PROCESSOR_FILE "processor_config.json"
#define PREPROCESSOR_FILE "preprocessor_config.json"

typedef struct family_row {
    const char *name; /* config.json's model_type */
    void (*build)(tower *self);
    int32_t token, width; /* the usual image_token_id, and the language model's hidden_size */
    void (*build_audio)(tower *self); /* or NULL */
    int32_t audio_token;
} family_row;

static const family_row registry[] = {
    {"gemma3", gemma3_vision_build, 262144, 2304},
    {"gemma4", gemma4_vision_build, 258880, 2304, gemma4_audio_build, 258881},
    {"gemma4_unified", gemma4_unified_vision_build, 258880, 2304, gemma4_unified_audio_build,
     258881},
    {"glm46v", glm4v_vision_build, 151343, 4096},
    {"glm4v", glm4v_vision_build, 151343, 4096},
    {"glm4v_moe", glm4v_vision_build, 151363, 4096},
    {"idefics3", smolvlm_vision_build, 128257, 4096},
    {"llama4", llama4_vision_build, 200092, 5120},
    {"mistral3", mistral3_vision_build, 10, 4096},
    {"qwen2_5_vl", qwen2_5_vl_vision_build, 151655, 8192},
    {"qwen2_vl", qwen2_vl_vision_build, 151655, 8192},
    {"qwen3_5", qwen3_5_vision_build, 248056, 4096},
    {"qwen3_5_moe", qwen3_5_vision_build, 248056, 2048},
    {"qwen3_omni_moe", qwen3_vl_vision_build, 151655, 2048, qwen3_omni_audio_build, 151646},
    {"qwen3_vl", qwen3_vl_vision_build, 151655, 4096},
    {"qwen3_vl_moe", qwen3_vl_vision_build, 151655, 2048},
    {"smolvlm", smolvlm_vision_build, 128257, 4096},
};

/* ---- The container --------------------------------------------------------------------------- */

#define NO_ENCODER "it has no vision encoder"
#define NO_AUDIO_ENCODER "it has no audio encoder"

/* `folder` receives where its other files lie, or NULL. A config that has no folder holds its image
 * processor's settings itself. */
static checkpoint *open_container(const char *name, const char *projector, bool text_only,
                                  const char **folder, ingle_error *error) {
    bool is_shape = string_starts_with(name, SHAPE_PREFIX);
    *folder = is_shape ? NULL : name;
    if (!is_shape && gguf_source_is_meant(name)) {
        *folder = NULL;
        return projector_open(name, projector, text_only ? GGUF_NEEDS_HEADERS : GGUF_NEEDS_DATA,
                              error);
    }
    json_object *settings = NULL;
    if (is_shape ? !shapes_make_config(name + strlen(SHAPE_PREFIX), SHAPE_FLOATS, &settings, error)
                 : !folder_read_config(name, &settings, error))
        return NULL;
    checkpoint *source = checkpoint_new(settings);
    if (!source)
        (void)error_memory(error);
    return source;
}

/* The processor's own, its image processor's and the tokenizer's. */
typedef struct side_files {
    json_object *processor, *preprocessor, *tokenizer;
} side_files;

static void read_side_files(tower *self, const char *folder, side_files *files) {
    checkpoint *source = self->build.source;
    ingle_error *fault = &source->fault;
    if (!json_read_object(folder, PROCESSOR_FILE, false, &files->processor, fault) ||
        !json_read_object(folder, PREPROCESSOR_FILE, false, &files->preprocessor, fault) ||
        !json_read_object(folder, "tokenizer_config.json", false, &files->tokenizer, fault))
        return;
    self->tokens[0] = files->processor;
    self->tokens[1] = files->tokenizer;
    self->tokens[2] = json_get(files->tokenizer, "extra_special_tokens");
    self->tokens[3] = json_get(files->tokenizer, "model_specific_special_tokens");
}

static void choose_settings(tower *self, const char *folder, const side_files *files,
                            const char *key) {
    checkpoint *source = self->build.source;
    config holder = folder ? (config){files->processor, &source->fault, PROCESSOR_FILE}
                           : (config){source->json, &source->fault, "config.json"};
    self->settings = config_section(holder, key);
    if (!self->settings.object)
        self->settings = (config){files->preprocessor, &source->fault, PREPROCESSOR_FILE};
}

/* ---- Building -------------------------------------------------------------------------------- */

static const family_row *choose_family(tower *self) {
    config root = self->build.source->root, thinker = config_section(root, "thinker_config");
    self->outer = thinker.object ? thinker : root;
    bool sees = config_section(self->outer, "vision_config").object;
    bool hears = config_has(self->outer, "audio_config");
    const char *name = config_string(root, "model_type", "");
    for (size_t i = 0; i < COUNT_OF(registry); i++)
        if (strcmp(name, registry[i].name) == 0 && (sees || (hears && registry[i].build_audio)))
            return &registry[i];
    if (sees)
        fault_set(root.fault, INGLE_ERROR_UNSUPPORTED,
                  "ingle does not know the vision encoder of \"%.80s\", and runs it as text only",
                  name);
    else
        fault_set(root.fault, INGLE_ERROR_NOT_FOUND, NO_ENCODER);
    return NULL;
}

static void finish_images(tower *self, int32_t usual_token) {
    senses *made = self->made;
    const processor *rules = &made->processor;
    /* mlx-vlm has the older key, with a default of its own, beside the newer. */
    int32_t token = config_int(self->outer, "image_token_index", usual_token, 0, INT32_MAX);
    made->needs.token = config_int(self->outer, "image_token_id", token, 0, INT32_MAX);
    media_traits *traits = &made->traits[MEDIUM_IMAGE];
    traits->marker = traits->marker ? traits->marker : rules->token;
    traits->token = made->needs.token;
    traits->feature_width = self->features.width;
    traits->most_rows = rules->most_rows;
    traits->is_two_way = made->needs.two_way != TWO_WAY_NONE;
    traits->placeholder = rules->token;
    if ((int64_t)rules->most_rows * rules->merge * rules->merge > PROCESSOR_MAX_PATCHES)
        fault_set(self->outer.fault, INGLE_ERROR_LIMIT,
                  "%s allows an image more than ingle's limit of %d patches", self->settings.file,
                  PROCESSOR_MAX_PATCHES);
    program_add(&made->code, (op){OP_OUTPUT, self->features, .port = {PORT_FEATURES}});
    pass_order_inputs(&made->code, made->source);
}

static void build_images(tower *self, const family_row *family) {
    checkpoint *source = self->build.source;
    self->build.config = config_section(self->outer, "vision_config");
    self->build.code = &self->made->code;
    self->build.code->may_round_floats = true;
    if (!self->build.config.object)
        fault_set(&source->fault, INGLE_ERROR_NOT_FOUND, NO_ENCODER);
    if (!self->settings.object)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "it has no " PREPROCESSOR_FILE ", which says how to prepare images; copy that "
                  "from the model's original checkpoint");
    if (!checkpoint_ok(source))
        return;
    family->build(self);
    finish_images(self, family->token);
}

static void build_audio(tower *self, const family_row *family) {
    senses *made = self->made;
    self->build.config = config_section(self->outer, "audio_config");
    if (!self->build.config.object || !family->build_audio)
        fault_set(&made->source->fault, INGLE_ERROR_NOT_FOUND, NO_AUDIO_ENCODER);
    if (!checkpoint_ok(made->source))
        return;
    media_traits *traits = &made->traits[MEDIUM_AUDIO];
    traits->most_seconds = INGLE_MAX_CLIP_SECONDS;
    family->build_audio(self);
    traits->token = made->needs.audio_token =
        config_int(self->outer, "audio_token_id", family->audio_token, 0, INT32_MAX);
    traits->feature_width = self->width * (1 + made->needs.deep_layers);
    for (int32_t i = 0; i <= made->audio.convolutions; i++)
        pass_order_inputs(&made->audio.stages[i], made->source);
}

static program *stage_of(senses *self, medium kind, int32_t stage) {
    if (kind == MEDIUM_IMAGE)
        return stage ? NULL : &self->code;
    return stage <= self->audio.convolutions ? &self->audio.stages[stage] : NULL;
}

/* One that fails leaves the checkpoint as it was, as the other may do without it. */
static void build_medium(tower self, const family_row *family, medium kind) {
    senses *made = self.made;
    checkpoint *source = made->source, before = *source;
    media_needs needs = made->needs;
    ingle_error *fault = &made->faults[kind];
    made->traits[kind].opening = made->traits[kind].closing = "";
    (kind == MEDIUM_IMAGE ? build_images : build_audio)(&self, family);
    if (source->gguf && checkpoint_ok(source))
        projector_check_use(source, kind == MEDIUM_AUDIO);
    if (source->gguf && source->fault.status != INGLE_ERROR_NOT_FOUND)
        gguf_source_name_fault(source);
    *fault = source->fault;
    const program *code;
    for (int32_t i = 0; (code = stage_of(made, kind, i)); i++)
        if (code->failed || !fault->status)
            program_check(code, fault);
    if (!fault->status)
        return;
    made->traits[kind] = (media_traits){0};
    made->needs = needs;
    source->fault = before.fault;
    source->parameters = before.parameters;
    source->weight_bytes = before.weight_bytes;
    source->entry_count = before.entry_count;
    source->zeros = before.zeros;
    source->ones = before.ones;
}

/* SigLIP's pooling, and the modules of an encoder that is lacking. */
static bool is_idle(const void *context, const char *name) {
    const senses *made = context;
    return string_starts_with(name, "head.") ||
           made->faults[adapter_is_for_audio(name) ? MEDIUM_AUDIO : MEDIUM_IMAGE].status;
}

static bool takes_any(const senses *made, ingle_error *error) {
    const ingle_error *blind = &made->faults[MEDIUM_IMAGE], *deaf = &made->faults[MEDIUM_AUDIO];
    if (blind->status == INGLE_ERROR_MEMORY || deaf->status == INGLE_ERROR_MEMORY)
        return error_memory(error);
    return !deaf->status || error_pass(strcmp(blind->message, NO_ENCODER) ? blind : deaf, error);
}

/* With no weights it is built on random ones, which checks its settings all the same. */
static bool build(senses *made, const char *folder, bool text_only, const ingle_lora *loras,
                  size_t lora_count, ingle_error *error) {
    checkpoint *source = made->source;
    tower self = {{source, .layer = -1}, made, &made->processor};
    self.text = source->text;
    made->needs = (media_needs){.token = INT32_MAX};
    const family_row *family = choose_family(&self);
    side_files files = {0};
    adapter_set adapters;
    adapter_set_open(&adapters, source, loras, lora_count, LORA_MERGE_ENCODER);
    if (family && checkpoint_ok(source) && !text_only)
        checkpoint_open_weights(source, folder, NULL);
    if (family && checkpoint_ok(source)) {
        read_side_files(&self, folder, &files);
        self.width = config_int(self.text, "hidden_size", family->width, 1, BUILD_MAX_WIDTH);
    }
    if (family && checkpoint_ok(source)) {
        choose_settings(&self, folder, &files, "image_processor");
        build_medium(self, family, MEDIUM_IMAGE);
        made->needs.audio_token = INT32_MAX;
        choose_settings(&self, folder, &files, "feature_extractor");
        build_medium(self, family, MEDIUM_AUDIO);
        adapter_set_check_use(&adapters, is_idle, made);
    }
    adapter_set_close(&adapters);
    if (source->gguf)
        gguf_source_name_fault(source);
    json_object_put(files.processor);
    json_object_put(files.preprocessor);
    json_object_put(files.tokenizer);
    return error_pass(&source->fault, error) && takes_any(made, error);
}

senses *senses_open_adapted(const char *name, const char *projector, bool text_only,
                            const ingle_lora *loras, size_t lora_count, ingle_error *error) {
    if (!BITMAPS_ARE_DECODED) {
        error_write(error, INGLE_ERROR_NOT_FOUND, "the browser's build cannot read images");
        return NULL;
    }
    senses *self = mem_array(1, sizeof *self);
    const char *folder = NULL;
    if ((self || error_memory(error)) &&
        (self->source = open_container(name, projector, text_only, &folder, error)) &&
        build(self, folder, text_only, loras, lora_count, error))
        return self;
    senses_close(self);
    return NULL;
}

senses *senses_open(const char *name, const char *projector, bool text_only, ingle_error *error) {
    return senses_open_adapted(name, projector, text_only, NULL, 0, error);
}

void senses_close(senses *self) {
    if (!self)
        return;
    program_free(&self->code);
    for (size_t i = 0; i < COUNT_OF(self->audio.stages); i++)
        program_free(&self->audio.stages[i]);
    checkpoint_free(self->source);
    free(self);
}

const media_traits *senses_describe(const senses *self) {
    return self->traits;
}

const ingle_error *senses_fault(const senses *self, medium kind) {
    return &self->faults[kind];
}

const char *senses_lack(const senses *self, const ingle_error *fault, medium kind) {
    if (self)
        return self->faults[kind].status ? self->faults[kind].message : NULL;
    bool has_none = !fault || !fault->status || strcmp(fault->message, NO_ENCODER) == 0;
    return !has_none ? fault->message : kind == MEDIUM_AUDIO ? NO_AUDIO_ENCODER : NO_ENCODER;
}

const program *senses_stage(const senses *self, medium kind, int32_t stage) {
    return self->faults[kind].status ? NULL : stage_of((senses *)self, kind, stage);
}

audio_tower *senses_audio(senses *self) {
    return self->faults[MEDIUM_AUDIO].status ? NULL : &self->audio;
}

const media_needs *senses_needs(const senses *self) {
    return &self->needs;
}

const checkpoint *senses_checkpoint(const senses *self) {
    return self->source;
}

bool senses_check_files(const senses *self, ingle_error *error) {
    return checkpoint_check_files(self->source, error);
}

const program *vision_program(const senses *self) {
    return &self->code;
}

uint64_t senses_weight_bytes(const senses *self) {
    return self->source->weight_bytes;
}
