#include "cli/saved_chat.h"

#include "cli/input.h"
#include "cli/replacement.h"
#include "server/fields.h"

#include <string.h>

#define FORMAT "ingle-chat"
enum { VERSION = 1 };

static bool write_file(const char *text, const char *path, ingle_error *error) {
    if (strlen(text) >= SAVED_CHAT_MAX_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "the conversation is over the limit of %s",
                         string_bytes(SAVED_CHAT_MAX_BYTES).text);
    replacement draft;
    bool ok = replacement_open(&draft, path, error);
    if (ok)
        fprintf(draft.file, "%s\n", text);
    ok = ok && replacement_commit(&draft, error);
    replacement_close(&draft);
    return ok;
}

bool saved_chat_write(const transcript *past, const char *model, const char *path,
                      ingle_error *error) {
    buffer name = {0};
    input_add_text(&name, model, strlen(model));
    json_object *saved = json_object_new_object();
    bool ok = json_put_string(saved, "format", FORMAT) &&
              json_put_integer(saved, "version", VERSION) &&
              json_put_string(saved, "model", buffer_string(&name)) &&
              json_put(saved, "messages", transcript_list(past, 0));
    int layout = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *text = ok ? json_object_to_json_string_ext(saved, layout) : NULL;
    ok = text ? write_file(text, path, error) : error_memory(error);
    json_object_put(saved);
    buffer_free(&name);
    return ok;
}

static bool read_messages(const json_object *list, transcript *past, ingle_error *error) {
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *message = json_object_array_get_idx(list, i);
        const char *text = json_get_string(message, "content");
        const char *role = transcript_count(past) % 2 ? "assistant" : "user";
        if (i == 0 && text && field_equals(message, "role", "system")) {
            if (!transcript_set_system(past, text, error))
                return false;
        } else if (!field_equals(message, "role", role) ||
                   !(text || json_length(json_get(message, "content")))) {
            return error_set(error, INGLE_ERROR_FORMAT,
                             "message %zu must have the role \"%s\", and content", i + 1, role);
        } else if (!transcript_add(past, json_object_get(message), error)) {
            return false;
        }
    }
    return transcript_count(past) % 2 == 0 ||
           error_set(error, INGLE_ERROR_FORMAT, "its last message has no answer");
}

static bool check_format(const json_object *saved, ingle_error *error) {
    json_object *version = json_get(saved, "version");
    if (field_equals(saved, "format", FORMAT) && json_object_get_int64(version) > VERSION)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "it has version %.20s, and this ingle reads version %d; upgrade ingle",
                         json_object_get_string(version), VERSION);
    return (field_equals(saved, "format", FORMAT) && json_object_get_int64(version) == VERSION &&
            json_object_is_type(json_get(saved, "messages"), json_type_array)) ||
           error_set(error, INGLE_ERROR_FORMAT, "it is not a conversation that /save wrote");
}

bool saved_chat_parse(const char *text, size_t size, transcript *past, buffer *model,
                      ingle_error *error) {
    json_object *saved = NULL;
    bool ok = (json_parse(text, size, JSON_STRICT, &saved, error) ||
               error_prefix(error, "it is not a conversation that /save wrote")) &&
              check_format(saved, error) && read_messages(json_get(saved, "messages"), past, error);
    if (ok && json_get_string(saved, "model"))
        buffer_add_string(model, json_get_string(saved, "model"));
    json_object_put(saved);
    return ok;
}

bool saved_chat_read(const char *path, transcript *past, buffer *model, ingle_error *error) {
    buffer text = {0};
    bool ok = input_read_file(path, SAVED_CHAT_MAX_BYTES, &text, error) &&
              (saved_chat_parse(buffer_string(&text), text.size, past, model, error) ||
               error_prefix(error, "cannot load %s", path));
    buffer_free(&text);
    return ok;
}
