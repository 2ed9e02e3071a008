/* EAGLE-3: a Llama layer whose attention reads a token's embedding beside a projection of the
 * inputs of three of the model's layers. It has a head of its own, often for fewer tokens. The
 * layouts are SGLang's and that of `speculators`, which nests the layer's settings. */
#include "base/memory.h"
#include "checkpoint/names.h"
#include "models/blocks.h"
#include "models/heads/head.h"

#define TAPS "eagle_aux_hidden_state_layer_ids"

static const decoder_sizes defaults = {.vocab = 32000,
                                       .hidden = 4096,
                                       .intermediate = 11008,
                                       .layers = 1,
                                       .heads = 32,
                                       .context = 2048};

void eagle3_read_taps(head_builder *self, const builder *model) {
    config root = self->source->root, inner = config_section(root, "eagle_config");
    if (config_has(root, TAPS) || config_has(inner, TAPS)) {
        head_read_taps(self, model, config_has(root, TAPS) ? root : inner, TAPS, 0);
        return;
    }
    int32_t layers = model->kept_layers;
    memcpy(self->taps, (int32_t[]){MIN(2, layers), layers / 2, MAX(layers - 3, 0)},
           3 * sizeof *self->taps);
    self->tap_count = 3;
}

static void read_settings(builder *build, const builder *model) {
    config root = build->source->root, layer = config_section(root, "transformer_layer_config");
    build->config = layer.object ? layer : root;
    build_read_sizes(build, defaults);
    head_expect(build, "target's hidden size",
                config_int(root, "target_hidden_size", build->sizes.hidden, 1, BUILD_MAX_WIDTH),
                model->sizes.hidden);
    static const char *const variants[] = {"fc_norm", "parallel_drafting"};
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        if (config_bool(root, variants[i], false))
            config_refuse(root, variants[i], "ingle runs EAGLE-3 without it");
    const char *type = config_string(build->config, "model_type", "llama");
    if (layer.object && strcmp(type, "llama") != 0)
        config_refuse(layer, "model_type", "ingle runs EAGLE-3 with Llama's layers");
}

/* In PART_MODEL, so that its steps all recall states of one width. */
static view project_taps(builder *build) {
    view taps = build->drafter->tapped;
    if (config_bool(build->source->root, "norm_before_fc", false))
        build_add_norm(build, taps, taps, build_read_norm(build, "input_norm", taps.width));
    return build_matmul(build, taps,
                        build_linear(build, "fc", build->sizes.hidden, taps.width, false));
}

/* One as wide as the model's is a copy of it. */
static op choose_embedding(builder *build, const builder *model) {
    op embed = build->drafter->embed;
    decoder_sizes sizes = build->sizes;
    if (sizes.hidden == model->sizes.hidden)
        return embed;
    head_expect(build, "vocabulary's size", sizes.vocab, model->sizes.vocab);
    embed.output.width = sizes.hidden;
    embed.embed =
        (op_embed){checkpoint_matrix(build->source, EMBEDDING, SHAPE(sizes.vocab, sizes.hidden))};
    return embed;
}

/* Starts the residual stream, and returns the input of the first layer's attention. */
static view join(builder *build, op embed) {
    int32_t hidden = build->sizes.hidden;
    bool norms_first = config_bool(build->source->root, "norm_before_residual", false);
    view both = head_join(build, embed);
    view token = view_slice(both, 0, hidden), state = view_slice(both, hidden, hidden);
    build->residual = build_buffer(build, hidden);
    if (!norms_first)
        head_copy(build, state, build->residual);
    build_add_norm(build, token, token, build_read_norm(build, "input_layernorm", hidden));
    build_add_norm(build, state, state, build_read_norm(build, "hidden_norm", hidden));
    if (norms_first)
        head_copy(build, state, build->residual);
    return both;
}

void eagle3_build(builder *model) {
    head_builder *self = model->drafter;
    builder own = head_start(model), *build = &own;
    config root = build->source->root;
    read_settings(build, model);
    attention_block attention = {.rope = build_read_rope(build)};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);
    mlp_block mlp = {.bias = config_bool(build->config, "mlp_bias", false)};
    self->traits = (draft_head_traits){"eagle3", .fills = true};

    self->carried = project_taps(build);
    op embed = choose_embedding(build, model);
    bool is_midlayer = checkpoint_has(build->source, "midlayer.hidden_norm.weight");
    for (int32_t layer = 0; layer < build->sizes.layers && checkpoint_ok(build->source); layer++) {
        build->root_name = is_midlayer && layer == 0 ? "midlayer." : NULL;
        build->layer = build->root_name ? -1 : layer;
        build_attention(build, layer ? build_norm(build, "input_layernorm") : join(build, embed),
                        &attention);
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), mlp);
    }
    build->root_name = NULL;
    build->layer = -1;
    view hidden = build_norm(build, "norm");
    head_copy(build, config_bool(root, "norm_output", false) ? hidden : build->residual,
              self->carried);
    if (build->source->has_files && !checkpoint_has(build->source, HEAD ".weight") &&
        hidden.width == model->sizes.hidden)
        head_sample_shared(build, hidden);
    else
        head_sample_own(
            build, hidden, HEAD,
            config_int(root, "draft_vocab_size", build->sizes.vocab, 1, BUILD_MAX_VOCAB));
}
