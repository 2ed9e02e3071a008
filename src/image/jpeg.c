#include "base/memory.h"
#include "image/codec.h"
#include "image/image.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

enum { MARKER_SCAN = 0xDA, MARKER_METADATA = JPEG_APP0 + 1 };

static bool starts_frame(uint8_t marker) {
    return (marker & 0xF0) == 0xC0 && marker != 0xC4 && marker != 0xC8 && marker != 0xCC;
}

static void keep_first(byte_run segment, const char *name, byte_run *kept) {
    if (!kept->size && segment.size > strlen(name) &&
        memcmp(segment.data, name, strlen(name) + 1) == 0)
        *kept = segment;
}

/* libjpeg would find the later scans only by decoding the earlier ones. */
static bool measure(byte_run file, image_header *header, ingle_error *error) {
    const uint8_t *at = file.data + 2, *end = file.data + file.size;
    while ((at = memchr(at, 0xFF, end - at)) && ++at < end && *at != JPEG_EOI) {
        uint8_t marker = *at;
        if (marker == 0xFF || marker < 0xC0 || (marker >= JPEG_RST0 && marker < JPEG_EOI))
            continue; /* these have no length */
        size_t length = end - at < 3 ? SIZE_MAX : codec_integer(at + 1, 2, true);
        if (length >= (size_t)(end - at))
            break;
        byte_run segment = {at + 3, MAX(length, 2) - 2};
        at = segment.data + segment.size;
        if (starts_frame(marker) && segment.size >= 5 && !header->width) {
            header->height = codec_integer(segment.data + 1, 2, true);
            header->width = codec_integer(segment.data + 3, 2, true);
        } else if (marker == MARKER_METADATA) {
            keep_first(segment, "Exif", &header->exif);
            keep_first(segment, "http://ns.adobe.com/xap/1.0/", &header->xmp);
        } else if (marker == MARKER_SCAN && ++header->scans > IMAGE_MAX_SCANS) {
            return error_set(error, INGLE_ERROR_LIMIT,
                             "the JPEG file has more than %d scans; save it again",
                             IMAGE_MAX_SCANS);
        }
    }
    return header->scans || error_set(error, INGLE_ERROR_FORMAT, CODEC_CUT);
}

typedef struct reader {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr faults;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    const image_header *header;
    ingle_error *error;
} reader;

static _Noreturn void give_up(reader *self, const char *cause) {
    error_write(self->error, INGLE_ERROR_FORMAT, "%s", cause);
    longjmp(self->escape, 1);
}

static _Noreturn void fail(j_common_ptr jpeg) {
    reader *self = jpeg->client_data;
    if (jpeg->err->msg_code == JERR_OUT_OF_MEMORY) {
        (void)error_memory(self->error);
        longjmp(self->escape, 1);
    }
    char cause[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, cause);
    give_up(self, jpeg->err->msg_code == JWRN_JPEG_EOF ? CODEC_CUT : cause);
}

/* libjpeg only warns where it makes pixels up. Cameras' quirks, which lose none, are let pass. */
static void warn(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_NOT_SEQUENTIAL &&
        code != JWRN_JFIF_MAJOR && code != JWRN_ADOBE_XFORM)
        fail(jpeg);
}

static void count_scans(j_common_ptr jpeg) {
    reader *self = jpeg->client_data;
    if (self->jpeg.input_scan_number > self->header->scans)
        give_up(self, "its scans are malformed");
}

/* Inks are stored inverted, as Photoshop has them. */
static void convert_inks(const uint8_t *inks, size_t count, uint8_t *pixels) {
    for (size_t i = 0; i < count; i++, inks += 4)
        for (size_t c = 0; c < 3; c++)
            *pixels++ = (uint8_t)((inks[c] * inks[3] + 127) / 255);
}

static bool read_pixels(reader *self, byte_run file, bitmap *result) {
    struct jpeg_decompress_struct *jpeg = &self->jpeg;
    jpeg_create_decompress(jpeg);
    jpeg->progress = &self->progress;
    jpeg_mem_src(jpeg, file.data, file.size);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->image_width != self->header->width || jpeg->image_height != self->header->height)
        give_up(self, "it has two sizes");
    size_t width = jpeg->image_width;
    JSAMPARRAY inks = NULL;
    if (jpeg->out_color_space == JCS_CMYK)
        inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->image_width * 4, 1);
    else
        jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    if (!(result->pixels = mem_resize(NULL, result->height, width * 3)))
        return error_memory(self->error);
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = result->pixels + jpeg->output_scanline * width * 3;
        jpeg_read_scanlines(jpeg, inks ? inks : &row, 1);
        if (inks)
            convert_inks(*inks, width, row);
    }
    return true;
}

static __attribute__((noinline)) bool try_reading(reader *self, byte_run file, bitmap *result) {
    if (setjmp(self->escape))
        return false;
    return read_pixels(self, file, result);
}

static bool decode(byte_run file, const image_header *header, bitmap *result, ingle_error *error) {
    reader self = {.progress.progress_monitor = count_scans, .header = header, .error = error};
    self.jpeg.err = jpeg_std_error(&self.faults);
    self.jpeg.client_data = &self;
    self.faults.error_exit = fail;
    self.faults.emit_message = warn;
    bool ok = try_reading(&self, file, result);
    jpeg_destroy_decompress(&self.jpeg);
    return ok;
}

const codec codec_jpeg = {"JPEG", measure, decode};
