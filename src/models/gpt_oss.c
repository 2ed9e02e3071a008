/* gpt-oss: attention with sinks, in a sliding window on every other layer, and experts with a
 * clamped gate. Everything has biases. */
#include "models/families.h"

static const decoder_sizes defaults = {.vocab = 201088,
                                       .hidden = 2880,
                                       .intermediate = 2880,
                                       .layers = 36,
                                       .heads = 64,
                                       .kv_heads = 8,
                                       .head_size = 64,
                                       .context = 131072,
                                       .epsilon = 1e-5,
                                       .theta = 150000,
                                       .sliding_window = 128};

static experts_block read_experts(builder *build) {
    experts_block experts = {.width = build->sizes.intermediate,
                             .router = "mlp.router",
                             .rounds_router = true,
                             .module = "mlp.experts",
                             .stacked = "mlp.experts",
                             .bias = true,
                             .interleaved = true};
    experts.settings.router = build_read_router(build, "num_experts", "num_experts_per_tok",
                                                (op_router){128, 4, .normalizes = true});
    op_gate *gate = &experts.settings.gate;
    gate->kind = GATE_CLAMPED;
    gate->sharpness = (float)config_number(build->config, "swiglu_alpha", 1.702, 0, 1e6);
    gate->limit = (float)config_number(build->config, "swiglu_limit", 7, 0, 1e30);
    return experts;
}

void gpt_oss_build(builder *build) {
    build_read_sizes(build, defaults);
    build_assume(build, "rope_parameters",
                 "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false,"
                 "\"original_max_position_embeddings\": 4096}");
    attention_block attention = {.rope = build_read_rope(build), .has_sinks = true};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", true);
    experts_block experts = read_experts(build);

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        attention.attend.sliding_window = build_read_sliding_window(build, build->layer % 2 == 0);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_experts(build, build_norm(build, "post_attention_layernorm"), &experts);
    }
    build_head(build, 0);
}
