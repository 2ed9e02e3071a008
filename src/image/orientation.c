/* Cameras store pixels as the sensor had them, with a note of which way is up. */
#include "base/memory.h"
#include "image/codec.h"

#include <string.h>

enum { TAG_ORIENTATION = 0x112, TYPE_LONG = 4, ENTRY_BYTES = 12, TILE = 32 };

/* EXIF is a TIFF file, and this is in its first directory. 0 if it is not. */
static uint32_t read_exif(byte_run exif) {
    while (exif.size >= 6 && memcmp(exif.data, "Exif\0\0", 6) == 0)
        exif = (byte_run){exif.data + 6, exif.size - 6};
    if (exif.size < 8 || (memcmp(exif.data, "II", 2) != 0 && memcmp(exif.data, "MM", 2) != 0))
        return 0;
    bool is_big = exif.data[0] == 'M';
    size_t at = codec_integer(exif.data + 4, 4, is_big);
    if (at > exif.size - 2)
        return 0;
    size_t count = codec_integer(exif.data + at, 2, is_big);
    for (size_t i = 0; i < MIN(count, (exif.size - at - 2) / ENTRY_BYTES); i++) {
        const uint8_t *entry = exif.data + at + 2 + i * ENTRY_BYTES;
        if (codec_integer(entry, 2, is_big) == TAG_ORIENTATION)
            return codec_integer(entry + 8,
                                 codec_integer(entry + 2, 2, is_big) == TYPE_LONG ? 4 : 2, is_big);
    }
    return 0;
}

static uint32_t read_xmp(byte_run xmp) {
    static const char *const openings[] = {"tiff:Orientation=\"", "tiff:Orientation>"};
    for (size_t i = 0; xmp.size && i < COUNT_OF(openings); i++) {
        const uint8_t *found = memmem(xmp.data, xmp.size - 1, openings[i], strlen(openings[i]));
        if (found)
            return found[strlen(openings[i])] - (uint32_t)'0';
    }
    return 0;
}

int orientation_read(const image_header *header) {
    uint32_t number = read_exif(header->exif);
    number = number ? number : read_xmp(header->xmp);
    return number >= 1 && number <= 8 ? (int)number : 1;
}

bool orientation_apply(int orientation, bitmap *picture) {
    static const struct {
        bool from_right, from_bottom;
    } corners[] = {[2] = {1, 0}, {1, 1}, {0, 1}, {0, 0}, {0, 1}, {1, 1}, {1, 0}};
    if (orientation == 1)
        return true;
    ptrdiff_t row = (ptrdiff_t)picture->width * 3, along = 3, down = row;
    const uint8_t *corner = picture->pixels;
    if (corners[orientation].from_right) {
        corner += row - 3;
        along = -along;
    }
    if (corners[orientation].from_bottom) {
        corner += row * (picture->height - 1);
        down = -down;
    }
    bool swaps = orientation >= 5;
    ptrdiff_t x_step = swaps ? down : along, y_step = swaps ? along : down;
    int32_t width = swaps ? picture->height : picture->width;
    int32_t height = swaps ? picture->width : picture->height;
    uint8_t *turned = mem_resize(NULL, picture->height, row);
    if (!turned)
        return false;
    for (ptrdiff_t left = 0; left < width; left += TILE)
        for (ptrdiff_t y = 0; y < height; y++)
            for (ptrdiff_t x = left; x < MIN(left + TILE, width); x++)
                memcpy(turned + (y * width + x) * 3, corner + (y * y_step + x * x_step), 3);
    free(picture->pixels);
    *picture = (bitmap){width, height, turned};
    return true;
}
