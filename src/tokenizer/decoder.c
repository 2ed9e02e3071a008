#include "tokenizer/decoder.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

#include <ctype.h>

enum { MAX_TOKEN_BYTES = VOCABULARY_MAX_SPELLING_BYTES + 1 };

static bool read_replace(decoder_step *step, const json_object *settings, ingle_error *error) {
    if (!settings_text(json_get(settings, "pattern"), "String", &step->from, error) ||
        !settings_text(settings, "content", &step->to, error))
        return false;
    return (step->from.size && step->to.size <= step->from.size) ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "Replace is supported only for a String, with content that is no longer");
}

static bool read_step(decoder_step *step, const json_object *settings, ingle_error *error) {
    if (settings_is(settings, "Replace"))
        return read_replace(step, settings, error);
    if (settings_is(settings, "Metaspace")) {
        prepend_scheme scheme;
        bool ok = settings_metaspace(settings, &step->from, &scheme, error);
        step->to = (slice){" ", 1};
        step->drops_at_start = scheme != PREPEND_NEVER;
        return ok;
    }
    if (settings_is(settings, "Strip")) {
        step->kind = DECODE_STRIP;
        return settings_character(settings, "content", &step->from, error) &&
               settings_count(settings, "start", &step->left, error) &&
               settings_count(settings, "stop", &step->right, error);
    }
    if (settings_is(settings, "WordPiece")) {
        *step = (decoder_step){DECODE_WORDS, {"##", 2}, .cleans_up = true};
        return settings_text(settings, "prefix", &step->from, error) &&
               settings_flag(settings, "cleanup", &step->cleans_up, error);
    }
    step->kind = settings_is(settings, "ByteLevel") ? DECODE_BYTES : DECODE_FALLBACK;
    return step->kind == DECODE_BYTES || settings_is(settings, "ByteFallback") ||
           settings_refuse(settings, error);
}

/* Once tokens are joined, only a Strip of the start can be done as they stream. */
static bool read_steps(decoder *rules, const json_object *settings, ingle_error *error) {
    settings_steps steps = {0};
    if (!settings_flatten(settings, "decoders", &steps, error))
        return false;
    bool is_joined = false;
    for (int i = 0; i < steps.count; i++) {
        if (settings_is(steps.items[i], "Fuse")) {
            is_joined = true;
            continue;
        }
        decoder_step step = {DECODE_REPLACE};
        if (!read_step(&step, steps.items[i], error))
            return false;
        if (step.kind == DECODE_WORDS && i > 0)
            return error_set(error, INGLE_ERROR_UNSUPPORTED, "WordPiece must be the first step");
        if (!is_joined && !rules->has_fallback)
            rules->steps[rules->count++] = step;
        else if (is_joined && step.kind == DECODE_STRIP && !step.right && !rules->strip.left)
            rules->strip = step;
        else
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "this %s is not supported after tokens have been joined",
                             json_get_string(steps.items[i], "type"));
        is_joined |= step.kind == DECODE_BYTES;
        rules->has_fallback |= step.kind == DECODE_FALLBACK;
    }
    return true;
}

/* These five rewrite a token in place, and return its new size. */

static size_t replace(slice from, slice to, char *token, size_t size) {
    size_t kept = 0;
    for (size_t at = 0; at < size;) {
        if (token[at] != from.data[0] || !slice_starts_with((slice){token + at, size - at}, from)) {
            token[kept++] = token[at++];
            continue;
        }
        for (size_t i = 0; i < to.size; i++)
            token[kept++] = to.data[i];
        at += from.size;
    }
    return kept;
}

static size_t strip(const decoder_step *step, char *token, size_t size) {
    slice rest = {token, size}, from = step->from;
    for (int32_t i = 0; i < step->left && slice_starts_with(rest, from); i++)
        rest = (slice){rest.data + from.size, rest.size - from.size};
    for (int32_t i = 0; i < step->right && rest.size >= from.size &&
                        !memcmp(rest.data + rest.size - from.size, from.data, from.size);
         i++)
        rest.size -= from.size;
    memmove(token, rest.data, rest.size);
    return rest.size;
}

static size_t part_words(const decoder_step *step, bool at_start, char *token, size_t size) {
    static const char *const tidier[][2] = {{" .", "."},     {" ?", "?"},           {" !", "!"},
                                            {" ,", ","},     {" ' ", "'"},          {" n't", "n't"},
                                            {" 'm", "'m"},   {" do not", " don't"}, {" 's", "'s"},
                                            {" 've", "'ve"}, {" 're", "'re"}};
    if (!at_start && slice_starts_with((slice){token, size}, step->from)) {
        memmove(token, token + step->from.size, size -= step->from.size);
    } else if (!at_start) {
        memmove(token + 1, token, size++);
        token[0] = ' ';
    }
    for (size_t i = 0; step->cleans_up && i < COUNT_OF(tidier); i++)
        size = replace((slice){tidier[i][0], strlen(tidier[i][0])},
                       (slice){tidier[i][1], strlen(tidier[i][1])}, token, size);
    return size;
}

