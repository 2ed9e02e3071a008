/* The tools of a request to OpenAI's Responses, and the changes that its items make to them. */
#include "server/responses.h"

#include "server/custom_tools.h"

#include <string.h>

enum { MAX_NAMESPACE_BYTES = 200 }; /* it is repeated for each of its tools */

/* Where a tool was found. */
typedef struct origin {
    const char *role;  /* of the turn that tells of it; NULL if the template lists it */
    const char *space; /* its namespace, or NULL */
    const char *about; /* the namespace's description, until a tool has taken it */
} origin;

/* ---- Names ----------------------------------------------------------------------------------- */

/* Models know no namespaces, so a tool in one is shown under both names. */
static bool join_names(response_reader *self, const char *space, const char *name,
                       const char **shown) {
    char *joined = string_format("%s%s%s", space ? space : "",
                                 !space || string_ends_with(space, "__") ? "" : "__", name);
    bool ok = job_keep(self->work, joined, shown);
    free(joined);
    return ok;
}

bool responses_read_name(response_reader *self, json_object *object, const char **shown) {
    failure *problem = &self->work->problem;
    json_object *name, *space = NULL;
    return field_text(object, "name", &name, problem) &&
           field_typed(object, "namespace", json_type_string, &space, problem) &&
           join_names(self, json_object_get_string(space), json_object_get_string(name), shown);
}

static bool rename_reference(response_reader *self, json_object *reference) {
    const char *shown = RESPONSES_SEARCH;
    bool is_search = self->has_search && field_equals(reference, "type", "tool_search");
    if (!is_search &&
        !(json_get_string(reference, "namespace") && json_get_string(reference, "name")))
        return true;
    return (is_search || responses_read_name(self, reference, &shown)) &&
           (json_put_string(reference, "name", shown) || failure_memory(&self->work->problem));
}

bool responses_rename_choice(response_reader *self, json_object *choice) {
    json_object *allowed = json_get(choice, "tools");
    bool ok = rename_reference(self, choice);
    for (size_t i = 0; ok && i < json_length(allowed); i++)
        ok = rename_reference(self, json_object_array_get_idx(allowed, i));
    return ok;
}

/* ---- Definitions ----------------------------------------------------------------------------- */

/* For a search that gives none. NULL if memory runs out. */
static json_object *search_parameters(void) {
    return json_tokener_parse("{\"type\":\"object\",\"properties\":{\"query\":{\"type\":"
                              "\"string\"}},\"required\":[\"query\"]}");
}

static bool remember_tool(response_reader *self, response_tool tool) {
    response_tool *copy = arena_array(&self->work->memory, 1, sizeof *copy);
    if (!copy)
        return failure_memory(&self->work->problem);
    *copy = tool;
    copy->next = self->tools;
    self->tools = copy;
    return job_keep(self->work, tool.name, &copy->name) &&
           join_names(self, tool.space, tool.name, &copy->shown);
}

/* A namespace has no place of its own in a template, so its first tool describes it. */
static bool describe_space(response_reader *self, origin *from, tool_definition *definition) {
    if (!from->about || !*from->about)
        return true;
    const char *own = definition->description;
    char *both = string_format("%s%sAbout the tools of %s: %s", own ? own : "", own ? "\n" : "",
                               from->space, from->about);
    bool ok = job_keep(self->work, both, &definition->description);
    free(both);
    from->about = NULL;
    return ok;
}

static bool offer_tool(response_reader *self, json_object *tool, origin *from,
                       response_tool_kind kind) {
    failure *problem = &self->work->problem;
    tool_definition definition = {0};
    json_object *name = NULL, *schema = NULL;
    bool defers = false;
    if ((kind != RESPONSE_SEARCH && !field_text(tool, "name", &name, problem)) ||
        !field_typed(tool, "parameters", json_type_object, &schema, problem) ||
        !field_switch(tool, "defer_loading", &defers, problem) ||
        !history_read_tool(tool, &definition, problem) ||
        !remember_tool(
            self, (response_tool){.name = name ? json_object_get_string(name) : RESPONSES_SEARCH,
                                  .space = from->space,
                                  .kind = kind}))
        return false;
    definition.name = self->tools->shown;
    definition.is_deferred = from->role || (defers && self->has_search);
    if (!describe_space(self, from, &definition))
        return false;
    definition.parameters = kind == RESPONSE_CUSTOM              ? custom_tool_parameters(tool)
                            : kind == RESPONSE_SEARCH && !schema ? search_parameters()
                                                                 : json_object_get(schema);
    if (!definition.parameters && kind != RESPONSE_FUNCTION)
        return failure_memory(problem);
    history_tool(&self->past, &definition);
    json_object_put(definition.parameters);
    if (from->role)
        history_reveal_tool(&self->past, from->role, definition.name);
    return true;
}

