#include "models/model.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/quantization.h"
#include "models/families.h"
#include "models/shapes.h"

#include <stdio.h>

#define SHAPE_PREFIX "shape:"

typedef struct family_row {
    const char *name; /* config.json's model_type */
    void (*build)(builder *build);
} family_row;

static const family_row registry[] = {
    {"llama", llama_build},
    {"mistral", mistral_build},
    {"qwen2", qwen2_build},
    {"qwen3", qwen3_build},
};

static const family_row *find_family(const char *name) {
    for (size_t i = 0; i < COUNT_OF(registry); i++)
        if (strcmp(name, registry[i].name) == 0)
            return &registry[i];
    return NULL;
}

bool model_family_is_supported(const char *family) {
    return find_family(family) != NULL;
}

bool model_is_shape(const char *name) {
    return string_starts_with(name, SHAPE_PREFIX);
}

/* Of a multimodal checkpoint, the language model runs. */
static const family_row *choose_family(const checkpoint *source) {
    config_require(source->root, "model_type");
    const family_row *family = find_family(config_string(source->root, "model_type", ""));
    if (!family)
        family = find_family(config_string(source->text, "model_type", ""));
    if (family)
        return family;
    buffer remedy = {0};
    for (size_t i = 0; i < COUNT_OF(registry); i++)
        buffer_add_format(&remedy, "%s%s", i ? ", " : "use a model of one of the families ",
                          registry[i].name);
    config_refuse(source->root, "model_type", buffer_string(&remedy));
    buffer_free(&remedy);
    return NULL;
}

static ingle_model_info describe(const builder *build, const char *family) {
    decoder_sizes sizes = build->sizes;
    ingle_model_info info = {.layers = sizes.layers,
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

/* `folder` is NULL for random weights. */
static bool build_program(model_network *network, const char *folder, int32_t bits,
                          ingle_error *error) {
    checkpoint *source = network->source;
    const family_row *family = choose_family(source);
    checkpoint_open_weights(source, folder, bits);
    if (family && checkpoint_ok(source)) {
        builder build = {source, source->text, &network->code, .layer = -1, .rows = ROWS_TOKENS};
        family->build(&build);
        network->info = describe(&build, family->name);
    }
    /* A program that ran out of memory has views of no width, which would be blamed on the files.
     */
    if (!checkpoint_ok(source) && !network->code.failed)
        return error_set(error, source->fault.status, "%s", source->fault.message);
    return program_check(&network->code, error);
}

static bool load(model_network *network, const char *name, model_options options,
                 ingle_error *error) {
    int32_t bits = options.quantize_bits;
    if (bits && !quantization_has_bits(bits))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "cannot quantize to %d bits; choose 2, 3, 4, 5, 6 or 8", bits);
    bool is_shape = model_is_shape(name);
    json_object *settings = NULL;
    if (is_shape ? !shapes_make_config(name + strlen(SHAPE_PREFIX), bits, &settings, error)
                 : !folder_read_config(name, &settings, error))
        return false;
    if (!(network->source = checkpoint_new(settings)))
        return error_memory(error);
    return build_program(network, is_shape || options.config_only ? NULL : name, bits, error);
}

model_network *model_open(const char *folder, const model_options *options, ingle_error *error) {
    model_network *network = mem_array(1, sizeof *network);
    if (network ? load(network, folder, options ? *options : (model_options){0}, error)
                : error_memory(error))
        return network;
    model_close(network);
    return NULL;
}

void model_close(model_network *network) {
    if (!network)
        return;
    program_free(&network->code);
    checkpoint_free(network->source);
    free(network);
}
