#include "image/codec.h"

#include "base/memory.h"
#include "image/image.h"

#include <inttypes.h>
#include <string.h>

#define MAGIC(bytes) bytes, sizeof(bytes) - 1
#define REMEDY "use a JPEG, PNG or WebP file"

/* The first that fits is chosen. A question mark is any byte. */
static const struct signature {
    const char *bytes;
    size_t size;
    const char *name;
    const codec *codec;
} signatures[] = {
    {MAGIC("\xFF\xD8\xFF"), NULL, &codec_jpeg},
    {MAGIC("\x89PNG"), NULL, &codec_png},
    {MAGIC("RIFF????WEBP"), NULL, &codec_webp},
    {MAGIC("GIF8"), "GIF"},
    {MAGIC("????ftypavi"), "AVIF"},
    {MAGIC("????ftypmif1????avif"), "AVIF"},
    {MAGIC("????ftypmif1????mif1avif"), "AVIF"},
    {MAGIC("????ftyphe"), "HEIC"},
    {MAGIC("????ftypm?f1"), "HEIC"},
    {MAGIC("????ftypcrx"), "Canon's CR3"},
    {MAGIC("????ftyp"), "MP4 or QuickTime video"},
    {MAGIC("\x1A\x45\xDF\xA3"), "WebM or Matroska video"},
    {MAGIC("BM????\0\0\0\0"), "BMP"},
    {MAGIC("II*\0"), "TIFF"},
    {MAGIC("MM\0*"), "TIFF"},
    {MAGIC("II+\0"), "TIFF"},
    {MAGIC("MM\0+"), "TIFF"},
    {MAGIC("%PDF"), "PDF"},
    {MAGIC("%!PS"), "PostScript"},
    {MAGIC("\xFF\x0A"), "JPEG XL"},
    {MAGIC("????JXL "), "JPEG XL"},
    {MAGIC("????jP  "), "JPEG 2000"},
    {MAGIC("\xFF\x4F\xFF\x51"), "JPEG 2000"},
    {MAGIC("\0\0\1\0"), "ICO"},
    {MAGIC("icns"), "ICNS"},
    {MAGIC("8BPS"), "Photoshop's PSD"},
    {MAGIC("gimp xcf"), "GIMP's XCF"},
    {MAGIC("v/1\1"), "OpenEXR"},
    {MAGIC("qoif"), "QOI"},
    {MAGIC("P4\n"), "PBM"},
    {MAGIC("P5\n"), "PGM"},
    {MAGIC("P6\n"), "PPM"},
};

static const struct signature *find_signature(byte_run file) {
    for (const struct signature *row = signatures; row < signatures + COUNT_OF(signatures); row++) {
        size_t at = 0;
        while (at < MIN(row->size, file.size) &&
               (row->bytes[at] == '?' || (uint8_t)row->bytes[at] == file.data[at]))
            at++;
        if (at == row->size)
            return row;
    }
    return NULL;
}

static const char *name_markup(byte_run file) {
    size_t size = MIN(file.size, 4096);
    if (memmem(file.data, size, MAGIC("<html")) || memmem(file.data, size, MAGIC("<HTML")))
        return "HTML";
    return memmem(file.data, size, MAGIC("<svg")) ? "SVG" : NULL;
}

static bool refuse_format(byte_run file, const struct signature *found, ingle_error *error) {
    const char *name = found ? found->name : name_markup(file);
    if (!name)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "the image is in no format that ingle knows; " REMEDY);
    return error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the image's format is %s, which ingle does not read; " REMEDY, name);
}

static bool blame_file(const codec *kind, ingle_error *error) {
    return error && error->status == INGLE_ERROR_FORMAT &&
           error_prefix(error, "the %s file cannot be decoded", kind->name);
}

bool codec_check_size(uint32_t width, uint32_t height, ingle_error *error) {
    if ((uint64_t)width * height <= INGLE_MAX_IMAGE_PIXELS && MAX(width, height) <= IMAGE_MAX_SIDE)
        return true;
    return error_set(error, INGLE_ERROR_LIMIT,
                     "the image is %" PRIu32 " by %" PRIu32 " pixels, and the limit is %d in all "
                     "and %d a side; scale it down",
                     width, height, INGLE_MAX_IMAGE_PIXELS, IMAGE_MAX_SIDE);
}

bool codec_measure(byte_run file, image_header *header, ingle_error *error) {
    if (!file.size)
        return error_set(error, INGLE_ERROR_FORMAT, "the image is empty");
    if (file.size > INGLE_MAX_IMAGE_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "the image has %zu bytes, and the limit is %d",
                         file.size, INGLE_MAX_IMAGE_BYTES);
    const struct signature *found = find_signature(file);
    if (!found || !found->codec)
        return refuse_format(file, found, error);
    *header = (image_header){found->codec};
    bool ok = found->codec->measure(file, header, error) &&
              ((header->width && header->height) ||
               error_set(error, INGLE_ERROR_FORMAT, "it has no pixels"));
    return ok ? codec_check_size(header->width, header->height, error)
              : blame_file(found->codec, error);
}

bool codec_decode(byte_run file, bitmap *result, ingle_error *error) {
    image_header header;
    *result = (bitmap){0};
    if (!codec_measure(file, &header, error))
        return false;
    *result = (bitmap){(int32_t)header.width, (int32_t)header.height};
    if ((header.codec->decode(file, &header, result, error) || blame_file(header.codec, error)) &&
        (orientation_apply(orientation_read(&header), result) || error_memory(error)))
        return true;
    free(result->pixels);
    *result = (bitmap){0};
    return false;
}

void codec_put_on_white(bitmap *picture) {
    size_t count = (size_t)picture->width * picture->height;
    uint8_t *pixels = picture->pixels;
    for (size_t i = 0; i < count; i++) {
        unsigned alpha = pixels[4 * i + 3];
        for (size_t c = 0; c < 3; c++) {
            uint8_t level = pixels[4 * i + c];
            pixels[3 * i + c] =
                alpha == 255 ? level : (uint8_t)(255 - ((255u - level) * alpha + 127) / 255);
        }
    }
    uint8_t *smaller = realloc(pixels, MAX(count, 1) * 3);
    picture->pixels = smaller ? smaller : pixels;
}
