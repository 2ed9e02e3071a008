/* The tools of a history. The template lists those that were there at the start, and each later
 * change is told where it happens, so that the prompt before it stays cached. */
#include "server/history.h"

#include <string.h>

enum { MAX_SEARCHED_BYTES = 100000000 };

bool history_read_tool(json_object *tool, tool_definition *definition, failure *problem) {
    json_object *description = NULL;
    bool ok = field_typed(tool, "description", json_type_string, &description, problem) &&
              field_switch(tool, "strict", &definition->is_strict, problem);
    definition->description = json_object_get_string(description);
    return ok;
}

static void mark(history *self, json_object *names, const char *name) {
    history_put(self, names, name, json_object_new_boolean(true));
}

void history_tool(history *self, const tool_definition *definition) {
    if (self->failed)
        return;
    const char *name = definition->name;
    json_object *function = json_object_new_object();
    history_put(self, function, "name", json_object_new_string(name));
    if (definition->description)
        history_put(self, function, "description", json_object_new_string(definition->description));
    if (definition->parameters)
        history_put(self, function, "parameters", json_object_get(definition->parameters));
    if (definition->is_strict)
        history_put(self, function, "strict", json_object_new_boolean(true));
    json_object *entry = history_wrap(self, NULL, function);
    if (!definition->is_deferred) {
        self->failed |= !json_append(self->talk->listed, json_object_get(entry));
        json_object_object_del(self->undescribed, name);
        json_object_object_del(self->withdrawn, name);
    } else if (!json_object_equal(entry, json_get(self->known, name))) {
        mark(self, self->undescribed, name);
    }
    history_put(self, self->known, name, entry);
}

static void describe(history *self, const char *name) {
    const char *text = json_get(self->undescribed, name)
                           ? field_json(json_get(json_get(self->known, name), "function"))
                           : name;
    self->failed |= !text;
    history_line(self, "You can now call this tool:\n%s", text ? text : "");
    json_object_object_del(self->undescribed, name);
}

void history_reveal_tool(history *self, const char *role, const char *name) {
    if (self->failed || !json_get(self->known, name))
        return;
    history_turn(self, role);
    describe(self, name);
    json_object_object_del(self->withdrawn, name);
}

void history_withdraw_tool(history *self, const char *role, const char *name) {
    if (self->failed || !json_get(self->known, name))
        return;
    history_turn(self, role);
    history_line(self, "You can no longer call this tool:\n%s", name);
    mark(self, self->withdrawn, name);
}

bool history_switch_tools(history *self, const char *role, const char *prefix, bool is_on,
                          const char *field, failure *problem) {
    if (self->failed)
        return true;
    history_turn(self, role);
    history_line(self, "You can %s call the tools %s%s.", is_on ? "now" : "no longer",
                 *prefix ? "whose names begin with " : "that you were given before", prefix);
    json_object_iter tool;
    json_object_object_foreachC(self->known, tool) {
        self->searched_bytes += strlen(tool.key) + 1;
        if (!string_starts_with(tool.key, prefix))
            continue;
        if (is_on && json_get(self->undescribed, tool.key))
            describe(self, tool.key);
        if (is_on)
            json_object_object_del(self->withdrawn, tool.key);
        else
            mark(self, self->withdrawn, tool.key);
    }
    return self->searched_bytes <= MAX_SEARCHED_BYTES ||
           failure_invalid(problem, field,
                           "brings the changes of tools past the limit of %s of names",
                           string_bytes(MAX_SEARCHED_BYTES).text);
}

void history_close_tools(history *self) {
    json_object_iter tool;
    if (!self->failed) {
        json_object_object_foreachC(self->known, tool) {
            self->failed |= !json_get(self->withdrawn, tool.key) &&
                            !json_append(self->talk->tools, json_object_get(tool.val));
        }
    }
    json_object_put(self->known);
    json_object_put(self->undescribed);
    json_object_put(self->withdrawn);
}
