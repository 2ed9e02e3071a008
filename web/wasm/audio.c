/* audio/reader.h without the codecs, which would add to every page's download. */
#include "audio/reader.h"

static bool refuse(ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED, "the browser's build cannot read sound");
}

audio_reader *audio_open(const ingle_audio *given, int32_t rate, ingle_error *error) {
    (void)given, (void)rate;
    refuse(error);
    return NULL;
}

void audio_close(audio_reader *self) {
    (void)self;
}

bool audio_read(audio_reader *self, float *samples, size_t wanted, size_t *count,
                ingle_error *error) {
    (void)self, (void)samples, (void)wanted, (void)count;
    return refuse(error);
}

float *audio_read_all(const ingle_audio *given, int32_t rate, int32_t most_seconds, size_t *count,
                      ingle_error *error) {
    (void)given, (void)rate, (void)most_seconds, (void)count;
    refuse(error);
    return NULL;
}
