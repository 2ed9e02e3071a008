/* Mistral 3: Pixtral, which is Mistral's decoder with RoPE on two axes, on an image of any shape. A
 * token ends each line of features. */
#include "models/vision/tower.h"

#include "base/memory.h"

#include <math.h>

static const decoder_sizes defaults = {
    .hidden = 1024, .intermediate = 4096, .layers = 24, .heads = 16, .epsilon = 1e-5};

/* Down to the bounds, and then up to whole squares. */
static bool plan_image(const processor *self, extent size, image_plan *plan,
                       __attribute__((unused)) ingle_error *error) {
    double ratio = fmax(
        fmax((double)size.width / self->bounds.width, (double)size.height / self->bounds.height),
        1);
    int32_t side = self->patch * self->merge;
    size = (extent){MAX((int32_t)(size.width / ratio), 1), MAX((int32_t)(size.height / ratio), 1)};
    *plan = plan_whole((extent){ROUND_UP(size.width, side), ROUND_UP(size.height, side)});
    return true;
}

static void write_text(const processor *self, const image_plan *plan, buffer *text) {
    extent grid = processor_grid(self, plan->tile);
    for (int32_t y = 1; y <= grid.height; y++) {
        processor_add_tokens(self, grid.width, text);
        buffer_add_string(text, y < grid.height ? self->separator : self->end);
    }
}

static void read_processor(tower *self) {
    processor *rules = self->processor;
    *rules = (processor){plan_image, write_text, tower_read_token(self, "image_token", "[IMG]")};
    rules->separator = tower_read_token(self, "image_break_token", "[IMG_BREAK]");
    rules->end = tower_read_token(self, "image_end_token", "[IMG_END]");
    processor_read_pixels(rules, self->settings,
                          (pixel_defaults){RESAMPLE_BICUBIC, clip_mean, clip_deviation});
    tower_read_patches(self, 16, config_int(self->outer, "spatial_merge_size", 2, 1, INT32_MAX));
    rules->bounds = processor_read_size(self->settings, "size", 1024);
    int32_t side = rules->patch * rules->merge;
    rules->most_rows = DIV_UP(rules->bounds.width, side) * DIV_UP(rules->bounds.height, side);
}

static void project(tower *self) {
    builder *build = &self->build;
    int32_t hidden = build->sizes.hidden, layers = build->sizes.layers;
    int32_t last = config_int(self->outer, "vision_feature_layer", -1, INT32_MIN, INT32_MAX);
    if (last != -1 && last != layers)
        config_refuse(self->outer, "vision_feature_layer", "ingle takes the last layer's features");
    bool bias = config_bool(self->outer, "multimodal_projector_bias", false);
    activation_kind function = build_read_activation(self->outer, "projector_hidden_act", "gelu");
    bool is_ministral = strcmp(config_string(self->text, "model_type", ""), "ministral3") == 0;
    build->sizes.epsilon =
        config_number(self->text, "rms_norm_eps", is_ministral ? 1e-5 : 1e-6, 0, 1);

    tower_enter(self, ROOTS("multi_modal_projector."), "norm.weight");
    view rows = tower_merge(self, build_norm(build, "norm"), false);
    kernel_shape shape = {hidden, hidden, 0, self->processor->merge};
    rows = build_matmul(build, rows,
                        tower_convolution(self, "patch_merger.merging_layer", shape, false));
    rows = tower_apply(self, rows, "linear_1", self->width, bias);
    tower_activate(self, rows, (op_activate){function});
    tower_project(self, rows, tower_linear(self, "linear_2", self->width, self->width, bias), 0);
}

void mistral3_vision_build(tower *self) {
    builder *build = &self->build;
    tower_read_sizes(self, defaults, "hidden_size");
    read_processor(self);
    activation_kind function = build_read_activation(build->config, "hidden_act", "gelu");
    vit_attention attention = {"attention", "o_proj",
                               .rope = tower_read_rope(self, 1e4, ROWS_THEN_COLUMNS, true)};

    tower_enter(self, ROOTS("vision_tower.vision_model.", "vision_tower."), "ln_pre.weight");
    tower_begin(self, (position_table){0});
    tower_embed(self, tower_patch_kernel(self, "patch_conv", 0, false));
    build->residual = build_norm(build, "ln_pre");
    build->layers_name = "transformer.layers";
    while (build_next_layer(build)) {
        tower_attention(self, build_norm(build, "attention_norm"), &attention);
        tower_add_gated_mlp(self, build_norm(build, "ffn_norm"), (mlp_block){"feed_forward"},
                            function);
    }
    project(self);
}
