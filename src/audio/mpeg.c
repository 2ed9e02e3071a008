/* MP3, through libmpg123. libsndfile has that too, but lets it print, and stops at the length that
 * it has guessed for a file that states none. */
#include "audio/codec.h"
#include "base/memory.h"

#include <mpg123.h>
#include <pthread.h>
#include <stdio.h>

enum { PROOF_FRAMES = 4 };

static ssize_t source_read(void *source, void *bytes, size_t size) {
    return (ssize_t)audio_source_read(source, bytes, size);
}

static off_t source_seek(void *source, off_t offset, int whence) {
    return audio_source_seek(source, offset, whence);
}

static void start_library(void) {
    mpg123_init();
}

static bool open_file(audio_source *source, __attribute__((unused)) const char *container,
                      void **state, ingle_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    mpg123_handle *handle = *state = mpg123_new(NULL, NULL);
    if (!handle)
        return error_memory(error);
    mpg123_param(handle, MPG123_FLAGS,
                 MPG123_QUIET | MPG123_FORCE_FLOAT | MPG123_GAPLESS | MPG123_SKIP_ID3V2, 0);
    source->at = 0;
    return (mpg123_replace_reader_handle(handle, source_read, source_seek, NULL) == MPG123_OK &&
            mpg123_open_handle(handle, source) == MPG123_OK) ||
           error_set(error, INGLE_ERROR_FORMAT, "%s", mpg123_strerror(handle));
}

static bool next_block(void *state, audio_block *block, ingle_error *error) {
    mpg123_handle *handle = state;
    unsigned char *bytes = NULL;
    size_t size = 0;
    mpg123_param(handle, MPG123_RESYNC_LIMIT, -1, 0); /* as players do, past any damage */
    while (!size) {
        int status = mpg123_decode_frame(handle, NULL, &bytes, &size);
        if (status == MPG123_DONE || status == MPG123_NEED_MORE ||
            (status == MPG123_ERR && mpg123_errcode(handle) == MPG123_ERR_READER)) {
            *block = (audio_block){0}; /* the last frame may be cut */
            return true;
        }
        if (status != MPG123_OK && status != MPG123_NEW_FORMAT)
            return error_set(error, INGLE_ERROR_FORMAT, "%s", mpg123_strerror(handle));
    }
    long rate;
    int channels, encoding;
    if (mpg123_getformat(handle, &rate, &channels, &encoding) != MPG123_OK ||
        encoding != MPG123_ENC_FLOAT_32)
        return error_set(error, INGLE_ERROR_UNSUPPORTED, "this libmpg123 does not give floats");
    *block = (audio_block){(const float *)bytes, size / sizeof(float) / (size_t)channels, channels,
                           (int32_t)rate};
    return true;
}

static void close_file(void *handle) {
    mpg123_delete(handle);
}

/* A header is only eleven set bits, so it takes several frames end to end to be sure. */
bool audio_mpeg_is_near(audio_source *source) {
    void *handle = NULL;
    int found = 0;
    bool ok = open_file(source, NULL, &handle, NULL);
    for (int64_t expected = 0; ok && found < PROOF_FRAMES; found++) {
        struct mpg123_frameinfo frame;
        int status = mpg123_framebyframe_next(handle);
        if (status == MPG123_DONE && found && expected == source->end - source->start)
            break;
        ok = (status == MPG123_OK || status == MPG123_NEW_FORMAT) &&
             mpg123_info(handle, &frame) == MPG123_OK &&
             (!found || mpg123_framepos(handle) == expected);
        expected = ok ? mpg123_framepos(handle) + frame.framesize : 0;
    }
    close_file(handle);
    return ok;
}

const audio_codec audio_mpeg = {open_file, next_block, close_file};
