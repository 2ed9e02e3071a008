/* Answers each line of standard input, a JSON object, with a line of JSON:
 *
 *   {"load": path} or {"parse": text}                      the number of ids
 *   {"encode": text, "add_special": flag, "origin": 0-2}   the ids
 *   {"decode": ids, "skip_special": flag}                  the text of each id, and then the rest
 *   {"time": path, "text": path}                           seconds to load and to encode
 *   {"settings": model, "tokenizer": path}                 what a model says about its requests
 *
 * A failure gives {"error": message}. */
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/system.h"
#include "tokenizer/tokenizer.h"

#include <stdio.h>
#include <string.h>

static bool flag(const json_object *request, const char *key) {
    return json_object_get_boolean(json_get(request, key));
}

static size_t size_of(const json_object *request, const char *key) {
    return (size_t)json_object_get_string_len(json_get(request, key));
}

static json_object *encode(const tokenizer *vocabulary, const json_object *request,
                           ingle_error *error) {
    size_t size = size_of(request, "encode");
    /* An exact copy, so that a sanitizer sees any read past the end. */
    char *text = mem_copy(json_get_string(request, "encode"), size, 1);
    uint8_t *origins = mem_array(size, 1);
    token_list tokens = {0};
    json_object *ids = NULL;
    if (text && origins) {
        memset(origins, json_object_get_int(json_get(request, "origin")), size);
        if (tokenizer_encode(vocabulary, text, size, origins, flag(request, "add_special"), &tokens,
                             error))
            ids = json_object_new_array();
    }
    for (size_t i = 0; ids && i < tokens.count; i++)
        json_object_array_add(ids, json_object_new_int(tokens.ids[i]));
    free(tokens.ids);
    free(origins);
    free(text);
    return ids;
}

static json_object *decode(const tokenizer *vocabulary, const json_object *request) {
    json_object *ids = json_get(request, "decode"), *pieces = json_object_new_array();
    tokenizer_stream stream =
        tokenizer_stream_start(vocabulary, flag(request, "skip_special"), true);
    for (size_t i = 0; i <= json_length(ids); i++) {
        buffer text = {0};
        if (i < json_length(ids))
            tokenizer_stream_add(&stream, json_object_get_int(json_object_array_get_idx(ids, i)),
                                 &text);
        else
            tokenizer_stream_finish(&stream, &text);
        json_object_array_add(pieces,
                              json_object_new_string_len(buffer_string(&text), (int)text.size));
        buffer_free(&text);
    }
    return pieces;
}

static json_object *measure(const json_object *request, ingle_error *error) {
    buffer text = {0};
    token_list tokens = {0};
    bool ok = file_read_text(json_get_string(request, "text"), SIZE_MAX, &text, error);
    double start = system_seconds();
    tokenizer *vocabulary = ok ? tokenizer_load(json_get_string(request, "time"), error) : NULL;
    double loaded = system_seconds();
    json_object *seconds = NULL;
    if (vocabulary &&
        tokenizer_encode(vocabulary, text.data, text.size, NULL, false, &tokens, error)) {
        seconds = json_object_new_array();
        json_object_array_add(seconds, json_object_new_double(loaded - start));
        json_object_array_add(seconds, json_object_new_double(system_seconds() - loaded));
    }
    tokenizer_free(vocabulary);
    free(tokens.ids);
    buffer_free(&text);
    return seconds;
}

static json_object *describe(const json_object *request, ingle_error *error) {
    ingle_model_options options = {.text_only = true,
                                   .tokenizer = json_get_string(request, "tokenizer")};
    ingle_model *model = ingle_model_load(json_get_string(request, "settings"), &options, error);
    if (!model)
        return NULL;
    const ingle_model_info *info = ingle_model_describe(model);
    ingle_request_options usual;
    ingle_request_defaults(model, &usual);
    const ingle_sampling *set = &usual.sampling;
    buffer text = {0};
    buffer_add_format(&text, "[%g, %d, %g, %g, %g, %g]", set->temperature, set->top_k, set->top_p,
                      set->min_p, set->repetition_penalty, set->presence_penalty);
    json_object *reply = json_object_new_object();
    json_object *stops = json_object_new_array(), *ends = json_object_new_array();
    for (size_t i = 0; i < usual.stop_count; i++)
        json_append(stops, json_object_new_string(usual.stop[i]));
    for (int32_t id = 0; id < info->vocab_size; id++)
        if (ingle_token_ends(model, id))
            json_append(ends, json_object_new_int(id));
    json_put(reply, "sampling", json_tokener_parse(buffer_string(&text)));
    json_put(reply, "stop", stops);
    json_put(reply, "ends", ends);
    json_put_integer(reply, "max_tokens", usual.max_tokens);
    json_put_string(reply, "tool_parser", info->tool_parser);
    json_put(reply, "has_template", json_object_new_boolean(info->has_chat_template));
    json_put(reply, "is_embedder", json_object_new_boolean(info->is_embedder));
    buffer_free(&text);
    ingle_model_free(model);
    return reply;
}

static json_object *answer(tokenizer **vocabulary, const json_object *request, ingle_error *error) {
    const char *path = json_get_string(request, "load"), *json = json_get_string(request, "parse");
    if (path || json) {
        tokenizer_free(*vocabulary);
        *vocabulary = path ? tokenizer_load(path, error)
                           : tokenizer_parse(json, size_of(request, "parse"), error);
        return *vocabulary ? json_object_new_int(tokenizer_size(*vocabulary)) : NULL;
    }
    if (json_get(request, "settings"))
        return describe(request, error);
    if (json_get(request, "time"))
        return measure(request, error);
    if (!*vocabulary)
        return NULL;
    return json_get(request, "encode") ? encode(*vocabulary, request, error)
                                       : decode(*vocabulary, request);
}

int main(void) {
    tokenizer *vocabulary = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        ingle_error error = {.message = "no tokenizer is loaded"};
        json_object *request, *reply = NULL;
        if (json_parse(line, (size_t)size, JSON_STRICT, &request, &error))
            reply = answer(&vocabulary, request, &error);
        if (!reply) {
            reply = json_object_new_object();
            json_object_object_add(reply, "error", json_object_new_string(error.message));
        }
        puts(json_object_to_json_string_ext(reply, JSON_C_TO_STRING_PLAIN));
        json_object_put(reply);
        json_object_put(request);
    }
    free(line);
    tokenizer_free(vocabulary);
    return 0;
}
