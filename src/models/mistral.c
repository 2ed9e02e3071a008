/* Mistral: Llama without biases, whose attention may be held to a sliding window. Ministral 3
 * also sharpens its attention as the position grows. */
#include "models/families.h"

static const decoder_sizes mistral = {.vocab = 32000,
                                      .hidden = 4096,
                                      .intermediate = 14336,
                                      .layers = 32,
                                      .heads = 32,
                                      .kv_heads = 8,
                                      .context = 131072};

static const decoder_sizes ministral3 = {.vocab = 131072,
                                         .hidden = 4096,
                                         .intermediate = 14336,
                                         .layers = 34,
                                         .heads = 32,
                                         .kv_heads = 8,
                                         .head_size = 128,
                                         .context = 262144,
                                         .epsilon = 1e-5};

static void build_layers(builder *build, op_attend attend, bool slides) {
    attention_block attention = {build_read_rope(build), attend};

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        attention.attend.sliding_window = slides ? build_read_sliding_window(build, true) : 0;
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), (mlp_block){0});
    }
    build_head(build, 0);
}

void mistral_build(builder *build) {
    build_read_sizes(build, mistral);
    build_layers(build, (op_attend){0}, true);
}

void ministral3_build(builder *build) {
    build_read_sizes(build, ministral3);
    build_assume(build, "rope_parameters",
                 "{\"type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, \"mscale\": 1,"
                 "\"mscale_all_dim\": 1, \"original_max_position_embeddings\": 16384,"
                 "\"llama_4_scaling_beta\": 0.1}");
    config rope = build_rope_settings(build);
    op_attend attend = {.growth = (float)config_number(rope, "llama_4_scaling_beta", 0, 0, 1e3)};
    attend.period =
        config_int(rope, "original_max_position_embeddings", build->sizes.context, 1, INT32_MAX);
    build_layers(build, attend, config_has(build->config, "sliding_window"));
}