static bool is_client_search(const json_object *tool) {
    return field_equals(tool, "type", "tool_search") && field_equals(tool, "execution", "client");
}

static bool read_list(response_reader *self, json_object *holder, origin *from);

/* Those of other types are OpenAI's to run or to describe, and are skipped. */
static bool read_tool(response_reader *self, json_object *tool, origin *from) {
    failure *problem = &self->work->problem;
    json_object *type, *name;
    if (!field_text(tool, "type", &type, problem))
        return false;
    if (field_equals(tool, "type", "function"))
        return offer_tool(self, tool, from, RESPONSE_FUNCTION);
    if (field_equals(tool, "type", "custom"))
        return offer_tool(self, tool, from, RESPONSE_CUSTOM);
    if (is_client_search(tool))
        return offer_tool(self, tool, from, RESPONSE_SEARCH);
    if (!field_equals(tool, "type", "namespace"))
        return true;
    if (from->space)
        return failure_invalid(problem, "type", "cannot be a namespace within a namespace");
    origin inner = {from->role, .about = json_get_string(tool, "description")};
    return field_text(tool, "name", &name, problem) &&
           (json_object_get_string_len(name) <= MAX_NAMESPACE_BYTES ||
            failure_invalid(problem, "name", "may have %d bytes at most", MAX_NAMESPACE_BYTES)) &&
           job_keep(self->work, json_object_get_string(name), &inner.space) &&
           read_list(self, tool, &inner);
}

static bool read_list(response_reader *self, json_object *holder, origin *from) {
    failure *problem = &self->work->problem;
    json_object *tools = NULL;
    if (!field_typed(holder, "tools", json_type_array, &tools, problem))
        return false;
    for (size_t i = 0; i < json_length(tools); i++)
        self->has_search |= is_client_search(json_object_array_get_idx(tools, i));
    for (size_t i = 0; i < json_length(tools); i++)
        if (!read_tool(self, json_object_array_get_idx(tools, i), from))
            return failure_within(problem, "tools[%zu]", i);
    return true;
}

bool responses_read_tools(response_reader *self, json_object *holder, const char *role) {
    return read_list(self, holder, &(origin){role});
}

/* ---- Changes --------------------------------------------------------------------------------- */

static bool switch_tool(response_reader *self, json_object *reference, bool is_on) {
    failure *problem = &self->work->problem;
    const char *shown = RESPONSES_SEARCH;
    json_object *space;
    if (field_equals(reference, "type", "namespace"))
        return field_text(reference, "name", &space, problem) &&
               join_names(self, json_object_get_string(space), "", &shown) &&
               history_switch_tools(&self->past, "system", shown, is_on, "name", problem);
    if (field_equals(reference, "type", "function") || field_equals(reference, "type", "custom")) {
        if (!responses_read_name(self, reference, &shown))
            return false;
    } else if (!field_equals(reference, "type", "tool_search")) {
        return true;
    }
    (is_on ? history_reveal_tool : history_withdraw_tool)(&self->past, "system", shown);
    return true;
}

static bool change_each(response_reader *self, json_object *change, const char *name, bool is_on) {
    failure *problem = &self->work->problem;
    json_object *entries = NULL;
    if (!field_typed(change, name, json_type_array, &entries, problem))
        return false;
    for (size_t i = 0; i < json_length(entries); i++) {
        json_object *entry = json_object_array_get_idx(entries, i);
        json_object *definition = is_on ? json_get(entry, "definition") : NULL;
        self->has_search |= is_client_search(definition);
        if (!(definition ? read_tool(self, definition, &(origin){"system"})
                         : switch_tool(self, is_on ? json_get(entry, "reference") : entry, is_on)))
            return failure_within(problem, "%s[%zu]", name, i);
    }
    return true;
}

bool responses_change_tools(response_reader *self, json_object *change) {
    return (!json_get(change, "replace") ||
            history_switch_tools(&self->past, "system", "", false, "replace",
                                 &self->work->problem)) &&
           change_each(self, change, "replace", true) &&
           change_each(self, change, "remove", false) && change_each(self, change, "add", true);
}
