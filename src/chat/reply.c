/* Decoded text goes through the splitter, and what that leaves of it is searched for stop strings.
 */
#include "chat/reply.h"

#include "base/arena.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/split.h"

#include <string.h>

enum { GRACE_TOKENS = 8 }; /* past the budget, to finish a character or what may be a marker */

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
    reply_splitter parts;

    int32_t whole_calls;

    int32_t reasoning_tokens;
    token_list cuts[2];    /* the syntax's `cut` and `cut_again` */
    const token_list *cut; /* the latest to be forced, or NULL */
    size_t forced;         /* how many of its tokens have been added */

    arena memory; /* for the stops */
    stop_string *stops;
    buffer answer;  /* not yet emitted */
    size_t stop_at; /* the earliest whole match in `answer` */
    int32_t stop_index;
    int32_t tokens; /* added so far */
    size_t exempt;  /* bytes that were written within min_tokens, and which the splitter holds */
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
    size_t exempt = reply->tokens <= reply->options.min_tokens ? size : MIN(size, reply->exempt);
    reply->exempt -= MIN(size, reply->exempt);
    buffer_add(&reply->answer, text, size);
    for (size_t i = 0; i < reply->options.stop_count; i++) {
        stop_string *stop = &reply->stops[i];
        for (size_t at = 0; at < size; at++) {
            stop->matched = stop_advance(stop, stop->matched, text[at]);
            if (stop->matched == stop->size) {
                size_t start = at < exempt ? NO_STOP : before + at + 1 - stop->size;
                reply->stop_index = start < reply->stop_at ? (int32_t)i : reply->stop_index;
                reply->stop_at = MIN(reply->stop_at, start);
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
        reply->options.emit(
            reply->options.user,
            &(ingle_event){INGLE_EVENT_TEXT, .text = reply->answer.data, .text_size = safe});
    buffer_drop_front(&reply->answer, safe);
}

/* No stop string reaches across a call or reasoning. */
static void take_part(void *user, const ingle_event *event) {
    chat_reply *reply = user;
    bool is_text = event->kind == INGLE_EVENT_TEXT;
    if (reply->state != CHAT_REPLY_OPEN)
        return;
    if (is_text)
        add_answer(reply, event->text, event->text_size);
    if (reply->answer.failed)
        reply->state = CHAT_REPLY_NO_MEMORY;
    else
        emit_answer(reply, !is_text);
    if (is_text || reply->state != CHAT_REPLY_OPEN)
        return;
    for (size_t i = 0; i < reply->options.stop_count; i++)
        reply->stops[i].matched = 0;
    reply->exempt = 0;
    reply->options.emit(reply->options.user, event);
    if (event->call_is_whole && ++reply->whole_calls == reply->options.max_calls)
        reply->state = CHAT_REPLY_CALLED;
}

/* ---- The thinking budget --------------------------------------------------------------------- */

static bool prepare_cuts(chat_reply *reply, const reasoning_syntax *tags, ingle_error *error) {
    const char *texts[] = {tags->cut, tags->cut_again ? tags->cut_again : tags->cut};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(texts); i++)
        ok = tokenizer_encode(reply->options.vocabulary, texts[i], strlen(texts[i]), NULL, false,
                              &reply->cuts[i], error);
    return ok;
}

int32_t chat_reply_forced_token(const chat_reply *reply) {
    return reply->cut && reply->forced < reply->cut->count ? reply->cut->ids[reply->forced] : -1;
}

static void count_reasoning(chat_reply *reply) {
    if (chat_reply_forced_token(reply) >= 0) {
        reply->forced++;
    } else if (reply->parts.in_reasoning && reply->options.thinking_budget > 0) {
        int32_t over = ++reply->reasoning_tokens - reply->options.thinking_budget;
        bool is_clean = !reply->stream.partial_size && !reply->parts.pending.size;
        if (over >= (is_clean ? 0 : GRACE_TOKENS)) {
            reply->cut = &reply->cuts[reply->cut != NULL];
            reply->forced = 0;
        }
    }
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

static bool prepare(chat_reply *reply, ingle_error *error) {
    const chat_reply_options *options = &reply->options;
    chat_syntax syntax = options->is_chat ? options->syntax : (chat_syntax){0};
    syntax.calls = options->max_calls && json_length(options->tools) ? syntax.calls : NULL;
    split_start(&reply->parts,
                &(split_options){syntax, options->tools, options->in_reasoning, options->continues,
                                 take_part, reply, options->is_json, options->is_forced});
    reply->stream =
        tokenizer_stream_start(options->vocabulary, true, options->is_chat && !options->continues);
    reply->stop_at = NO_STOP;
    reply->stops = arena_array(&reply->memory, options->stop_count, sizeof *reply->stops);
    bool ok = reply->stops || error_memory(error);
    for (size_t i = 0; ok && i < options->stop_count; i++)
        ok = stop_prepare(&reply->memory, &reply->stops[i], options->stops[i], error);
    return ok && (!syntax.reasoning || !options->thinking_budget ||
                  prepare_cuts(reply, syntax.reasoning, error));
}

chat_reply *chat_reply_new(const chat_reply_options *options, ingle_error *error) {
    chat_reply *reply = mem_array(1, sizeof *reply);
    if (!reply) {
        (void)error_memory(error);
        return NULL;
    }
    reply->options = *options;
    if (prepare(reply, error))
        return reply;
    chat_reply_free(reply);
    return NULL;
}

static void split_decoded(chat_reply *reply) {
    if (!reply->decoded.failed)
        split_add(&reply->parts, buffer_string(&reply->decoded), reply->decoded.size, false);
    buffer_truncate(&reply->decoded, 0);
}

static chat_reply_state check_memory(chat_reply *reply) {
    if (reply->decoded.failed || reply->parts.lacks_memory)
        reply->state = CHAT_REPLY_NO_MEMORY;
    return reply->state;
}

chat_reply_state chat_reply_add(chat_reply *reply, int32_t token) {
    if (reply->state != CHAT_REPLY_OPEN)
        return reply->state;
    const tokenizer *vocabulary = reply->options.vocabulary;
    if (reply->tokens++ == reply->options.min_tokens)
        reply->exempt = split_held_text(&reply->parts);
    if (chat_reply_forced_token(reply) >= 0 && reply->forced == 0) {
        tokenizer_stream_finish(&reply->stream,
                                &reply->decoded); /* or the answer would begin with it */
        split_decoded(reply);
    }
    if (tokenizer_is_special(vocabulary, token)) {
        size_t size;
        const char *spelling = tokenizer_bytes(vocabulary, token, &size);
        split_add(&reply->parts, spelling, utf8_valid_size(spelling, size), true);
    } else {
        tokenizer_stream_add(&reply->stream, token, &reply->decoded);
        split_decoded(reply);
    }
    count_reasoning(reply);
    return check_memory(reply);
}

chat_reply_state chat_reply_finish(chat_reply *reply, bool has_ended) {
    if (reply->state != CHAT_REPLY_OPEN)
        return reply->state;
    tokenizer_stream_finish(&reply->stream, &reply->decoded);
    split_decoded(reply);
    split_finish(&reply->parts, has_ended);
    if (check_memory(reply) == CHAT_REPLY_OPEN)
        emit_answer(reply, true);
    if (reply->state == CHAT_REPLY_OPEN && has_ended && reply->whole_calls &&
        reply->whole_calls == reply->parts.call_count)
        reply->state = CHAT_REPLY_CALLED;
    return reply->state;
}

int32_t chat_reply_stop_index(const chat_reply *reply) {
    return reply->stop_index;
}

void chat_reply_free(chat_reply *reply) {
    if (!reply)
        return;
    buffer_free(&reply->decoded);
    split_free(&reply->parts);
    free(reply->cuts[0].ids);
    free(reply->cuts[1].ids);
    buffer_free(&reply->answer);
    arena_free(&reply->memory);
    free(reply);
}
