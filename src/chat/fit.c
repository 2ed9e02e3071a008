#include "chat/fit.h"

#include "chat/literal.h"
#include "grammar/mask.h"
#include "grammar/schema.h"

#include <string.h>

static void add_member(buffer *json, const char *key, json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    buffer_add_string(json, json->size > 1 ? "," : "");
    literal_quote(json, key, strlen(key));
    buffer_add_format(json, ":%s", text ? text : "");
    json->failed |= !text;
}

/* A grammar takes the members in the order of `properties`, and any others after those. */
static void add_in_order(buffer *json, json_object *arguments, json_object *properties) {
    json_object_iter member;
    json_object *value;
    buffer_add_byte(json, '{');
    if (json_object_is_type(properties, json_type_object)) {
        json_object_object_foreachC(properties, member) {
            if (json_object_object_get_ex(arguments, member.key, &value))
                add_member(json, member.key, value);
        }
    }
    json_object_object_foreachC(arguments, member) {
        if (!json_object_object_get_ex(properties, member.key, NULL))
            add_member(json, member.key, member.val);
    }
    buffer_add_byte(json, '}');
}

static bool allows(json_object *schema, buffer *json) {
    grammar source = {0};
    masker masks = {0};
    term start = grammar_start(&source)
                     ? schema_compile(&source, schema, &(schema_notation){NOTATION_JSON},
                                      (schema_options){.only_objects = true})
                     : TERM_NEVER;
    bool fits =
        start && grammar_arena_is_sound(&source.memory) && masker_start(&masks, NULL, &source);
    if (fits) {
        text_state state = masker_enter(&masks, start);
        fits = repeats_step(&masks.repeats, &state, (const uint8_t *)json->data, json->size) &&
               reader_look(&masks.reader, state.rest, 1).accepts;
    }
    json->failed |= source.memory.fault.status == INGLE_ERROR_MEMORY ||
                    masks.rules.memory.fault.status == INGLE_ERROR_MEMORY;
    masker_free(&masks);
    grammar_free(&source);
    return fits;
}

bool fit_arguments(const json_object *function, buffer *arguments) {
    json_object *schema = json_get(function, "parameters"), *value;
    ingle_error error = {0};
    if (!json_parse(arguments->data, arguments->size, JSON_STRICT, &value, &error)) {
        arguments->failed |= error.status == INGLE_ERROR_MEMORY;
        return false;
    }
    buffer json = {0};
    add_in_order(&json, value, json_get(schema, "properties"));
    bool fits = !json.failed && (schema ? allows(schema, &json) : json.size == strlen("{}"));
    arguments->failed |= json.failed;
    buffer_free(&json);
    json_object_put(value);
    return fits;
}
