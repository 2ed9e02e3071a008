/* A transcript as text, JSON or subtitles. */
#include "base/buffer.h"
#include "base/json.h"
#include "base/memory.h"

#include <math.h>
#include <string.h>
#include <strings.h>
#include <zlib.h>

#define BLANKS " \t\r\n"

/* ---- JSON ------------------------------------------------------------------------------------ */

static void add_quoted(buffer *out, const char *text) {
    json_object *value = json_object_new_string(text);
    const char *quoted =
        value ? json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE) : NULL;
    out->failed |= !quoted;
    buffer_add_string(out, quoted ? quoted : "");
    json_object_put(value);
}

/* printf would follow the locale. */
static void add_number(buffer *out, const char *key, double value, int decimals) {
    long long unit = llround(pow(10, decimals)),
              units = llround(fmin(fabs(value), 1e9) * (double)unit);
    buffer_add_format(out, ",\"%s\":%s%lld.%0*lld", key, value < 0 ? "-" : "", units / unit,
                      decimals, units % unit);
}

static void end_json(buffer *out, const ingle_transcript *all) {
    buffer_add_string(out, "\"text\":");
    add_quoted(out, all->text);
    buffer_add_format(out, ",\"usage\":{\"type\":\"duration\",\"seconds\":%d}}",
                      (int)ceil(all->seconds));
}

static void write_json(buffer *out, const ingle_transcript *all) {
    buffer_add_byte(out, '{');
    end_json(out, all);
}

/* Of the text of the window that begins with this segment. Clients take a high one for a loop. */
static double compression_ratio(buffer *out, const ingle_segment *first, const ingle_segment *end) {
    buffer text = {0}, packed = {0};
    for (const ingle_segment *each = first; each < end && each->window_start == first->window_start;
         each++)
        buffer_add_string(&text, each->text + (text.size ? 0 : strspn(each->text, BLANKS)));
    uLongf size = compressBound(text.size);
    Bytef *room = (Bytef *)buffer_extend(&packed, size);
    out->failed |= text.failed || !room ||
                   compress(room, &size, (const Bytef *)buffer_string(&text), text.size) != Z_OK;
    double ratio = (double)text.size / (double)MAX(size, 1);
    buffer_free(&text);
    buffer_free(&packed);
    return ratio;
}

static void write_verbose_json(buffer *out, const ingle_transcript *all) {
    buffer_add_format(
        out, "{\"task\":\"%s\",\"language\":", all->is_translation ? "translate" : "transcribe");
    add_quoted(out, all->language_name);
    add_number(out, "duration", all->seconds, 2);
    buffer_add_string(out, ",\"segments\":[");
    double ratio = 0;
    for (size_t i = 0; i < all->segment_count; i++) {
        const ingle_segment *each = &all->segments[i];
        if (!i || each[-1].window_start != each->window_start)
            ratio = compression_ratio(out, each, all->segments + all->segment_count);
        buffer_add_format(out, "%s{\"id\":%zu,\"seek\":%ld", i ? "," : "", i,
                          lround(each->window_start * 100));
        add_number(out, "start", each->start, 2);
        add_number(out, "end", each->end, 2);
        buffer_add_string(out, ",\"text\":");
        add_quoted(out, each->text);
        buffer_add_string(out, ",\"tokens\":[");
        for (size_t at = 0; at < each->token_count; at++)
            buffer_add_format(out, "%s%d", at ? "," : "", each->tokens[at]);
        buffer_add_byte(out, ']');
        add_number(out, "temperature", all->temperature, 3);
        add_number(out, "avg_logprob", each->mean_logprob, 6);
        add_number(out, "compression_ratio", ratio, 6);
        add_number(out, "no_speech_prob", each->no_speech_probability, 8);
        buffer_add_byte(out, '}');
    }
    buffer_add_string(out, "],");
    end_json(out, all);
}

/* ---- Subtitles ------------------------------------------------------------------------------- */

static void add_time(buffer *out, double seconds, bool is_vtt) {
    long long all = llround(seconds * 1000);
    buffer_add_format(out, "%02lld:%02lld:%02lld%c%03lld", all / 3600000, all / 60000 % 60,
                      all / 1000 % 60, is_vtt ? '.' : ',', all % 1000);
}

/* On one line, and with nothing that a player would take for markup or for the next cue. */
static void add_cue_text(buffer *out, const char *text, bool is_vtt) {
    for (const char *at = text; *at; at++) {
        size_t blanks = strspn(at, BLANKS);
        if (blanks && at[blanks])
            buffer_add_byte(out, ' ');
        if (blanks)
            at += blanks - 1;
        else if (is_vtt && strchr("&<>", *at))
            buffer_add_string(out, *at == '&' ? "&amp;" : *at == '<' ? "&lt;" : "&gt;");
        else if (*at == '>' && at - text >= 2 && at[-1] == '-' && at[-2] == '-')
            buffer_add_string(out, " >");
        else
            buffer_add_byte(out, *at);
    }
}

static void write_cues(buffer *out, const ingle_transcript *all, bool is_vtt) {
    for (size_t i = 0, number = 0; i < all->segment_count; i++) {
        const ingle_segment *each = &all->segments[i];
        const char *text = each->text + strspn(each->text, BLANKS);
        if (!*text)
            continue;
        if (!is_vtt)
            buffer_add_format(out, "%zu\n", ++number);
        add_time(out, each->start, is_vtt);
        buffer_add_string(out, " --> ");
        add_time(out, each->end, is_vtt);
        buffer_add_byte(out, '\n');
        add_cue_text(out, text, is_vtt);
        buffer_add_string(out, "\n\n");
    }
}

static void write_srt(buffer *out, const ingle_transcript *all) {
    write_cues(out, all, false);
}

static void write_vtt(buffer *out, const ingle_transcript *all) {
    buffer_add_string(out, "WEBVTT\n\n");
    write_cues(out, all, true);
}

static void write_text(buffer *out, const ingle_transcript *all) {
    buffer_add_string(out, all->text);
    buffer_add_byte(out, '\n');
}

char *ingle_transcript_format(const ingle_transcript *transcript, const char *format, size_t *size,
                              ingle_error *error) {
    static const struct {
        const char *name;
        void (*write)(buffer *out, const ingle_transcript *all);
    } formats[] = {{"text", write_text},
                   {"json", write_json},
                   {"verbose_json", write_verbose_json},
                   {"srt", write_srt},
                   {"vtt", write_vtt}};
    for (size_t i = 0; format && i < COUNT_OF(formats); i++) {
        if (strcasecmp(format, formats[i].name) != 0)
            continue;
        buffer out = {0};
        buffer_add_string(&out, "");
        formats[i].write(&out, transcript);
        if (size)
            *size = out.size;
        char *text = buffer_take(&out);
        if (!text)
            (void)error_memory(error);
        return text;
    }
    error_write(error, INGLE_ERROR_ARGUMENT,
                "a transcript's format must be text, json, verbose_json, srt or vtt");
    return NULL;
}
