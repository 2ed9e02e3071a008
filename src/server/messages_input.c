/* A request to Anthropic's Messages, as a conversation. */
#include "base/memory.h"
#include "server/history.h"
#include "server/messages.h"

#include <string.h>

/* ---- Tools ----------------------------------------------------------------------------------- */

/* One with a type of its own is Anthropic's to run or to describe, and is skipped. */
static bool is_hosted(const json_object *tool) {
    return json_get_string(tool, "type") && !field_equals(tool, "type", "custom");
}

static bool read_tool(history *past, json_object *tool, bool is_deferred, failure *problem) {
    tool_definition definition = {.is_deferred = is_deferred};
    json_object *name, *examples = json_get(tool, "input_examples");
    if (!field_text(tool, "name", &name, problem) ||
        !field_required(tool, "input_schema", problem) ||
        !field_typed(tool, "input_schema", json_type_object, &definition.parameters, problem) ||
        !history_read_tool(tool, &definition, problem))
        return false;
    char *longer = NULL;
    if (json_length(examples)) {
        const char *own = definition.description, *json = field_json(examples);
        longer = json ? string_format("%s%sExamples of arguments: %s", own ? own : "",
                                      own ? "\n" : "", json)
                      : NULL;
        if (!(definition.description = longer))
            return failure_memory(problem);
    }
    definition.name = json_object_get_string(name);
    history_tool(past, &definition);
    free(longer);
    return true;
}

/* If the search for deferred tools is Anthropic's, nothing would ever find them. */
static bool leaves_search_to_host(const json_object *tools) {
    for (size_t i = 0; i < json_length(tools); i++) {
        const char *type = json_get_string(json_object_array_get_idx(tools, i), "type");
        if (type && string_starts_with(type, "tool_search"))
            return true;
    }
    return false;
}

static bool read_tools(history *past, json_object *body, failure *problem) {
    json_object *tools = NULL;
    if (!field_typed(body, "tools", json_type_array, &tools, problem))
        return false;
    bool can_defer = !leaves_search_to_host(tools);
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i);
        bool defers = false;
        if (!is_hosted(tool) && !(field_switch(tool, "defer_loading", &defers, problem) &&
                                  read_tool(past, tool, can_defer && defers, problem)))
            return failure_within(problem, "tools[%zu]", i);
    }
    return true;
}

