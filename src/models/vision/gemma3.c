/* Gemma 3: SigLIP on a square, pooled to a fixed number of rows that see one another. */
#include "models/vision/tower.h"

#include <math.h>

static const decoder_sizes defaults = {
    .hidden = 768, .intermediate = 3072, .layers = 12, .heads = 12};

static void write_text(const processor *self, const image_plan *plan, buffer *text) {
    buffer_add_format(text, "\n\n%s", self->start);
    processor_add_tokens(self, processor_tile_rows(self, plan->tile), text);
    buffer_add_format(text, "%s\n\n", self->end);
}

static void read_processor(tower *self) {
    processor *rules = self->processor;
    config settings = self->settings;
    *rules = (processor){processor_plan_one_tile, write_text};
    rules->token = tower_read_token(self, "image_token", "<image_soft_token>");
    rules->start = tower_read_token(self, "boi_token", "<start_of_image>");
    rules->end = tower_read_token(self, "eoi_token", "<end_of_image>");
    self->made->traits[MEDIUM_IMAGE].marker = rules->start;
    processor_read_pixels(rules, settings, (pixel_defaults){RESAMPLE_BILINEAR, halves, halves});
    if (config_bool(settings, "do_pan_and_scan", false))
        config_refuse(settings, "do_pan_and_scan", "ingle shows the model each image once");
    int32_t rows = config_int(self->outer, "mm_tokens_per_image", 256, 1, INT32_MAX);
    int32_t side = siglip_read_side(self, 16);
    tower_read_patches(self, 16, side / (int32_t)sqrt(rows));
    tower_use_tiles(self, processor_read_size(settings, "size", 224), 1);
    if (rules->tile.width / rules->patch != side || rules->most_rows != rows)
        fault_set(
            settings.fault, INGLE_ERROR_FORMAT,
            "%s: a \"size\" of %d does not give config.json's %d patches a side and %d tokens",
            settings.file, rules->tile.width, side, rows);
}

void gemma3_vision_build(tower *self) {
    builder *build = &self->build;
    read_processor(self);
    self->made->needs = (media_needs){.two_way = TWO_WAY_ALL, .mask = MASK_THROUGH_SPAN};

    tower_enter(self, ROOTS("vision_tower.vision_model.", "vision_tower."),
                "post_layernorm.weight");
    view pooled = tower_merge(self, siglip_build(self, defaults), true);
    tower_enter(self, ROOTS("multi_modal_projector."), "mm_soft_emb_norm.weight");
    build->gain_offset = 1;
    view normalized = tower_rms_norm(self, pooled, "mm_soft_emb_norm");
    const weight *transposed =
        tower_tensor(self, "mm_input_projection_weight", SHAPE(pooled.width, self->width));
    tower_project(self, normalized,
                  (matmul_part){view_transpose(build->source, transposed, pooled.width)}, 0);
}
