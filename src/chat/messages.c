/* Messages in OpenAI's format: checked, and then put in the form that a template takes. */
#include "base/hash.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/format.h"

#include <string.h>

/* An error about a field starts with the field's path below the message, such as ".role". */
#define REFUSE(error, ...) error_set(error, INGLE_ERROR_ARGUMENT, __VA_ARGS__)

enum { SHORT_ID_LENGTH = 9 };

static bool is_string(const json_object *json) {
    return json_object_is_type(json, json_type_string);
}

static bool is_text(json_object *json, const char *text) {
    return is_string(json) && (size_t)json_object_get_string_len(json) == strlen(text) &&
           strcmp(json_object_get_string(json), text) == 0;
}

static bool has_role(const json_object *message, const char *role) {
    return is_text(json_get(message, "role"), role);
}

static void add_json_string(buffer *text, json_object *string) {
    buffer_add(text, json_object_get_string(string), (size_t)json_object_get_string_len(string));
}

static void add_json(buffer *text, json_object *json) {
    int flags = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *encoded = json_object_to_json_string_ext(json, flags);
    text->failed |= !encoded;
    buffer_add_string(text, encoded ? encoded : "");
}

static bool set_string(json_object *object, const char *key, const char *text, ingle_error *error) {
    return chat_json_set(object, key, json_object_new_string(text), error);
}

/* Frees the buffer. */
static bool set_buffer(json_object *object, const char *key, buffer *text, ingle_error *error) {
    json_object *string = NULL;
    if (!text->failed && text->size <= INT32_MAX)
        string = json_object_new_string_len(buffer_string(text), (int)text->size);
    buffer_free(text);
    return chat_json_set(object, key, string, error);
}

static bool append(json_object *array, json_object *item, ingle_error *error) {
    if (item && json_object_array_add(array, item) == 0)
        return true;
    json_object_put(item);
    return error_memory(error);
}

/* Puts "path[index]" before an error about a field. */
static bool locate(ingle_error *error, const char *path, size_t index) {
    if (error && error->status == INGLE_ERROR_ARGUMENT)
        return REFUSE(error, "%s[%zu]%s", path, index, error->message);
    return false;
}

/* ---- One message ----------------------------------------------------------------------------- */

static void drop_nulls(json_object *object) {
    for (struct lh_entry *entry = json_object_get_object(object)->head, *next; entry;
         entry = next) {
        next = entry->next;
        if (!lh_entry_v(entry))
            json_object_object_del(object, lh_entry_k(entry));
    }
}

/* Gives every kind of text part the one form that templates know. */
static bool prepare_part(json_object *part, ingle_error *error) {
    static const char *const text_types[] = {"text", "input_text", "output_text", "refusal"};
    const char *type = json_get_string(part, "type");
    if (!type)
        return REFUSE(error, " must be an object with a \"type\"");
    for (size_t i = 0; i < COUNT_OF(text_types); i++) {
        if (strcmp(type, text_types[i]) != 0)
            continue;
        const char *field = strcmp(type, "refusal") == 0 ? type : "text";
        if (!is_string(json_get(part, field)))
            return REFUSE(error, ".%s must be a string", field);
        return chat_json_set(part, "text", json_object_get(json_get(part, field)), error) &&
               set_string(part, "type", "text", error);
    }
    return REFUSE(error, " has the type \"%.64s\", but only text is supported", type);
}

static bool prepare_content(json_object *message, ingle_error *error) {
    json_object *content = json_get(message, "content");
    if (content && !is_string(content) && !json_object_is_type(content, json_type_array))
        return REFUSE(error, ".content must be a string, an array of parts or null");
    for (size_t i = 0; i < json_length(content); i++)
        if (!prepare_part(json_object_array_get_idx(content, i), error))
            return locate(error, ".content", i);
    return true;
}

