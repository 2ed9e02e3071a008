#include "models/vision/processor.h"

#include "base/floats.h"
#include "base/memory.h"

const double clip_mean[3] = {0.48145466, 0.4578275, 0.40821073};
const double clip_deviation[3] = {0.26862954, 0.26130258, 0.27577711};
const double halves[3] = {0.5, 0.5, 0.5};

/* ---- Settings -------------------------------------------------------------------------------- */

static float read_channel(config settings, const char *key, size_t channel, const double *usual,
                          double least) {
    const json_object *list = json_get(settings.object, key);
    if (json_length(list) != 3)
        return (float)config_number(settings, key, usual[channel], least, 1e6);
    const json_object *item = json_object_array_get_idx(list, channel);
    double value = json_object_get_double(item);
    if (json_is_number(item) && value >= least && value <= 1e6)
        return (float)value;
    config_refuse(settings, key, "each channel needs a number, and no deviation may be 0");
    return 1;
}

static float narrow(float value, bool to_bf16) {
    return to_bf16 ? float_from_bf16(float_to_bf16(value)) : value;
}

void processor_read_pixels(processor *self, config settings, pixel_defaults usual) {
    if (!config_bool(settings, "do_resize", true))
        config_refuse(settings, "do_resize", "ingle resizes every image");
    if (config_bool(settings, "do_center_crop", false))
        config_refuse(settings, "do_center_crop", "ingle crops no image");
    self->filter = (resampling)config_int(settings, "resample", (int32_t)usual.filter,
                                          RESAMPLE_NEAREST, RESAMPLE_HAMMING);
    bool rescales = config_bool(settings, "do_rescale", true);
    bool normalizes = config_bool(settings, "do_normalize", !usual.is_raw);
    bool in_bf16 = usual.in_bf16 && rescales && normalizes;
    double scale = rescales ? config_number(settings, "rescale_factor", 1 / 255.0, 0, 1e6) : 1;
    for (size_t channel = 0; channel < 3; channel++) {
        float mean = 0, deviation = 1;
        if (normalizes) {
            mean = read_channel(settings, "image_mean", channel, usual.mean, -1e6);
            deviation = read_channel(settings, "image_std", channel, usual.deviation, 1e-6);
        }
        for (int level = 0; level < 256; level++) {
            float centered = narrow((float)(level * scale), in_bf16) - narrow(mean, in_bf16);
            self->levels[channel][level] =
                narrow(narrow(centered, in_bf16) / narrow(deviation, in_bf16), in_bf16);
        }
    }
}

extent processor_read_size(config settings, const char *key, int32_t usual) {
    bool is_number = json_is_number(json_get(settings.object, key));
    config size = is_number ? settings : config_section(settings, key);
    const char *side_key = is_number ? key : "longest_edge";
    if (!size.object || config_has(size, side_key)) {
        int32_t side = config_int(size, side_key, usual, 1, PROCESSOR_MAX_SIDE);
        return (extent){side, side};
    }
    config_require(size, "width");
    config_require(size, "height");
    return (extent){config_int(size, "width", usual, 1, PROCESSOR_MAX_SIDE),
                    config_int(size, "height", usual, 1, PROCESSOR_MAX_SIDE)};
}

bool processor_plan_one_tile(const processor *self, __attribute__((unused)) extent size,
                             image_plan *plan, __attribute__((unused)) ingle_error *error) {
    *plan = plan_whole(self->tile);
    return true;
}

/* ---- Text ------------------------------------------------------------------------------------ */

void processor_add_tokens(const processor *self, int32_t count, buffer *text) {
    for (int32_t i = 0; i < count; i++)
        buffer_add_string(text, self->token);
}

void processor_write(const processor *self, const image_plan *plan, buffer *text) {
    if (self->write) {
        self->write(self, plan, text);
        return;
    }
    buffer_add_string(text, self->start ? self->start : "");
    processor_add_tokens(self, processor_tile_rows(self, plan->tile), text);
    buffer_add_string(text, self->end ? self->end : "");
}

/* ---- Tiles ----------------------------------------------------------------------------------- */

static bool resize(const processor *self, bitmap *picture, extent size, uint8_t **owned) {
    if (!size.width || (size.width == picture->width && size.height == picture->height))
        return true;
    bitmap result;
    if (!(self->is_like_torch ? bitmap_resize_like_torch : bitmap_resize)(
            picture, size.width, size.height, self->filter, &result))
        return false;
    *picture = result;
    *owned = result.pixels;
    return true;
}

bool processor_resize(const processor *self, const image_plan *plan, const bitmap *picture,
                      resized_image *result) {
    *result = (resized_image){*picture};
    if (!resize(self, &result->whole, plan->interim, &result->owned[0]) ||
        !resize(self, &result->whole, plan->resized, &result->owned[1]))
        return false;
    result->thumbnail = plan->thumbnail == THUMBNAIL_OF_RESIZED ? result->whole : *picture;
    return !plan->thumbnail || resize(self, &result->thumbnail, plan->tile, &result->owned[2]);
}

void resized_image_free(resized_image *self) {
    for (size_t i = 0; i < COUNT_OF(self->owned); i++)
        free(self->owned[i]);
}

/* One line of a patch. What lies outside the bitmap is black. */
static void cut_line(const processor *self, const bitmap *from, int32_t left, int32_t y,
                     float *restrict line) {
    const float *red = self->levels[0], *green = self->levels[1], *blue = self->levels[2];
    int32_t inside = y < from->height ? MIN(self->patch, from->width - left) : 0, x = 0;
    const uint8_t *pixel =
        inside > 0 ? from->pixels + 3 * ((size_t)y * (size_t)from->width + (size_t)left) : NULL;
    for (; x < inside; x++, pixel += 3) {
        *line++ = red[pixel[0]];
        *line++ = green[pixel[1]];
        *line++ = blue[pixel[2]];
    }
    for (; x < self->patch; x++) {
        *line++ = *red;
        *line++ = *green;
        *line++ = *blue;
    }
}

void processor_cut(const processor *self, const image_plan *plan, const resized_image *image,
                   int32_t tile, const int32_t *order, float *rows) {
    bool is_thumbnail = tile == plan->across * plan->down;
    const bitmap *from = is_thumbnail ? &image->thumbnail : &image->whole;
    int32_t left = is_thumbnail ? 0 : tile % plan->across * plan->tile.width;
    int32_t top = is_thumbnail ? 0 : tile / plan->across * plan->tile.height;
    extent grid = processor_grid(self, plan->tile);
    int32_t patch = self->patch;
    size_t line_floats = 3 * (size_t)patch;
    for (int32_t y = 0; y < grid.height * self->merge; y++)
        for (int32_t x = 0; x < grid.width * self->merge; x++) {
            float *row = rows + (size_t)*order++ * line_floats * (size_t)patch;
            for (int32_t line = 0; line < patch; line++, row += line_floats)
                cut_line(self, from, left + x * patch, top + y * patch + line, row);
        }
}
