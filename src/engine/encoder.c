#include "engine/encoder.h"

#include "base/error.h"
#include "base/mapping.h"
#include "base/system.h"
#include "base/thread.h"
#include "engine/engine.h"

/* For which a step of the engine waits: less than a chunk of a prompt takes beside an answer. */
#define TURN_SECONDS (SCHEDULER_SHARED_SECONDS / 2)

/* ---- Turns ----------------------------------------------------------------------------------- */

void encoder_take_turn(encoder *self) {
    if (!self->takes_turns)
        return;
    pthread_mutex_lock(&self->turn_lock);
    for (uint64_t own = self->turns_asked++; self->turns_done != own;)
        pthread_cond_wait(&self->turn_over, &self->turn_lock);
    pthread_mutex_unlock(&self->turn_lock);
}

void encoder_end_turn(encoder *self) {
    if (!self->takes_turns)
        return;
    pthread_mutex_lock(&self->turn_lock);
    self->turns_done++;
    pthread_cond_signal(&self->turn_over);
    pthread_mutex_unlock(&self->turn_lock);
}

static void begin_turn(encoder *self) {
    encoder_take_turn(self);
    self->turn_began = system_seconds();
    self->has_turn = true;
}

static void submit(void *argument, step *batch) {
    encoder *self = argument;
    begin_turn(self);
    step_start(self->device, batch);
    self->has_turn = false;
    encoder_end_turn(self);
}

static bool wait_for_device(void *argument, step *batch, ingle_error *error) {
    const encoder *self = argument;
    return self->device.wait(self->device.self, batch, error);
}

static bool make_way(void *argument) {
    encoder *self = argument;
    if (self->has_turn && system_seconds() - self->turn_began > TURN_SECONDS) {
        encoder_end_turn(self);
        begin_turn(self);
    }
    return !self->is_abandoned;
}

stage_runner encoder_runner(encoder *self, step_runner device, step_limits limits) {
    self->device = device;
    return (stage_runner){{submit, wait_for_device, self}, limits, make_way, self};
}

/* ---- The thread ------------------------------------------------------------------------------ */

void encoder_init(encoder *self, const encoder_options *options) {
    *self = (encoder){.wake = PTHREAD_COND_INITIALIZER,
                      .turn_lock = PTHREAD_MUTEX_INITIALIZER,
                      .turn_over = PTHREAD_COND_INITIALIZER,
                      .takes_turns = options->takes_turns};
}

static void finish_order(engine *core) {
    media_release(core->encoding.item);
    core->encoding.item = NULL;
    pthread_cond_signal(&core->wake);
}

static void carry_out(engine *core) {
    encoder *self = &core->encoding;
    const encoder_options *options = &core->options.images;
    pthread_mutex_unlock(&core->lock);
    options->encode(options->self, self, self->item, self->rows, self->features, &self->fault);
    pthread_mutex_lock(&core->lock);
    finish_order(core);
}

#if defined(__wasm__)

static void hand_on(engine *core) {
    carry_out(core);
}

#else

static void *encoder_main(void *argument) {
    engine *core = argument;
    encoder *self = &core->encoding;
    mapping_prepare_thread();
    pthread_mutex_lock(&core->lock);
    while (!self->closing || self->item)
        if (self->item)
            carry_out(core);
        else
            pthread_cond_wait(&self->wake, &core->lock);
    pthread_mutex_unlock(&core->lock);
    return NULL;
}

static void hand_on(engine *core) {
    encoder *self = &core->encoding;
    self->has_thread = self->has_thread || thread_start(&self->thread, encoder_main, core) == 0;
    if (self->has_thread) {
        pthread_cond_signal(&self->wake);
        return;
    }
    error_write(&self->fault, INGLE_ERROR_MEMORY, "cannot start the encoder's thread");
    finish_order(core);
}

#endif

void encoder_order(engine *core, media_item *item, int32_t rows, float *features) {
    encoder *self = &core->encoding;
    self->item = media_keep(item);
    self->rows = rows;
    self->features = features;
    self->is_abandoned = false;
    self->fault.status = INGLE_OK;
    hand_on(core);
}

void encoder_stop(engine *core) {
    encoder *self = &core->encoding;
    pthread_mutex_lock(&core->lock);
    self->closing = true;
    pthread_cond_signal(&self->wake);
    pthread_mutex_unlock(&core->lock);
    if (self->has_thread)
        pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->wake);
    pthread_cond_destroy(&self->turn_over);
    pthread_mutex_destroy(&self->turn_lock);
}
