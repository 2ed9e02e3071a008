/* Qwen3: Qwen2 without its biases, and with each head's query and key normalized. */
#include "models/families.h"

static const decoder_sizes qwen3 = {.vocab = 151936,
                                    .hidden = 4096,
                                    .intermediate = 22016,
                                    .layers = 32,
                                    .heads = 32,
                                    .kv_heads = 32,
                                    .head_size = 128,
                                    .context = 32768};

static const decoder_sizes qwen3_vl = {.vocab = 151936,
                                       .hidden = 4096,
                                       .intermediate = 22016,
                                       .layers = 32,
                                       .heads = 32,
                                       .kv_heads = 32,
                                       .head_size = 128,
                                       .context = 128000,
                                       .theta = 5e5};

static void build_model(builder *build, decoder_sizes defaults) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build), .head_norms = HEADS_WITH_GAINS};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        attention.attend.sliding_window =
            qwen2_read_sliding_window(build, qwen2_layer_is_late(build));
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), (mlp_block){0});
    }
    build_head(build, 0);
}

void qwen3_build(builder *build) {
    build_model(build, qwen3);
}

void qwen3_vl_build(builder *build) {
    build_model(build, qwen3_vl);
}
