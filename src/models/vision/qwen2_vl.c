/* Qwen2-VL: a vision transformer on an image of any shape, whose only sense of place is RoPE on two
 * axes, and an MLP that merges squares of patches. Qwen2.5-VL gives it the decoder's norm and MLP,
 * and holds most layers to windows. */
#include "models/vision/tower.h"

#include "base/memory.h"

#include <math.h>

enum { MAX_RATIO = 200 };

static const decoder_sizes qwen2_vl = {.hidden = 1280, .layers = 32, .heads = 16};

static const decoder_sizes qwen2_5_vl = {
    .hidden = 3584, .intermediate = 3420, .layers = 32, .heads = 16, .epsilon = 1e-6};

/* ---- The processor --------------------------------------------------------------------------- */

/* To the nearest whole squares, unless that has too many pixels or too few. */
bool qwen2_vl_plan(const processor *self, extent size, image_plan *plan, ingle_error *error) {
    double width = size.width, height = size.height, side = self->patch * self->merge;
    if (fmax(width, height) / fmin(width, height) > MAX_RATIO)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "this model takes no image that is over %d times as long as it is wide",
                         MAX_RATIO);
    double across = rint(width / side), down = rint(height / side);
    double pixels = self->frames * across * down * side * side;
    if (pixels > self->most_pixels) {
        double shrink = sqrt(self->frames * height * width / self->most_pixels);
        across = fmax(floor(width / shrink / side), 1);
        down = fmax(floor(height / shrink / side), 1);
    } else if (pixels < self->least_pixels) {
        double grow = sqrt(self->least_pixels / (self->frames * height * width));
        across = ceil(width * grow / side);
        down = ceil(height * grow / side);
    }
    *plan = plan_whole((extent){(int32_t)(across * side), (int32_t)(down * side)});
    return true;
}

/* It has had three spellings. */
static int32_t read_area(config settings, const char *key, const char *edge, int32_t usual) {
    config size = config_section(settings, "size");
    usual = config_int(size, edge, config_int(size, key, usual, 1, INT32_MAX), 1, INT32_MAX);
    return config_int(settings, key, usual, 1, INT32_MAX);
}

int32_t qwen2_vl_read_processor(tower *self, int32_t patch_size, int32_t least_pixels,
                                int32_t most_pixels, const char *token) {
    processor *rules = self->processor;
    config own = self->build.config;
    *rules =
        (processor){qwen2_vl_plan, NULL, tower_read_token(self, "image_token", token), .frames = 1};
    processor_read_pixels(rules, self->settings,
                          (pixel_defaults){RESAMPLE_BICUBIC, clip_mean, clip_deviation});
    tower_read_patches(self, patch_size, config_int(own, "spatial_merge_size", 2, 1, INT32_MAX));
    rules->least_pixels = read_area(self->settings, "min_pixels", "shortest_edge", least_pixels);
    rules->most_pixels = read_area(self->settings, "max_pixels", "longest_edge", most_pixels);
    qwen2_vl_bound_rows(rules);
    self->made->traits[MEDIUM_IMAGE].opening = "<|vision_start|>";
    self->made->traits[MEDIUM_IMAGE].closing = "<|vision_end|>";
    return config_int(own, "temporal_patch_size", 2, 1, 16);
}

/* A thin image, or one whose sides are rounded up, may have more than most_pixels. */
void qwen2_vl_bound_rows(processor *self) {
    double square = (double)self->frames * self->patch * self->patch * self->merge * self->merge;
    double most = self->most_pixels / square, least = self->least_pixels / square;
    double grown = least + sqrt(MAX_RATIO * least) + sqrt(least / MAX_RATIO) + 1;
    self->most_rows = (int32_t)fmin(fmax(fmax(most, sqrt(MAX_RATIO * most)), grown), INT32_MAX);
}

/* ---- The encoders ---------------------------------------------------------------------------- */

void qwen2_vl_enter(tower *self) {
    tower_enter(self, ROOTS("vision_tower.", "visual."), "patch_embed.proj.weight");
    self->build.layers_name = "blocks";
}

vit_attention qwen2_vl_read_attention(tower *self) {
    return (vit_attention){"attn",
                           "proj",
                           .is_fused = true,
                           .input_bias = true,
                           .output_bias = true,
                           .rope = tower_read_rope(self, 1e4, ROWS_THEN_COLUMNS, false)};
}

static void begin(tower *self) {
    int32_t frames = qwen2_vl_read_processor(self, 14, 56 * 56, 28 * 28 * 1280, "<|image_pad|>");
    self->made->needs = (media_needs){.mrope = MROPE_IN_SECTIONS, .sections = {16, 24, 24}};
    qwen2_vl_enter(self);
    tower_begin(self, (position_table){0});
    tower_embed(self, tower_patch_kernel(self, "patch_embed.proj", frames, false));
}

static void merge(tower *self, view normalized) {
    view squares = tower_merge(self, normalized, false);
    view inner = tower_apply(self, squares, "merger.mlp.0", squares.width, true);
    tower_activate(self, inner, (op_activate){ACTIVATION_GELU_ERF});
    tower_project(self, inner, tower_linear(self, "merger.mlp.2", self->width, inner.width, true),
                  0);
}

void qwen2_vl_vision_build(tower *self) {
    builder *build = &self->build;
    tower_read_sizes(self, qwen2_vl, "embed_dim");
    double ratio = config_number(build->config, "mlp_ratio", 4, 1, 64);
    build->sizes.intermediate = (int32_t)(build->sizes.hidden * ratio);
    activation_kind function = build_read_activation(build->config, "hidden_act", "quick_gelu");
    vit_attention attention = qwen2_vl_read_attention(self);

    begin(self);
    while (build_next_layer(build)) {
        tower_attention(self, tower_layer_norm(self, build->residual, "norm1", 1e-6), &attention);
        tower_mlp(self, tower_layer_norm(self, build->residual, "norm2", 1e-6), "mlp.fc1",
                  "mlp.fc2", function);
    }
    merge(self, tower_layer_norm(self, build->residual, "merger.ln_q", 1e-6));
}

void qwen2_5_vl_vision_build(tower *self) {
    builder *build = &self->build;
    tower_read_sizes(self, qwen2_5_vl, "hidden_size");
    build_assume(build, "fullatt_block_indexes", "[7, 15, 23, 31]");
    activation_kind function = build_read_activation(build->config, "hidden_act", "silu");
    vit_attention attention = qwen2_vl_read_attention(self);

    begin(self);
    int32_t side = self->processor->patch * self->processor->merge;
    self->processor->window =
        config_int(build->config, "window_size", 112, side, PROCESSOR_MAX_SIDE) / side;
    while (build_next_layer(build)) {
        attention.is_windowed = !build_layer_is_listed(build, "fullatt_block_indexes");
        tower_attention(self, build_norm(build, "norm1"), &attention);
        tower_add_gated_mlp(self, build_norm(build, "norm2"), (mlp_block){.bias = true}, function);
    }
    merge(self, build_norm(build, "merger.ln_q"));
}
