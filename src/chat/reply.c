/* Decoded text passes through two stages, each of which looks at a byte once: the first takes out
 * the reasoning and its tags, and the second looks for stop strings in what is left. */
#include "chat/reply.h"

#include "base/arena.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/reasoning.h"

#include <string.h>

#define NO_STOP SIZE_MAX

/* Knuth, Morris and Pratt's matcher. */
typedef struct stop_string {
    const char *text;
    size_t size;
    size_t *fallback; /* [i]: the longest proper end of the first i + 1 bytes that begins them */
    size_t matched;   /* bytes of it with which the answer ends */
} stop_string;

struct chat_reply {
    chat_reply_options options;
    chat_reply_state state;
    tokenizer_stream stream;
    buffer decoded; /* from one token */

    bool in_reasoning;
    bool at_edge;   /* nothing but whitespace has come since the start or the last tag */
    bool after_tag; /* the edge is a tag's, so its whitespace is dropped */
    const reasoning_tags *style; /* of the open reasoning, if its tag was seen */
    buffer held;                 /* whitespace, and then tag_size bytes that may begin a tag */
    size_t tag_size;
    buffer reasoning; /* to emit */

    arena memory; /* for the stops */
    stop_string *stops;
    buffer answer;  /* not yet emitted */
    size_t stop_at; /* the earliest whole match in `answer` */
};

/* ---- Stop strings ---------------------------------------------------------------------------- */

static size_t stop_advance(const stop_string *stop, size_t matched, char byte) {
    while (matched && stop->text[matched] != byte)
        matched = stop->fallback[matched - 1];
    return matched + (stop->text[matched] == byte);
}

static bool stop_prepare(arena *memory, stop_string *stop, const char *text, ingle_error *error) {
    stop->size = strlen(text);
    if (!stop->size || utf8_valid_size(text, stop->size) < stop->size)
        return error_set(error, INGLE_ERROR_ARGUMENT, "a stop string must be UTF-8 and not empty");
    stop->text = arena_string(memory, text, stop->size);
    stop->fallback = arena_array(memory, stop->size, sizeof *stop->fallback);
    if (!stop->text || !stop->fallback)
        return error_memory(error);
    for (size_t i = 1; i < stop->size; i++)
        stop->fallback[i] = stop_advance(stop, stop->fallback[i - 1], text[i]);
    return true;
}

static void add_answer(chat_reply *reply, const char *text, size_t size) {
    size_t before = reply->answer.size;
    buffer_add(&reply->answer, text, size);
    for (size_t i = 0; i < reply->options.stop_count; i++) {
        stop_string *stop = &reply->stops[i];
        for (size_t at = 0; at < size; at++) {
            stop->matched = stop_advance(stop, stop->matched, text[at]);
            if (stop->matched == stop->size) {
                reply->stop_at = MIN(reply->stop_at, before + at + 1 - stop->size);
                stop->matched = stop->fallback[stop->size - 1];
            }
        }
    }
}

/* Emits all that cannot be part of a stop string. A whole match waits while a longer one that
 * began before it may still complete, so the text does not depend on where tokens end. */
static void emit_answer(chat_reply *reply, bool is_end) {
    size_t safe = reply->answer.size;
    for (size_t i = 0; !is_end && i < reply->options.stop_count; i++)
        safe = MIN(safe, reply->answer.size - reply->stops[i].matched);
    if (reply->stop_at <= safe) {
        safe = reply->stop_at;
        reply->state = CHAT_REPLY_STOPPED;
    } else if (reply->stop_at != NO_STOP) {
        reply->stop_at -= safe;
    }
    if (safe)
        reply->options.emit(reply->options.user, INGLE_EVENT_TEXT, reply->answer.data, safe);
    buffer_drop_front(&reply->answer, safe);
}

/* ---- Reasoning ------------------------------------------------------------------------------- */

typedef enum tag_match { TAG_NONE, TAG_PARTIAL, TAG_WHOLE } tag_match;

static tag_match match(const char *tag, const char *text, size_t size) {
    if (size > strlen(tag) || memcmp(tag, text, size) != 0)
        return TAG_NONE;
    return tag[size] ? TAG_PARTIAL : TAG_WHOLE;
}

/* Acts on the text if it is a whole tag that counts here. Any does at an edge, and reasoning ends
 * at its closing tag; elsewhere the model is only talking about tags. */