/* The content as one text, with a line break between parts. */
static void add_content(buffer *text, json_object *message) {
    json_object *content = json_get(message, "content");
    if (is_string(content))
        add_json_string(text, content);
    for (size_t i = 0; i < json_length(content); i++) {
        buffer_add_string(text, i ? "\n" : "");
        add_json_string(text, json_get(json_object_array_get_idx(content, i), "text"));
    }
}

static bool flatten_content(json_object *message, const char *ending, ingle_error *error) {
    buffer text = {0};
    add_content(&text, message);
    buffer_add_string(&text, ending);
    return set_buffer(message, "content", &text, error);
}

/* Templates read the reasoning under several names; transformers fills these two. */
static bool prepare_reasoning(json_object *message, ingle_error *error) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_object *reasoning = json_get(message, names[i]);
        if (reasoning && !is_string(reasoning))
            return REFUSE(error, ".%s must be a string", names[i]);
        if (reasoning)
            return chat_json_set(message, names[0], json_object_get(reasoning), error) &&
                   (json_get(message, names[1]) ||
                    chat_json_set(message, names[1], json_object_get(reasoning), error));
    }
    return true;
}

/* A call and its result get the same short id, since it depends on the long one alone. */
static bool prepare_id(json_object *object, const char *key, const chat_habits *habits,
                       ingle_error *error) {
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const char *id = json_get_string(object, key);
    if (!id && json_get(object, key))
        return REFUSE(error, ".%s must be a string", key);
    if (!habits->needs_short_ids || (id && strlen(id) == SHORT_ID_LENGTH))
        return true;
    uint64_t hash = 0;
    for (; id && *id; id++)
        hash = hash_add(hash, (uint8_t)*id);
    char short_id[SHORT_ID_LENGTH + 1] = {0};
    for (int i = 0; i < SHORT_ID_LENGTH; i++, hash /= sizeof digits - 1)
        short_id[i] = digits[hash % (sizeof digits - 1)];
    return set_string(object, key, short_id, error);
}

static bool prepare_arguments(json_object *function, chat_arguments form, ingle_error *error) {
    json_object *arguments = json_get(function, "arguments");
    if (!arguments || is_text(arguments, ""))
        return form == CHAT_ARGUMENTS_STRING
                   ? set_string(function, "arguments", "{}", error)
                   : chat_json_set(function, "arguments", json_object_new_object(), error);
    bool is_object = json_object_is_type(arguments, json_type_object);
    if (!is_object && !is_string(arguments))
        return REFUSE(error, ".function.arguments must be a string or an object");
    if (is_object && form == CHAT_ARGUMENTS_STRING) {
        buffer text = {0};
        add_json(&text, arguments);
        return set_buffer(function, "arguments", &text, error);
    }
    if (is_object || form != CHAT_ARGUMENTS_OBJECT)
        return true;
    json_object *parsed;
    ingle_error cause = {.message = "it holds another kind of value"};
    if (json_parse(json_object_get_string(arguments), (size_t)json_object_get_string_len(arguments),
                   JSON_STRICT, &parsed, &cause) &&
        json_object_is_type(parsed, json_type_object))
        return chat_json_set(function, "arguments", parsed, error);
    json_object_put(parsed);
    return REFUSE(error, ".function.arguments must hold a JSON object for this model: %s",
                  cause.message);
}

static bool prepare_call(json_object *call, const chat_habits *habits, ingle_error *error) {
    json_object *function = json_get(call, "function");
    if (!json_get_string(function, "name"))
        return REFUSE(error, ".function.name must be a string");
    return (json_get(call, "type") || set_string(call, "type", "function", error)) &&
           prepare_id(call, "id", habits, error) &&
           prepare_arguments(function, habits->arguments, error);
}

static bool prepare_calls(json_object *message, const chat_habits *habits, ingle_error *error) {
    json_object *calls = json_get(message, "tool_calls");
    if (calls && !json_object_is_type(calls, json_type_array))
        return REFUSE(error, ".tool_calls must be an array");
    if (!json_length(calls)) { /* many templates ask only whether the key is there */
        json_object_object_del(message, "tool_calls");
        return true;
    }
    for (size_t i = 0; i < json_length(calls); i++)
        if (!prepare_call(json_object_array_get_idx(calls, i), habits, error))
            return locate(error, ".tool_calls", i);
    return true;
}

