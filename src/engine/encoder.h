/* The thread that turns images into features, one at a time. It starts with the first image. Where
 * it computes on the same cores as the engine, the two take turns. */
#pragma once

#include "image/image.h"
#include "models/vision/vision.h"

#include <pthread.h>

struct engine;
typedef struct encoder encoder;

typedef struct encoder_options {
    /* NULL if the model sees no images. Called without the lock. */
    bool (*encode)(void *self, encoder *thread, const image *picture, int32_t rows, float *features,
                   ingle_error *error);
    /* Any thread may call it. */
    bool (*lay_out)(void *self, const image *picture, vision_layout *layout, ingle_error *error);
    void *self;
    vision_traits traits;
    bool takes_turns;
    size_t feature_bytes; /* the most that are kept, unless one image's are more */
} encoder_options;

struct encoder {
    pthread_t thread;
    pthread_cond_t wake; /* with the engine's lock */
    bool has_thread, closing;

    /* The order. */
    image *picture; /* NULL once it is done */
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
void encoder_order(struct engine *core, image *picture, int32_t rows, float *features);

/* For `encode`: a runner that takes turns with the engine, and gives up if it is abandoned. */
vision_runner encoder_runner(encoder *self, step_runner device, step_limits limits);

/* Around the work of a step, without the lock. */
void encoder_take_turn(encoder *self);
void encoder_end_turn(encoder *self);
