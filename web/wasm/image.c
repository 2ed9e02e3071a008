/* image/image.h without the codecs, which would add to every page's download. */
#include "image/image.h"

#include "base/error.h"

static bool refuse(ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED, "the browser's build cannot read images");
}

image *image_open(const ingle_image *given, ingle_error *error) {
    (void)given;
    refuse(error);
    return NULL;
}

bool image_open_all(const ingle_image *given, size_t count, uint64_t scope, image **pictures,
                    size_t *fault, ingle_error *error) {
    (void)given, (void)scope, (void)pictures;
    *fault = 0;
    return !count || refuse(error);
}

image *image_keep(image *picture) {
    return picture;
}

void image_release(image *picture) {
    (void)picture;
}

bool image_decode(const image *picture, bitmap *result, ingle_error *error) {
    (void)picture, (void)result;
    return refuse(error);
}
