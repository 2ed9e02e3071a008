/* Schemas that say in plain keywords what others say in rare ones, or the opposite of that. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static json_object *check(schema_compiler *self, json_object *made) {
    if (!made)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    return made;
}

void derived_put(schema_compiler *self, json_object *object, const char *key, json_object *value) {
    if (grammar_arena_spend(self->memory, 32) &&
        json_object_object_add(object, key, json_object_get(value)) != 0) {
        json_object_put(value);
        check(self, NULL);
    }
}

void derived_append(schema_compiler *self, json_object *array, json_object *value) {
    if (grammar_arena_spend(self->memory, 8) &&
        json_object_array_add(array, json_object_get(value)) != 0) {
        json_object_put(value);
        check(self, NULL);
    }
}

/* The caller owns the result. */
static json_object *fill(schema_compiler *self, json_object *form, const char *name,
                         json_object *value) {
    if (json_object_is_type(form, json_type_string) && strchr("$@", *json_object_get_string(form)))
        return *json_object_get_string(form) == '@' ? json_object_get(value)
                                                    : check(self, json_object_new_string(name));
    bool is_array = json_object_is_type(form, json_type_array);
    if (!is_array && !json_object_is_type(form, json_type_object))
        return json_object_get(form);
    json_object *made =
        check(self, is_array ? json_object_new_array_ext(1) : json_object_new_object());
    for (size_t i = 0; i < json_length(form); i++) {
        json_object *item = fill(self, json_object_array_get_idx(form, i), name, value);
        derived_append(self, made, item);
        json_object_put(item);
    }
    if (is_array || !made)
        return made;
    json_object_set_userdata(made, self, NULL);
    json_object_object_foreach(form, key, part) {
        json_object *member = fill(self, part, name, value);
        derived_put(self, made, *key == '$' ? name : key, member);
        json_object_put(member);
    }
    return made;
}

json_object *schema_derive(schema_compiler *self, const char *form, const char *name,
                           json_object *value) {
    char *key = string_format("%s %p %s", form, (void *)value, name ? name : "");
    json_object *made = key ? json_get(self->derived, key) : check(self, NULL);
    if (grammar_arena_spend(self->memory, made ? 64 : 1000) && !made) {
        json_object *parsed = check(self, json_tokener_parse(form));
        made = fill(self, parsed, name, value);
        derived_put(self, self->derived, key, made);
        json_object_put(made);
        json_object_put(parsed);
    }
    free(key);
    return grammar_arena_is_sound(self->memory) ? made : NULL;
}

json_object *schema_derive_count(schema_compiler *self, const char *form, const char *name,
                                 int64_t count) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, count);
    return schema_derive(self, form, name, schema_derive(self, digits, NULL, NULL));
}

json_object *schema_spell(schema_compiler *self, json_object *value) {
    bool is_array = json_object_is_type(value, json_type_array);
    json_object *made =
        schema_derive(self,
                      is_array ? "{'type':'array','prefixItems':[],'items':false,'of':'@'}"
                               : "{'type':'object','properties':{},'required':[],'"
                                 "additionalProperties':false,'of':'@'}",
                      NULL, value);
    if (json_get(made, "minItems") || json_length(json_get(made, "required")))
        return made;
    for (size_t i = 0; i < json_length(value); i++)
        derived_append(
            self, json_get(made, "prefixItems"),
            schema_derive(self, "{'const':'@'}", NULL, json_object_array_get_idx(value, i)));
    if (is_array) {
        derived_put(self, made, "minItems",
                    schema_derive_count(self, "'@'", NULL, (int64_t)json_length(value)));
        return made;
    }
    json_object_object_foreach(value, key, member) {
        derived_put(self, json_get(made, "properties"), key,
                    schema_derive(self, "{'const':'@'}", NULL, member));
        derived_append(self, json_get(made, "required"), schema_derive(self, "'$'", key, NULL));
    }
    return made;
}