static bool read_choice(conversation *talk, json_object *choice, failure *problem) {
    static const char *const types[] = {"auto", "none", "any", "tool", NULL};
    int type = 0;
    json_object *name = NULL;
    bool ok = field_required(choice, "type", problem) &&
              field_word(choice, "type", types, &type, problem) &&
              (type <= TOOLS_REQUIRED || field_text(choice, "name", &name, problem)) &&
              field_switch(choice, "disable_parallel_tool_use", &talk->one_call, problem);
    talk->mode = (tool_mode)MIN(type, TOOLS_REQUIRED);
    talk->called_tool = json_object_get_string(name);
    return ok;
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

static bool read_content(history *past, const char *role, json_object *holder, const char *name,
                         failure *problem);

/* Claude Code opens its system prompt with a line that changes from request to request. */
static void add_text(history *past, const char *role, json_object *string) {
    const char *text = json_object_get_string(string);
    size_t size = (size_t)json_object_get_string_len(string), skipped = 0;
    if (strcmp(role, "system") == 0 && string_starts_with(text, "x-anthropic-billing-header:"))
        skipped = MIN(strcspn(text, "\n") + 1, size);
    history_turn(past, role);
    history_text(past, text + skipped, size - skipped);
}

static bool read_text(history *past, const char *role, json_object *block, const char *name,
                      failure *problem) {
    json_object *text;
    if (!field_text(block, name, &text, problem))
        return false;
    add_text(past, role, text);
    return true;
}

static bool read_thinking(history *past, json_object *block, failure *problem) {
    json_object *text;
    if (!field_text(block, "thinking", &text, problem))
        return false;
    history_reasoning(past, json_object_get_string(text), (size_t)json_object_get_string_len(text));
    return true;
}

static bool read_call(history *past, json_object *block, failure *problem) {
    json_object *id, *name;
    if (!field_text(block, "id", &id, problem) || !field_text(block, "name", &name, problem))
        return false;
    history_call(past, id, json_object_get_string(name), json_get(block, "input"));
    return true;
}

static bool read_result(history *past, json_object *block, bool is_foreign, failure *problem) {
    json_object *id;
    bool is_error = false;
    if (!field_text(block, "tool_use_id", &id, problem) ||
        !field_switch(block, "is_error", &is_error, problem))
        return false;
    past->in_question = false; /* Claude Code puts a file that it has read beside the result */
    if (is_foreign) {
        history_foreign_result(past, id, block);
        return true;
    }
    history_result(past, id, NULL);
    if (is_error || field_equals(block, "status", "failed"))
        history_line(past, "Error:");
    if (field_equals(block, "status", "running"))
        history_line(past, "Still running:");
    return !json_get(block, "content") || read_content(past, "tool", block, "content", problem);
}

/* On these words, Claude Code takes the block out of its history. Otherwise it would send it again,
 * as a part of each new question. */
static bool read_media(history *past, const char *type, failure *problem) {
    return history_media(past, type, problem) ||
           error_set(&problem->error, INGLE_ERROR_ARGUMENT, "%s. Could not process %s",
                     problem->error.message, strcmp(type, "document") == 0 ? "PDF" : type);
}

/* A file that Anthropic holds cannot be had. */
static bool read_image(history *past, const char *role, json_object *block, failure *problem) {
    json_object *source = json_get(block, "source"), *text;
    bool is_url = field_equals(source, "type", "url");
    history_turn(past, role);
    if (!history_takes_images(past) || !(is_url || field_equals(source, "type", "base64")))
        return read_media(past, "image", problem);
    if (!field_text(source, is_url ? "url" : "data", &text, problem))
        return failure_within(problem, "source");
    history_part(past, is_url ? media_part_of_url(text) : media_part_of_data(text), block);
    past->talk->image_advice = ". Could not process image";
    return true;
}

static bool read_document(history *past, const char *role, json_object *block, failure *problem) {
    json_object *source = json_get(block, "source");
    bool is_plain = field_equals(source, "type", "text");
    history_turn(past, role);
    if ((json_get(block, "title") && !read_text(past, role, block, "title", problem)) ||
        (json_get(block, "context") && !read_text(past, role, block, "context", problem)))
        return false;
    if (!is_plain && !field_equals(source, "type", "content"))
        return read_media(past, "document", problem);
    return read_content(past, role, source, is_plain ? "data" : "content", problem) ||
           failure_within(problem, "source");
}

static bool read_reference(history *past, const char *role, json_object *block, failure *problem) {
    json_object *name;
    if (!field_text(block, "tool_name", &name, problem))
        return false;
    if (json_get(past->known, json_object_get_string(name)))
        history_reveal_tool(past, role, json_object_get_string(name));
    else
        add_text(past, role, name);
    return true;
}

/* Anthropic would call the tools of an MCP server itself, so the model was never offered them. */
static bool read_change(history *past, const char *role, json_object *block, failure *problem) {
    json_object *tool = json_get(block, "tool"), *definition = json_get(tool, "definition"), *name;
    if (json_get(tool, "server_name") || is_hosted(definition))
        return true;
    if (definition && !read_tool(past, definition, true, problem))
        return failure_within(problem, "tool.definition");
    if (!field_text(definition ? definition : tool, "name", &name, problem))
        return failure_within(problem, "tool");
    if (field_equals(block, "type", "tool_removal"))
        history_withdraw_tool(past, role, json_object_get_string(name));
    else
        history_reveal_tool(past, role, json_object_get_string(name));
    return true;
}

/* One without content has failed, and stands for nothing. */
static bool is_summary(const json_object *block) {
    return field_equals(block, "type", "compaction") && json_get_string(block, "content");
}

/* It is user text, since many templates need a conversation to begin with that. */
static bool read_summary(history *past, json_object *block, failure *problem) {
    json_object *changes = json_get(block, "tool_changes");
    history_turn(past, "user");
    history_line(past, "A summary of the conversation so far:");
    history_string(past, json_get(block, "content"));
    for (size_t i = 0; i < json_length(changes); i++)
        if (!read_change(past, "user", json_object_array_get_idx(changes, i), problem))
            return failure_within(problem, "tool_changes[%zu]", i);
    return true;
}

static bool is_change(const json_object *block) {
    return field_equals(block, "type", "tool_addition") ||
           field_equals(block, "type", "tool_removal");
}

/* These hold nothing that a model could use. */
static bool is_skipped(const char *type) {
    static const char *const types[] = {"redacted_thinking", "compaction", "fallback",
                                        "mcp_tool_listing"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(type, types[i]) == 0)
            return true;
    return false;
}

static bool read_block(history *past, const char *role, json_object *block, failure *problem) {
    json_object *field;
    if (!field_text(block, "type", &field, problem))
        return false;
    const char *type = json_object_get_string(field);
    bool is_answer = strcmp(role, "assistant") == 0, is_user = strcmp(role, "user") == 0;
    if (strcmp(type, "text") == 0)
        return read_text(past, role, block, "text", problem);
    if (strcmp(type, "thinking") == 0 && is_answer)
        return read_thinking(past, block, problem);
    if (string_ends_with(type, "tool_use") && is_answer)
        return read_call(past, block, problem);
    if (string_ends_with(type, "tool_result") && (is_answer || is_user))
        return read_result(past, block,
                           strcmp(type, "tool_result") != 0 && strcmp(type, "mcp_tool_result") != 0,
                           problem);
    if (is_summary(block) && (is_answer || is_user))
        return read_summary(past, block, problem);
    if (is_skipped(type))
        return true;
    if (strcmp(type, "tool_reference") == 0)
        return read_reference(past, role, block, problem);
    if (is_change(block))
        return read_change(past, role, block, problem);
    if (strcmp(type, "image") == 0)
        return read_image(past, role, block, problem);
    if (strcmp(type, "document") == 0)
        return read_document(past, role, block, problem);
    if (strcmp(type, "search_result") == 0)
        return read_text(past, role, block, "title", problem) &&
               read_text(past, role, block, "source", problem) &&
               read_content(past, role, block, "content", problem);
    if (strcmp(type, "tool_use") == 0 || strcmp(type, "tool_result") == 0 ||
        strcmp(type, "thinking") == 0)
        return failure_invalid(problem, "type", "cannot be \"%.64s\" under the role %s", type,
                               role);
    if (past->in_question || json_get(block, "source") || json_get(block, "file_id") ||
        strstr(type, "image")) {
        history_turn(past, role);
        return read_media(past, type, problem);
    }
    history_foreign(past, role, block);
    return true;
}

static bool read_content(history *past, const char *role, json_object *holder, const char *name,
                         failure *problem) {
    json_object *content = json_get(holder, name);
    if (json_object_is_type(content, json_type_string))
        add_text(past, role, content);
    else if (!json_object_is_type(content, json_type_array))
        return failure_invalid(problem, name, "must be a string or an array of blocks");
    for (size_t i = 0; i < json_length(content); i++)
        if (!read_block(past, role, json_object_array_get_idx(content, i), problem))
            return failure_within(problem, "%s[%zu]", name, i);
    return true;
}

/* ---- The conversation ------------------------------------------------------------------------ */

static bool read_effort(conversation *talk, job *work, json_object *holder) {
    json_object *config = NULL;
    return field_typed(holder, "output_config", json_type_object, &config, &work->problem) &&
           (conversation_read_effort(talk, work, config, "effort") ||
            failure_within(&work->problem, "output_config"));
}

/* The text of one that `is_old` may have been meant for its own turn alone. */
static bool read_system(history *past, job *work, json_object *message, bool is_old) {
    failure *problem = &work->problem;
    json_object *content = json_get(message, "content");
    if (!read_effort(past->talk, work, message))
        return false;
    if (!is_old || !field_equals(message, "clear_at", "next_user_message"))
        return !content || read_content(past, "system", message, "content", problem);
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *block = json_object_array_get_idx(content, i);
        if (is_change(block) && !read_change(past, "system", block, problem))
            return failure_within(problem, "content[%zu]", i);
    }
    return true;
}

