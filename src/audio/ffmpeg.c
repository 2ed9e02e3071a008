/* M4A, WebM and the like, through FFmpeg's libraries. They are large, so they are opened when such
 * a file first comes. Their structures change, so only the release that gave the headers will do.
 */
#include "audio/codec.h"

#define REMEDY ", or convert the recording to WAV, FLAC, Ogg or MP3"

#ifdef FFMPEG_FOLDER

#include "base/library.h"
#include "base/memory.h"

#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <pthread.h>

#define FUNCTIONS(X)                 \
    X(av_log_set_level)              \
    X(av_malloc)                     \
    X(av_free)                       \
    X(av_strerror)                   \
    X(av_dict_set)                   \
    X(av_dict_free)                  \
    X(av_frame_alloc)                \
    X(av_frame_free)                 \
    X(av_packet_alloc)               \
    X(av_packet_unref)               \
    X(av_packet_free)                \
    X(av_get_packed_sample_fmt)      \
    X(av_find_input_format)          \
    X(av_read_frame)                 \
    X(avio_alloc_context)            \
    X(avio_context_free)             \
    X(avformat_alloc_context)        \
    X(avformat_open_input)           \
    X(avformat_close_input)          \
    X(avcodec_find_decoder)          \
    X(avcodec_get_name)              \
    X(avcodec_alloc_context3)        \
    X(avcodec_open2)                 \
    X(avcodec_parameters_to_context) \
    X(avcodec_send_packet)           \
    X(avcodec_receive_frame)         \
    X(avcodec_free_context)

#define POINTER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
static struct functions { FUNCTIONS(POINTER) } av;
static bool is_bound;

#ifdef __APPLE__
#define LIBRARY "libavformat." AV_STRINGIFY(LIBAVFORMAT_VERSION_MAJOR) ".dylib"
#else
#define LIBRARY "libavformat.so." AV_STRINGIFY(LIBAVFORMAT_VERSION_MAJOR)
#endif

/* libavformat brings libavcodec and libavutil with it. */
static void bind_library(void) {
#define ENTRY(name) {#name, offsetof(struct functions, name)},
    static const library_entry entries[] = {FUNCTIONS(ENTRY)};
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    if (!library)
        library = dlopen(FFMPEG_FOLDER "/" LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    is_bound = library && !library_bind(library, entries, COUNT_OF(entries), &av);
    if (is_bound)
        av.av_log_set_level(AV_LOG_QUIET);
}

enum { READ_BYTES = 65536, MOST_BAD_PACKETS = 64 /* in a row */ };

typedef struct media_file {
    AVIOContext *input;
    AVFormatContext *container;
    AVCodecContext *decoder; /* once a packet of the track has come */
    AVPacket *packet;
    AVFrame *frame;
    int track, bad_packets;
    bool has_sound;
    float *samples;
    size_t capacity;
} media_file;

static bool blame(int status, ingle_error *error) {
    char text[AV_ERROR_MAX_STRING_SIZE];
    av.av_strerror(status, text, sizeof text);
    return error_set(error, INGLE_ERROR_FORMAT, "%s", text);
}

static int source_read(void *source, uint8_t *bytes, int size) {
    size_t count = audio_source_read(source, bytes, (size_t)size);
    return count ? (int)count : AVERROR_EOF;
}

static int64_t source_seek(void *user, int64_t offset, int whence) {
    audio_source *source = user;
    return whence & AVSEEK_SIZE ? source->end - source->start
                                : audio_source_seek(source, offset, whence & ~AVSEEK_FORCE);
}

static int refuse_to_open(AVFormatContext *container, AVIOContext **input, const char *url,
                          int flags, AVDictionary **options) {
    (void)container, (void)input, (void)url, (void)flags, (void)options;
    return AVERROR(EPERM);
}

/* The first track of sound that is marked as a default, or else the first. Some containers tell of
 * their tracks only as packets come. */
static void choose_track(media_file *self) {
    AVStream **streams = self->container->streams;
    for (int i = 0; i < (int)self->container->nb_streams; i++)
        if (streams[i]->codecpar->codec_type == AVMEDIA_TYPE_AUDIO &&
            (self->track < 0 || (streams[i]->disposition & ~streams[self->track]->disposition &
                                 AV_DISPOSITION_DEFAULT)))
            self->track = i;
    for (int i = 0; self->track >= 0 && i < (int)self->container->nb_streams; i++)
        streams[i]->discard = i == self->track ? AVDISCARD_DEFAULT : AVDISCARD_ALL;
}

static bool open_file(audio_source *source, const char *name, void **state, ingle_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_library);
    if (!is_bound)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "that takes FFmpeg's " LIBRARY ", which is not installed; install "
                         "FFmpeg" REMEDY);
    const AVInputFormat *format = av.av_find_input_format(name);
    if (!format)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this FFmpeg was built without \"%s\"; install another" REMEDY, name);
    media_file *self = *state = mem_array(1, sizeof *self);
    uint8_t *room = self ? av.av_malloc(READ_BYTES) : NULL;
    if (room && !(self->input = av.avio_alloc_context(room, READ_BYTES, 0, source, source_read,
                                                      NULL, source_seek)))
        av.av_free(room);
    /* The format is never guessed, no protocol is allowed, and nothing else can be opened. */
    AVDictionary *options = NULL;
    if (!self || !self->input || !(self->packet = av.av_packet_alloc()) ||
        !(self->frame = av.av_frame_alloc()) || !(self->container = av.avformat_alloc_context()) ||
        av.av_dict_set(&options, "protocol_whitelist", "none", 0) < 0)
        return error_memory(error);
    self->container->pb = self->input;
    self->container->io_open = refuse_to_open;
    self->track = -1;
    source->at = 0;
    int status = av.avformat_open_input(&self->container, "", (AVInputFormat *)format, &options);
    av.av_dict_free(&options);
    if (status < 0)
        return blame(status, error);
    choose_track(self);
    return true;
}

