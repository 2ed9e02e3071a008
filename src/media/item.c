#include "media/item.h"

#include "audio/reader.h"
#include "base/buffer.h"
#include "base/memory.h"

#include <openssl/evp.h>
#include <string.h>

bool media_hash(const void *head, size_t head_size, const void *body, size_t body_size,
                sha256 *result, ingle_error *error) {
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    bool ok = state && EVP_DigestInit_ex(state, EVP_sha256(), NULL) &&
              EVP_DigestUpdate(state, head, head_size) &&
              EVP_DigestUpdate(state, body, body_size) &&
              EVP_DigestFinal_ex(state, (uint8_t *)result->words, NULL);
    EVP_MD_CTX_free(state);
    return ok || error_memory(error);
}

media_item *media_open_audio(const ingle_audio *given, int32_t most_seconds, ingle_error *error) {
    if (given->size > INGLE_MAX_CLIP_BYTES) {
        error_write(error, INGLE_ERROR_LIMIT, "the recording is over the limit of %s",
                    string_bytes(INGLE_MAX_CLIP_BYTES).text);
        return NULL;
    }
    size_t count;
    float *samples = audio_read_all(given, MEDIA_AUDIO_RATE, most_seconds, &count, error);
    if (!samples)
        return NULL;
    size_t bytes = count * sizeof *samples;
    int32_t size[] = {0, (int32_t)count}; /* which no image has */
    sha256 sum;
    media_item *self = NULL;
    if (!media_hash(size, sizeof size, samples, bytes, &sum, error) ||
        !((self = mem_resize(samples, 1, sizeof *self + bytes)) || error_memory(error))) {
        free(samples);
        return NULL;
    }
    samples = memmove(self + 1, self, bytes);
    *self = (media_item){0, 0, {{sum.words[0], sum.words[1]}}, MEDIUM_AUDIO, samples, count, 1};
    return self;
}