static bool read_message(history *past, job *work, json_object *message, bool is_old) {
    enum { USER, ASSISTANT, SYSTEM };
    static const char *const roles[] = {"user", "assistant", "system", NULL};
    failure *problem = &work->problem;
    int role = USER;
    if (!field_required(message, "role", problem) ||
        !field_word(message, "role", roles, &role, problem))
        return false;
    past->in_question &= role == USER;
    return role == SYSTEM ? read_system(past, work, message, is_old)
                          : read_content(past, roles[role], message, "content", problem);
}

/* A summary takes the place of the messages before its own. The question is the user's newest
 * turn, which may be several messages. */
static void find_bounds(json_object *messages, size_t *first, size_t *question, size_t *last_user) {
    for (size_t i = 0, answered = 0; i < json_length(messages); i++) {
        json_object *message = json_object_array_get_idx(messages, i);
        json_object *content = json_get(message, "content");
        if (field_equals(message, "role", "assistant"))
            answered = i + 1;
        if (field_equals(message, "role", "user")) {
            *question = answered;
            *last_user = i;
        }
        for (size_t at = 0; at < json_length(content); at++)
            if (is_summary(json_object_array_get_idx(content, at)))
                *first = i;
    }
}

static bool is_blank(const history_open_turn *turn) {
    return !turn->text.size && !turn->parts && !turn->reasoning.size && !turn->calls;
}