static bool prepare_message(json_object *message, const chat_habits *habits, ingle_error *error) {
    if (!json_object_is_type(message, json_type_object))
        return REFUSE(error, " must be an object");
    if (!json_get_string(message, "role") || has_role(message, ""))
        return REFUSE(error, ".role must be a string such as \"user\"");
    if (json_get(message, "name") && !json_get_string(message, "name"))
        return REFUSE(error, ".name must be a string");
    drop_nulls(message);
    if (has_role(message, "developer") && !habits->knows_developer &&
        !set_string(message, "role", "system", error))
        return false;
    return prepare_content(message, error) && prepare_reasoning(message, error) &&
           prepare_calls(message, habits, error) &&
           (!has_role(message, "tool") || prepare_id(message, "tool_call_id", habits, error));
}

/* ---- Turns that the template has no place for ------------------------------------------------ */

static bool write_calls_as_text(json_object *message, ingle_error *error) {
    json_object *calls = json_get(message, "tool_calls");
    buffer text = {0};
    add_content(&text, message);
    for (size_t i = 0; i < json_length(calls); i++) {
        json_object *function = json_get(json_object_array_get_idx(calls, i), "function");
        json_object *arguments = json_get(function, "arguments");
        buffer_add_string(&text, text.size ? "\n{\"name\": " : "{\"name\": ");
        add_json(&text, json_get(function, "name"));
        buffer_add_string(&text, ", \"arguments\": ");
        (is_string(arguments) ? add_json_string : add_json)(&text, arguments);
        buffer_add_string(&text, "}");
    }
    json_object_object_del(message, "tool_calls");
    bool ok = set_buffer(message, "content", &text, error);
    template_mark(json_get(message, "content"), TEXT_USER); /* as the calls themselves would be */
    return ok;
}

typedef struct arranger {
    const chat_habits *habits;
    json_object *turns;  /* the result */
    json_object *last;   /* of turns, or NULL */
    buffer merged;       /* the content of the last turn, if others have been merged into it */
    bool last_converted; /* the last turn has text that was not the user's */
    bool calls_as_text;  /* in the latest assistant turn */
} arranger;

static bool finish_turn(arranger *state, ingle_error *error) {
    if (!state->merged.size && !state->merged.failed)
        return true;
    return set_buffer(state->last, "content", &state->merged, error);
}

static void merge(arranger *state, json_object *message) {
    if (!state->merged.size)
        add_content(&state->merged, state->last);
    buffer_add_string(&state->merged, "\n\n");
    add_content(&state->merged, message);
}

static bool fill_content(arranger *state, json_object *message, ingle_error *error) {
    bool has_calls = json_get(message, "tool_calls"), has_content = json_get(message, "content");
    bool as_text =
        has_calls && (has_content ? state->habits->refuses_calls : !state->habits->shows_calls);
    if (has_role(message, "assistant"))
        state->calls_as_text = as_text;
    if (as_text)
        return write_calls_as_text(message, error);
    if (has_content || (has_calls && state->habits->blank == CHAT_BLANK_ABSENT))
        return true;
    if (has_calls && state->habits->blank == CHAT_BLANK_NULL)
        return json_object_object_add(message, "content", NULL) == 0 || error_memory(error);
    return set_string(message, "content", "", error);
}

static bool is_system(const json_object *message) {
    return has_role(message, "system") || has_role(message, "developer");
}

/* Parts stay apart only where the template was seen to read them. */
static bool fit_parts(const arranger *state, json_object *message, ingle_error *error) {
    json_object *content = json_get(message, "content");
    unsigned role = is_system(message) && !state->last ? CHAT_SYSTEM
                    : has_role(message, "user")        ? CHAT_USER
                    : has_role(message, "assistant")   ? CHAT_ASSISTANT
                    : has_role(message, "tool")        ? CHAT_TOOL
                                                       : 0;
    bool is_read = state->habits->reads_parts & role && json_length(content) &&
                   !json_get(message, "tool_calls");
    return !content || is_string(content) || is_read || flatten_content(message, "", error);
}

