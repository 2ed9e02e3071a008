/* Llama 4: CLIP with RoPE on two axes, on each tile and on a thumbnail, and then a pixel shuffle.
 */
#include "models/vision/tower.h"

#include "base/memory.h"

#include <math.h>

enum { MAX_TILES = 1024 };

static const decoder_sizes defaults = {
    .hidden = 768, .intermediate = 5632, .layers = 34, .heads = 16};

/* ---- The processor --------------------------------------------------------------------------- */

/* The canvas that the image fits with the least growth, or else with the least shrinking. */
static extent choose_canvas(const processor *self, extent size) {
    int32_t side = self->tile.width;
    extent best = {1, 1};
    float best_scale = 0;
    for (int32_t tiles = 1; tiles < self->most_tiles; tiles++)
        for (int32_t across = 1; across <= tiles; across++) {
            int32_t down = tiles / across;
            float scale = fminf((float)(across * side) / (float)size.width,
                                (float)(down * side) / (float)size.height);
            bool fits = best_scale >= 1 && !self->fills_tiles;
            if (across * down == tiles &&
                (fits ? scale >= 1 && scale < best_scale : scale > best_scale)) {
                best = (extent){across, down};
                best_scale = scale;
            }
        }
    return best;
}

/* transformers computes in float32 with a side that is the canvas's, and otherwise in float64. */
typedef struct bound {
    int32_t size;
    bool is_single;
    double scale;
} bound;

static bound bound_side(const processor *self, int32_t size, int32_t canvas) {
    int32_t grown = MAX(size, self->tile.width);
    return self->fills_tiles || canvas < grown ? (bound){canvas, true, (float)canvas / (float)size}
                                               : (bound){grown, false, (double)grown / size};
}

static int32_t scale_side(int32_t size, bound by, int32_t most) {
    double scaled = by.is_single ? (float)size * (float)by.scale : size * by.scale;
    return MAX((int32_t)fmin(scaled, most), 1);
}

static bool plan_image(const processor *self, extent size, image_plan *plan,
                       __attribute__((unused)) ingle_error *error) {
    extent tiles = choose_canvas(self, size);
    bound width = bound_side(self, size.width, tiles.width * self->tile.width);
    bound height = bound_side(self, size.height, tiles.height * self->tile.height);
    bool by_width = width.is_single || height.is_single ? (float)width.scale < (float)height.scale
                                                        : width.scale < height.scale;
    *plan = (image_plan){.tile = self->tile, .across = tiles.width, .down = tiles.height};
    plan->resized = by_width ? (extent){width.size, scale_side(size.height, width, height.size)}
                             : (extent){scale_side(size.width, height, width.size), height.size};
    plan->thumbnail = tiles.width * tiles.height > 1 ? THUMBNAIL_OF_ORIGINAL : THUMBNAIL_NONE;
    return true;
}

static void write_text(const processor *self, const image_plan *plan, buffer *text) {
    int32_t rows = processor_tile_rows(self, plan->tile);
    buffer_add_string(text, "<|image_start|>");
    for (int32_t i = 1; plan->thumbnail && i <= plan->across * plan->down; i++) {
        processor_add_tokens(self, rows, text);
        buffer_add_format(text, "<|tile_%c_separator|>", i % plan->across ? 'x' : 'y');
    }
    buffer_add_string(text, "<|image|>");
    processor_add_tokens(self, rows, text);
    buffer_add_string(text, "<|image_end|>");
}

/* Returns the side of a tile, in patches. */
static int32_t read_processor(tower *self) {
    processor *rules = self->processor;
    config settings = self->settings, own = self->build.config;
    *rules = (processor){plan_image, write_text, "<|patch|>", .is_like_torch = true,
                         .has_class_row = true};
    self->made->traits[MEDIUM_IMAGE].marker = "<|image|>";
    processor_read_pixels(rules, settings,
                          (pixel_defaults){RESAMPLE_BILINEAR, halves, halves, .in_bf16 = true});
    double ratio = config_number(own, "pixel_shuffle_ratio", 0.5, 1e-3, 1);
    tower_read_patches(self, 14, (int32_t)lround(1 / ratio));
    rules->fills_tiles = config_bool(settings, "resize_to_max_canvas", false);
    tower_use_tiles(self, processor_read_size(settings, "size", 336),
                    config_int(settings, "max_patches", 16, 1, MAX_TILES) + 1);
    int32_t side = config_int(own, "image_size", 448, 1, PROCESSOR_MAX_SIDE) / rules->patch;
    if (rules->tile.width / rules->patch != side)
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "%s: a \"size\" of %d is not config.json's \"image_size\"", settings.file,
                  rules->tile.width);
    return side;
}

/* ---- The encoder ----------------------------------------------------------------------------- */

static void project(tower *self, view normalized) {
    builder *build = &self->build;
    op_activate gelu = {ACTIVATION_GELU_ERF};
    view rows = tower_merge(self, normalized, false);
    rows = tower_apply(self, rows, "vision_adapter.mlp.fc1",
                       build_read_width(build, "projector_input_dim", 4096), false);
    rows = tower_apply(self, tower_activate(self, rows, gelu), "vision_adapter.mlp.fc2",
                       build_read_width(build, "projector_output_dim", 4096), false);
    tower_activate(self, rows, gelu);
    tower_enter(self, ROOTS("multi_modal_projector."), "linear_1.weight");
    tower_project(self, rows, tower_linear(self, "linear_1", self->width, rows.width, false), 0);
}

void llama4_vision_build(tower *self) {
    builder *build = &self->build;
    tower_read_sizes(self, defaults, "hidden_size");
    int32_t side = read_processor(self), hidden = build->sizes.hidden;
    vit_attention attention = {"self_attn", "o_proj", .input_bias = true, .output_bias = true};
    attention.rope = tower_read_rope(self, 1e4, COLUMNS_THEN_ROWS, false);
    attention.order =
        build_rope_order(build, build->sizes.head_size, 0, attention.rope.pairs, true);
    self->made->rotary_origin = 1; /* the class row has 0 */

    tower_enter(self, ROOTS("vision_model."), "class_embedding");
    position_table positions = {
        POSITIONS_NEAREST,
        tower_tensor(self, "positional_embedding_vlm", SHAPE(side * side + 1, hidden)), side};
    positions.class_row = checkpoint_floats(build->source, NAME("class_embedding"), SHAPE(hidden));
    tower_begin(self, positions);
    tower_embed(self, tower_patch_kernel(self, "patch_embedding.linear", 0, false));
    build->residual = tower_layer_norm(self, build->residual, "layernorm_pre", TORCH_EPSILON);
    build->layers_name = "model.layers";
    while (build_next_layer(build)) {
        view input = tower_layer_norm(self, build->residual, "input_layernorm", TORCH_EPSILON);
        tower_attention(self, input, &attention);
        input = tower_layer_norm(self, build->residual, "post_attention_layernorm", TORCH_EPSILON);
        tower_mlp(self, input, "mlp.fc1", "mlp.fc2", ACTIVATION_GELU_ERF);
    }
    project(self, tower_layer_norm(self, build->residual, "layernorm_post", TORCH_EPSILON));
}
