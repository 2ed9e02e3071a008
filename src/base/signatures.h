/* Telling a file of sound by its first bytes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { SIGNATURE_BYTES = 12 };

/* Its format, as OpenAI's API would name it; or NULL. */
static inline const char *signature_of_audio(const void *start, size_t size) {
    static const struct {
        size_t at;
        const char *bytes, *name;
    } signs[] = {{8, "WAVE", "wav"},    {0, "fLaC", "flac"},
                 {0, "OggS", "ogg"},    {0, "ID3\2", "mp3"},
                 {0, "ID3\3", "mp3"},   {0, "ID3\4", "mp3"},
                 {4, "ftypM4A", "m4a"}, {0, "\x1A\x45\xDF\xA3", "webm"}};
    const uint8_t *bytes = start;
    if (size < SIGNATURE_BYTES)
        return NULL;
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        if (memcmp(bytes + signs[i].at, signs[i].bytes, strlen(signs[i].bytes)) == 0)
            return signs[i].name;
    return bytes[0] == 0xFF && (bytes[1] & 0xE6) == 0xE2 ? "mp3" : NULL; /* a frame of layer III */
}
