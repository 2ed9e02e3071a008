/* The first two bytes choose the parsers and the settings, and the rest is what a model wrote. Its
 * events must be well formed, and the same whether it comes whole or a character at a time. */
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/split.h"

#include <assert.h>
#include <string.h>

static const char tools_text[] =
    "[{\"name\": \"g\", \"strict\": true, \"parameters\": {\"required\": [\"s\"]}}, "
    "{\"name\": \"f\", \"parameters\": {\"properties\": {\"s\": {\"type\": \"string\"}, \"i\": "
    "{\"type\": \"integer\"}, \"o\": {\"type\": [\"string\", \"null\"]}, \"a\": {\"type\": "
    "\"array\"}, \"r\": {\"anyOf\": [{\"$ref\": \"#/properties/r\"}, {\"$ref\": \"#\"}]}}}}]";

typedef struct record {
    buffer all; /* each part after a byte for its kind */
    ingle_event_kind kind;
    bool in_call;
    int32_t calls;
    buffer arguments;
} record;

static void check_arguments(const buffer *text, bool is_whole) {
    json_object *value;
    bool parses = json_parse(text->data, text->size, JSON_STRICT, &value, NULL);
    assert(text->size);
    if (!strstr(text->data, "\\u0000")) /* which JSON allows in a key, but json-c does not */
        assert(parses == is_whole && (!parses || json_object_is_type(value, json_type_object)));
    json_object_put(value);
}

static void hear(void *user, const ingle_event *event) {
    record *heard = user;
    bool is_end = event->kind == INGLE_EVENT_CALL_END;
    assert(is_end || (event->text_size &&
                      utf8_valid_size(event->text, event->text_size) == event->text_size));
    assert(heard->in_call == (is_end || event->kind == INGLE_EVENT_CALL_ARGUMENTS));
    if (event->kind != heard->kind)
        buffer_add_byte(&heard->all, (char)(0xF8 + event->kind % 8));
    heard->kind = event->kind;
    buffer_add(&heard->all, event->text, event->text_size);
    if (event->kind == INGLE_EVENT_CALL) {
        assert(event->call_index == heard->calls);
        heard->calls++;
        heard->in_call = true;
    } else if (event->kind == INGLE_EVENT_CALL_ARGUMENTS) {
        buffer_add(&heard->arguments, event->text, event->text_size);
    } else if (is_end) {
        check_arguments(&heard->arguments, event->call_is_whole);
        buffer_free(&heard->arguments);
        heard->in_call = false;
    }
}

static buffer read_reply(split_options options, const char *text, size_t size, bool in_pieces,
                         bool has_ended) {
    record heard = {0};
    reply_splitter parts;
    options.user = &heard;
    split_start(&parts, &options);
    for (size_t at = 0, piece; at < size; at += piece) {
        uint32_t code;
        piece = in_pieces ? (size_t)utf8_decode(text + at, size - at, &code) : size;
        split_add(&parts, text + at, piece, false);
    }
    split_finish(&parts, has_ended);
    assert(!heard.in_call && !parts.pending.size);
    split_free(&parts);
    return heard.all;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const parsers[][2] = {
        {"think", "hermes"},    {"think", "qwen3_coder"}, {"think", "glm45"},
        {"none", "pythonic"},   {"mistral", "mistral"},   {"think", "granite"},
        {"think", "kimi_k2"},   {"gemma4", "gemma4"},     {"think", "deepseek_v3"},
        {"harmony", "harmony"}, {"harmony", "none"},      {"think", "llama3_json"},
    };
    static json_object *tools;
    if (size < 2 ||
        (!tools && !json_parse(tools_text, strlen(tools_text), JSON_STRICT, &tools, NULL)))
        return 0;
    const char *const *names = parsers[data[0] % COUNT_OF(parsers)], *text = (const char *)data + 2;
    split_options options = {.tools = tools,
                             .in_reasoning = data[1] & 1,
                             .continues = data[1] & 2,
                             .emit = hear,
                             .is_json = data[1] & 8,
                             .is_forced = data[1] & 16};
    syntax_choose(names[0], names[1], "", &options.syntax, NULL);
    size = utf8_valid_size(text, size - 2);
    buffer whole = read_reply(options, text, size, false, data[1] & 4);
    buffer pieces = read_reply(options, text, size, true, data[1] & 4);
    assert(whole.size == pieces.size &&
           memcmp(buffer_string(&whole), buffer_string(&pieces), whole.size) == 0);
    buffer_free(&whole);
    buffer_free(&pieces);
    return 0;
}
