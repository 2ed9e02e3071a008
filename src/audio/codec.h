/* What the reader asks of the libraries that decode sound. */
#pragma once

#include "base/error.h"

/* Part of a file, in memory or behind a descriptor. It is all that a codec can reach. */
typedef struct audio_source {
    const uint8_t *data;
    int descriptor;     /* if there is no data */
    int64_t start, end; /* of the part */
    int64_t at;         /* from `start` */
    int failure;        /* errno, if a read has failed */
} audio_source;

/* Like read, lseek and tell, but the first gives 0 after a failure. */
size_t audio_source_read(audio_source *self, void *bytes, size_t size);
int64_t audio_source_seek(audio_source *self, int64_t offset, int whence);
/* Reads without moving on. What lies past the end is zeros. */
size_t audio_source_peek(audio_source *self, int64_t offset, void *bytes, size_t size);

/* The rate and the channels may change from one to the next. */
typedef struct audio_block {
    const float *samples; /* [frames][channels], valid until the next call */
    size_t frames;        /* 0 at the end */
    int32_t channels, rate;
} audio_block;

/* A codec's errors of format give only the cause. */
typedef struct audio_codec {
    /* `container` is FFmpeg's name for it. Close the state even after a failure, unless it is NULL.
     */
    bool (*open)(audio_source *source, const char *container, void **state, ingle_error *error);
    bool (*next)(void *state, audio_block *block, ingle_error *error);
    void (*close)(void *state);
} audio_codec;

extern const audio_codec audio_sndfile, audio_mpeg, audio_ffmpeg;

/* Whether MPEG audio follows, perhaps after the rest of a frame that was cut. */
bool audio_mpeg_is_near(audio_source *source);

bool audio_check_shape(int64_t channels, int64_t rate, ingle_error *error);

/* containers.c. Leaves the source past any tags. `name` is for messages. */
typedef struct audio_container {
    const char *name;
    const audio_codec *codec;
    const char *ffmpeg_name; /* or NULL. FFmpeg then gets what `codec` cannot open */
} audio_container;

bool audio_find_container(audio_source *source, audio_container *found, ingle_error *error);