static tag_match take_tag(chat_reply *reply, const char *text, size_t size) {
    tag_match best = TAG_NONE;
    for (size_t i = 0; i < COUNT_OF(reasoning_styles); i++) {
        const reasoning_tags *style = &reasoning_styles[i];
        bool can_close =
            reply->at_edge || (reply->in_reasoning && (!reply->style || reply->style == style));
        tag_match opens = reply->at_edge ? match(style->open, text, size) : TAG_NONE;
        tag_match closes = can_close ? match(style->close, text, size) : TAG_NONE;
        best = MAX(best, MAX(opens, closes));
        if (best == TAG_WHOLE) {
            reply->in_reasoning = opens == TAG_WHOLE;
            reply->style = style;
            reply->at_edge = reply->after_tag = true;
            buffer_truncate(&reply->held, 0);
            reply->tag_size = 0;
            break;
        }
    }
    return best;
}

static void add_content(chat_reply *reply, const char *text, size_t size) {
    if (reply->in_reasoning)
        buffer_add(&reply->reasoning, text, size);
    else
        add_answer(reply, text, size);
}

/* What was held has turned out to be no tag. */
static void release(chat_reply *reply) {
    size_t size = reply->at_edge && reply->after_tag ? reply->tag_size : reply->held.size;
    add_content(reply, buffer_string(&reply->held) + reply->held.size - size, size);
    buffer_truncate(&reply->held, 0);
    reply->tag_size = 0;
    reply->at_edge = false;
}

static void split(chat_reply *reply, const char *text, size_t size) {
    size_t at = 0;
    while (at < size && (reply->at_edge || reply->in_reasoning)) {
        char byte = text[at++];
        buffer_add_byte(&reply->held, byte);
        if (reply->held.failed)
            return;
        if (!reply->tag_size && (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'))
            continue;
        size_t tag_size = ++reply->tag_size;
        if (take_tag(reply, reply->held.data + reply->held.size - tag_size, tag_size) != TAG_NONE)
            continue;
        if (tag_size > 1) { /* the byte that broke the tag may begin another */
            buffer_truncate(&reply->held, reply->held.size - 1);
            reply->tag_size--;
            at--;
        }
        release(reply);
    }
    add_answer(reply, text + at, size - at);
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

chat_reply *chat_reply_new(const chat_reply_options *options, ingle_error *error) {
    chat_reply *reply = mem_array(1, sizeof *reply);
    if (!reply) {
        (void)error_memory(error);
        return NULL;
    }
    reply->options = *options;
    reply->at_edge = options->is_chat && !options->continues;
    reply->stream = tokenizer_stream_start(options->vocabulary, true, reply->at_edge);
    reply->in_reasoning = options->is_chat && options->in_reasoning;
    reply->after_tag = reply->at_edge && reply->in_reasoning;
    reply->stop_at = NO_STOP;
    reply->stops = arena_array(&reply->memory, options->stop_count, sizeof *reply->stops);
    bool ok = reply->stops || error_memory(error);
    for (size_t i = 0; ok && i < options->stop_count; i++)
        ok = stop_prepare(&reply->memory, &reply->stops[i], options->stops[i], error);
    if (!ok)
        chat_reply_free(reply);
    return ok ? reply : NULL;
}

static chat_reply_state emit_ready(chat_reply *reply, bool is_end) {
    if (reply->decoded.failed || reply->held.failed || reply->reasoning.failed ||
        reply->answer.failed)
        return reply->state = CHAT_REPLY_NO_MEMORY;
    if (reply->reasoning.size)
        reply->options.emit(reply->options.user, INGLE_EVENT_REASONING, reply->reasoning.data,
                            reply->reasoning.size);
    buffer_truncate(&reply->reasoning, 0);
    buffer_truncate(&reply->decoded, 0);
    emit_answer(reply, is_end);
    return reply->state;
}

chat_reply_state chat_reply_add(chat_reply *reply, int32_t token) {
    if (reply->state != CHAT_REPLY_OPEN)
        return reply->state;
    const tokenizer *vocabulary = reply->options.vocabulary;
    if (tokenizer_is_special(vocabulary, token)) { /* it is never text, but it may be a tag */
        size_t size;
        const char *spelling = tokenizer_bytes(vocabulary, token, &size);
        if (reply->tag_size)
            release(reply);
        take_tag(reply, spelling, size);
    } else {
        tokenizer_stream_add(&reply->stream, token, &reply->decoded);
        split(reply, buffer_string(&reply->decoded), reply->decoded.size);
    }
    return emit_ready(reply, false);
}

chat_reply_state chat_reply_finish(chat_reply *reply) {
    if (reply->state != CHAT_REPLY_OPEN)
        return reply->state;
    tokenizer_stream_finish(&reply->stream, &reply->decoded);
    split(reply, buffer_string(&reply->decoded), reply->decoded.size);
    release(reply);
    return emit_ready(reply, true);
}

void chat_reply_free(chat_reply *reply) {
    if (!reply)
        return;
    buffer_free(&reply->decoded);
    buffer_free(&reply->held);
    buffer_free(&reply->reasoning);
    buffer_free(&reply->answer);
    arena_free(&reply->memory);
    free(reply);
}
