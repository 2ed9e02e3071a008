#include "audio/windows.h"

#include "audio/reader.h"
#include "base/memory.h"

#include <string.h>

enum {
    HALF = WHISPER_WINDOW / 2,
    BLOCK_SAMPLES = WINDOW_FRAMES * WHISPER_HOP,
    HELD_FRAMES = 2 * WINDOW_FRAMES,
};

struct audio_windows {
    const ingle_audio *given;
    const mel_bank *bank;
    size_t bands;
    int64_t samples;
    int32_t frames;
    float peak;

    /* One pass through the recording, which is mirrored at its ends. */
    audio_reader *reader; /* NULL after the end */
    int64_t samples_read;
    int32_t frames_made;
    float signal[BLOCK_SAMPLES + WHISPER_WINDOW + HALF];

    int32_t first, held; /* the frames in `features` */
    float features[];    /* [HELD_FRAMES][bands] */
};

static bool begin_pass(audio_windows *self, ingle_error *error) {
    self->samples_read = self->frames_made = self->first = self->held = 0;
    return (self->reader = audio_open(self->given, WHISPER_RATE, error)) != NULL;
}

/* Appends the energies of a window's frames; or at the end, of fewer or one more. */
static bool add_block(audio_windows *self, ingle_error *error) {
    bool is_first = !self->frames_made;
    size_t size = is_first ? HALF : WHISPER_WINDOW, count;
    size_t wanted = BLOCK_SAMPLES + WHISPER_WINDOW - size;
    float *signal = self->signal;
    if (!is_first)
        memcpy(signal, signal + BLOCK_SAMPLES, size * sizeof *signal);
    if (!audio_read(self->reader, signal + size, wanted, &count, error))
        return false;
    size += count;
    self->samples_read += (int64_t)count;
    int32_t frames = WINDOW_FRAMES;
    if (count < wanted) {
        while (is_first && size < HALF + BLOCK_SAMPLES)
            signal[size++] = 0;
        for (size_t i = 0; i < HALF; i++)
            signal[size + i] = signal[size - 2 - i];
        frames =
            (int32_t)(MAX(self->samples_read, BLOCK_SAMPLES) / WHISPER_HOP) - self->frames_made;
        audio_close(self->reader);
        self->reader = NULL;
    }
    for (size_t i = 1; is_first && i <= HALF; i++)
        signal[HALF - i] = signal[HALF + i];
    mel_frames(self->bank, signal, (size_t)frames,
               self->features + (size_t)self->held * self->bands);
    self->frames_made += frames;
    self->held += frames;
    return true;
}

static void scale_from(audio_windows *self, int32_t frame) {
    mel_whisper_scale(self->features + (size_t)frame * self->bands,
                      (size_t)(self->held - frame) * self->bands, self->peak);
}

static bool survey(audio_windows *self, ingle_cancel_fn *cancels, void *user, ingle_error *error) {
    if (!begin_pass(self, error))
        return false;
    while (self->reader) {
        if (cancels && cancels(user))
            return error_set(error, INGLE_ERROR_CANCELLED, "the transcription was cancelled");
        self->held = 0;
        if (!add_block(self, error))
            return false;
        self->peak = mel_peak(self->features, (size_t)self->held * self->bands, self->peak);
    }
    self->samples = self->samples_read;
    self->frames = self->frames_made;
    if (self->held < self->frames)
        return begin_pass(self, error);
    scale_from(self, 0);
    return self->samples || error_set(error, INGLE_ERROR_FORMAT, "the recording has no samples");
}

audio_windows *audio_windows_open(const ingle_audio *given, const mel_bank *bank, int32_t bands,
                                  ingle_cancel_fn *cancels, void *user, ingle_error *error) {
    audio_windows *self = mem_array(1, sizeof *self + (size_t)bands * HELD_FRAMES * sizeof(float));
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    self->given = given;
    self->bank = bank;
    self->bands = (size_t)bands;
    if (survey(self, cancels, user, error))
        return self;
    audio_windows_close(self);
    return NULL;
}

void audio_windows_close(audio_windows *self) {
    if (self)
        audio_close(self->reader);
    free(self);
}

int64_t audio_windows_samples(const audio_windows *self) {
    return self->samples;
}

int32_t audio_windows_frames(const audio_windows *self) {
    return self->frames;
}

const float *audio_windows_at(audio_windows *self, int32_t first, ingle_error *error) {
    size_t row_bytes = self->bands * sizeof(float);
    int32_t dropped = MIN(first - self->first, self->held);
    self->first = first;
    int32_t kept = self->held -= dropped;
    memmove(self->features, self->features + (size_t)dropped * self->bands,
            (size_t)kept * row_bytes);
    if (kept < WINDOW_FRAMES && self->reader) {
        if (!add_block(self, error))
            return NULL;
        scale_from(self, kept);
    }
    if (self->held < WINDOW_FRAMES)
        memset(self->features + (size_t)self->held * self->bands, 0,
               (size_t)(WINDOW_FRAMES - self->held) * row_bytes);
    return self->features;
}
