/* The images and recordings of one prompt: where they are, and what they add to a step's rows. */
#pragma once

#include "engine/encoder.h"
#include "kv_cache/spans.h"

typedef struct task_item {
    media_item *item;
    media_layout layout;
    /* By how much the rotary position of text exceeds its place in the sequence. */
    int32_t shift_before, shift_after;
} task_item;

/* Zeroed, it has none. */
typedef struct task_media {
    kv_spans spans;
    int32_t *feature_rows; /* [span]: of its first token */
    task_item *images;     /* [kv_span.image - 1] */
    int32_t image_count;
} task_media;

/* Fills a zeroed one from the prompt's first `count` tokens, if its images were laid out for this
 * model. Free it either way. */
bool task_media_open(task_media *self, const encoder_options *options, const ingle_prompt *prompt,
                     int32_t count, ingle_error *error);
void task_media_free(task_media *self);

/* Whether every row from this position on is a step_plain_row. */
static inline bool task_media_is_plain(const task_media *self, int32_t position) {
    return self->image_count == 0 ||
           (position >= self->spans.end && self->images[self->image_count - 1].shift_after == 0);
}

/* `features`, of rows so wide, are those of any image at that position. */
step_row task_media_row(const task_media *self, int32_t position, const float *features,
                        int32_t width);
