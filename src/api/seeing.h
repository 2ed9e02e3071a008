/* A model's image encoder, on a second instance of its back end that is opened for the first image,
 * and again for one that is larger than it was compiled for. */
#pragma once

#include "engine/encoder.h"

typedef struct seeing {
    const vision *half;
    char device_name[64];
    int32_t threads;
    uint64_t memory_cap;
    backend *device; /* or NULL */
    step_limits limits;
    int32_t rows;               /* of the largest image that those allow */
    _Atomic bool files_changed; /* as an encoding found */
} seeing;

/* `device_name` opens another instance of `device`. */
encoder_options seeing_start(seeing *self, const vision *half, const backend *device,
                             const char *device_name, int32_t threads);
/* Once the engine has stopped. */
void seeing_stop(seeing *self);

/* Fails if an encoding has found its weights overwritten. */
bool seeing_check_files(const seeing *self, ingle_error *error);

/* What the encoder takes of a device for an image of up to so many rows of features. */
uint64_t seeing_bytes(const vision *half, backend *device, int32_t rows);
