/* Messages in OpenAI's format: checked, and then put in the form that a template takes. */
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/media.h"

#include <string.h>

/* ---- One message ----------------------------------------------------------------------------- */

static void drop_nulls(json_object *object) {
    for (struct lh_entry *entry = json_object_get_object(object)->head, *next; entry;
         entry = next) {
        next = entry->next;
        if (!lh_entry_v(entry))
            json_object_object_del(object, lh_entry_k(entry));
    }
}

/* Gives every kind of text part the one form that templates know. A part that is not text becomes
 * a note, unless it is what the user asks about now. */
static bool prepare_part(json_object *part, const char *note, ingle_error *error) {
    static const char *const text_types[] = {"text", "input_text", "output_text", "refusal"};
    const char *type = json_get_string(part, "type");
    if (!type)
        return MESSAGE_REFUSE(error, " must be an object with a \"type\"");
    for (size_t i = 0; i < COUNT_OF(text_types); i++) {
        if (strcmp(type, text_types[i]) != 0)
            continue;
        const char *field = strcmp(type, "refusal") == 0 ? type : "text";
        if (!message_is_string(json_get(part, field)))
            return MESSAGE_REFUSE(error, ".%s must be a string", field);
        return message_set(part, "text", json_object_get(json_get(part, field)), error) &&
               message_set_string(part, "type", "text", error);
    }
    if (!note)
        return MESSAGE_REFUSE(
            error, " has the type \"%.64s\", but only text, images and audio are supported", type);
    while (json_object_object_length(part)) /* templates also know a part by its keys */
        json_object_object_del(part, lh_entry_k(json_object_get_object(part)->head));
    return message_set_string(part, "type", "text", error) &&
           message_set_string(part, "text", note, error);
}

static bool add_part(json_object *parts, const char *type, json_object *text, ingle_error *error) {
    json_object *part = json_object_new_object();
    return message_append(parts, part, error) && message_set_string(part, "type", type, error) &&
           message_set(part, type, json_object_get(text), error);
}

/* Mistral's clients send reasoning as a part, which holds a string or parts of its own. */
static bool read_thought(const json_object *part, buffer *thoughts) {
    json_object *thought = json_get(part, "thinking");
    if (thought)
        message_add_text(thoughts, thought);
    return thought || message_is_text(json_get(part, "type"), "redacted_thinking");
}

static bool prepare_parts(json_object *message, const char *note, ingle_error *error) {
    json_object *content = json_get(message, "content"), *parts = json_object_new_array();
    buffer thoughts = {0};
    bool ok = true, is_answer = message_has_role(message, "assistant");
    for (size_t i = 0; ok && i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        if (message_is_string(part))
            ok = add_part(parts, "text", part, error);
        else if (!is_answer || !read_thought(part, &thoughts))
            ok = (prepare_part(part, note, error) || message_locate(error, ".content", i)) &&
                 message_append(parts, json_object_get(part), error);
    }
    if (ok && (thoughts.size || thoughts.failed))
        ok = message_set_buffer(message, "reasoning_content", &thoughts, error);
    buffer_free(&thoughts);
    return message_set(message, "content", parts, ok ? error : NULL) && ok;
}

static bool prepare_content(json_object *message, bool is_last, ingle_error *error) {
    json_object *content = json_get(message, "content"), *refusal = json_get(message, "refusal");
    bool is_result = message_has_role(message, "tool");
    if (message_is_string(refusal) && (!content || message_is_text(content, "")))
        return message_set(message, "content", json_object_get(refusal), error);
    if (!content || message_is_string(content))
        return true;
    bool has_parts = json_object_is_type(content, json_type_array);
    for (size_t i = 0; is_result && i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        has_parts &= message_is_string(part) || json_get_string(part, "type");
    }
    if (has_parts)
        return prepare_parts(
            message,
            is_result ? "[Part of this result is left out: you can read only text.]"
            : is_last ? NULL
                      : "[Part of this message is left out: you can read only text.]",
            error);
    if (!is_result)
        return MESSAGE_REFUSE(error, ".content must be a string, an array of parts or null");
    buffer text = {0}; /* what the tool returned, not yet encoded */
    message_add_value(&text, content);
    return message_set_buffer(message, "content", &text, error);
}