static bool read_messages(history *past, job *work, json_object *body) {
    failure *problem = &work->problem;
    history_open_turn *turn = &past->turn;
    json_object *messages = NULL;
    size_t first = 0, question = 0, last_user = 0;
    if (!field_typed(body, "messages", json_type_array, &messages, problem) ||
        (json_get(body, "system") && !read_content(past, "system", body, "system", problem)))
        return false;
    if (!json_length(messages))
        return failure_invalid(problem, "messages", "must hold at least one message");
    if (is_blank(turn)) /* so that the template's own system prompt applies */
        turn->role = NULL;
    find_bounds(messages, &first, &question, &last_user);
    for (size_t i = first; i < json_length(messages); i++) {
        past->in_question = i >= question;
        if (!read_message(past, work, json_object_array_get_idx(messages, i), i < last_user))
            return failure_within(problem, "messages[%zu]", i);
    }
    if (!turn->role || strcmp(turn->role, "assistant") != 0)
        return true;
    if (is_blank(turn))
        turn->role = NULL;
    else
        past->talk->settings.continue_final_message = !turn->calls;
    return true;
}

/* As at Anthropic, a model thinks only if it is asked to, whatever the effort. */
static bool read_thinking_fields(conversation *talk, job *work, json_object *body) {
    if (!conversation_read_thinking(talk, work, body))
        return false;
    if (!talk->settings.thinking && !json_get(talk->variables, "enable_thinking"))
        talk->settings.thinking = INGLE_THINKING_OFF;
    return read_effort(talk, work, body);
}

bool messages_read_conversation(conversation *talk, job *work, json_object *body) {
    static const unsupported_field refused[] = {{"previous_response_id"}, {0}};
    failure *problem = &work->problem;
    history past = history_open(talk, work, "messages");
    bool ok = conversation_refuse_state(body, problem) && fields_refuse(body, refused, problem) &&
              read_thinking_fields(talk, work, body) && read_tools(&past, body, problem) &&
              read_messages(&past, work, body);
    json_object *choice = NULL;
    return history_close(&past, problem) && ok &&
           field_typed(body, "tool_choice", json_type_object, &choice, problem) &&
           (!choice || read_choice(talk, choice, problem) ||
            failure_within(problem, "tool_choice"));
}
