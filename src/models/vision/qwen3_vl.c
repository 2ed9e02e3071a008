/* Qwen3-VL: Qwen2-VL's encoder with a learned embedding of places too. With DeepStack, a few layers
 * have mergers of their own, whose rows go to the language model's first layers. Qwen3.5 does
 * without those. */
#include "models/vision/tower.h"

#include <math.h>

#define DEEP_KEY "deepstack_visual_indexes"

enum { MAX_DEEP_LAYERS = 16 };

static const decoder_sizes defaults = {
    .hidden = 1152, .intermediate = 4304, .layers = 27, .heads = 16};

/* Level 0 is the last merger, which normalizes patches. The others normalize squares. */
static void merge(tower *self, int32_t level, int32_t index) {
    builder *build = &self->build;
    int32_t layer = build->layer;
    build->layer = -1;
    bool is_omni = checkpoint_has(build->source, NAME("merger.ln_q.weight"));
    const char *list = is_omni ? "merger_list" : "deepstack_merger_list";
    const char *root = build->root_name, *norm = is_omni ? "ln_q" : "norm";
    local_name module =
        level ? build_name(build, "%s.%d.", list, index) : build_name(build, "merger.");
    build->root_name = module.text;

    view rows = level ? build->residual : tower_layer_norm(self, build->residual, norm, 1e-6);
    rows = tower_merge(self, rows, false);
    rows = level ? tower_layer_norm(self, rows, norm, 1e-6) : rows;
    rows = tower_apply(self, rows, is_omni ? "mlp.0" : "linear_fc1", rows.width, true);
    tower_activate(self, rows, (op_activate){ACTIVATION_GELU_ERF});
    const char *last = is_omni ? "mlp.2" : "linear_fc2";
    tower_project(self, rows, tower_linear(self, last, self->width, rows.width, true), level);

    build->root_name = root;
    build->layer = layer;
    build->rows = ROWS_TOKENS;
}

/* Where the list first has the layer, or -1. */
static int32_t find_merger(const json_object *list, int32_t layer) {
    for (size_t i = 0; i < json_length(list); i++)
        if (json_object_get_int(json_object_array_get_idx(list, i)) == layer)
            return (int32_t)i;
    return -1;
}

static void build_model(tower *self, const json_object *deep, media_needs needs) {
    builder *build = &self->build;
    tower_read_sizes(self, defaults, "hidden_size");
    int32_t frames = qwen2_vl_read_processor(self, 16, 56 * 56, 28 * 28 * 1280, "<|image_pad|>");
    activation_kind function =
        build_read_activation(build->config, "hidden_act", "gelu_pytorch_tanh");
    vit_attention attention = qwen2_vl_read_attention(self);
    int32_t places = build_read_width(build, "num_position_embeddings", 2304);
    for (int32_t layer = 0; layer < build->sizes.layers; layer++)
        needs.deep_layers += find_merger(deep, layer) >= 0;
    if (needs.deep_layers > MAX_DEEP_LAYERS)
        config_refuse(build->config, DEEP_KEY, "ingle takes features from at most 16 layers");
    self->made->needs = needs;

    qwen2_vl_enter(self);
    const weight *table = tower_tensor(self, "pos_embed", SHAPE(places, build->sizes.hidden));
    tower_begin(self, (position_table){POSITIONS_BILINEAR, table, (int32_t)sqrt(places)});
    tower_embed(self, tower_patch_kernel(self, "patch_embed.proj", frames, true));
    for (int32_t level = 0; build_next_layer(build);) {
        tower_attention(self, tower_layer_norm(self, build->residual, "norm1", 1e-6), &attention);
        tower_mlp(self, tower_layer_norm(self, build->residual, "norm2", 1e-6), "mlp.linear_fc1",
                  "mlp.linear_fc2", function);
        if (deep && build_layer_is_listed(build, DEEP_KEY))
            merge(self, ++level, find_merger(deep, build->layer));
    }
    merge(self, 0, 0);
}

void qwen3_vl_vision_build(tower *self) {
    build_assume(&self->build, DEEP_KEY, "[8, 16, 24]");
    build_model(self, json_get(self->build.config.object, DEEP_KEY),
                (media_needs){.mrope = MROPE_INTERLEAVED, .sections = {24, 20, 20}});
}

void qwen3_5_vision_build(tower *self) {
    build_model(self, NULL, (media_needs){.mrope = MROPE_INTERLEAVED, .sections = {11, 11, 10}});
}
