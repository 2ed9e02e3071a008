/* A request to OpenAI's Responses, as a conversation. */
#include "server/history.h"
#include "server/responses.h"

#include <string.h>

typedef struct reader {
    job *work;
    failure *problem;
    history past;
    const response_tool *tools;
} reader;

/* ---- Tools ----------------------------------------------------------------------------------- */

/* Models know no namespaces, so a tool in one is shown under both names. */
static bool join_names(reader *self, const char *space, const char *name, const char **shown) {
    char *joined = string_format("%s%s%s", space ? space : "",
                                 !space || string_ends_with(space, "__") ? "" : "__", name);
    bool ok = job_keep(self->work, joined, shown);
    free(joined);
    return ok;
}

/* Of a call, or of a choice of tool. */
static bool read_name(reader *self, json_object *object, const char **shown) {
    json_object *name, *space = NULL;
    return field_text(object, "name", &name, self->problem) &&
           field_typed(object, "namespace", json_type_string, &space, self->problem) &&
           join_names(self, json_object_get_string(space), json_object_get_string(name), shown);
}

/* A grammar is shown to the model, which is not held to it. NULL if memory runs out. */
static json_object *custom_parameters(json_object *tool) {
    static const char shape[] = "{\"type\":\"object\",\"properties\":{\"input\":{\"type\":"
                                "\"string\"}},\"required\":[\"input\"]}";
    const char *grammar = json_get_string(json_get(tool, "format"), "definition");
    char *about =
        string_format("The tool's whole input, as plain text.%s%s",
                      grammar ? " It must fit this grammar:\n" : "", grammar ? grammar : "");
    json_object *schema = json_tokener_parse(shape);
    bool ok = about && json_put_string(json_get(json_get(schema, "properties"), "input"),
                                       "description", about);
    free(about);
    if (!ok)
        json_object_put(schema);
    return ok ? schema : NULL;
}

static bool offer_tool(reader *self, json_object *tool, const char *space, bool is_custom) {
    failure *problem = self->problem;
    json_object *name, *schema = NULL;
    if (!field_text(tool, "name", &name, problem) ||
        !field_typed(tool, "parameters", json_type_object, &schema, problem))
        return false;
    response_tool *known = arena_array(&self->work->memory, 1, sizeof *known);
    if (!known)
        return failure_memory(problem);
    *known = (response_tool){.space = space, .is_custom = is_custom, .next = self->tools};
    self->tools = known;
    schema = is_custom ? custom_parameters(tool) : json_object_get(schema);
    bool ok = (schema || !is_custom || failure_memory(problem)) &&
              job_keep(self->work, json_object_get_string(name), &known->name) &&
              join_names(self, space, known->name, &known->shown) &&
              history_tool(&self->past, tool, known->shown, schema, problem);
    json_object_put(schema);
    return ok;
}

static bool read_tools(reader *self, json_object *holder, const char *space);

/* Those of other types are OpenAI's to run or to describe, and are skipped. */
static bool read_tool(reader *self, json_object *tool, const char *space) {
    enum { MAX_NAMESPACE_BYTES = 200 }; /* it is repeated for each of its tools */
    json_object *type, *name;
    if (!field_text(tool, "type", &type, self->problem))
        return false;
    bool is_custom = field_equals(tool, "type", "custom");
    if (is_custom || field_equals(tool, "type", "function"))
        return offer_tool(self, tool, space, is_custom);
    if (!field_equals(tool, "type", "namespace"))
        return true;
    if (space)
        return failure_invalid(self->problem, "type", "cannot be a namespace within a namespace");
    return field_text(tool, "name", &name, self->problem) &&
           (json_object_get_string_len(name) <= MAX_NAMESPACE_BYTES ||
            failure_invalid(self->problem, "name", "may have %d bytes at most",
                            MAX_NAMESPACE_BYTES)) &&
           job_keep(self->work, json_object_get_string(name), &space) &&
           read_tools(self, tool, space);
}

static bool read_tools(reader *self, json_object *holder, const char *space) {
    json_object *tools = NULL;
    if (!field_typed(holder, "tools", json_type_array, &tools, self->problem))
        return false;
    for (size_t i = 0; i < json_length(tools); i++)
        if (!read_tool(self, json_object_array_get_idx(tools, i), space))
            return failure_within(self->problem, "tools[%zu]", i);
    return true;
}

/* ---- Items ----------------------------------------------------------------------------------- */

static bool read_part(reader *self, json_object *part) {
    json_object *field, *text;
    if (!field_text(part, "type", &field, self->problem))
        return false;
    const char *type = json_object_get_string(field);
    bool is_refusal = strcmp(type, "refusal") == 0;
    if (!is_refusal && strcmp(type, "text") != 0 && !string_ends_with(type, "put_text"))
        return history_media(&self->past, type, self->problem);
    if (!field_text(part, is_refusal ? "refusal" : "text", &text, self->problem))
        return false;
    history_string(&self->past, text);
    return true;
}

static bool read_content(reader *self, json_object *item, const char *name) {
    json_object *content = json_get(item, name);
    if (json_object_is_type(content, json_type_string))
        history_string(&self->past, content);
    else if (!json_object_is_type(content, json_type_array))
        return failure_invalid(self->problem, name, "must be a string or an array of parts");
    for (size_t i = 0; i < json_length(content); i++)
        if (!read_part(self, json_object_array_get_idx(content, i)))
            return failure_within(self->problem, "%s[%zu]", name, i);
    return true;
}

