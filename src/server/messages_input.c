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
    json_object *name, *schema = NULL;
    if (!field_text(tool, "name", &name, problem) ||
        !field_required(tool, "input_schema", problem) ||
        !field_typed(tool, "input_schema", json_type_object, &schema, problem) ||
        !history_tool(past, tool, json_object_get_string(name), schema, problem))
        return false;
    if (is_deferred)
        history_defer_tool(past, json_object_get_string(name));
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
    json_object *id, *name, *input = NULL;
    if (!field_text(block, "id", &id, problem) || !field_text(block, "name", &name, problem) ||
        !field_required(block, "input", problem) ||
        !field_typed(block, "input", json_type_object, &input, problem))
        return false;
    history_call(past, id, json_object_get_string(name), input);
    return true;
}

static bool read_result(history *past, json_object *block, failure *problem) {
    json_object *id;
    bool is_error = false;
    if (!field_text(block, "tool_use_id", &id, problem) ||
        !field_switch(block, "is_error", &is_error, problem))
        return false;
    history_result(past, id);
    if (is_error)
        history_text(past, "Error:", strlen("Error:"));
    return !json_get(block, "content") || read_content(past, "tool", block, "content", problem);
}

static bool read_document(history *past, const char *role, json_object *block, failure *problem) {
    json_object *source = json_get(block, "source");
    bool is_plain = field_equals(source, "type", "text");
    if (!is_plain && !field_equals(source, "type", "content"))
        return history_media(past, "document", problem);
    return (!json_get(block, "title") || read_text(past, role, block, "title", problem)) &&
           (read_content(past, role, source, is_plain ? "data" : "content", problem) ||
            failure_within(problem, "source"));
}

static bool read_reference(history *past, json_object *holder, const char *name, failure *problem) {
    json_object *tool;
    if (!field_text(holder, name, &tool, problem))
        return false;
    history_reveal_tool(past, json_object_get_string(tool));
    return true;
}

static bool read_addition(history *past, json_object *block, failure *problem) {
    json_object *tool = json_get(block, "tool"), *definition = json_get(tool, "definition");
    if (!definition)
        return read_reference(past, tool, "name", problem) || failure_within(problem, "tool");
    return is_hosted(definition) ||
           (read_tool(past, definition, true, problem) &&
            read_reference(past, definition, "name", problem)) ||
           failure_within(problem, "tool.definition");
}

/* These are sealed for Anthropic's models, or tell of tools that Anthropic ran. */
static bool is_foreign(const char *type) {
    return strcmp(type, "redacted_thinking") == 0 || string_ends_with(type, "_tool_use") ||
           string_ends_with(type, "_tool_result");
}

static bool read_block(history *past, const char *role, json_object *block, failure *problem) {
    json_object *field;
    if (!field_text(block, "type", &field, problem))
        return false;
    const char *type = json_object_get_string(field);
    bool is_answer = strcmp(role, "assistant") == 0;
    if (strcmp(type, "text") == 0)
        return read_text(past, role, block, "text", problem);
    if (strcmp(type, "thinking") == 0 && is_answer)
        return read_thinking(past, block, problem);
    if (strcmp(type, "tool_use") == 0 && is_answer)
        return read_call(past, block, problem);
    if (strcmp(type, "tool_result") == 0 && strcmp(role, "user") == 0)
        return read_result(past, block, problem);
    if (is_foreign(type))
        return true;
    history_turn(past, role);
    if (strcmp(type, "tool_reference") == 0)
        return read_reference(past, block, "tool_name", problem);
    if (strcmp(type, "tool_addition") == 0)
        return read_addition(past, block, problem);
    if (strcmp(type, "document") == 0)
        return read_document(past, role, block, problem);
    if (strcmp(type, "search_result") == 0)
        return read_text(past, role, block, "title", problem) &&
               read_text(past, role, block, "source", problem) &&
               read_content(past, role, block, "content", problem);
    if (string_starts_with(type, "tool_") || strcmp(type, "thinking") == 0)
        return failure_invalid(problem, "type", "cannot be \"%.64s\" under the role %s", type,
                               role);
    return history_media(past, type, problem);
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

static bool read_message(history *past, json_object *message, failure *problem) {
    static const char *const roles[] = {"user", "assistant", "system", NULL};
    int role = 0;
    return field_required(message, "role", problem) &&
           field_word(message, "role", roles, &role, problem) &&
           read_content(past, roles[role], message, "content", problem);
}

static bool is_blank(const history *past) {
    return !past->text.size && !past->reasoning.size && !past->calls;
}

static bool read_messages(history *past, json_object *body, failure *problem) {
    json_object *messages = NULL;
    if (!field_typed(body, "messages", json_type_array, &messages, problem) ||
        (json_get(body, "system") && !read_content(past, "system", body, "system", problem)))
        return false;
    if (!json_length(messages))
        return failure_invalid(problem, "messages", "must hold at least one message");
    if (is_blank(past)) /* so that the template's own system prompt applies */
        past->role = NULL;
    for (size_t i = 0; i < json_length(messages); i++)
        if (!read_message(past, json_object_array_get_idx(messages, i), problem))
            return failure_within(problem, "messages[%zu]", i);
    if (!past->role || strcmp(past->role, "assistant") != 0)
        return true;
    if (is_blank(past))
        past->role = NULL;
    else
        past->talk->settings.continue_final_message = true;
    return true;
}

/* As at Anthropic, a model thinks only if it is asked to, whatever the effort. */
static bool read_effort(conversation *talk, job *work, json_object *body) {
    json_object *config = NULL;
    if (!conversation_read_thinking(talk, work, body) ||
        !field_typed(body, "output_config", json_type_object, &config, &work->problem))
        return false;
    if (!talk->settings.thinking && !json_get(talk->variables, "enable_thinking"))
        talk->settings.thinking = INGLE_THINKING_OFF;
    return conversation_read_effort(talk, work, config, "effort") ||
           failure_within(&work->problem, "output_config");
}

bool messages_read_conversation(conversation *talk, job *work, json_object *body) {
    failure *problem = &work->problem;
    history past = history_open(talk, "messages");
    bool ok = read_tools(&past, body, problem) && read_messages(&past, body, problem);
    json_object *choice = NULL;
    return history_close(&past, problem) && ok && read_effort(talk, work, body) &&
           field_typed(body, "tool_choice", json_type_object, &choice, problem) &&
           (!choice || read_choice(talk, choice, problem) ||
            failure_within(problem, "tool_choice"));
}
