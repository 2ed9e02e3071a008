/* Checked messages, rearranged into turns that the template has a place for. */
#include "chat/format.h"

typedef struct arranger {
    const template_caps *caps;
    tool_writer *writer;
    json_object *turns;  /* the result */
    json_object *last;   /* of turns, or NULL */
    buffer merged;       /* the content of the last turn, if others have been merged into it */
    bool calls_as_text;  /* in the latest assistant turn */
    bool answer_follows; /* one without calls, in any later turn */
} arranger;

/* ---- One turn -------------------------------------------------------------------------------- */

static bool finish_turn(arranger *state, ingle_error *error) {
    if (!state->merged.size && !state->merged.failed)
        return true;
    return message_set_buffer(state->last, "content", &state->merged, error);
}

static void merge(arranger *state, json_object *message) {
    if (!state->merged.size)
        message_add_content(&state->merged, state->last);
    if (state->merged.size && !message_is_text(json_get(message, "content"), ""))
        buffer_add_string(&state->merged, "\n\n");
    message_add_content(&state->merged, message);
}

static bool move_text_to_reasoning(json_object *message, ingle_error *error) {
    buffer text = {0};
    message_add_value(&text, json_get(message, "thinking"));
    buffer_add_string(&text, "\n\n");
    message_add_content(&text, message);
    json_object_object_del(message, "content");
    return message_set_buffer(message, "thinking", &text, error);
}

static bool fit_text_beside_calls(arranger *state, json_object *message, ingle_error *error) {
    const template_caps *caps = state->caps;
    json_object *content = json_get(message, "content");
    if (message_is_text(content, "")) {
        if (caps->loses_calls_beside_text)
            json_object_object_del(message, "content");
        return true;
    }
    if (content && *caps->call_start && (!caps->forgets_preambles || state->answer_follows))
        return tools_move_text(state->writer, message, error);
    return !content || !caps->refuses_text_and_reasoning ||
           !json_object_get_string_len(json_get(message, "thinking")) ||
           move_text_to_reasoning(message, error);
}

static bool fill_content(arranger *state, json_object *message, ingle_error *error) {
    const template_caps *caps = state->caps;
    bool has_calls = json_get(message, "tool_calls");
    if (has_calls && !fit_text_beside_calls(state, message, error))
        return false;
    bool has_content = json_get(message, "content");
    bool as_text = has_calls && (has_content ? caps->refuses_calls || caps->loses_calls_beside_text
                                             : !caps->shows_calls);
    if (message_has_role(message, "assistant"))
        state->calls_as_text = as_text;
    if (as_text)
        return tools_write_calls(state->writer, message, error);
    if (has_content || (has_calls && caps->blank == CHAT_BLANK_ABSENT))
        return true;
    if (has_calls && caps->blank == CHAT_BLANK_NULL)
        return json_object_object_add(message, "content", NULL) == 0 || error_memory(error);
    return message_set_string(message, "content", "", error);
}

/* Parts stay apart only where the template was seen to read them. */
static bool fit_parts(const arranger *state, json_object *message, ingle_error *error) {
    json_object *content = json_get(message, "content");
    unsigned role = message_is_system(message) && !state->last ? CHAT_SYSTEM
                    : message_has_role(message, "user")        ? CHAT_USER
                    : message_has_role(message, "assistant")   ? CHAT_ASSISTANT
                    : message_has_role(message, "tool")        ? CHAT_TOOL
                                                               : 0;
    bool is_read =
        state->caps->reads_parts & role && json_length(content) && !json_get(message, "tool_calls");
    return !json_object_is_type(content, json_type_array) || is_read ||
           message_flatten(message, "", error);
}

/* Whether user text must become part of the turn before it. */
static bool joins_last(const arranger *state) {
    bool follows_result = message_has_role(state->last, "tool");
    if (follows_result && state->caps->refuses_user_after_result)
        return true;
    return !state->caps->repeats_user && (follows_result || message_has_role(state->last, "user"));
}

