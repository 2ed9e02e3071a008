/* The parts of config.json that all decoders share, read as transformers reads them. */
#include "models/builder.h"

#include "base/memory.h"

static void refuse_activation(config settings, gate_kind kind) {
    const char *key = kind == GATE_GELU ? "hidden_activation" : "hidden_act";
    const char *usual = kind == GATE_GELU ? "gelu_pytorch_tanh" : "silu";
    const char *found = config_string(settings, key, usual);
    if (strcmp(found, usual) != 0 && strcmp(found, kind == GATE_GELU ? "gelu_new" : "swish") != 0)
        fault_set(settings.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: \"%s\": \"%.80s\" is not supported; ingle runs this family with "
                  "\"%s\"",
                  key, found, usual);
}

static void refuse_variants(config settings, decoder_sizes defaults, bool is_two_way) {
    if (!defaults.any_activation)
        refuse_activation(settings, defaults.activation);
    if (is_two_way)
        return;
    if (!config_bool(settings, "is_causal", true))
        config_refuse(settings, "is_causal", "ingle runs causal attention only");
    const char *key = "use_bidirectional_attention", *where = json_get_string(settings.object, key);
    if (where ? strcmp(where, "vision") != 0 : config_bool(settings, key, false))
        config_refuse(settings, key, "ingle runs causal attention only");
    config per_layer = config_section(settings, "per_layer_config");
    if (per_layer.object && json_object_object_length(per_layer.object) && !defaults.layers_differ)
        config_refuse(settings, "per_layer_config", "ingle runs this family with equal layers");
    if (config_bool(settings, "rope_traditional", false) && !defaults.adjacent_pairs)
        config_refuse(settings, "rope_traditional", "this family pairs the halves of a head");
}

void build_check_heads(const builder *build) {
    const decoder_sizes *sizes = &build->sizes;
    config settings = build->config;
    if (sizes->heads % sizes->kv_heads)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"num_key_value_heads\" (%d) must divide \"num_attention_heads\" "
                  "(%d)",
                  sizes->kv_heads, sizes->heads);
    if (sizes->head_size < 2 || sizes->head_size > BUILD_MAX_HEAD_SIZE || sizes->head_size % 2)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"head_dim\", or else \"hidden_size\" / \"num_attention_heads\", "
                  "must be an even number from 2 to %d, not %d",
                  BUILD_MAX_HEAD_SIZE, sizes->head_size);
}

void build_read_sizes(builder *build, decoder_sizes defaults) {
    config settings = build->config;
    decoder_sizes *sizes = &build->sizes;
    *sizes = defaults;
    sizes->vocab = config_int(settings, "vocab_size", defaults.vocab, 1, BUILD_MAX_VOCAB);
    sizes->hidden = config_int(settings, "hidden_size", defaults.hidden, 1, BUILD_MAX_WIDTH);
    sizes->intermediate =
        config_int(settings, "intermediate_size", defaults.intermediate, 1, BUILD_MAX_WIDTH);
    sizes->layers = config_int(settings, "num_hidden_layers", defaults.layers, 1, BUILD_MAX_LAYERS);
    sizes->heads = config_int(settings, "num_attention_heads", defaults.heads, 1, BUILD_MAX_HEADS);
    if (!defaults.kv_heads || config_is_null(settings, "num_key_value_heads"))
        defaults.kv_heads = sizes->heads;
    sizes->kv_heads =
        config_int(settings, "num_key_value_heads", defaults.kv_heads, 1, BUILD_MAX_HEADS);
    if (!defaults.head_size)
        defaults.head_size = sizes->hidden / sizes->heads;
    sizes->head_size = config_int(settings, "head_dim", defaults.head_size, 2, BUILD_MAX_HEAD_SIZE);
    sizes->context =
        config_int(settings, "max_position_embeddings", defaults.context, 1, INT32_MAX);
    sizes->context = MIN(sizes->context, BUILD_MAX_CONTEXT);
    sizes->epsilon =
        config_number(settings, "rms_norm_eps", defaults.epsilon ? defaults.epsilon : 1e-6, 0, 1);
    sizes->theta = defaults.theta ? defaults.theta : 10000;
    sizes->sliding_window = defaults.sliding_window ? defaults.sliding_window : 4096;
    if (build->kept_layers > sizes->layers)
        fault_set(settings.fault, INGLE_ERROR_ARGUMENT,
                  "cannot keep %d layers of a model that has %d; lower --layers",
                  build->kept_layers, sizes->layers);
    if (!build->kept_layers)
        build->kept_layers = sizes->layers;
    build_check_heads(build);
    refuse_variants(settings, defaults, build->code->reads_whole);
    if (build->reading && !build->reading->head.inputs)
        build->reading->head = readout_start(sizes->hidden);
}

