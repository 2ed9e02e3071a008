/* GLM-4: Llama that turns adjacent pairs in half of each head. From GLM-4-0414 on, each block's
 * result is normalized too. */
#include "models/families.h"

static const decoder_sizes glm = {.vocab = 151552,
                                  .hidden = 4096,
                                  .intermediate = 13696,
                                  .layers = 40,
                                  .heads = 32,
                                  .kv_heads = 2,
                                  .head_size = 128,
                                  .context = 131072,
                                  .epsilon = 1.5625e-7,
                                  .rotary = 0.5,
                                  .adjacent_pairs = true};

static const decoder_sizes glm4v = {.vocab = 151552,
                                    .hidden = 4096,
                                    .intermediate = 13696,
                                    .layers = 40,
                                    .heads = 32,
                                    .kv_heads = 2,
                                    .context = 32768,
                                    .epsilon = 1e-5,
                                    .rotary = 1,
                                    .adjacent_pairs = true};

static void build_model(builder *build, decoder_sizes defaults, bool post_norms) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build)};
    attention.input_bias = config_bool(build->config, "attention_bias", true);
    attention.post_norm = post_norms ? "post_self_attn_layernorm" : NULL;
    mlp_block mlp = {.fused = true, .post_norm = post_norms ? "post_mlp_layernorm" : NULL};

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), mlp);
    }
    build_head(build, 0);
}

void glm_build(builder *build) {
    build_model(build, glm, false);
}

void glm4_build(builder *build) {
    build_model(build, glm, true);
}

void glm4v_build(builder *build) {
    build_model(build, glm4v, true);
}
