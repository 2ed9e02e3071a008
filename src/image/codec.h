/* Files of images, which are not trusted, to pixels. */
#pragma once

#include "base/error.h"
#include "image/bitmap.h"

typedef struct byte_run {
    const uint8_t *data;
    size_t size;
} byte_run;

typedef struct image_header {
    const struct codec *codec;
    uint32_t width, height; /* as it is stored */
    int32_t scans;
    byte_run exif, xmp; /* within the file; or empty */
} image_header;

/* Knows a file by its bytes, and checks its limits, without decoding it. */
bool codec_measure(byte_run file, image_header *header, ingle_error *error);
bool codec_check_size(uint32_t width, uint32_t height, ingle_error *error);
/* Upright, and on white where it is transparent. */
bool codec_decode(byte_run file, bitmap *result, ingle_error *error);

/* A codec's errors of format give only the cause. */
typedef struct codec {
    const char *name;
    bool (*measure)(byte_run file, image_header *header, ingle_error *error);
    /* Allocates the pixels, which the caller frees even after a failure. */
    bool (*decode)(byte_run file, const image_header *header, bitmap *result, ingle_error *error);
} codec;

extern const codec codec_jpeg, codec_png, codec_webp;

#define CODEC_CUT "it ends too soon"

/* Turns pixels with alpha into three bytes each, and gives back the memory that is left over. */
void codec_put_on_white(bitmap *picture);

/* EXIF's number, from 1 to 8. */
int orientation_read(const image_header *header);
/* Fails only if memory runs out. */
bool orientation_apply(int orientation, bitmap *picture);

static inline uint32_t codec_integer(const uint8_t *bytes, int size, bool is_big_endian) {
    uint32_t value = 0;
    for (int i = 0; i < size; i++)
        value = value << 8 | bytes[is_big_endian ? i : size - 1 - i];
    return value;
}
