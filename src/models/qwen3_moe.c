/* Qwen3 with routed experts, and no shared one. */
#include "models/families.h"

static const decoder_sizes qwen3_moe = {.vocab = 151936,
                                        .hidden = 2048,
                                        .intermediate = 6144,
                                        .layers = 24,
                                        .heads = 32,
                                        .kv_heads = 4,
                                        .context = 32768};

static const decoder_sizes qwen3_vl_moe = {.vocab = 151936,
                                           .hidden = 2048,
                                           .intermediate = 5632,
                                           .layers = 24,
                                           .heads = 16,
                                           .kv_heads = 16,
                                           .context = 128000,
                                           .theta = 5e5};

static const decoder_sizes qwen3_omni_moe = {.vocab = 3584,
                                             .hidden = 2048,
                                             .intermediate = 18944,
                                             .layers = 28,
                                             .heads = 28,
                                             .kv_heads = 4,
                                             .context = 32768,
                                             .theta = 1e6};

static void build_model(builder *build, decoder_sizes defaults, experts_block experts) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build), .head_norms = HEADS_WITH_GAINS};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        attention.attend.sliding_window = qwen2_read_sliding_window(build, true);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        qwen2_moe_build_mlp(build, &experts);
    }
    build_head(build, 0);
}

void qwen3_moe_build(builder *build) {
    build_model(build, qwen3_moe, qwen2_moe_read_experts(build, (expert_sizes){128, 8, 768}));
}

void qwen3_vl_moe_build(builder *build) {
    experts_block experts = qwen2_moe_read_experts(build, (expert_sizes){60, 4, 1408});
    experts.settings.router.normalizes = true;
    build_model(build, qwen3_vl_moe, experts);
}

void qwen3_omni_moe_build(builder *build) {
    expert_sizes sizes = {128, 8, 768, .normalizes = true};
    build_model(build, qwen3_omni_moe, qwen2_moe_read_experts(build, sizes));
}