void build_assume(builder *build, const char *key, const char *json) {
    json_object *value = NULL;
    if (!config_has(build->config, key) &&
        !(json_parse(json, strlen(json), JSON_STRICT, &value, NULL) &&
          json_put((json_object *)build->config.object, key, value)))
        fault_set(build->config.fault, INGLE_ERROR_MEMORY, "out of memory");
}

activation_kind build_read_activation(config settings, const char *key, const char *usual) {
    static const struct {
        const char *name;
        activation_kind kind;
    } known[] = {
        {"gelu", ACTIVATION_GELU_ERF},
        {"gelu_python", ACTIVATION_GELU_ERF},
        {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH},
        {"quick_gelu", ACTIVATION_QUICK_GELU},
        {"silu", ACTIVATION_SILU},
        {"swish", ACTIVATION_SILU},
    };
    const char *name = config_string(settings, key, usual);
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].kind;
    config_refuse(settings, key, "ingle runs encoders with GELU or SiLU");
    return ACTIVATION_SILU;
}

int32_t build_read_width(const builder *build, const char *key, int32_t usual) {
    return config_int(build->config, key, usual, 1, BUILD_MAX_WIDTH);
}

/* ---- Settings of each layer ------------------------------------------------------------------ */

json_object *build_read_entry(const builder *build, const char *key, int32_t layer) {
    const json_object *list = json_get(build->config.object, key);
    if (json_length(list) == (size_t)build->sizes.layers)
        return json_object_array_get_idx(list, (size_t)layer);
    fault_set(build->config.fault, INGLE_ERROR_FORMAT,
              "config.json: \"%s\" must list the %d layers", key, build->sizes.layers);
    return NULL;
}

bool build_read_kind(const builder *build, layer_kinds kinds, int32_t layer, bool usual) {
    if (!config_has(build->config, kinds.key))
        return usual;
    const char *kind = json_object_get_string(build_read_entry(build, kinds.key, layer));
    if (kind && strcmp(kind, kinds.special) == 0)
        return true;
    if (!kind || strcmp(kind, kinds.plain) != 0)
        fault_set(build->config.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: \"%.80s\" in \"%s\" is not supported; ingle runs this family with "
                  "\"%s\" and \"%s\"",
                  kind ? kind : "null", kinds.key, kinds.plain, kinds.special);
    return false;
}

bool build_layer_is_listed(const builder *build, const char *key) {
    const json_object *list = json_get(build->config.object, key);
    bool valid = !list || json_object_is_type(list, json_type_array), found = false;
    for (size_t i = 0; i < json_length(list); i++) {
        const json_object *item = json_object_array_get_idx(list, i);
        valid &= json_is_number(item);
        found |= json_object_get_double(item) == build->layer;
    }
    if (!valid)
        fault_set(build->config.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"%s\" must be a list of layers' numbers", key);
    return found;
}

int32_t build_read_sliding_window_size(const builder *build) {
    if (config_is_null(build->config, "sliding_window"))
        return 0;
    return config_int(build->config, "sliding_window", build->sizes.sliding_window, 1, INT32_MAX);
}

int32_t build_read_sliding_window(const builder *build, bool slides) {
    slides = build_read_kind(build, ATTENTION_KINDS("sliding_attention"), build->layer, slides);
    return slides ? build_read_sliding_window_size(build) : 0;
}
