/* What transformers calls a processor: from an image to tiles of pixels, and to the text that
 * stands for them. Errors in reading its settings are sticky, as in config.h. */
#pragma once

#include "base/buffer.h"
#include "checkpoint/config.h"
#include "image/bitmap.h"

enum {
    PROCESSOR_MAX_SIDE = 1 << 14,    /* of a tile, or of a setting that bounds a side */
    PROCESSOR_MAX_PATCHES = 1 << 22, /* of an image */
};

typedef struct extent {
    int32_t width, height;
} extent;

typedef enum thumbnail_kind {
    THUMBNAIL_NONE,
    THUMBNAIL_OF_ORIGINAL,
    THUMBNAIL_OF_RESIZED,
} thumbnail_kind;

/* An image is resized, laid on black at the top left, and cut into tiles, row by row. A thumbnail
 * is one more tile, which shows the whole. */
typedef struct image_plan {
    extent interim; /* zeros, or a size that it has on the way */
    extent resized;
    extent tile;
    int32_t across, down;
    thumbnail_kind thumbnail;
} image_plan;

typedef struct processor {
    bool (*plan)(const struct processor *self, extent size, image_plan *plan, ingle_error *error);
    /* NULL, for `start`, a `token` for each row of features, and `end`. */
    void (*write)(const struct processor *self, const image_plan *plan, buffer *text);
    const char *token, *start, *end, *separator; /* any but the first may be NULL */

    resampling filter;
    bool is_like_torch;   /* in resizing, as transformers has no processor that uses Pillow */
    float levels[3][256]; /* what each level of each channel becomes */

    int32_t patch;      /* its side, in pixels */
    int32_t merge;      /* the side of the square of patches that makes one row of features */
    int32_t window;     /* 0, or the side of a window of attention, in such squares */
    bool has_class_row; /* after each tile's patches */
    extent tile;        /* zeros, if an image is one tile of any size */

    /* For `plan`. */
    extent bounds;
    int32_t least_pixels, most_pixels, frames, most_tiles, most_rows;
    bool fills_tiles;
} processor;

/* The defaults of a processor's class. */
typedef struct pixel_defaults {
    resampling filter;
    const double *mean, *deviation; /* [3] */
    bool is_raw;                    /* do_normalize is false */
    bool in_bf16;                   /* each step is rounded to it */
} pixel_defaults;

extern const double clip_mean[3], clip_deviation[3], halves[3];

/* Reads the filter and the levels. */
void processor_read_pixels(processor *self, config settings, pixel_defaults usual);
/* A size that is a number, or has a height and a width, or a longest edge. */
extent processor_read_size(config settings, const char *key, int32_t usual);

/* A `plan` that stretches every image over one tile. */
bool processor_plan_one_tile(const processor *self, extent size, image_plan *plan,
                             ingle_error *error);

static inline image_plan plan_whole(extent size) {
    return (image_plan){.resized = size, .tile = size, .across = 1, .down = 1};
}

static inline int32_t plan_tiles(const image_plan *plan) {
    return plan->across * plan->down + (plan->thumbnail != THUMBNAIL_NONE);
}

/* The rows of features that a tile gives, across and down. */
static inline extent processor_grid(const processor *self, extent tile) {
    int32_t side = self->patch * self->merge;
    return (extent){tile.width / side, tile.height / side};
}

static inline int32_t processor_tile_rows(const processor *self, extent tile) {
    extent grid = processor_grid(self, tile);
    return grid.width * grid.height;
}

void processor_add_tokens(const processor *self, int32_t count, buffer *text);
/* Adds the text that takes the marker's place. */
void processor_write(const processor *self, const image_plan *plan, buffer *text);

/* ---- Tiles ----------------------------------------------------------------------------------- */

/* Either may be the original itself. */
typedef struct resized_image {
    bitmap whole, thumbnail;
    uint8_t *owned[3];
} resized_image;

/* Free the result even if this fails, which it does only for lack of memory. */
bool processor_resize(const processor *self, const image_plan *plan, const bitmap *picture,
                      resized_image *result);
void resized_image_free(resized_image *self);

/* Writes each patch of a tile, as [y][x][channel], to the row that `order` has for it. */
void processor_cut(const processor *self, const image_plan *plan, const resized_image *image,
                   int32_t tile, const int32_t *order, float *rows);
