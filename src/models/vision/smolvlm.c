/* SmolVLM and Idefics3: SigLIP on each tile and on a thumbnail, and then a pixel shuffle. */
#include "models/vision/tower.h"

#include "base/memory.h"

enum { LONGEST_EDGE = 4096 };

static const decoder_sizes defaults = {
    .hidden = 1152, .intermediate = 3072, .layers = 12, .heads = 16};

/* The shorter side, when the longer becomes `edge`. */
static int32_t follow(extent size, int32_t edge) {
    double ratio = (double)size.width / size.height;
    return (int32_t)(size.width >= size.height ? edge / ratio : edge * ratio);
}

static extent shaped_like(extent size, int32_t longer, int32_t shorter) {
    return size.width >= size.height ? (extent){longer, MAX(shorter, 1)}
                                     : (extent){MAX(shorter, 1), longer};
}

/* To the longest edge, and then up to whole tiles. */
static bool plan_image(const processor *self, extent size, image_plan *plan,
                       __attribute__((unused)) ingle_error *error) {
    int32_t edge = self->bounds.width, side = self->tile.width;
    size = shaped_like(size, edge, ROUND_UP(follow(size, edge), 2));
    if (MAX(size.width, size.height) > LONGEST_EDGE)
        size = shaped_like(size, LONGEST_EDGE, follow(size, LONGEST_EDGE));
    *plan = plan_whole(self->tile);
    plan->interim = size;
    if (self->most_tiles == 1)
        return true;
    edge = ROUND_UP(MAX(size.width, size.height), side);
    plan->resized = shaped_like(size, edge, ROUND_UP(MAX(follow(size, edge), 1), side));
    plan->across = plan->resized.width / side;
    plan->down = plan->resized.height / side;
    plan->thumbnail = plan->across * plan->down > 1 ? THUMBNAIL_OF_RESIZED : THUMBNAIL_NONE;
    return true;
}

static void write_text(const processor *self, const image_plan *plan, buffer *text) {
    int32_t rows = processor_tile_rows(self, plan->tile);
    for (int32_t y = 1; plan->thumbnail && y <= plan->down; y++) {
        for (int32_t x = 1; x <= plan->across; x++) {
            buffer_add_format(text, "%s<row_%d_col_%d>", self->separator, y, x);
            processor_add_tokens(self, rows, text);
        }
        buffer_add_string(text, y < plan->down ? "\n" : "\n\n");
    }
    buffer_add_format(text, "%s%s", self->separator, self->start);
    processor_add_tokens(self, rows, text);
    buffer_add_string(text, self->separator);
}

static void read_processor(tower *self) {
    processor *rules = self->processor;
    config settings = self->settings;
    *rules = (processor){plan_image, write_text, tower_read_token(self, "image_token", "<image>"),
                         tower_read_token(self, "global_image_token", "<global-img>")};
    rules->separator = tower_read_token(self, "fake_image_token", "<fake_token_around_image>");
    processor_read_pixels(rules, settings, (pixel_defaults){RESAMPLE_LANCZOS, halves, halves});
    tower_read_patches(self, 32, config_int(self->outer, "scale_factor", 2, 1, INT32_MAX));
    if (config_has(config_section(settings, "size"), "height"))
        config_refuse(settings, "size", "ingle runs this family with a longest_edge");
    rules->bounds = processor_read_size(settings, "size", 4 * 364);
    extent tile = processor_read_size(settings, "max_image_size", 364);
    int32_t across = DIV_UP(MIN(ROUND_UP(rules->bounds.width, 2), LONGEST_EDGE), tile.width);
    bool splits = config_bool(settings, "do_image_splitting", true);
    tower_use_tiles(self, tile, splits && across > 1 ? across * across + 1 : 1);
}

void smolvlm_vision_build(tower *self) {
    read_processor(self);
    tower_enter(self, ROOTS("vision_model."), "post_layernorm.weight");
    view shuffled = tower_merge(self, siglip_build(self, defaults), false);
    tower_enter(self, ROOTS("connector."), "modality_projection.proj.weight");
    tower_project(
        self, shuffled,
        tower_linear(self, "modality_projection.proj", self->width, shuffled.width, false), 0);
}
