#include "audio/reader.h"

#include "audio/codec.h"
#include "base/file.h"
#include "base/memory.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <soxr.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MONO_FRAMES = 4096 };

/* Full scale is 1. Far beyond it, energies would overflow. */
#define LOUDEST 1e6f

struct audio_reader {
    audio_source source;
    audio_container container; /* with no codec, the source is floats */
    void *state;
    int32_t rate, raw_rate;
    audio_block block; /* what is left of it */
    bool has_ended;
    double seconds; /* that have been decoded */

    float raw[MONO_FRAMES];
    float mono[MONO_FRAMES];
    size_t mono_at, mono_count;
    int32_t mono_rate;
    soxr_t resampler; /* from resampled_rate; NULL if that is `rate`, or once it is drained */
    int32_t resampled_rate;
};

bool audio_check_shape(int64_t channels, int64_t rate, ingle_error *error) {
    if (channels < 1 || channels > INGLE_MAX_AUDIO_CHANNELS)
        return error_set(error, INGLE_ERROR_LIMIT,
                         "the recording has %" PRId64 " channels, and ingle reads 1 to %d",
                         channels, INGLE_MAX_AUDIO_CHANNELS);
    return (rate >= INGLE_MIN_AUDIO_RATE && rate <= INGLE_MAX_AUDIO_RATE) ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the recording has %" PRId64 " samples a second, and ingle reads %d to %d",
                     rate, INGLE_MIN_AUDIO_RATE, INGLE_MAX_AUDIO_RATE);
}

/* ---- Opening --------------------------------------------------------------------------------- */

static bool check_source(const audio_reader *self, ingle_error *error) {
    return !self->source.failure ||
           error_set(error, INGLE_ERROR_IO, "cannot read the recording: %s",
                     strerror(self->source.failure));
}

static bool blame_file(const audio_reader *self, ingle_error *error) {
    return check_source(self, error) && error &&
           (error->status == INGLE_ERROR_FORMAT || error->status == INGLE_ERROR_UNSUPPORTED) &&
           error_prefix(error, "the %s file cannot be decoded", self->container.name);
}

static bool open_source(audio_source *source, const ingle_audio *given, ingle_error *error) {
    *source = (audio_source){given->data, -1, .end = (int64_t)given->size};
    if (!given->path)
        return given->data || !given->size ||
               error_set(error, INGLE_ERROR_ARGUMENT, "the recording has a size, but no data");
    struct stat status;
    source->data = NULL;
    if ((source->descriptor = file_open_regular(given->path, error)) < 0)
        return false;
    if (fstat(source->descriptor, &status) != 0)
        return error_errno(error, "read", given->path);
    source->end = status.st_size;
    return true;
}

static void close_codec(audio_reader *self) {
    if (self->state)
        self->container.codec->close(self->state);
    self->state = NULL;
}

/* WAV and Ogg can hold nearly any codec, and FFmpeg knows more of them. */
static bool open_codec(audio_reader *self, ingle_error *error) {
    audio_container *container = &self->container;
    ingle_error fault = {0};
    if (container->codec->open(&self->source, container->ffmpeg_name, &self->state, &fault))
        return true;
    if (fault.status == INGLE_ERROR_FORMAT && container->ffmpeg_name &&
        container->codec != &audio_ffmpeg) {
        close_codec(self);
        container->codec = &audio_ffmpeg;
        if (audio_ffmpeg.open(&self->source, container->ffmpeg_name, &self->state, NULL))
            return true;
    }
    return error_pass(&fault, error) || blame_file(self, error);
}

static bool open_floats(audio_reader *self, ingle_error *error) {
    return audio_check_shape(1, self->raw_rate, error) &&
           (self->source.end % (int64_t)sizeof(float) == 0 ||
            error_set(error, INGLE_ERROR_ARGUMENT,
                      "a recording with a sample rate is floats, which %" PRId64 " bytes are not",
                      self->source.end));
}

audio_reader *audio_open(const ingle_audio *given, int32_t rate, ingle_error *error) {
    audio_reader *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    self->rate = self->resampled_rate = rate;
    self->raw_rate = given->sample_rate;
    if (open_source(&self->source, given, error) &&
        (self->raw_rate ? open_floats(self, error)
                        : audio_find_container(&self->source, &self->container, error) &&
                              open_codec(self, error)))
        return self;
    audio_close(self);
    return NULL;
}

void audio_close(audio_reader *self) {
    if (!self)
        return;
    close_codec(self);
    soxr_delete(self->resampler);
    if (self->source.descriptor >= 0)
        close(self->source.descriptor);
    free(self);
}