static bool arrange(arranger *state, json_object *message, ingle_error *error) {
    const chat_habits *habits = state->habits;
    if (!fill_content(state, message, error))
        return false;
    bool converted = has_role(message, "tool") && state->calls_as_text && !habits->shows_results;
    if (is_system(message))
        converted = !(state->last ? habits->shows_late_system : habits->shows_system);
    if (converted && is_system(state->last)) { /* several at the start make one */
        merge(state, message);
        return true;
    }
    if (converted && !set_string(message, "role", "user", error))
        return false;
    if (!habits->repeats_user && (converted || state->last_converted) &&
        has_role(message, "user") &&
        (has_role(state->last, "user") || has_role(state->last, "tool"))) {
        merge(state, message);
        state->last_converted = has_role(state->last, "user");
        return true;
    }
    if (!finish_turn(state, error) || !fit_parts(state, message, error))
        return false;
    state->last = message;
    state->last_converted = converted;
    return append(state->turns, json_object_get(message), error);
}

/* ---- The whole list -------------------------------------------------------------------------- */

void chat_message_mark(json_object *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    static const char *const answers[] = {"content", "reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (has_role(message, roles[i])) /* some templates build a control token from the role */
            template_mark(json_get(message, "role"), TEXT_TRUSTED);
    for (size_t i = 0; i < COUNT_OF(answers) && has_role(message, "assistant"); i++)
        template_mark(json_get(message, answers[i]), TEXT_ASSISTANT);
}

static bool leave_open(json_object *message, ingle_error *error) {
    if (!has_role(message, "assistant") || json_get(message, "tool_calls"))
        return REFUSE(error, "to be continued, the last message must be the assistant's, with no "
                             "tool calls");
    return flatten_content(message, CHAT_CUT_MARK " ", error);
}

static bool copy_field(json_object *message, const char *key, const char *text,
                       ingle_error *error) {
    if (text && utf8_valid_size(text, strlen(text)) < strlen(text))
        return REFUSE(error, ".%s is not valid UTF-8 at byte %zu", key,
                      utf8_valid_size(text, strlen(text)));
    return !text || set_string(message, key, text, error);
}

static bool read_messages(const ingle_conversation *conversation, json_object **messages,
                          ingle_error *error) {
    const char *text = conversation->messages_json;
    if (text)
        return json_parse(text, strlen(text), JSON_STRICT, messages, error) ||
               error_prefix(error, "messages");
    *messages = json_object_new_array();
    if (!*messages)
        return error_memory(error);
    for (size_t i = 0; conversation->messages && i < conversation->message_count; i++) {
        json_object *message = json_object_new_object();
        if (!append(*messages, message, error) ||
            !copy_field(message, "role", conversation->messages[i].role, error) ||
            !copy_field(message, "content", conversation->messages[i].content, error))
            return locate(error, "messages", i);
    }
    return true;
}

bool chat_messages_prepare(const ingle_conversation *conversation, const chat_habits *habits,
                           json_object *variables, ingle_error *error) {
    json_object *messages = NULL;
    arranger state = {.habits = habits, .turns = json_object_new_array()};
    bool ok = chat_json_set(variables, "messages", state.turns, error) &&
              read_messages(conversation, &messages, error) &&
              (json_length(messages) || REFUSE(error, "messages must be an array of at least one"));
    for (size_t i = 0; ok && i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        ok = (prepare_message(message, habits, error) || locate(error, "messages", i)) &&
             arrange(&state, message, error);
    }
    ok = ok && finish_turn(&state, error) &&
         (!conversation->continue_final_message || leave_open(state.last, error));
    for (size_t i = 0; ok && i < json_length(state.turns); i++)
        chat_message_mark(json_object_array_get_idx(state.turns, i));
    buffer_free(&state.merged);
    json_object_put(messages);
    return ok;
}
