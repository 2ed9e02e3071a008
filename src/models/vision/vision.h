/* The half of a checkpoint that turns an image into features: rows that take the place of tokens'
 * embeddings. Any threads may share the functions that take a const one. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"
#include "image/bitmap.h"

typedef struct vision vision;

typedef struct vision_traits {
    const char *marker;      /* what a chat template writes for an image */
    int32_t token;           /* that stands for each row of features */
    int32_t feature_width;   /* the floats of a row: see op_supply */
    int32_t most_rows;       /* of any image */
    bool is_two_way;         /* a span's tokens see one another, so no chunk may end inside one */
    const char *placeholder; /* how vision_lay_out spells `token` */
    const char *opening, *closing; /* what the family's template writes around the marker, or "" */
} vision_traits;

typedef struct vision_layout {
    int32_t rows; /* of features */
    /* With M-RoPE, they are a grid of this width, in one span, and the text after it goes on from
     * the grid's longer side. Otherwise 0. */
    int32_t grid_width;
} vision_layout;

/* Opens the encoder of a folder, a GGUF file or a shape, with its weights mapped and checked but
 * not read. Fails with INGLE_ERROR_NOT_FOUND, and the reason in words for a user who has sent an
 * image, if there is none. With `text_only`, it opens no weights, and must not be run.
 * `projector` is NULL, or a GGUF's mmproj file that does not lie beside it. */
vision *vision_open(const char *name, const char *projector, bool text_only, ingle_error *error);
/* Merges what an adapter has for the encoder. Fails if not every request has that adapter. */
vision *vision_open_adapted(const char *name, const char *projector, bool text_only,
                            const ingle_lora *loras, size_t lora_count, ingle_error *error);
void vision_close(vision *self);

const vision_traits *vision_describe(const vision *self);
/* For the builder of the language model. */
const struct image_needs *vision_needs(const vision *self);
/* What its weights were bound from. */
const struct checkpoint *vision_checkpoint(const vision *self);
/* As checkpoint_check_files. */
bool vision_check_files(const vision *self, ingle_error *error);

/* Adds the text that takes the marker's place to `text`, unless that is NULL. It has `rows` of the
 * traits' token. Fails if the family's processor refuses the size. */
bool vision_lay_out(const vision *self, int32_t width, int32_t height, vision_layout *layout,
                    buffer *text, ingle_error *error);

const program *vision_program(const vision *self);
uint64_t vision_weight_bytes(const vision *self);
/* With which to compile the program for images of up to so many rows of features. */
step_limits vision_limits(const vision *self, int32_t rows);

/* Where the program has been compiled, and step.pause, which may be NULL. */
typedef struct vision_runner {
    step_runner runner;
    step_limits limits;
    bool (*pause)(void *user);
    void *user;
} vision_runner;

/* Fills features[rows][feature_width]. Also pauses between its steps, and fails with
 * INGLE_ERROR_CANCELLED if it was abandoned. */
bool vision_encode(const vision *self, const bitmap *picture, vision_runner where, float *features,
                   ingle_error *error);
