/* A model's encoders. Each of their programs gets a further instance of the back end, which is
 * opened for the first item, and again for an image that is larger than it was compiled for. */
#pragma once

#include "engine/encoder.h"

typedef struct sensing_stage {
    backend *device; /* or NULL */
    step_limits limits;
} sensing_stage;

typedef struct sensing {
    senses *half;
    char device_name[64];
    int32_t threads;
    uint64_t memory_cap;
    sensing_stage stages[MEDIUM_COUNT][MEDIA_MAX_STAGES];
    int32_t rows;               /* of the largest image that its stage allows */
    _Atomic bool files_changed; /* as an encoding found */
} sensing;

/* `device_name` opens another instance of `device`. */
encoder_options sensing_start(sensing *self, senses *half, const backend *device,
                              const char *device_name, int32_t threads);
/* Once the engine has stopped. */
void sensing_stop(sensing *self);

/* Fails if an encoding has found its weights overwritten. */
bool sensing_check_files(const sensing *self, ingle_error *error);

/* What the encoders take of a device, with an image of up to so many rows of features. */
uint64_t sensing_bytes(const senses *half, backend *device, int32_t rows);
