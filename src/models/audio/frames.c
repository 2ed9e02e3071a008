/* What transformers calls a feature extractor: from samples to frames. */
#include "models/audio/audio_tower.h"

#include "base/memory.h"

#include <math.h>

int32_t audio_count_frames(const audio_tower *self, size_t sample_count) {
    int32_t count = (int32_t)sample_count, window = self->mel.window;
    if (self->frames == FRAMES_OF_SAMPLES)
        return DIV_UP(count, self->bands);
    if (self->frames == FRAMES_AS_WHISPER) /* a shorter one cannot be mirrored */
        return count > window / 2 ? count / self->mel.hop : 0;
    int32_t spare = count + window / 2 - (window + 1); /* a window is cut a sample too long */
    return spare < 0 ? 0 : spare / self->mel.hop + 1;
}

static bool write_as_usm(const audio_tower *self, const mel_bank *bank, const media_item *clip,
                         size_t count, float *frames, ingle_error *error) {
    size_t lead = (size_t)self->mel.window / 2;
    float *padded = mem_array(lead + clip->sample_count, sizeof *padded);
    if (!padded)
        return error_memory(error);
    for (size_t i = 0; i < clip->sample_count; i++)
        padded[lead + i] = clip->samples[i] * self->input_scale;
    mel_frames(bank, padded, count, frames);
    for (size_t i = 0; i < count * (size_t)self->bands; i++)
        frames[i] = logf(frames[i] + self->floor);
    free(padded);
    return true;
}

float *audio_make_frames(const audio_tower *self, const media_item *clip, ingle_error *error) {
    size_t count = (size_t)audio_count_frames(self, clip->sample_count);
    float *frames = mem_array(count, (size_t)self->bands * sizeof *frames);
    if (!frames) {
        (void)error_memory(error);
        return NULL;
    }
    if (self->frames == FRAMES_OF_SAMPLES)
        return memcpy(frames, clip->samples, clip->sample_count * sizeof *frames);
    mel_bank *bank = mel_new(self->mel, error);
    bool ok = bank &&
              (self->frames == FRAMES_AS_USM
                   ? write_as_usm(self, bank, clip, count, frames, error)
                   : mel_whisper_features(bank, clip->samples, clip->sample_count, frames, error));
    free(bank);
    if (ok)
        return frames;
    free(frames);
    return NULL;
}

void audio_write_sinusoids(int32_t position, int32_t width, float *row) {
    int32_t half = width / 2;
    for (int32_t i = 0; i < half; i++) {
        double angle = position * pow(10000, -(double)i / MAX(half - 1, 1));
        row[i] = (float)sin(angle);
        row[half + i] = (float)cos(angle);
    }
}
