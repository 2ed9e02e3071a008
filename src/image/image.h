/* An image as it was sent. */
#pragma once

#include "image/bitmap.h"
#include "media/item.h"

enum {
    IMAGE_MAX_SIDE = 1000000,
    IMAGE_MAX_SCANS = 64, /* of a JPEG, each of which costs a pass over all its pixels */
    /* In the images of one call that are not remembered. A JPEG's count once for every 16 scans. */
    IMAGE_MAX_NEW_PIXELS = 2000000000,
    IMAGE_REMEMBERED_FILES = 4096, /* the latest need no decoding to be opened again */
};

/* Takes a copy, having checked the limits and then that all of it decodes. */
media_item *image_open(const ingle_image *given, ingle_error *error);
/* The same for several, and checks all the limits before it decodes any. On failure it leaves
 * none open, and *fault is the index of the one that the error is about. Files are remembered
 * within a scope, or the time and the limit would tell one user what another has sent. */
bool image_open_all(const ingle_image *given, size_t count, uint64_t scope, media_item **pictures,
                    size_t *fault, ingle_error *error);

/* Upright, and on white where it is transparent. */
bool image_decode(const media_item *picture, bitmap *result, ingle_error *error);
