/* Opening an encoder. */
#include "models/vision/tower.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf/projector.h"
#include "models/passes.h"
#include "models/shapes.h"

#define PROCESSOR_FILE "processor_config.json"
#define PREPROCESSOR_FILE "preprocessor_config.json"
#define SETTINGS_KEY "image_processor"

typedef struct family_row {
    const char *name; /* config.json's model_type */
    void (*build)(tower *self);
    int32_t token, width; /* the usual image_token_id, and the language model's hidden_size */
} family_row;

static const family_row registry[] = {
    {"gemma3", gemma3_vision_build, 262144, 2304},
    {"gemma4", gemma4_vision_build, 258880, 2304},
    {"gemma4_unified", gemma4_unified_vision_build, 258880, 2304},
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
    {"qwen3_omni_moe", qwen3_vl_vision_build, 151655, 2048},
    {"qwen3_vl", qwen3_vl_vision_build, 151655, 4096},
    {"qwen3_vl_moe", qwen3_vl_vision_build, 151655, 2048},
    {"smolvlm", smolvlm_vision_build, 128257, 4096},
};

/* ---- The container --------------------------------------------------------------------------- */

#define NO_ENCODER "it has no vision encoder"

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
    config holder = folder ? (config){files->processor, fault, PROCESSOR_FILE}
                           : (config){source->json, fault, "config.json"};
    self->settings = config_section(holder, SETTINGS_KEY);
    if (!self->settings.object)
        self->settings = (config){files->preprocessor, fault, PREPROCESSOR_FILE};
    if (!self->settings.object)
        fault_set(fault, INGLE_ERROR_FORMAT,
                  "it has no " PREPROCESSOR_FILE ", which says how to prepare images; copy that "
                  "from the model's original checkpoint");
    self->tokens[0] = files->processor;
    self->tokens[1] = files->tokenizer;
    self->tokens[2] = json_get(files->tokenizer, "extra_special_tokens");
    self->tokens[3] = json_get(files->tokenizer, "model_specific_special_tokens");
}

/* ---- Building -------------------------------------------------------------------------------- */

static const family_row *choose_family(tower *self) {
    config root = self->build.source->root, thinker = config_section(root, "thinker_config");
    self->outer = thinker.object ? thinker : root;
    self->build.config = config_section(self->outer, "vision_config");
    const char *name = config_string(root, "model_type", "");
    for (size_t i = 0; self->build.config.object && i < COUNT_OF(registry); i++)
        if (strcmp(name, registry[i].name) == 0)
            return &registry[i];
    if (self->build.config.object)
        fault_set(root.fault, INGLE_ERROR_UNSUPPORTED,
                  "ingle does not know the vision encoder of \"%.80s\", and runs it as text only",
                  name);
    else
        fault_set(root.fault, INGLE_ERROR_NOT_FOUND, NO_ENCODER);
    return NULL;
}

static void finish(tower *self, int32_t usual_token) {
    vision *made = self->made;
    const processor *rules = &made->processor;
    /* mlx-vlm has the older key, with a default of its own, beside the newer. */
    int32_t token = config_int(self->outer, "image_token_index", usual_token, 0, INT32_MAX);
    made->needs.token = config_int(self->outer, "image_token_id", token, 0, INT32_MAX);
    vision_traits *traits = &made->traits;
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

/* SigLIP's pooling. */
static bool is_idle(__attribute__((unused)) const void *context, const char *name) {
    return string_starts_with(name, "head.");
}

/* With no weights it is built on random ones, which checks its settings all the same. */
static bool build(vision *made, const char *folder, bool text_only, const ingle_lora *loras,
                  size_t lora_count, ingle_error *error) {
    checkpoint *source = made->source;
    tower self = {{source, .code = &made->code, .layer = -1}, made, &made->processor};
    self.text = source->text;
    made->traits.opening = made->traits.closing = "";
    const family_row *family = choose_family(&self);
    side_files files = {0};
    adapter_set adapters;
    adapter_set_open(&adapters, source, loras, lora_count, LORA_MERGE_ENCODER);
    if (family && checkpoint_ok(source) && !text_only)
        checkpoint_open_weights(source, folder, NULL);
    if (family && checkpoint_ok(source))
        read_side_files(&self, folder, &files);
    if (family && checkpoint_ok(source)) {
        self.width = config_int(self.text, "hidden_size", family->width, 1, BUILD_MAX_WIDTH);
        family->build(&self);
        finish(&self, family->token);
        adapter_set_check_use(&adapters, is_idle, NULL);
    }
    adapter_set_close(&adapters);
    made->code.may_round_floats = true;
    if (source->gguf)
        projector_finish(source);
    json_object_put(files.processor);
    json_object_put(files.preprocessor);
    json_object_put(files.tokenizer);
    return (made->code.failed || error_pass(&source->fault, error)) &&
           program_check(&made->code, error);
}

vision *vision_open_adapted(const char *name, const char *projector, bool text_only,
                            const ingle_lora *loras, size_t lora_count, ingle_error *error) {
    if (!BITMAPS_ARE_DECODED) {
        error_write(error, INGLE_ERROR_NOT_FOUND, "the browser's build cannot read images");
        return NULL;
    }
    vision *self = mem_array(1, sizeof *self);
    const char *folder = NULL;
    if ((self || error_memory(error)) &&
        (self->source = open_container(name, projector, text_only, &folder, error)) &&
        build(self, folder, text_only, loras, lora_count, error))
        return self;
    vision_close(self);
    return NULL;
}

vision *vision_open(const char *name, const char *projector, bool text_only, ingle_error *error) {
    return vision_open_adapted(name, projector, text_only, NULL, 0, error);
}

void vision_close(vision *self) {
    if (!self)
        return;
    program_free(&self->code);
    checkpoint_free(self->source);
    free(self);
}

const vision_traits *vision_describe(const vision *self) {
    return &self->traits;
}

const image_needs *vision_needs(const vision *self) {
    return &self->needs;
}

const checkpoint *vision_checkpoint(const vision *self) {
    return self->source;
}

bool vision_check_files(const vision *self, ingle_error *error) {
    return checkpoint_check_files(self->source, error);
}

const program *vision_program(const vision *self) {
    return &self->code;
}

uint64_t vision_weight_bytes(const vision *self) {
    return self->source->weight_bytes;
}
