/* Llama 2 and 3, SmolLM2: a pre-norm decoder with rotary grouped-query attention and SwiGLU. */
#include "models/families.h"

static const decoder_sizes defaults = {.vocab = 32000,
                                       .hidden = 4096,
                                       .intermediate = 11008,
                                       .layers = 32,
                                       .heads = 32,
                                       .context = 2048};

void llama_build(builder *build) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build)};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);
    mlp_block mlp = {.bias = config_bool(build->config, "mlp_bias", false)};

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), mlp);
    }
    build_head(build, 0);
}
