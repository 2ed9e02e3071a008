/* Llama 4: most layers rotate and attend within chunks; the rest see everything, with no positions.
 * A token takes a shared expert and a routed one, whose input is weighed. */
#include "models/families.h"

static const decoder_sizes defaults = {.vocab = 202048,
                                       .hidden = 5120,
                                       .intermediate = 8192,
                                       .layers = 48,
                                       .heads = 40,
                                       .kv_heads = 8,
                                       .head_size = 128,
                                       .context = 131072,
                                       .epsilon = 1e-5,
                                       .theta = 5e5,
                                       .adjacent_pairs = true};

/* Despite its name, no_rope_layers has a 1 for each layer that rotates. */
static bool layer_rotates(const builder *build) {
    const json_object *list = json_get(build->config.object, "no_rope_layers");
    if (!list || (json_object_is_type(list, json_type_array) && !json_length(list)))
        return (build->layer + 1) %
               config_int(build->config, "no_rope_layer_interval", 4, 1, INT32_MAX);
    return json_object_get_boolean(build_read_entry(build, "no_rope_layers", build->layer));
}

/* The published configs say 4 for true. */
static bool tunes_temperature(config settings) {
    const char *key = "attn_temperature_tuning";
    const json_object *value = json_get(settings.object, key);
    return json_is_number(value) ? json_object_get_double(value) != 0
                                 : config_bool(settings, key, true);
}

static attention_block read_attention(const builder *build, op_rope rope) {
    config settings = build->config;
    attention_block attention = {0};
    op_attend *attend = &attention.attend;
    attention.input_bias = attention.output_bias = config_bool(settings, "attention_bias", false);
    bool rotates = layer_rotates(build);
    if (rotates) {
        attention.rope = rope;
        if (config_bool(settings, "use_qk_norm", true)) {
            /* The norm belongs after the rotation, whose scale it undoes. */
            attention.head_norms = HEADS_WITHOUT_GAINS;
            attention.rope.scale = 1;
        }
    } else if (tunes_temperature(settings)) {
        attend->growth = (float)config_number(settings, "attn_scale", 0.1, 0, 1e3);
        attend->period = config_int(settings, "floor_scale", 8192, 1, INT32_MAX);
        attend->lead = 1;
    }
    attend->chunked =
        build_read_kind(build, ATTENTION_KINDS("chunked_attention"), build->layer, rotates) &&
        !config_is_null(settings, "attention_chunk_size");
    if (attend->chunked)
        attend->sliding_window = config_int(settings, "attention_chunk_size", 8192, 1, INT32_MAX);
    return attention;
}

static bool layer_has_experts(const builder *build) {
    if (config_has(build->config, "moe_layers"))
        return build_layer_is_listed(build, "moe_layers");
    int32_t step = config_int(build->config, "interleave_moe_layer_step", 1, 0, INT32_MAX);
    return step && (build->layer + 1) % step == 0;
}

static experts_block read_experts(builder *build) {
    int32_t width = build->sizes.intermediate;
    op_router router = build_read_router(build, "num_local_experts", "num_experts_per_tok",
                                         (op_router){16, 1, .sigmoid = true});
    return (experts_block){
        {router, .weighs_input = true},    width,
        .router = "feed_forward.router",   .module = "feed_forward.experts",
        .stacked = "feed_forward.experts", .shared = {"feed_forward.shared_expert", width}};
}

void llama4_build(builder *build) {
    build_read_sizes(build, defaults);
    op_rope rope = build_read_rope(build);
    mlp_block dense = {"feed_forward", build_read_width(build, "intermediate_size_mlp", 16384)};

    build_embedding(build, 0);
    while (build_next_layer(build)) {
        attention_block attention = read_attention(build, rope);
        build_attention(build, build_norm(build, "input_layernorm"), &attention);
        view input = build_norm(build, "post_attention_layernorm");
        if (layer_has_experts(build)) {
            experts_block experts = read_experts(build);
            build_experts(build, input, &experts);
        } else {
            build_gated_mlp(build, input, dense);
        }
    }
    build_head(build, 0);
}
