/* A recording, which is not trusted, as one channel of floats at a chosen rate. It is decoded as it
 * is read, so memory does not grow with its length. */
#pragma once

#include "base/error.h"

typedef struct audio_reader audio_reader;

/* Knows a file by its bytes. Channels are averaged. `given`'s data must outlive the reader. */
audio_reader *audio_open(const ingle_audio *given, int32_t rate, ingle_error *error);
void audio_close(audio_reader *self);

/* Gives fewer than `wanted` only at the end. Fails after INGLE_MAX_AUDIO_SECONDS. */
bool audio_read(audio_reader *self, float *samples, size_t wanted, size_t *count,
                ingle_error *error);

/* All of a recording (free), which may have no samples. Fails with INGLE_ERROR_LIMIT once it has
 * proved longer than `most_seconds`. */
float *audio_read_all(const ingle_audio *given, int32_t rate, int32_t most_seconds, size_t *count,
                      ingle_error *error);