/* ---- Reading --------------------------------------------------------------------------------- */

static bool next_block(audio_reader *self, ingle_error *error) {
    if (self->raw_rate) {
        size_t size = audio_source_read(&self->source, self->raw, sizeof self->raw);
        self->block = (audio_block){self->raw, size / sizeof(float), 1, self->raw_rate};
    } else if (!self->container.codec->next(self->state, &self->block, error)) {
        return blame_file(self, error);
    }
    self->has_ended = !self->block.frames;
    self->seconds += self->has_ended ? 0 : (double)self->block.frames / self->block.rate;
    return check_source(self, error) &&
           (self->seconds < INGLE_MAX_AUDIO_SECONDS + 1 ||
            error_set(error, INGLE_ERROR_LIMIT,
                      "the recording is longer than the limit of %d hours; cut it into parts",
                      INGLE_MAX_AUDIO_SECONDS / 3600));
}

/* Leaves `mono` empty only at the end. */
static bool refill(audio_reader *self, ingle_error *error) {
    audio_block *block = &self->block;
    if (!block->frames && !self->has_ended && !next_block(self, error))
        return false;
    self->mono_at = 0;
    self->mono_count = MIN(block->frames, MONO_FRAMES);
    self->mono_rate = block->rate;
    block->frames -= self->mono_count;
    for (size_t i = 0; i < self->mono_count; i++) {
        float sum = 0;
        for (int32_t channel = 0; channel < block->channels; channel++)
            sum += *block->samples++;
        if (!isfinite(sum))
            return error_set(error, INGLE_ERROR_FORMAT,
                             "the recording has a sample that is infinite or not a number");
        sum /= (float)block->channels;
        self->mono[i] = MIN(MAX(sum, -LOUDEST), LOUDEST);
    }
    return true;
}

static bool start_resampler(audio_reader *self, ingle_error *error) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* it sets up globals on first use */
    self->resampled_rate = self->mono_rate;
    if (self->mono_rate == self->rate)
        return true;
    soxr_runtime_spec_t one_thread = soxr_runtime_spec(1);
    soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
    pthread_mutex_lock(&lock);
    self->resampler =
        soxr_create(self->mono_rate, self->rate, 1, NULL, NULL, &quality, &one_thread);
    pthread_mutex_unlock(&lock);
    return self->resampler || error_memory(error);
}

/* With no input, it gives what the resampler still holds, and then frees it. */
static bool resample(audio_reader *self, size_t input, float *samples, size_t wanted, size_t *made,
                     ingle_error *error) {
    size_t used = 0;
    if (soxr_process(self->resampler, input ? self->mono + self->mono_at : NULL, input, &used,
                     samples, wanted, made))
        return error_memory(error);
    self->mono_at += used;
    if (!input && !*made) {
        soxr_delete(self->resampler);
        self->resampler = NULL;
    }
    return true;
}

bool audio_read(audio_reader *self, float *samples, size_t wanted, size_t *count,
                ingle_error *error) {
    for (*count = 0; *count < wanted;) {
        if (self->mono_at == self->mono_count && !refill(self, error))
            return false;
        size_t left = self->mono_count - self->mono_at, room = wanted - *count, made = 0;
        bool is_same = left && self->mono_rate == self->resampled_rate;
        if (self->resampler) {
            if (!resample(self, is_same ? left : 0, samples + *count, room, &made, error))
                return false;
        } else if (is_same) {
            made = MIN(left, room);
            memcpy(samples + *count, self->mono + self->mono_at, made * sizeof *samples);
            self->mono_at += made;
        } else if (!left || !start_resampler(self, error)) {
            return !left;
        }
        *count += made;
    }
    return true;
}

float *audio_read_all(const ingle_audio *given, int32_t rate, int32_t most_seconds, size_t *count,
                      ingle_error *error) {
    audio_reader *self = audio_open(given, rate, error);
    float *samples = NULL;
    size_t capacity = 0, second = (size_t)rate, got = second;
    bool ok = self != NULL;
    for (*count = 0; ok && got == second; *count += got)
        ok = (MEM_GROW(samples, capacity, *count + second) || error_memory(error)) &&
             audio_read(self, samples + *count, second, &got, error) &&
             (*count + got <= (size_t)most_seconds * second ||
              error_set(error, INGLE_ERROR_LIMIT,
                        "the recording is longer than the limit of %d seconds", most_seconds));
    audio_close(self);
    if (ok)
        return samples;
    free(samples);
    return NULL;
}
