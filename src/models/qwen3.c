/* Qwen3: Qwen2 without its biases, and with each head's query and key normalized. */
#include "models/families.h"

static const decoder_sizes defaults = {
    .vocab = 151936,
    .hidden = 4096,
    .intermediate = 22016,
    .layers = 32,
    .heads = 32,
    .kv_heads = 32,
    .head_size = 128,
    .context = 32768,
};

void qwen3_build(builder *build) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build), .head_norms = true};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);

    build_embedding(build);
    while (build_next_layer(build)) {
        attention.window = qwen2_read_window(build);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), false);
    }
    build_head(build);
}
