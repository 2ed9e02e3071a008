/* WAV, FLAC, Ogg and their like, through libsndfile. */
#include "audio/codec.h"
#include "base/memory.h"

#include <pthread.h>
#include <sndfile.h>
#include <string.h>

enum { BLOCK_FLOATS = 16384, OGG_HEADER_BYTES = 27, OGG_BEGINS_STREAM = 2 };

typedef struct sound_file {
    audio_source *source;
    int64_t end; /* of the whole file. The source is cut to one link of a chained Ogg file */
    SNDFILE *handle;
    SF_INFO info;
    sf_count_t frames_left; /* what follows them, such as a tag, is no fault */
    bool is_ogg, has_sound;
    float samples[BLOCK_FLOATS];
} sound_file;

static sf_count_t source_size(void *user) {
    const audio_source *source = user;
    return source->end - source->start;
}

static sf_count_t source_seek(sf_count_t offset, int whence, void *source) {
    return audio_source_seek(source, offset, whence);
}

static sf_count_t source_read(void *bytes, sf_count_t size, void *source) {
    return size > 0 ? (sf_count_t)audio_source_read(source, bytes, (size_t)size) : 0;
}

static sf_count_t source_tell(void *user) {
    return ((const audio_source *)user)->at;
}

/* Recorders of radio streams, and `cat`, put Ogg files end to end. libsndfile would stop after the
 * first. */
static void cut_to_link(audio_source *source) {
    uint8_t page[OGG_HEADER_BYTES + 255];
    bool is_under_way = false;
    for (int64_t at = 0; audio_source_peek(source, at, page, sizeof page) >= OGG_HEADER_BYTES &&
                         memcmp(page, "OggS", 4) == 0;) {
        bool begins = page[5] & OGG_BEGINS_STREAM;
        if (begins && is_under_way) {
            source->end = source->start + at;
            return;
        }
        is_under_way = !begins;
        int pieces = page[OGG_HEADER_BYTES - 1];
        at += OGG_HEADER_BYTES + pieces;
        for (int i = 0; i < pieces; i++)
            at += page[OGG_HEADER_BYTES + i];
    }
}

/* `info` is zeros, unless the source is bare samples. */
static bool open_link(sound_file *self, SF_INFO info, ingle_error *error) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* the cause of a failure is global */
    SF_VIRTUAL_IO calls = {source_size, source_seek, source_read, NULL, source_tell};
    if (self->is_ogg)
        cut_to_link(self->source);
    self->source->at = 0;
    self->info = info;
    pthread_mutex_lock(&lock);
    self->handle = sf_open_virtual(&calls, SFM_READ, &self->info, self->source);
    if (!self->handle)
        error_write(error, INGLE_ERROR_FORMAT, "%s", sf_strerror(NULL));
    pthread_mutex_unlock(&lock);
    self->frames_left = self->info.frames;
    return self->handle && audio_check_shape(self->info.channels, self->info.samplerate, error);
}

static bool open_file(audio_source *source, const char *container, void **state,
                      ingle_error *error) {
    sound_file *self = *state = mem_array(1, sizeof *self);
    if (!self)
        return error_memory(error);
    self->source = source;
    self->end = source->end;
    self->is_ogg = container && strcmp(container, "ogg") == 0;
    if (!open_link(self, (SF_INFO){0}, error))
        return false;
    SF_INFO info = self->info;
    int type = info.format & SF_FORMAT_SUBMASK;
    if (info.frames || !container || strcmp(container, "wav") != 0 || type > SF_FORMAT_DOUBLE)
        return true;
    /* A recorder that was stopped, or wrote to a pipe, has left the size of its samples as 0. */
    source->start = MIN(source->start + source->at, source->end);
    info.format = SF_FORMAT_RAW | SF_ENDIAN_LITTLE | type;
    sf_close(self->handle);
    return open_link(self, info, error);
}

static bool next_block(void *state, audio_block *block, ingle_error *error) {
    sound_file *self = state;
    for (;;) {
        int32_t channels = self->info.channels;
        sf_count_t frames = sf_readf_float(self->handle, self->samples, BLOCK_FLOATS / channels);
        self->frames_left -= frames;
        self->has_sound |= frames > 0;
        bool is_cut_off = self->source->at >= source_size(self->source);
        if (sf_error(self->handle) && self->frames_left > 0 && !(is_cut_off && self->has_sound))
            return error_set(error, INGLE_ERROR_FORMAT, "%s", sf_strerror(self->handle));
        *block =
            (audio_block){self->samples, (size_t)MAX(frames, 0), channels, self->info.samplerate};
        if (block->frames || self->source->end == self->end)
            return true;
        sf_close(self->handle);
        self->source->start = self->source->end;
        self->source->end = self->end;
        if (!open_link(self, (SF_INFO){0}, error))
            return false;
    }
}

static void close_file(void *state) {
    sound_file *self = state;
    if (self->handle)
        sf_close(self->handle);
    self->source->end = self->end;
    free(self);
}

const audio_codec audio_sndfile = {open_file, next_block, close_file};
