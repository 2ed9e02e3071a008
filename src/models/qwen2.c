/* Qwen 1.5 to 2.5: Llama with biased queries, keys and values. The later layers may slide. */
#include "models/families.h"

static const decoder_sizes qwen2 = {.vocab = 151936,
                                    .hidden = 4096,
                                    .intermediate = 22016,
                                    .layers = 32,
                                    .heads = 32,
                                    .kv_heads = 32,
                                    .context = 32768};

static const decoder_sizes qwen2_vl = {.vocab = 152064,
                                       .hidden = 8192,
                                       .intermediate = 29568,
                                       .layers = 80,
                                       .heads = 64,
                                       .kv_heads = 8,
                                       .context = 32768,
                                       .epsilon = 1e-5,
                                       .theta = 1e6};

int32_t qwen2_read_sliding_window(const builder *build, bool may_slide) {
    if (config_bool(build->config, "use_sliding_window", false))
        return build_read_sliding_window(build, may_slide);
    /* Unknown layer types are still refused. */
    (void)build_read_kind(build, ATTENTION_KINDS("sliding_attention"), build->layer, false);
    return 0;
}

bool qwen2_layer_is_late(const builder *build) {
    return build->layer >= config_int(build->config, "max_window_layers", 28, 0, INT32_MAX);
}

static void build_model(builder *build, decoder_sizes defaults) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build), .input_bias = true};

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        attention.attend.sliding_window =
            qwen2_read_sliding_window(build, qwen2_layer_is_late(build));
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), (mlp_block){0});
    }
    build_head(build, 0);
}

void qwen2_build(builder *build) {
    build_model(build, qwen2);
}

void qwen2_vl_build(builder *build) {
    build_assume(build, "max_window_layers", "80");
    build_model(build, qwen2_vl);
}