static bool read_message(reader *self, json_object *item) {
    static const char *const roles[] = {"user", "assistant", "system", "developer", NULL};
    int role = 0;
    if (!field_required(item, "role", self->problem) ||
        !field_word(item, "role", roles, &role, self->problem))
        return false;
    history_turn(&self->past, roles[role]);
    return read_content(self, item, "content");
}

/* Clients keep one or another of the three places where an item may have it. */
static bool read_reasoning(reader *self, json_object *item) {
    json_object *sealed = json_get(item, "encrypted_content");
    const char *plain = json_get_string(item, "encrypted_content");
    const char *name = json_length(json_get(item, "content")) ? "content" : "summary";
    size_t mark = strlen(RESPONSES_PLAIN_MARK);
    if (plain && string_starts_with(plain, RESPONSES_PLAIN_MARK)) {
        history_reasoning(&self->past, plain + mark,
                          (size_t)json_object_get_string_len(sealed) - mark);
        return true;
    }
    for (size_t i = 0; i < json_length(json_get(item, name)); i++) {
        json_object *part = json_object_array_get_idx(json_get(item, name), i), *text;
        if (!field_text(part, "text", &text, self->problem))
            return failure_within(self->problem, "%s[%zu]", name, i);
        history_reasoning(&self->past, json_object_get_string(text),
                          (size_t)json_object_get_string_len(text));
    }
    return true;
}

static bool read_call(reader *self, json_object *item, bool is_custom) {
    json_object *id, *text;
    const char *name;
    if (!field_text(item, "call_id", &id, self->problem) || !read_name(self, item, &name) ||
        !field_text(item, is_custom ? "input" : "arguments", &text, self->problem))
        return false;
    json_object *arguments = is_custom ? json_object_new_object() : json_object_get(text);
    bool ok = !is_custom || json_put(arguments, "input", json_object_get(text)) ||
              failure_memory(self->problem);
    history_call(&self->past, id, name, arguments);
    json_object_put(arguments);
    return ok;
}

static bool read_result(reader *self, json_object *item) {
    json_object *id;
    if (!field_text(item, "call_id", &id, self->problem))
        return false;
    history_result(&self->past, id);
    return read_content(self, item, "output");
}

static bool read_item(reader *self, json_object *item) {
    json_object *field = NULL;
    if (!field_typed(item, "type", json_type_string, &field, self->problem))
        return false;
    const char *type = field ? json_object_get_string(field) : "message";
    if (strcmp(type, "message") == 0)
        return read_message(self, item);
    if (strcmp(type, "reasoning") == 0)
        return read_reasoning(self, item);
    if (strcmp(type, "function_call") == 0 || strcmp(type, "custom_tool_call") == 0)
        return read_call(self, item, *type == 'c');
    if (strcmp(type, "function_call_output") == 0 || strcmp(type, "custom_tool_call_output") == 0)
        return read_result(self, item);
    if (strcmp(type, "additional_tools") == 0)
        return read_tools(self, item, NULL);
    if (string_ends_with(type, "_call") || string_ends_with(type, "_output") ||
        string_starts_with(type, "mcp_")) /* the work of tools that are skipped */
        return true;
    return failure_invalid(self->problem, "type", "is \"%.64s\", which is not supported", type);
}

/* ---- The conversation ------------------------------------------------------------------------ */

static bool read_items(reader *self, json_object *body, json_object *items, size_t own) {
    json_object *instructions = NULL;
    if (!field_typed(body, "instructions", json_type_string, &instructions, self->problem))
        return false;
    if (json_object_get_string_len(instructions)) {
        history_turn(&self->past, "system");
        history_string(&self->past, instructions);
    }
    for (size_t i = 0; i < json_length(items); i++)
        if (!read_item(self, json_object_array_get_idx(items, i)))
            return i < own ? failure_within(self->problem, "previous_response_id")
                           : failure_within(self->problem, "input[%zu]", i - own);
    return true;
}

/* Puts the name that the model knows in place of a name and a namespace. */
static bool rename_choice(reader *self, json_object *choice) {
    const char *shown;
    if (!json_get_string(choice, "namespace") || !json_get_string(choice, "name"))
        return true;
    return read_name(self, choice, &shown) &&
           (json_put_string(choice, "name", shown) || failure_memory(self->problem));
}

static bool rename_choices(reader *self, json_object *choice) {
    json_object *allowed = json_get(choice, "tools");
    bool ok = rename_choice(self, choice);
    for (size_t i = 0; ok && i < json_length(allowed); i++)
        ok = rename_choice(self, json_object_array_get_idx(allowed, i));
    return ok;
}

bool responses_read_conversation(conversation *talk, job *work, json_object *body,
                                 json_object *items, size_t own, const response_tool **tools) {
    reader self = {work, &work->problem, history_open(talk, "input")};
    bool ok = read_tools(&self, body, NULL) && read_items(&self, body, items, own);
    *tools = self.tools;
    return history_close(&self.past, self.problem) && ok &&
           conversation_read_thinking(talk, work, body) &&
           rename_choices(&self, json_get(body, "tool_choice")) &&
           conversation_read_choice(talk, work, body);
}
