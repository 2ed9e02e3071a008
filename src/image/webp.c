#include "base/memory.h"
#include "image/codec.h"

#include <webp/decode.h>
#include <webp/demux.h>

static WebPDemuxer *open_chunks(byte_run file, ingle_error *error) {
    WebPDemuxer *chunks = WebPDemux(&(WebPData){file.data, file.size});
    bool is_cut = codec_integer(file.data + 4, 4, false) > file.size - 8;
    if (!chunks)
        error_write(error, INGLE_ERROR_FORMAT, is_cut ? CODEC_CUT : "its chunks are malformed");
    return chunks;
}

static byte_run find_chunk(const WebPDemuxer *chunks, const char *name) {
    WebPChunkIterator place;
    byte_run found = {0};
    if (WebPDemuxGetChunk(chunks, name, 1, &place))
        found = (byte_run){place.chunk.bytes, place.chunk.size};
    WebPDemuxReleaseChunkIterator(&place);
    return found;
}

static bool measure(byte_run file, image_header *header, ingle_error *error) {
    WebPDemuxer *chunks = open_chunks(file, error);
    if (!chunks)
        return false;
    header->width = WebPDemuxGetI(chunks, WEBP_FF_CANVAS_WIDTH);
    header->height = WebPDemuxGetI(chunks, WEBP_FF_CANVAS_HEIGHT);
    header->exif = find_chunk(chunks, "EXIF");
    header->xmp = find_chunk(chunks, "XMP ");
    WebPDemuxDelete(chunks);
    return true;
}

/* An animation's first frame may cover only part of the canvas, which begins transparent. */
static bool draw_frame(const WebPDemuxer *chunks, bitmap *canvas) {
    WebPIterator frame;
    if (!WebPDemuxGetFrame(chunks, 1, &frame))
        return false;
    size_t stride = (size_t)canvas->width * 4;
    size_t start = frame.y_offset * stride + (size_t)frame.x_offset * 4;
    bool ok = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, canvas->pixels + start,
                                 canvas->height * stride - start, (int)stride);
    WebPDemuxReleaseIterator(&frame);
    return ok;
}

static bool decode(byte_run file, const image_header *header, bitmap *result, ingle_error *error) {
    WebPDemuxer *chunks = open_chunks(file, error);
    if (!chunks)
        return false;
    result->pixels = mem_array(header->height, (size_t)header->width * 4);
    bool ok =
        (result->pixels || error_memory(error)) &&
        (draw_frame(chunks, result) || error_set(error, INGLE_ERROR_FORMAT, "its data is damaged"));
    WebPDemuxDelete(chunks);
    if (ok)
        codec_put_on_white(result);
    return ok;
}

const codec codec_webp = {"WebP", measure, decode};