static bool open_decoder(media_file *self, ingle_error *error) {
    const AVStream *stream = self->container->streams[self->track];
    const AVCodec *codec = av.avcodec_find_decoder(stream->codecpar->codec_id);
    if (!codec)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this FFmpeg cannot decode its sound, which is %s; install another" REMEDY,
                         av.avcodec_get_name(stream->codecpar->codec_id));
    if (!(self->decoder = av.avcodec_alloc_context3(codec)))
        return error_memory(error);
    int status = av.avcodec_parameters_to_context(self->decoder, stream->codecpar);
    self->decoder->pkt_timebase = stream->time_base;
    if (status >= 0)
        status = av.avcodec_open2(self->decoder, codec, NULL);
    return status >= 0 || blame(status, error);
}

/* As players do, it passes over a little damage. */
static bool tolerate(media_file *self, int status, ingle_error *error) {
    return status >= 0 || ++self->bad_packets <= MOST_BAD_PACKETS || blame(status, error);
}

static bool feed_decoder(media_file *self, ingle_error *error) {
    int status = av.av_read_frame(self->container, self->packet);
    bool is_cut_off = self->input->eof_reached && self->bad_packets >= MOST_BAD_PACKETS / 2;
    if (status < 0 && status != AVERROR_EOF && !is_cut_off)
        return tolerate(self, status, error);
    if (status < 0)
        return self->decoder ? tolerate(self, av.avcodec_send_packet(self->decoder, NULL), error)
                             : error_set(error, INGLE_ERROR_FORMAT, "it has no sound");
    if (self->track < 0)
        choose_track(self);
    bool ok = self->packet->stream_index != self->track || !self->packet->size ||
              ((self->decoder || open_decoder(self, error)) &&
               tolerate(self, av.avcodec_send_packet(self->decoder, self->packet), error));
    av.av_packet_unref(self->packet);
    return ok;
}

static float sample_at(const void *plane, enum AVSampleFormat type, size_t at) {
    switch (type) {
    case AV_SAMPLE_FMT_U8:
        return (float)(((const uint8_t *)plane)[at] - 128) * 0x1p-7f;
    case AV_SAMPLE_FMT_S16:
        return (float)((const int16_t *)plane)[at] * 0x1p-15f;
    case AV_SAMPLE_FMT_S32:
        return (float)((const int32_t *)plane)[at] * 0x1p-31f;
    case AV_SAMPLE_FMT_S64:
        return (float)((const int64_t *)plane)[at] * 0x1p-63f;
    case AV_SAMPLE_FMT_DBL:
        return (float)((const double *)plane)[at];
    default:
        return ((const float *)plane)[at];
    }
}

static bool take_frame(media_file *self, audio_block *block, ingle_error *error) {
    const AVFrame *frame = self->frame;
#if LIBAVUTIL_VERSION_INT >= AV_VERSION_INT(57, 28, 100)
    int channels = frame->ch_layout.nb_channels;
#else
    int channels = frame->channels;
#endif
    if (!audio_check_shape(channels, frame->sample_rate, error))
        return false;
    size_t frames = (size_t)frame->nb_samples, width = (size_t)channels;
    if (!MEM_GROW(self->samples, self->capacity, frames * width))
        return error_memory(error);
    enum AVSampleFormat type = av.av_get_packed_sample_fmt(frame->format);
    bool is_planar = type != frame->format;
    for (size_t channel = 0; channel < width; channel++)
        for (size_t i = 0; i < frames; i++)
            self->samples[i * width + channel] =
                is_planar ? sample_at(frame->extended_data[channel], type, i)
                          : sample_at(frame->extended_data[0], type, i * width + channel);
    *block = (audio_block){self->samples, frames, channels, frame->sample_rate};
    self->bad_packets = 0;
    self->has_sound = true;
    return true;
}

static bool next_block(void *state, audio_block *block, ingle_error *error) {
    media_file *self = state;
    for (;;) {
        int status =
            self->decoder ? av.avcodec_receive_frame(self->decoder, self->frame) : AVERROR(EAGAIN);
        if (status == AVERROR_EOF) {
            *block = (audio_block){0};
            return self->has_sound || !self->bad_packets || blame(AVERROR_INVALIDDATA, error);
        }
        if (status >= 0 && self->frame->nb_samples > 0)
            return take_frame(self, block, error);
        if (!(status == AVERROR(EAGAIN) ? feed_decoder(self, error)
                                        : tolerate(self, status, error)))
            return false;
    }
}

static void close_file(void *state) {
    media_file *self = state;
    av.avcodec_free_context(&self->decoder);
    av.avformat_close_input(&self->container);
    av.av_frame_free(&self->frame);
    av.av_packet_free(&self->packet);
    if (self->input)
        av.av_free(self->input->buffer);
    av.avio_context_free(&self->input);
    free(self->samples);
    free(self);
}

const audio_codec audio_ffmpeg = {open_file, next_block, close_file};

#else

static bool refuse(audio_source *source, const char *name, void **state, ingle_error *error) {
    (void)source, (void)name, (void)state;
    return error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "that takes FFmpeg, and ingle was built without its headers; install them and "
                     "build ingle again" REMEDY);
}

const audio_codec audio_ffmpeg = {refuse};

#endif
