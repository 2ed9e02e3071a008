/* Gemma 3: five layers with a sliding window to each without, each kind with a rotation of its own,
 * and a norm both before and after each block. */
#include "models/families.h"

#include <math.h>

static const decoder_sizes defaults = {.vocab = 262208,
                                       .hidden = 2304,
                                       .intermediate = 9216,
                                       .layers = 26,
                                       .heads = 8,
                                       .kv_heads = 4,
                                       .head_size = 256,
                                       .context = 131072,
                                       .tied = true,
                                       .activation = GATE_GELU};

float gemma3_read_soft_cap(const builder *build) {
    return (float)config_number(build->config, "final_logit_softcapping", 0, 1e-3, 1e9);
}

void gemma3_build(builder *build) {
    config settings = build->config, ropes = config_section(settings, "rope_parameters");
    build_read_sizes(build, defaults);
    build->gain_offset = 1;
    op_rope global = build_read_rope_from(
        build, (rope_source){config_section(ropes, "full_attention"),
                             config_section(settings, "rope_scaling"), "rope_theta", 1e6});
    op_rope local = build_read_rope_from(
        build, (rope_source){
                   config_section(ropes, "sliding_attention"), {0}, "rope_local_base_freq", 1e4});
    attention_block attention = {.head_norms = HEADS_WITH_GAINS,
                                 .post_norm = "post_attention_layernorm"};
    attention.input_bias = attention.output_bias = config_bool(settings, "attention_bias", false);
    attention.attend.scale =
        (float)(1 / sqrt(config_number(settings, "query_pre_attn_scalar", 256, 1e-3, 1e9)));
    int32_t pattern = config_int(settings, "sliding_window_pattern", 6, 1, INT32_MAX);

    build_embedding(build, (float)sqrt(build->sizes.hidden));
    while (build_next_layer(build)) {
        bool slides = build_read_kind(build, ATTENTION_KINDS("sliding_attention"), build->layer,
                                      (build->layer + 1) % pattern);
        attention.rope = slides ? local : global;
        attention.attend.sliding_window = slides ? build_read_sliding_window_size(build) : 0;
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        build_gated_mlp(build, build_norm(build, "pre_feedforward_layernorm"),
                        (mlp_block){.post_norm = "post_feedforward_layernorm"});
    }
    build_head(build, gemma3_read_soft_cap(build));
}
