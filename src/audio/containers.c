/* Telling a sound file's format from its first bytes. */
#include "audio/codec.h"
#include "base/memory.h"

#include <string.h>

#define MAGIC(bytes) bytes, sizeof(bytes) - 1

/* The first that fits is chosen. A question mark is any byte. None is a playlist; a QuickTime
 * track may name another file, which ffmpeg.c does not let it open. */
static const struct signature {
    const char *bytes;
    size_t size;
    audio_container container;
} signatures[] = {
    {MAGIC("RIFF????WAVE"), {"WAV", &audio_sndfile, "wav"}},
    {MAGIC("RIFX????WAVE"), {"WAV", &audio_sndfile}},
    {MAGIC("RF64????WAVE"), {"WAV", &audio_sndfile, "wav"}},
    {MAGIC("riff\x2E\x91\xCF\x11"), {"Wave64", &audio_sndfile}},
    {MAGIC("fLaC"), {"FLAC", &audio_sndfile, "flac"}},
    {MAGIC("OggS"), {"Ogg", &audio_sndfile, "ogg"}},
    {MAGIC("FORM????AIF"), {"AIFF", &audio_sndfile}},
    {MAGIC("caff"), {"CAF", &audio_sndfile, "caf"}},
    {MAGIC(".snd"), {"AU", &audio_sndfile}},
    {MAGIC("????ftyp"), {"M4A or MP4", &audio_ffmpeg, "mov"}},
    {MAGIC("????moov"), {"QuickTime", &audio_ffmpeg, "mov"}},
    {MAGIC("\x1A\x45\xDF\xA3"), {"WebM or Matroska", &audio_ffmpeg, "matroska"}},
    {MAGIC("\xFF\xF1"), {"AAC", &audio_ffmpeg, "aac"}},
    {MAGIC("\xFF\xF9"), {"AAC", &audio_ffmpeg, "aac"}},
    {MAGIC("#!AMR"), {"AMR", &audio_ffmpeg, "amr"}},
    {MAGIC("\x30\x26\xB2\x75"), {"WMA", &audio_ffmpeg, "asf"}},
    {MAGIC("RIFF????AVI "), {"AVI", &audio_ffmpeg, "avi"}},
    {MAGIC("\0\0\1\xBA"), {"MPEG", &audio_ffmpeg, "mpeg"}},
};

enum { HEAD_BYTES = 16, ID3_HEADER_BYTES = 10, MOST_TAGS = 16 };

/* ID3 tags are found before FLAC and AAC too. */
static void skip_tags(audio_source *source, uint8_t head[HEAD_BYTES]) {
    for (int tags = 0;; tags++) {
        audio_source_peek(source, 0, head, HEAD_BYTES);
        if (memcmp(head, "ID3", 3) != 0 || tags == MOST_TAGS)
            return;
        int64_t size = 0;
        for (int i = 6; i < ID3_HEADER_BYTES; i++)
            size = size << 7 | (head[i] & 0x7F);
        size += head[5] & 0x10 ? 2 * ID3_HEADER_BYTES : ID3_HEADER_BYTES;
        source->start = MIN(source->start + size, source->end);
    }
}

static bool fits(const struct signature *row, const uint8_t *head) {
    size_t at = 0;
    while (at < row->size && (row->bytes[at] == '?' || (uint8_t)row->bytes[at] == head[at]))
        at++;
    return at == row->size;
}

bool audio_find_container(audio_source *source, audio_container *found, ingle_error *error) {
    if (source->start == source->end)
        return error_set(error, INGLE_ERROR_FORMAT, "the recording is empty");
    uint8_t head[HEAD_BYTES];
    skip_tags(source, head);
    for (size_t i = 0; i < COUNT_OF(signatures); i++)
        if (fits(&signatures[i], head)) {
            *found = signatures[i].container;
            return true;
        }
    *found = (audio_container){"MP3", &audio_mpeg};
    return audio_mpeg_is_near(source) ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "the recording is in no format that ingle knows; use a WAV, FLAC, Ogg, MP3, "
                     "M4A or WebM file");
}
