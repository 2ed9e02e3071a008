/* A file, or the data: URL that spells one, is refused with a message or decodes to its size. */
#include "image/image.h"
#include "chat/data_url.h"
#include "image/codec.h"

#include <assert.h>
#include <stdlib.h>

enum { QUICK_PIXELS = 250000 };

static void try_file(byte_run file) {
    image_header header;
    ingle_error error = {0};
    if (codec_measure(file, &header, NULL) && (uint64_t)header.width * header.height > QUICK_PIXELS)
        return;
    media_item *picture = image_open(&(ingle_image){file.data, file.size}, &error);
    if (!picture) {
        assert(error.status != INGLE_OK && *error.message);
        return;
    }
    bitmap whole, resized;
    bool ok = image_decode(picture, &whole, NULL) &&
              bitmap_resize(&whole, 19, 7, (resampling)(file.size % 6), &resized);
    assert(ok && whole.width == picture->width && whole.height == picture->height);
    free(whole.pixels);
    free(resized.pixels);
    media_release(picture);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    try_file((byte_run){data, size});
    buffer bytes = {0};
    if (size && *data == 'd' && data_url_read((const char *)data, size, &bytes, NULL))
        try_file((byte_run){(const uint8_t *)bytes.data, bytes.size});
    buffer_free(&bytes);
    return 0;
}
