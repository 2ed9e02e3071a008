/* The parts of config.json that all decoders share, read as transformers reads them. */
#include "models/builder.h"

#include "base/memory.h"

static void refuse_variants(config settings) {
    const char *activation = config_string(settings, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        config_refuse(settings, "hidden_act", "ingle runs this family with \"silu\"");
    if (!config_bool(settings, "is_causal", true))
        config_refuse(settings, "is_causal", "ingle runs causal attention only");
    if (config_bool(settings, "use_bidirectional_attention", false))
        config_refuse(settings, "use_bidirectional_attention", "ingle runs causal attention only");
    config per_layer = config_section(settings, "per_layer_config");
    if (per_layer.object && json_object_object_length(per_layer.object))
        config_refuse(settings, "per_layer_config", "ingle runs this family with equal layers");
}

void build_read_sizes(builder *build, decoder_sizes defaults) {
    config settings = build->config;
    decoder_sizes *sizes = &build->sizes;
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
    build->epsilon = (float)config_number(settings, "rms_norm_eps", 1e-6, 0, 1);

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
    refuse_variants(settings);
}

static bool layer_slides(builder *build, const json_object *types) {
    if (json_length(types) != (size_t)build->sizes.layers) {
        fault_set(build->config.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"layer_types\" must list the %d layers", build->sizes.layers);
        return false;
    }
    const char *type =
        json_object_get_string(json_object_array_get_idx(types, (size_t)build->layer));
    if (type && strcmp(type, "sliding_attention") == 0)
        return true;
    if (!type || strcmp(type, "full_attention") != 0)
        fault_set(build->config.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: \"%.80s\" in \"layer_types\" is not supported; ingle runs this "
                  "family with \"full_attention\" and \"sliding_attention\"",
                  type ? type : "null");
    return false;
}

int32_t build_read_window(builder *build, bool slides) {
    const json_object *types = json_get(build->config.object, "layer_types");
    if (types)
        slides = layer_slides(build, types);
    if (!slides || config_is_null(build->config, "sliding_window"))
        return 0;
    return config_int(build->config, "sliding_window", 4096, 1, INT32_MAX);
}