static size_t fall_back(char *token, size_t size) {
    if (size != 6 || memcmp(token, "<0x", 3) != 0 || !isxdigit((uint8_t)token[3]) ||
        !isxdigit((uint8_t)token[4]) || token[5] != '>')
        return size;
    token[0] = (char)strtol(token + 3, NULL, 16);
    return 1;
}

/* A token with any character that stands for no byte stays as it is. */
static size_t to_bytes(char *token, size_t size) {
    char bytes[MAX_TOKEN_BYTES];
    size_t count = 0;
    for (size_t at = 0; at < size;) {
        int byte = unicode_to_byte(unicode_next(token, &at));
        if (byte < 0)
            return size;
        bytes[count++] = (char)byte;
    }
    memcpy(token, bytes, count);
    return count;
}

static slice decode_token(const decoder *rules, int32_t id, bool at_start,
                          char token[MAX_TOKEN_BYTES]) {
    slice spelling = vocabulary_spelling(rules->tokens, id);
    const added_token *added = added_find(rules->added, spelling);
    if (added && added->normal_spelling.size)
        spelling = (slice){added->normal_spelling.data, added->normal_spelling.size};
    size_t size = 0;
    if (rules->is_absent && !at_start)
        token[size++] = ' ';
    memcpy(token + size, spelling.data, spelling.size);
    size += spelling.size;
    for (const decoder_step *step = rules->steps; step < rules->steps + rules->count; step++) {
        if (step->kind == DECODE_REPLACE)
            size = replace(step->from, at_start && step->drops_at_start ? (slice){0} : step->to,
                           token, size);
        else if (step->kind == DECODE_STRIP)
            size = strip(step, token, size);
        else if (step->kind == DECODE_WORDS)
            size = part_words(step, at_start, token, size);
        else if (step->kind == DECODE_FALLBACK)
            size = fall_back(token, size);
        else if (!added || !rules->added->are_plain_text)
            size = to_bytes(token, size);
    }
    return (slice){token, size};
}

bool decoder_read(decoder *rules, const json_object *settings, bool byte_level,
                  const token_table *tokens, const added_tokens *added, ingle_error *error) {
    *rules = (decoder){.tokens = tokens, .added = added, .is_absent = !settings && !byte_level};
    if (byte_level && !settings)
        rules->steps[rules->count++] = (decoder_step){DECODE_BYTES};
    if (!read_steps(rules, settings, error))
        return false;
    rules->offsets = mem_array(tokens->count + 1, sizeof *rules->offsets);
    if (!rules->offsets)
        return error_memory(error);
    for (int32_t id = 0; (size_t)id < tokens->count; id++) {
        char room[MAX_TOKEN_BYTES];
        slice bytes =
            vocabulary_has(tokens, id) ? decode_token(rules, id, false, room) : (slice){0};
        buffer_add(&rules->bytes, bytes.data, bytes.size);
        rules->offsets[id + 1] = (uint32_t)rules->bytes.size;
    }
    return !rules->bytes.failed || error_memory(error);
}

void decoder_free(decoder *rules) {
    buffer_free(&rules->bytes);
    free(rules->offsets);
}

slice decoder_bytes(const decoder *rules, int32_t id) {
    return (slice){rules->bytes.data + rules->offsets[id],
                   rules->offsets[id + 1] - rules->offsets[id]};
}

static void put_character(const decoder *rules, tokenizer_stream *stream, slice character,
                          buffer *text) {
    if (stream->strips_left && slice_starts_with(character, rules->strip.from)) {
        stream->strips_left--;
        return;
    }
    stream->strips_left = 0;
    buffer_add(text, character.data, character.size);
}

/* Takes from `partial` what is whole or beyond repair; or everything. */
static void drain(const decoder *rules, tokenizer_stream *stream, bool everything, buffer *text) {
    while (stream->partial_size) {
        uint32_t code;
        int length = utf8_decode(stream->partial, stream->partial_size, &code);
        if (!length && !everything)
            return;
        size_t size = length ? (size_t)abs(length) : stream->partial_size;
        if (length > 0) {
            put_character(rules, stream, (slice){stream->partial, size}, text);
        } else {
            put_character(rules, stream, (slice){UTF8_REPLACEMENT, 3}, text);
            size = rules->has_fallback ? 1 : size;
        }
        stream->partial_size -= (uint8_t)size;
        memmove(stream->partial, stream->partial + size, stream->partial_size);
    }
}

void decoder_stream_add(const decoder *rules, tokenizer_stream *stream, int32_t id, buffer *text) {
    char room[MAX_TOKEN_BYTES];
    slice bytes = stream->at_start ? decode_token(rules, id, true, room) : decoder_bytes(rules, id);
    if (stream->at_start)
        stream->strips_left = rules->strip.left;
    stream->at_start = false;
    for (size_t i = 0; i < bytes.size; i++) {
        stream->partial[stream->partial_size++] = bytes.data[i];
        drain(rules, stream, false, text);
    }
}

void decoder_stream_finish(const decoder *rules, tokenizer_stream *stream, buffer *text) {
    drain(rules, stream, true, text);
}
