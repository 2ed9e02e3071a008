/* Qwen3-Next, and Qwen 3.5 and later: most layers are Gated DeltaNet, and the rest are attention
 * whose result is gated. */
#include "models/families.h"

static const decoder_sizes qwen3_next = {.vocab = 151936,
                                         .hidden = 2048,
                                         .intermediate = 5632,
                                         .layers = 48,
                                         .heads = 16,
                                         .kv_heads = 2,
                                         .head_size = 256,
                                         .context = 32768,
                                         .rotary = 0.25};

static const decoder_sizes qwen3_5 = {.vocab = 248320,
                                      .hidden = 4096,
                                      .intermediate = 12288,
                                      .layers = 32,
                                      .heads = 16,
                                      .kv_heads = 4,
                                      .head_size = 256,
                                      .context = 32768,
                                      .rotary = 0.25};

static const decoder_sizes qwen3_5_moe = {.vocab = 248320,
                                          .hidden = 2048,
                                          .intermediate = 5632,
                                          .layers = 40,
                                          .heads = 16,
                                          .kv_heads = 2,
                                          .head_size = 256,
                                          .context = 32768,
                                          .rotary = 0.25};

enum { MAX_TAPS = 16 };

static program_state read_state(const builder *build) {
    config settings = build->config;
    program_state state;
    state.key_heads = config_int(settings, "linear_num_key_heads", 16, 1, BUILD_MAX_HEADS);
    state.value_heads = config_int(settings, "linear_num_value_heads", 32, 1, BUILD_MAX_HEADS);
    state.key_size = config_int(settings, "linear_key_head_dim", 128, 1, BUILD_MAX_HEAD_SIZE);
    state.value_size = config_int(settings, "linear_value_head_dim", 128, 1, BUILD_MAX_HEAD_SIZE);
    state.taps = config_int(settings, "linear_conv_kernel_dim", 4, 2, MAX_TAPS);
    if (state.value_heads % state.key_heads)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"linear_num_key_heads\" (%d) must divide "
                  "\"linear_num_value_heads\" (%d)",
                  state.key_heads, state.value_heads);
    return state;
}

/* Norms multiply by one more than what is stored. MLX's converter adds that one, and its work is
 * known by the shape that it gives the convolutions. */
static float read_gain_offset(const builder *build, program_state state) {
    tensor_shape in_mlx = SHAPE(program_state_channels(&state), state.taps, 1);
    for (int32_t layer = 0; layer < build->sizes.layers; layer++) {
        local_name name = build_name(build, "layers.%d.linear_attn.conv1d.weight", layer);
        if (checkpoint_has(build->source, name.text))
            return checkpoint_has_shape(build->source, name.text, in_mlx) ? 0 : 1;
    }
    return build->source->quantization.object ? 0 : 1;
}

static void build_model(builder *build, decoder_sizes defaults, const experts_block *experts,
                        bool grouped) {
    build_read_sizes(build, defaults);
    attention_block attention = {
        .rope = build_read_rope(build), .head_norms = HEADS_WITH_GAINS, .gated = true};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);
    program_state state = read_state(build);
    int32_t interval = config_int(build->config, "full_attention_interval", 4, 1, INT32_MAX);
    build->gain_offset = read_gain_offset(build, state);
    build->source->mlx_adds_offsets = build->has_mtp = true;

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        view input = build_norm(build, "input_layernorm");
        if (build_read_kind(build, ATTENTION_KINDS("linear_attention"), build->layer,
                            (build->layer + 1) % interval))
            build_delta_net(build, input, state, grouped);
        else
            build_attention(build, input, &attention);
        qwen2_moe_build_mlp(build, experts);
    }
    build_head(build, 0);

    builder mtp;
    if (!mtp_begin(build, &mtp, 1))
        return;
    build_attention(&mtp, build_norm(&mtp, "input_layernorm"), &attention);
    view input = build_norm(&mtp, "post_attention_layernorm");
    if (experts)
        build_experts(&mtp, input, experts);
    else
        build_gated_mlp(&mtp, input, (mlp_block){0});
    mtp_end(&mtp);
}

void qwen3_next_build(builder *build) {
    experts_block experts = qwen2_moe_read_experts(build, (expert_sizes){512, 10, 512, 512, true});
    build_model(build, qwen3_next, &experts, true);
}

void qwen3_5_build(builder *build) {
    build_model(build, qwen3_5, NULL, false);
}

void qwen3_5_moe_build(builder *build) {
    experts_block experts = qwen2_moe_read_experts(build, (expert_sizes){256, 8, 512, 512});
    experts.settings.router.normalizes = true;
    build_model(build, qwen3_5_moe, &experts, false);
}