static bool arrange(arranger *state, json_object *message, ingle_error *error) {
    const template_caps *caps = state->caps;
    if (!fill_content(state, message, error))
        return false;
    bool converted =
        message_has_role(message, "tool") && state->calls_as_text && !caps->shows_results;
    if (converted && !tools_write_result(state->writer, message, error))
        return false;
    if (message_is_system(message))
        converted = !(state->last ? caps->shows_late_system : caps->shows_system);
    if (converted && message_is_system(state->last)) { /* several at the start make one */
        merge(state, message);
        return true;
    }
    if (converted && !message_set_string(message, "role", "user", error))
        return false;
    if (message_has_role(message, "user") && joins_last(state)) {
        merge(state, message);
        return true;
    }
    if (!finish_turn(state, error) || !fit_parts(state, message, error))
        return false;
    state->last = message;
    return message_append(state->turns, json_object_get(message), error);
}

/* ---- A turn for each call -------------------------------------------------------------------- */

static const char *id_of(const json_object *object, const char *key) {
    return json_get_string(object, key) ? json_get_string(object, key) : "";
}

/* Maps each id to the list of its results, the last first. */
static bool index_results(const json_object *messages, size_t first, size_t end, json_object *index,
                          ingle_error *error) {
    bool ok = true;
    for (size_t at = end; ok && at-- > first;) {
        const char *id = id_of(json_object_array_get_idx(messages, at), "tool_call_id");
        ok = (json_get(index, id) || message_set(index, id, json_object_new_array(), error)) &&
             message_append(json_get(index, id), json_object_new_int64((int64_t)at), error);
    }
    return ok;
}

/* A result that has been placed leaves NULL in `messages`. */
static bool place_result(arranger *state, json_object *messages, json_object *places,
                         ingle_error *error) {
    size_t count = json_length(places);
    if (!count)
        return true;
    size_t at = (size_t)json_object_get_int64(json_object_array_get_idx(places, count - 1));
    json_object_array_del_idx(places, count - 1, 1);
    return arrange(state, json_object_array_get_idx(messages, at), error) &&
           (json_object_array_put_idx(messages, at, NULL) == 0 || error_memory(error));
}

static bool arrange_each_call(arranger *state, json_object *messages, size_t at,
                              ingle_error *error) {
    json_object *message = json_object_array_get_idx(messages, at);
    json_object *calls = json_object_get(json_get(message, "tool_calls"));
    json_object *index = json_object_new_object();
    size_t end = at + 1;
    while (message_has_role(json_object_array_get_idx(messages, end), "tool"))
        end++;
    bool ok = index_results(messages, at + 1, end, index, error);
    for (size_t i = 0; ok && i < json_length(calls); i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        json_object *turn = i ? json_object_new_object() : json_object_get(message);
        ok = message_set_string(turn, "role", "assistant", error) &&
             message_set(turn, "tool_calls", json_object_new_array(), error) &&
             message_append(json_get(turn, "tool_calls"), json_object_get(call), error) &&
             arrange(state, turn, error) &&
             place_result(state, messages, json_get(index, id_of(call, "id")), error);
        json_object_put(turn);
    }
    json_object_put(index);
    json_object_put(calls);
    return ok;
}

/* ---- The whole list -------------------------------------------------------------------------- */

static bool describe_tools(arranger *state, const json_object *tools, json_object *first,
                           ingle_error *error) {
    if (message_is_system(first))
        return tools_describe(state->writer, tools, first, error);
    json_object *own = json_object_new_object();
    bool ok = message_set_string(own, "role", "system", error) &&
              tools_describe(state->writer, tools, own, error) && arrange(state, own, error);
    json_object_put(own);
    return ok;
}

bool chat_turns_arrange(json_object *messages, const json_object *tools, const template_caps *caps,
                        tool_writer *writer, json_object *turns, ingle_error *error) {
    arranger state = {caps, writer, turns};
    bool ok =
        !tools || describe_tools(&state, tools, json_object_array_get_idx(messages, 0), error);
    size_t answered = json_length(messages);
    while (answered && !message_is_answer(json_object_array_get_idx(messages, answered - 1)))
        answered--;
    for (size_t i = 0; ok && i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        state.answer_follows = i < answered;
        if (caps->takes_one_call && message_has_role(message, "assistant") &&
            json_length(json_get(message, "tool_calls")) > 1)
            ok = arrange_each_call(&state, messages, i, error);
        else if (message)
            ok = arrange(&state, message, error);
    }
    ok = ok && finish_turn(&state, error);
    buffer_free(&state.merged);
    return ok;
}
