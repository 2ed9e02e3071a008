/* Mel spectrograms. Any threads may share a bank. */
#pragma once

#include "base/error.h"

enum { MEL_MAX_FFT = 1024, MEL_MAX_BANDS = 512 };

typedef enum mel_scale {
    MEL_SLANEY, /* whose triangles have equal areas */
    MEL_HTK,    /* whose triangles have equal heights */
} mel_scale;

typedef struct mel_settings {
    int32_t rate;
    int32_t fft_size;
    int32_t window; /* a periodic Hann window, which zeros follow up to fft_size */
    int32_t hop;
    int32_t bands;
    mel_scale scale;
    double low_hertz, high_hertz;
    bool sums_magnitudes; /* and not their squares */
} mel_settings;

typedef struct mel_bank mel_bank;

/* Free with free(). */
mel_bank *mel_new(mel_settings settings, ingle_error *error);

/* Fills energies[frames][bands]. Frame i is of the `window` samples from i * hop on. */
void mel_frames(const mel_bank *bank, const float *samples, size_t frames, float *energies);

/* ---- Whisper's features, which other models have taken over ---------------------------------- */

enum { WHISPER_RATE = 16000, WHISPER_WINDOW = 400, WHISPER_HOP = 160 };

static inline mel_settings mel_whisper_settings(int32_t bands) {
    return (mel_settings){
        WHISPER_RATE, WHISPER_WINDOW, WHISPER_WINDOW, WHISPER_HOP, bands, MEL_SLANEY, 0, 8000};
}

/* The largest of `peak` and the energies. */
float mel_peak(const float *energies, size_t count, float peak);
/* Turns energies into features, given the peak of the whole recording. */
void mel_whisper_scale(float *energies, size_t count, float peak);

/* Fills features[count / hop][bands] for a whole recording. Frames are centred on multiples of the
 * hop, and the recording is mirrored at its ends. */
bool mel_whisper_features(const mel_bank *bank, const float *samples, size_t count, float *features,
                          ingle_error *error);
