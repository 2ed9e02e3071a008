/* The half of a checkpoint that turns an image or a recording into features: rows that take the
 * place of tokens' embeddings. Any threads may share the functions that take a const one. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"
#include "image/bitmap.h"
#include "media/item.h"

typedef struct senses senses;

enum { MEDIA_MAX_STAGES = 4 }; /* programs in one encoder */

/* Zeroed, if the model does not take the medium. */
typedef struct media_traits {
    const char *marker;      /* what a chat template writes for an item */
    int32_t token;           /* that stands for each row of features */
    int32_t feature_width;   /* the floats of a row: see op_supply */
    int32_t most_rows;       /* of any image */
    bool is_two_way;         /* a span's tokens see one another, so no chunk may end inside one */
    const char *placeholder; /* how senses_lay_out spells `token` */
    const char *opening, *closing; /* what the family's template writes around the marker, or "" */
    int32_t most_seconds;          /* of a recording */
} media_traits;

typedef struct media_layout {
    int32_t rows; /* of features */
    /* With M-RoPE, they are a grid of this width, in one span, and the text after it goes on from
     * the grid's longer side. Otherwise 0. */
    int32_t grid_width;
} media_layout;

/* Opens the encoder of a folder, a GGUF file or a shape, with its weights mapped and checked but
 * not read. Fails with INGLE_ERROR_NOT_FOUND, and the reason in words for a user who has sent an
 * image, if there is none for either medium. With `text_only`, it opens no weights, and must not be
 * run. `projector` is NULL, or a GGUF's mmproj file that does not lie beside it. */
senses *senses_open(const char *name, const char *projector, bool text_only, ingle_error *error);
/* Merges what an adapter has for the encoder. Fails if not every request has that adapter. */
senses *senses_open_adapted(const char *name, const char *projector, bool text_only,
                            const ingle_lora *loras, size_t lora_count, ingle_error *error);
void senses_close(senses *self);

/* An array, by medium. Where both have features, those are equally wide. */
const media_traits *senses_describe(const senses *self);
/* Its status is INGLE_ERROR_NOT_FOUND if the checkpoint was made without the medium. */
const ingle_error *senses_fault(const senses *self, medium kind);
/* NULL if it takes the medium; or else why not. `self` may be NULL, with senses_open's `fault`. */
const char *senses_lack(const senses *self, const ingle_error *fault, medium kind);
/* For the builder of the language model. */
const struct media_needs *senses_needs(const senses *self);
/* What its weights were bound from. */
const struct checkpoint *senses_checkpoint(const senses *self);
/* As checkpoint_check_files. */
bool senses_check_files(const senses *self, ingle_error *error);

/* Adds the text that takes the marker's place to `text`, unless that is NULL. It has `rows` of the
 * traits' token. Fails if the family's processor refuses the size. */
bool vision_lay_out(const senses *self, int32_t width, int32_t height, media_layout *layout,
                    buffer *text, ingle_error *error);
/* The same for either medium. */
bool senses_lay_out(const senses *self, const media_item *item, media_layout *layout, buffer *text,
                    ingle_error *error);

/* The programs of a medium's encoder, in order; NULL after the last. */
const program *senses_stage(const senses *self, medium kind, int32_t stage);
/* NULL if it takes no audio. */
struct audio_tower *senses_audio(senses *self);

const program *vision_program(const senses *self); /* for images */
uint64_t senses_weight_bytes(const senses *self);
/* With which to compile the program for images of up to so many rows of features. */
step_limits vision_limits(const senses *self, int32_t rows);

/* Where the program has been compiled, and step.pause, which may be NULL. */
typedef struct stage_runner {
    step_runner runner;
    step_limits limits;
    bool (*pause)(void *user);
    void *user;
} stage_runner;

typedef struct stage_runners {
    stage_runner (*get)(void *user, int32_t stage);
    void *user;
} stage_runners;

/* Fills features[rows][feature_width]. Also pauses between its steps, and fails with
 * INGLE_ERROR_CANCELLED if it was abandoned. */
bool vision_encode(const senses *self, const bitmap *picture, stage_runner where, float *features,
                   ingle_error *error);
