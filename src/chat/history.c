/* Checked messages, with the gaps filled that would make a template refuse them, lose one, or end
 * the prompt outside the model's turn. Clients replay a history in every request, so a refusal
 * would end the conversation for good. */
#include "chat/format.h"

typedef enum speaker { BY_NOBODY, BY_USER, BY_ANSWER, BY_CALLS, BY_RESULT } speaker;

typedef struct mender {
    const template_caps *caps;
    const tool_writer *writer;
    json_object *mended;
    speaker latest;     /* system messages that stay so are nobody's */
    json_object *calls; /* of the latest assistant's turn, while results may follow */
    bool lacks_opening; /* the template needs a user to speak first, and none has */
} mender;

static json_object *add_turn(mender *state, const char *role, const char *text,
                             ingle_error *error) {
    json_object *turn = json_object_new_object();
    bool ok = message_append(state->mended, turn, error) &&
              message_set_string(turn, "role", role, error) &&
              message_set_string(turn, "content", text, error);
    return ok ? turn : NULL;
}

static bool add_silent_user(mender *state, ingle_error *error) {
    state->lacks_opening = false;
    return add_turn(state, "user", "", error);
}

static bool answer_calls(mender *state, ingle_error *error) {
    state->latest = BY_RESULT;
    for (size_t i = 0; i < json_length(state->calls); i++) {
        json_object *call = json_object_array_get_idx(state->calls, i);
        json_object *name = json_get(json_get(call, "function"), "name");
        json_object *turn = add_turn(state, "tool", "[No result was given.]", error);
        if (!turn || !message_set(turn, "name", json_object_get(name), error) ||
            !message_set(turn, "tool_call_id", json_object_get(json_get(call, "id")), error))
            return false;
    }
    return true;
}

/* Gives the last of some messages the text that they all have under `key`. */
static bool join_field(json_object *messages, size_t first, size_t last, const char *key,
                       ingle_error *error) {
    buffer text = {0};
    for (size_t at = first; at <= last; at++) {
        json_object *field = json_get(json_object_array_get_idx(messages, at), key);
        if (text.size && (json_length(field) || json_object_get_string_len(field)))
            buffer_add_string(&text, "\n\n");
        message_add_text(&text, field);
    }
    if (text.size || text.failed)
        return message_set_buffer(json_object_array_get_idx(messages, last), key, &text, error);
    buffer_free(&text);
    return true;
}

/* Makes one of the assistant's turns that begin at *at, and moves there. */
static bool join_answers(json_object *messages, size_t *at, ingle_error *error) {
    size_t first = *at;
    while (message_is_answer(json_object_array_get_idx(messages, *at)) &&
           message_has_role(json_object_array_get_idx(messages, *at + 1), "assistant"))
        ++*at;
    return first == *at || (join_field(messages, first, *at, "content", error) &&
                            join_field(messages, first, *at, "reasoning_content", error) &&
                            join_field(messages, first, *at, "thinking", error));
}

static bool fit_lone_result(mender *state, json_object *message, ingle_error *error) {
    bool stays = state->caps->shows_lone_result && state->latest != BY_NOBODY;
    return stays || (tools_write_result(state->writer, message, error) &&
                     message_set_string(message, "role", "user", error));
}

/* Where turns must alternate, a system message would keep a user's texts from being joined. */
static bool fit_system(mender *state, json_object *message, ingle_error *error) {
    const template_caps *caps = state->caps;
    bool stays =
        state->latest == BY_NOBODY
            ? caps->shows_system
            : caps->shows_late_system && (caps->repeats_user || state->latest == BY_ANSWER);
    if (stays)
        return true;
    state->latest = BY_USER;
    state->lacks_opening = false;
    return message_set_string(message, "role", "user", error);
}

static bool fit_answer(mender *state, json_object *message, ingle_error *error) {
    bool repeats = state->latest == BY_ANSWER && !state->caps->repeats_assistant;
    state->calls = json_get(message, "tool_calls");
    /* Gemma's template also reads results from the turn that holds their calls. */
    state->latest = !state->calls                         ? BY_ANSWER
                    : json_get(message, "tool_responses") ? BY_RESULT
                                                          : BY_CALLS;
    return !(repeats || state->lacks_opening) || add_silent_user(state, error);
}

static bool mend(mender *state, json_object *message, ingle_error *error) {
    const template_caps *caps = state->caps;
    bool is_answer = message_has_role(message, "assistant");
    if (message_has_role(message, "tool") && state->calls) {
        state->latest = BY_RESULT;
        return true;
    }
    if (state->latest == BY_CALLS && (caps->needs_results || !caps->repeats_assistant) &&
        !answer_calls(state, error))
        return false;
    state->calls = NULL;
    if (message_is_system(message))
        return fit_system(state, message, error);
    if (is_answer)
        return fit_answer(state, message, error);
    if (message_has_role(message, "tool") && !fit_lone_result(state, message, error))
        return false;
    state->latest = BY_USER;
    state->lacks_opening = false;
    return true;
}

static bool mend_end(mender *state, bool opens_turn, ingle_error *error) {
    const template_caps *caps = state->caps;
    if (opens_turn && state->latest == BY_CALLS && caps->needs_results)
        return answer_calls(state, error);
    bool is_closed =
        caps->needs_user_last && state->latest != BY_USER && state->latest != BY_RESULT;
    bool needs_user = opens_turn ? state->lacks_opening || is_closed
                                 : state->lacks_opening && !caps->takes_lone_system;
    return !needs_user || add_silent_user(state, error);
}

bool chat_history_mend(json_object *messages, const template_caps *caps, const tool_writer *writer,
                       bool opens_turn, json_object *mended, ingle_error *error) {
    mender state = {caps, writer, mended, .lacks_opening = caps->needs_user};
    for (size_t at = 0; at < json_length(messages); at++)
        state.lacks_opening &= !message_has_role(json_object_array_get_idx(messages, at), "user");
    state.lacks_opening |= caps->needs_user_first;
    for (size_t at = 0; at < json_length(messages); at++) {
        if (!caps->repeats_assistant && !join_answers(messages, &at, error))
            return false;
        json_object *message = json_object_array_get_idx(messages, at);
        if (!mend(&state, message, error) ||
            !message_append(mended, json_object_get(message), error))
            return false;
    }
    return mend_end(&state, opens_turn, error);
}
