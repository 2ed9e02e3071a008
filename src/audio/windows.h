/* Whisper's features of a recording of any length, a window of 30 seconds at a time. */
#pragma once

#include "audio/mel.h"

enum { WINDOW_FRAMES = 3000 };

typedef struct audio_windows audio_windows;

/* Reads the recording through, as every feature depends on the loudest. `cancels` may be NULL. The
 * arguments must outlive the result. */
audio_windows *audio_windows_open(const ingle_audio *given, const mel_bank *bank, int32_t bands,
                                  ingle_cancel_fn *cancels, void *user, ingle_error *error);
void audio_windows_close(audio_windows *self);

/* At WHISPER_RATE. */
int64_t audio_windows_samples(const audio_windows *self);
/* A recording that is shorter than a window is filled up with silence. */
int32_t audio_windows_frames(const audio_windows *self);

/* Returns features[WINDOW_FRAMES][bands], which are zeros past the last frame, and valid until the
 * next call. `first` never falls, and rises by at most a window. */
const float *audio_windows_at(audio_windows *self, int32_t first, ingle_error *error);
