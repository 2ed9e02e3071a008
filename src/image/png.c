#include "base/memory.h"
#include "image/codec.h"

#include <png.h>
#include <string.h>

enum { SIGNATURE_BYTES = 8, FRAME_BYTES = 12 /* a chunk's length, name and checksum */ };

static bool measure(byte_run file, image_header *header, ingle_error *error) {
    static const char xmp[] = "XML:com.adobe.xmp";
    for (size_t at = SIGNATURE_BYTES; at + FRAME_BYTES <= file.size;) {
        const uint8_t *name = file.data + at + 4;
        byte_run chunk = {name + 4, codec_integer(file.data + at, 4, true)};
        if (chunk.size > file.size - at - FRAME_BYTES)
            break;
        at += FRAME_BYTES + chunk.size;
        if (memcmp(name, "IHDR", 4) == 0 && chunk.size >= 8) {
            header->width = codec_integer(chunk.data, 4, true);
            header->height = codec_integer(chunk.data + 4, 4, true);
        } else if (memcmp(name, "eXIf", 4) == 0) {
            header->exif = chunk;
        } else if (memcmp(name, "iTXt", 4) == 0 && chunk.size > sizeof xmp &&
                   memcmp(chunk.data, xmp, sizeof xmp) == 0) {
            header->xmp = chunk;
        } else if (memcmp(name, "IEND", 4) == 0) {
            return true;
        }
    }
    return error_set(error, INGLE_ERROR_FORMAT, CODEC_CUT);
}

static void fail(png_structp png, const char *cause) {
    error_write(png_get_error_ptr(png), INGLE_ERROR_FORMAT, "%s", cause);
    png_longjmp(png, 1);
}

static void ignore(png_structp png, const char *warning) {
    (void)png, (void)warning;
}

static void read_bytes(png_structp png, png_bytep bytes, size_t size) {
    byte_run *rest = png_get_io_ptr(png);
    if (size > rest->size)
        png_error(png, "its data is not as long as its size says");
    memcpy(bytes, rest->data, size);
    *rest = (byte_run){rest->data + size, rest->size - size};
}

static bool read_pixels(png_structp png, png_infop info, byte_run *rest, bitmap *result,
                        ingle_error *error) {
    png_set_read_fn(png, rest, read_bytes);
    /* No gamma or profile is applied, and no text is inflated. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    if (png_get_image_width(png, info) != (uint32_t)result->width ||
        png_get_image_height(png, info) != (uint32_t)result->height)
        png_error(png, "it has two sizes");
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int64_t rows = (int64_t)png_set_interlace_handling(png) * result->height;
    png_read_update_info(png, info);
    size_t row_bytes = png_get_rowbytes(png, info);
    if (!(result->pixels = mem_resize(NULL, result->height, row_bytes)))
        return error_memory(error);
    for (int64_t row = 0; row < rows; row++) {
        if (row == rows - 1) /* libpng then inflates all that is left, however much that makes */
            rest->size = MIN(rest->size, 4 * row_bytes + 2 * (size_t)PNG_IDAT_READ_SIZE);
        png_read_row(png, result->pixels + row % result->height * row_bytes, NULL);
    }
    if (png_get_channels(png, info) == 4)
        codec_put_on_white(result);
    return true;
}

static __attribute__((noinline)) bool try_reading(png_structp png, png_infop info, byte_run *rest,
                                                  bitmap *result, ingle_error *error) {
    if (setjmp(png_jmpbuf(png)))
        return false;
    return read_pixels(png, info, rest, result, error);
}

static bool decode(byte_run file, const image_header *header, bitmap *result, ingle_error *error) {
    (void)header;
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, error, fail, ignore);
    png_infop info = png_create_info_struct(png);
    bool ok = info ? try_reading(png, info, &file, result, error) : error_memory(error);
    png_destroy_read_struct(&png, &info, NULL);
    return ok;
}

const codec codec_png = {"PNG", measure, decode};