/* Templates read the reasoning under several names; transformers fills these two. */
static bool prepare_reasoning(json_object *message, ingle_error *error) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_object *reasoning = json_get(message, names[i]);
        if (reasoning && !message_is_string(reasoning))
            return MESSAGE_REFUSE(error, ".%s must be a string", names[i]);
        if (reasoning)
            return message_set(message, names[0], json_object_get(reasoning), error) &&
                   (json_get(message, names[1]) ||
                    message_set(message, names[1], json_object_get(reasoning), error));
    }
    return true;
}

static bool prepare_role(json_object *message, const template_caps *caps, ingle_error *error) {
    static const char *const results[] = {"function", "ipython", "tool_results"};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        if (message_has_role(message, results[i]))
            return message_set_string(message, "role", "tool", error);
    return !message_has_role(message, "developer") || caps->knows_developer ||
           message_set_string(message, "role", "system", error);
}

static bool prepare_message(json_object *message, const template_caps *caps, bool is_last,
                            ingle_error *error) {
    if (!json_object_is_type(message, json_type_object))
        return MESSAGE_REFUSE(error, " must be an object");
    if (!json_get_string(message, "role") || message_has_role(message, ""))
        return MESSAGE_REFUSE(error, ".role must be a string such as \"user\"");
    drop_nulls(message);
    return message_check_string(message, "name", error) && prepare_role(message, caps, error) &&
           prepare_content(message, is_last && message_has_role(message, "user"), error) &&
           prepare_reasoning(message, error) && chat_calls_prepare(message, caps, error) &&
           (!message_has_role(message, "tool") ||
            message_check_string(message, "tool_call_id", error));
}

/* ---- The whole list -------------------------------------------------------------------------- */

static void mark(json_object *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    static const char *const answers[] = {"content", "reasoning_content", "thinking", "reasoning"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (message_has_role(message,
                             roles[i])) /* some templates build a control token from the role */
            template_mark(json_get(message, "role"), TEXT_TRUSTED);
    for (size_t i = 0; i < COUNT_OF(answers) && message_has_role(message, "assistant"); i++)
        template_mark(json_get(message, answers[i]), TEXT_ASSISTANT);
}

bool chat_turn_finish(json_object *turn, const template_caps *caps, ingle_error *error) {
    json_object *content = json_get(turn, "content");
    if (caps->needs_parts && message_is_string(content)) {
        json_object *parts = json_object_new_array();
        bool ok = add_part(parts, "text", content, error);
        if (!message_set(turn, "content", parts, error) || !ok)
            return false;
    }
    mark(turn);
    return true;
}

static bool leave_open(json_object *message, ingle_error *error) {
    if (!message_is_answer(message))
        return MESSAGE_REFUSE(error,
                              "to be continued, the last message must be the assistant's, with no "
                              "tool calls");
    return message_flatten(message, CHAT_CUT_MARK " ", error);
}

static bool copy_field(json_object *message, const char *key, const char *text,
                       ingle_error *error) {
    if (text && utf8_valid_size(text, strlen(text)) < strlen(text))
        return MESSAGE_REFUSE(error, ".%s is not valid UTF-8 at byte %zu", key,
                              utf8_valid_size(text, strlen(text)));
    return !text || message_set_string(message, key, text, error);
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
        if (!message_append(*messages, message, error) ||
            !copy_field(message, "role", conversation->messages[i].role, error) ||
            !copy_field(message, "content", conversation->messages[i].content, error))
            return message_locate(error, "messages", i);
    }
    return true;
}

static bool share(const json_object *from, size_t at, json_object *to, ingle_error *error) {
    return message_append(to, json_object_get(json_object_array_get_idx(from, at)), error);
}

