/* image/image.h without the codecs, which would add to every page's download. */
#include "image/image.h"

#include "base/error.h"

static bool refuse(ingle_error *error) {
    return error_set(error, INGLE_ERROR_UNSUPPORTED, "the browser's build cannot read images");
}

media_item *image_open(const ingle_image *given, ingle_error *error) {
    (void)given;
    refuse(error);
    return NULL;
}

bool image_open_all(const ingle_image *given, size_t count, uint64_t scope, media_item **pictures,
                    size_t *fault, ingle_error *error) {
    (void)given, (void)scope, (void)pictures;
    *fault = 0;
    return !count || refuse(error);
}

media_item *media_open_audio(const ingle_audio *given, int32_t most_seconds, ingle_error *error) {
    (void)given, (void)most_seconds;
    error_write(error, INGLE_ERROR_UNSUPPORTED, "the browser's build cannot read audio");
    return NULL;
}

bool image_decode(const media_item *picture, bitmap *result, ingle_error *error) {
    (void)picture, (void)result;
    return refuse(error);
}
