/* Qwen1.5-MoE and Qwen2-57B: Qwen2 with routed experts, and a shared one behind a gate. */
#include "models/families.h"

static const decoder_sizes qwen2_moe = {.vocab = 151936,
                                        .hidden = 2048,
                                        .intermediate = 5632,
                                        .layers = 24,
                                        .heads = 16,
                                        .kv_heads = 16,
                                        .context = 32768};

experts_block qwen2_moe_read_experts(builder *build, expert_sizes defaults) {
    experts_block experts = {.width =
                                 build_read_width(build, "moe_intermediate_size", defaults.width),
                             .router = "mlp.gate",
                             .rounds_router = true,
                             .module = "mlp.experts",
                             .stacked = "mlp.switch_mlp",
                             .shared = {"mlp.shared_expert"},
                             .shared_gate = "mlp.shared_expert_gate"};
    op_router router = {defaults.count, defaults.chosen};
    router.normalizes = config_bool(build->config, "norm_topk_prob", defaults.normalizes);
    experts.settings.router =
        build_read_router(build, "num_experts", "num_experts_per_tok", router);
    if (defaults.shared_width)
        experts.shared.width = config_int(build->config, "shared_expert_intermediate_size",
                                          defaults.shared_width, 0, BUILD_MAX_WIDTH);
    return experts;
}

void qwen2_moe_build_mlp(builder *build, const experts_block *experts) {
    view input = build_norm(build, "post_attention_layernorm");
    int32_t step = config_int(build->config, "decoder_sparse_step", 1, 1, INT32_MAX);
    if (!experts || build_layer_is_listed(build, "mlp_only_layers") || (build->layer + 1) % step)
        build_gated_mlp(build, input, (mlp_block){0});
    else
        build_experts(build, input, experts);
}

void qwen2_moe_build(builder *build) {
    build_read_sizes(build, qwen2_moe);
    attention_block attention = {.rope = build_read_rope(build)};
    attention.input_bias = config_bool(build->config, "qkv_bias", true);
    experts_block experts = qwen2_moe_read_experts(build, (expert_sizes){60, 4, 1408, 5632});

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        bool may_slide = build->layer % 2 == 0 && !qwen2_layer_is_late(build);
        attention.attend.sliding_window = qwen2_read_sliding_window(build, may_slide);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        qwen2_moe_build_mlp(build, &experts);
    }
    build_head(build, 0);
}
