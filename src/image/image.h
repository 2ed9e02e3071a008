/* An image as it was sent. It never changes, and any threads may share it. */
#pragma once

#include "image/bitmap.h"

/* Of an image's size and pixels, by a cryptographic hash. Zeros stand for no image. */
typedef struct image_digest {
    uint64_t words[2];
} image_digest;

typedef struct image {
    int32_t width, height; /* once it is upright */
    image_digest digest;
} image;

enum {
    IMAGE_MAX_SIDE = 1000000,
    IMAGE_MAX_SCANS = 64, /* of a JPEG, each of which costs a pass over all its pixels */
    /* In the images of one call that are not remembered. A JPEG's count once for every 16 scans. */
    IMAGE_MAX_NEW_PIXELS = 2000000000,
    IMAGE_REMEMBERED_FILES = 4096, /* the latest need no decoding to be opened again */
};

/* Takes a copy, having checked the limits and then that all of it decodes. */
image *image_open(const ingle_image *given, ingle_error *error);
/* The same for several, and checks all the limits before it decodes any. On failure it leaves
 * none open, and *fault is the index of the one that the error is about. Files are remembered
 * within a scope, or the time and the limit would tell one user what another has sent. */
bool image_open_all(const ingle_image *given, size_t count, uint64_t scope, image **pictures,
                    size_t *fault, ingle_error *error);
/* Each of these calls, like image_open, is matched by an image_release, which takes NULL too. */
image *image_keep(image *picture);
void image_release(image *picture);

/* Upright, and on white where it is transparent. */
bool image_decode(const image *picture, bitmap *result, ingle_error *error);

/* Consecutive tokens of a prompt, which stand for rows of an image's features. */
typedef struct image_span {
    int32_t first, count;
    image *picture;
    int32_t feature_row; /* of the first. An image's spans follow one another, and cover its rows */
} image_span;

struct ingle_prompt_images {
    image_span *spans; /* in order; each has kept its picture */
    size_t count;
};
