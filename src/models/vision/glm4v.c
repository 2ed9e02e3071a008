/* GLM-4V: Qwen2.5-VL's encoder without windows or biases, but with a learned embedding of places. A
 * convolution merges squares of patches. */
#include "models/vision/tower.h"

#include <math.h>

static const decoder_sizes defaults = {
    .hidden = 1536, .intermediate = 13696, .layers = 24, .heads = 12};

/* A side that is shorter than a square grows first. */
static bool plan_image(const processor *self, extent size, image_plan *plan, ingle_error *error) {
    double side = self->patch * self->merge;
    double scale = fmax(fmax(side / size.width, side / size.height), 1);
    size = (extent){(int32_t)fmin(size.width * scale, INT32_MAX),
                    (int32_t)fmin(size.height * scale, INT32_MAX)};
    return qwen2_vl_plan(self, size, plan, error);
}

static void merge(tower *self, view normalized, activation_kind function) {
    decoder_sizes *sizes = &self->build.sizes;
    kernel_shape shape = {self->width, sizes->hidden, 0, self->processor->merge};
    view rows = tower_merge(self, normalized, false);
    rows = build_matmul(&self->build, rows, tower_convolution(self, "downsample", shape, true));
    rows = tower_apply(self, rows, "merger.proj", self->width, false);
    rows = tower_layer_norm(self, rows, "merger.post_projection_norm", TORCH_EPSILON);
    tower_activate(self, rows, (op_activate){ACTIVATION_GELU_ERF});
    sizes->hidden = self->width;
    matmul_part down;
    rows = tower_gated_mlp(self, rows, (mlp_block){"merger"}, function, &down);
    tower_project(self, rows, down, 0);
}

void glm4v_vision_build(tower *self) {
    builder *build = &self->build;
    config settings = build->config;
    tower_read_sizes(self, defaults, "hidden_size");
    build->sizes.epsilon = config_number(settings, "rms_norm_eps", 1e-5, 0, 1);
    processor *rules = self->processor;
    int32_t frames = qwen2_vl_read_processor(self, 14, 112 * 112, 28 * 28 * 15000, "<|image|>");
    rules->plan = plan_image;
    rules->frames = frames; /* its bounds count a still as that many */
    qwen2_vl_bound_rows(rules);
    self->made->traits[MEDIUM_IMAGE].opening = "<|begin_of_image|>";
    self->made->traits[MEDIUM_IMAGE].closing = "<|end_of_image|>";
    self->made->needs = (media_needs){.mrope = MROPE_IN_SECTIONS, .sections = {8, 12, 12}};
    activation_kind function = build_read_activation(settings, "hidden_act", "silu");
    vit_attention attention = qwen2_vl_read_attention(self);
    attention.input_bias = config_bool(settings, "attention_bias", false);
    attention.output_bias = false;
    mlp_block mlp = {.width = build_read_width(build, "out_hidden_size", 4096)};
    int32_t side =
        config_int(settings, "image_size", 336, rules->patch, PROCESSOR_MAX_SIDE) / rules->patch;

    qwen2_vl_enter(self);
    const weight *table = tower_tensor(self, "embeddings.position_embedding",
                                       SHAPE(side * side, build->sizes.hidden));
    tower_begin(self, (position_table){POSITIONS_BICUBIC, table, side});
    build_add_matmul(build, self->pixels,
                     tower_patch_kernel(self, "patch_embed.proj", frames, true),
                     "post_conv_layernorm");
    while (build_next_layer(build)) {
        tower_attention(self, build_norm(build, "norm1"), &attention);
        tower_add_gated_mlp(self, build_norm(build, "norm2"), mlp, function);
    }
    merge(self, build_norm(build, "post_layernorm"), function);
}
