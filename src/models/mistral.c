/* Mistral: Llama without biases, whose attention may be held to a sliding window. */
#include "models/families.h"

static const decoder_sizes defaults = {
    .vocab = 32000,
    .hidden = 4096,
    .intermediate = 14336,
    .layers = 32,
    .heads = 32,
    .kv_heads = 8,
    .context = 131072,
};

void mistral_build(builder *build) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build)};

    build_embedding(build);
    while (build_next_layer(build)) {
        attention.window = build_read_window(build, true);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), false);
    }
    build_head(build);
}