/* The conversation's own system message takes the place of the preamble's. */
static bool add_preamble(const buffer *preamble, const template_caps *caps, json_object **messages,
                         ingle_error *error) {
    if (!preamble->size)
        return true;
    json_object *first = NULL, *all = json_object_new_array();
    bool has_system = message_is_system(json_object_array_get_idx(*messages, 0));
    bool ok = json_parse(preamble->data, preamble->size, JSON_STRICT, &first, error) &&
              (!has_system || share(*messages, 0, all, error));
    for (size_t i = 0; ok && i < json_length(first); i++) {
        json_object *message = json_object_array_get_idx(first, i);
        ok = (prepare_message(message, caps, false, error) ||
              message_locate(error, "the model's own messages", i)) &&
             ((!i && has_system && message_is_system(message)) || share(first, i, all, error));
    }
    for (size_t i = has_system; ok && i < json_length(*messages); i++)
        ok = share(*messages, i, all, error);
    json_object_put(first);
    json_object_put(*messages);
    *messages = all;
    return ok;
}

static bool move_reasoning_to_parts(json_object *message, ingle_error *error) {
    json_object *reasoning = json_get(message, "reasoning_content");
    if (!message_has_role(message, "assistant") || !json_object_get_string_len(reasoning))
        return true;
    json_object *content = json_get(message, "content"), *parts = json_object_new_array();
    bool ok = add_part(parts, "thinking", reasoning, error) &&
              (!json_object_get_string_len(content) || add_part(parts, "text", content, error));
    for (size_t i = 0; ok && i < json_length(content); i++)
        ok = message_append(parts, json_object_get(json_object_array_get_idx(content, i)), error);
    return message_set(message, "content", parts, error) && ok;
}

/* Whether the last turn will be the user's own, and not part of a result. */
static bool ends_with_user(const json_object *messages) {
    size_t at = json_length(messages);
    const json_object *message = json_object_array_get_idx(messages, at - 1);
    if (!message_has_role(message, "user"))
        return false;
    while (--at && (message_has_role(message, "user") || message_is_system(message)))
        message = json_object_array_get_idx(messages, at - 1);
    return !message_has_role(message, "tool") && !json_get(message, "tool_calls");
}

static bool arrange(json_object *messages, const json_object *tools, template_caps caps,
                    tool_writer *writer, bool opens_turn, json_object *turns, ingle_error *error) {
    caps.needs_user_first |= tools && caps.tools_need_user_first;
    caps.shows_system &= !caps.system_needs_user_last || ends_with_user(messages);
    json_object *mended = json_object_new_array();
    bool ok =
        chat_ids_fit(messages, &caps, error) &&
        chat_history_mend(messages, &caps, writer, opens_turn, mended, error) &&
        chat_turns_arrange(mended, caps.hides_tools ? tools : NULL, &caps, writer, turns, error);
    json_object_put(mended);
    return ok;
}

bool chat_messages_prepare(const ingle_conversation *conversation, const buffer *preamble,
                           const json_object *tools, const template_caps *caps, tool_writer *writer,
                           chat_media *media, json_object *variables, ingle_error *error) {
    json_object *messages = NULL, *turns = json_object_new_array();
    bool opens_turn = json_object_get_boolean(json_get(variables, "add_generation_prompt"));
    bool ok = message_set(variables, "messages", turns, error) &&
              read_messages(conversation, &messages, error) &&
              (json_length(messages) ||
               MESSAGE_REFUSE(error, "messages must be an array of at least one")) &&
              chat_media_take(media, messages, error);
    for (size_t i = 0, count = json_length(messages); ok && i < count; i++)
        ok = prepare_message(json_object_array_get_idx(messages, i), caps, i + 1 == count, error) ||
             message_locate(error, "messages", i);
    ok = ok && add_preamble(preamble, caps, &messages, error) &&
         arrange(messages, tools, *caps, writer, opens_turn, turns, error) &&
         (!conversation->continue_final_message ||
          leave_open(json_object_array_get_idx(turns, json_length(turns) - 1), error));
    for (size_t i = 0; ok && i < json_length(turns); i++) {
        json_object *turn = json_object_array_get_idx(turns, i);
        ok = (!caps->reasoning_in_parts || move_reasoning_to_parts(turn, error)) &&
             chat_turn_finish(turn, caps, error);
    }
    json_object_put(messages);
    return ok;
}
