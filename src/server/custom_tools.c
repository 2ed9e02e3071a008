#include "server/custom_tools.h"

#include "base/buffer.h"

#include <stdlib.h>

json_object *custom_tool_parameters(const json_object *tool) {
    static const char shape[] = "{\"type\":\"object\",\"properties\":{\"input\":{\"type\":"
                                "\"string\"}},\"required\":[\"input\"]}";
    json_object *format = json_get(tool, "format"), *inner = json_get(format, "grammar");
    const char *grammar = json_get_string(inner ? inner : format, "definition");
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

json_object *custom_tool_input(const char **text, size_t *size) {
    json_object *arguments;
    if (!json_parse(*text, *size, JSON_STRICT, &arguments, NULL))
        return NULL;
    if (json_get_string(arguments, "input")) {
        *text = json_get_string(arguments, "input");
        *size = (size_t)json_object_get_string_len(json_get(arguments, "input"));
    }
    return arguments;
}
