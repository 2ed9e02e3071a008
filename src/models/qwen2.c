/* Qwen 1.5 to 2.5: Llama with biased queries, keys and values. The later layers may slide. */
#include "models/families.h"

static const decoder_sizes defaults = {
    .vocab = 151936,
    .hidden = 4096,
    .intermediate = 22016,
    .layers = 32,
    .heads = 32,
    .kv_heads = 32,
    .context = 32768,
};

int32_t qwen2_read_window(builder *build) {
    if (!config_bool(build->config, "use_sliding_window", false)) {
        (void)build_read_window(build, false); /* still refuses unknown layer types */
        return 0;
    }
    int32_t full_layers = config_int(build->config, "max_window_layers", 28, 0, INT32_MAX);
    return build_read_window(build, build->layer >= full_layers);
}

void qwen2_build(builder *build) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build), .input_bias = true};

    build_embedding(build);
    while (build_next_layer(build)) {
        attention.window = qwen2_read_window(build);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), false);
    }
    build_head(build);
}
