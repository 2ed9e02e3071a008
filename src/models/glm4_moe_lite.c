/* GLM-4.7-Flash: GLM-4.5's experts, and latent attention. */
#include "models/families.h"

#include <math.h>

static const decoder_sizes defaults = {.vocab = 154880,
                                       .hidden = 2048,
                                       .intermediate = 10240,
                                       .layers = 47,
                                       .heads = 20,
                                       .head_size = 64,
                                       .context = 202752,
                                       .epsilon = 1e-5,
                                       .adjacent_pairs = true};

static latent_block read_attention(builder *build) {
    config settings = build->config;
    decoder_sizes *sizes = &build->sizes;
    latent_block block = {.bias = config_bool(settings, "attention_bias", false)};
    block.adjacent_pairs = config_bool(settings, "rope_interleave", true);
    if (!config_is_null(settings, "q_lora_rank"))
        block.query_rank = build_read_width(build, "q_lora_rank", 768);
    block.rank = config_int(settings, "kv_lora_rank", 512, 1, BUILD_MAX_HEAD_SIZE);
    block.plain_size = config_int(settings, "qk_nope_head_dim", 192, 1, BUILD_MAX_HEAD_SIZE);
    block.value_size = config_int(settings, "v_head_dim", 256, 1, BUILD_MAX_HEAD_SIZE);
    block.rotary_size = sizes->head_size =
        config_int(settings, "qk_rope_head_dim", sizes->head_size, 2, BUILD_MAX_HEAD_SIZE);
    build_check_heads(build);
    block.rope = build_read_rope(build);
    block.scale =
        (float)(build_read_yarn_boost(build) / sqrt(block.plain_size + block.rotary_size));

    sizes->kv_heads = 1; /* as the cache has them */
    sizes->head_size += block.rank;
    return block;
}

void glm4_moe_lite_build(builder *build) {
    build_read_sizes(build, defaults);
    latent_block attention = read_attention(build);
    experts_block experts = glm4_moe_read_experts(build, (expert_sizes){64, 4, 1536}, 1.8);
    build->has_mtp = true;

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        build_latent_attention(build, build_norm(build, "input_layernorm"), &attention);
        glm4_moe_build_mlp(build, experts);
    }
    build_head(build, 0);

    builder mtp;
    if (!mtp_begin(build, &mtp, 0))
        return;
    build_latent_attention(&mtp, build_norm(&mtp, "input_layernorm"), &attention);
    glm4_moe_build_mlp(&mtp, experts);
    mtp_end(&mtp);
}
