/* A sound file is refused with a message, or decodes to finite samples. */
#include "audio/reader.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ingle_error error = {0};
    size_t count;
    float *samples = audio_read_all(&(ingle_audio){data, size}, 16000, 2, &count, &error);
    assert(samples || (error.status != INGLE_OK && *error.message));
    for (size_t i = 0; samples && i < count; i++)
        assert(isfinite(samples[i]));
    free(samples);
    return 0;
}
