/* The thread that turns images and audio into features, one item at a time. It starts with the
 * first. Where it computes on the same cores as the engine, the two take turns. */
#pragma once

#include "media/item.h"
#include "models/senses.h"

#include <pthread.h>

struct engine;
typedef struct encoder encoder;

typedef struct encoder_options {
    /* NULL if the model takes neither. Called without the lock. */
    bool (*encode)(void *self, encoder *thread, const media_item *item, int32_t rows,
                   float *features, ingle_error *error);
    /* Any thread may call it. */
    bool (*lay_out)(void *self, const media_item *item, media_layout *layout, ingle_error *error);
    void *self;
    const media_traits *traits; /* by medium */
    bool takes_turns;
    size_t feature_bytes; /* the most that are kept, unless one image's are more */
} encoder_options;

static inline int32_t encoder_feature_width(const encoder_options *options) {
    const media_traits *traits = options->traits;
    return traits ? traits[traits->feature_width ? MEDIUM_IMAGE : MEDIUM_AUDIO].feature_width : 0;
}

struct encoder {
    pthread_t thread;
    pthread_cond_t wake; /* with the engine's lock */
    bool has_thread, closing;

    /* The order. */
    media_item *item; /* NULL once it is done */
    int32_t rows;
    float *features;
    _Atomic bool is_abandoned;
    ingle_error fault;

    /* Turns are taken in the order that they are asked for. */
    pthread_mutex_t turn_lock;
    pthread_cond_t turn_over;
    uint64_t turns_asked, turns_done;
    bool takes_turns, has_turn;
    double turn_began;
    step_runner device;
};

void encoder_init(encoder *self, const encoder_options *options);
/* Without the lock. Any order must have been abandoned. */
void encoder_stop(struct engine *core);

/* With the lock, when no order is under way. The engine is woken when it is done. */
void encoder_order(struct engine *core, media_item *item, int32_t rows, float *features);

/* For `encode`: a runner that takes turns with the engine, and gives up if it is abandoned. */
stage_runner encoder_runner(encoder *self, step_runner device, step_limits limits);

/* Around the work of a step, without the lock. */
void encoder_take_turn(encoder *self);
void encoder_end_turn(encoder *self);
