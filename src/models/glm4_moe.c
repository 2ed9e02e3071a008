/* GLM-4.5 to 4.7: experts that are chosen by a biased sigmoid, in groups, beside a shared one. */
#include "models/families.h"

static const decoder_sizes glm4_moe = {.vocab = 151552,
                                       .hidden = 4096,
                                       .intermediate = 10944,
                                       .layers = 46,
                                       .heads = 96,
                                       .kv_heads = 8,
                                       .context = 131072,
                                       .epsilon = 1e-5,
                                       .rotary = 0.5};

static const decoder_sizes glm4v_moe = {.vocab = 151424,
                                        .hidden = 4096,
                                        .intermediate = 10944,
                                        .layers = 46,
                                        .heads = 96,
                                        .kv_heads = 8,
                                        .context = 65536,
                                        .epsilon = 1e-5,
                                        .rotary = 0.5};

static void read_groups(config settings, op_router *router) {
    router->groups = config_int(settings, "n_group", 1, 1, ROUTER_MAX_GROUPS);
    router->kept_groups = config_int(settings, "topk_group", 1, 1, router->groups);
    int32_t size = router->count / router->groups;
    if (router->groups > 1 &&
        (router->count % router->groups || size < 2 || size * router->kept_groups < router->chosen))
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"n_group\" (%d) must part the %d experts into equal groups of two "
                  "or more, and \"topk_group\" (%d) of them must hold the %d that a token takes",
                  router->groups, router->count, router->kept_groups, router->chosen);
}

experts_block glm4_moe_read_experts(builder *build, expert_sizes defaults, double scale) {
    config settings = build->config;
    op_router router =
        build_read_router(build, "n_routed_experts", "num_experts_per_tok",
                          (op_router){defaults.count, defaults.chosen, .sigmoid = true});
    router.normalizes = config_bool(settings, "norm_topk_prob", true);
    read_groups(settings, &router);
    scale = config_number(settings, "routed_scaling_factor", scale, 0, 1e6);
    float *scales = BUILD_ARRAY(build, router.count, float);
    for (int32_t i = 0; scales && i < router.count; i++)
        scales[i] = (float)scale;
    router.scales = scales;

    int32_t width = build_read_width(build, "moe_intermediate_size", defaults.width);
    int32_t shared = config_int(settings, "n_shared_experts", 1, 0, BUILD_MAX_WIDTH / width);
    return (experts_block){{router},
                           width,
                           .router = "mlp.gate",
                           .module = "mlp.experts",
                           .stacked = "mlp.switch_mlp",
                           .shared = {"mlp.shared_experts", shared * width}};
}

void glm4_moe_build_mlp(builder *build, experts_block experts) {
    view input = build_norm(build, "post_attention_layernorm");
    int32_t dense = config_int(build->config, "first_k_dense_replace", 1, 0, INT32_MAX);
    layer_kinds kinds = {"mlp_layer_types", "dense", "sparse"};
    bool is_mtp = build->layer < 0;
    if (!is_mtp && !build_read_kind(build, kinds, build->layer, build->layer >= dense)) {
        build_gated_mlp(build, input, (mlp_block){0});
        return;
    }
    op_router *router = &experts.settings.router;
    router->bias = checkpoint_floats(build->source, NAME("mlp.gate.e_score_correction_bias"),
                                     SHAPE(router->count));
    build_experts(build, input, &experts);
}

static void build_model(builder *build, decoder_sizes defaults, bool bias, bool qk_norm) {
    build_read_sizes(build, defaults);
    attention_block attention = {.rope = build_read_rope(build)};
    attention.input_bias = config_bool(build->config, "attention_bias", bias);
    attention.head_norms = qk_norm ? HEADS_WITH_GAINS : HEADS_AS_THEY_ARE;
    experts_block experts = glm4_moe_read_experts(build, (expert_sizes){128, 8, 1408}, 1);
    build->has_mtp = true;

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        glm4_moe_build_mlp(build, experts);
    }
    build_head(build, 0);

    builder mtp;
    if (!mtp_begin(build, &mtp, 0))
        return;
    build_attention(&mtp, build_norm(&mtp, "input_layernorm"), &attention);
    glm4_moe_build_mlp(&mtp, experts);
    mtp_end(&mtp);
}

void glm4_moe_build(builder *build) {
    build_model(build, glm4_moe, false, config_bool(build->config, "use_qk_norm", false));
}

void glm4v_moe_build(builder *build) {
    build_model(build, glm4v_moe, true, false);
}
