#include "chat/rewrite.h"

#include "base/memory.h"
#include "chat/message.h"

#include <string.h>

static const char *const unions[] = {"anyOf", "oneOf"};

static bool is_object(const json_object *json) {
    return json_object_is_type(json, json_type_object);
}

static size_t size_of(rewrite_walk *walk, json_object *json) {
    size_t size = 0;
    walk->failed |= !json_object_to_json_string_length(json, JSON_C_TO_STRING_PLAIN, &size);
    return size;
}

rewrite_walk rewrite_walk_start(json_object *root) {
    rewrite_walk walk = {.root = root};
    walk.bytes_left = REWRITE_FREE_BYTES + REWRITE_MAX_GROWTH * size_of(&walk, root);
    return walk;
}

void rewrite_put(rewrite_walk *walk, json_object *object, const char *key, json_object *value) {
    if (object && json_object_object_add(object, key, value) == 0)
        return;
    walk->failed = true;
    json_object_put(value);
}

static void append(rewrite_walk *walk, json_object *array, json_object *item) {
    if (array && json_object_array_add(array, item) == 0)
        return;
    walk->failed = true;
    json_object_put(item);
}

static json_object *share(rewrite_walk *walk, json_object *json) {
    (void)walk;
    return json_object_get(json);
}

/* Of an array or an object. */
static json_object *map_members(rewrite_walk *walk, json_object *members,
                                json_object *(*change)(rewrite_walk *, json_object *)) {
    json_object *copy = is_object(members) ? json_object_new_object() : json_object_new_array();
    walk->failed |= !copy;
    for (size_t i = 0; i < json_length(members); i++)
        append(walk, copy, change(walk, json_object_array_get_idx(members, i)));
    if (!is_object(members))
        return copy;
    json_object_iter member;
    json_object_object_foreachC(members, member) {
        rewrite_put(walk, copy, member.key, change(walk, member.val));
    }
    return copy;
}

json_object *rewrite_map(rewrite_walk *walk, json_object *schema,
                         json_object *(*change)(rewrite_walk *, json_object *)) {
    static const struct {
        const char *key;
        bool is_named; /* an object here holds schemas by name, and is not one itself */
    } places[] = {{"properties", true},
                  {"patternProperties", true},
                  {"additionalProperties"},
                  {"items"},
                  {"prefixItems"},
                  {"anyOf"},
                  {"oneOf"},
                  {"allOf"}};
    if (!is_object(schema))
        return json_object_get(schema);
    json_object *copy = map_members(walk, schema, share);
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        json_object *inner = json_get(schema, places[i].key);
        if (json_length(inner) || (is_object(inner) && places[i].is_named))
            rewrite_put(walk, copy, places[i].key, map_members(walk, inner, change));
        else if (is_object(inner))
            rewrite_put(walk, copy, places[i].key, change(walk, inner));
    }
    return copy;
}

/* ---- Inlining -------------------------------------------------------------------------------- */

static void merge_member(rewrite_walk *walk, json_object *schema, const char *key,
                         json_object *value) {
    json_object *own = json_get(schema, key);
    if (!own) {
        bool is_list = json_object_is_type(value, json_type_array);
        rewrite_put(walk, schema, key,
                    is_list ? map_members(walk, value, share) : json_object_get(value));
    } else if (strcmp(key, "properties") == 0 && is_object(own) && is_object(value)) {
        json_object_iter member;
        json_object_object_foreachC(value, member) {
            json_object *earlier = json_get(own, member.key);
            walk->is_partial |= earlier && !json_object_equal(earlier, member.val);
            rewrite_put(walk, own, member.key, json_object_get(member.val));
        }
    } else if (strcmp(key, "required") == 0 && json_object_is_type(own, json_type_array)) {
        for (size_t i = 0; i < json_length(value); i++)
            append(walk, own, json_object_get(json_object_array_get_idx(value, i)));
    } else if (strcmp(key, "description") != 0 && strcmp(key, "title") != 0) {
        walk->is_partial |= !json_object_equal(own, value);
    }
}

/* Adds what `other` says to `schema`. Both are results of rewrite_inline. */
static void merge(rewrite_walk *walk, json_object *schema, json_object *other) {
    if (!is_object(other))
        return;
    json_object_iter member;
    json_object_object_foreachC(other, member) {
        merge_member(walk, schema, member.key, member.val);
    }
}

/* Takes a member out, and returns it. */
static json_object *take(json_object *schema, const char *key) {
    json_object *value = json_object_get(json_get(schema, key));
    json_object_object_del(schema, key);
    return value;
}

static bool may_enter(rewrite_walk *walk, json_object *target) {
    for (int i = 0; i < walk->depth; i++)
        if (walk->open[i] == target)
            return false;
    size_t size = walk->bytes_left && target != walk->root ? size_of(walk, target) : 0;
    walk->bytes_left -= MIN(size, walk->bytes_left);
    return walk->bytes_left && target != walk->root;
}

static void inline_reference(rewrite_walk *walk, json_object *schema) {
    json_object *reference = take(schema, "$ref"), *target = NULL;
    const char *path = json_object_get_string(reference);
    bool is_found = *path == '#' && json_pointer_get(walk->root, path + 1, &target) == 0;
    if (is_found && may_enter(walk, target)) {
        json_object *inlined = rewrite_inline(walk, target);
        merge(walk, schema, inlined);
        json_object_put(inlined);
    } else {
        const char *type = is_found ? json_get_string(target, "type") : NULL;
        if (type && !json_get(schema, "type") && strnlen(type, 16) < 16)
            walk->failed |= !json_put_string(schema, "type", type);
        walk->is_partial = true;
    }
    json_object_put(reference);
}

/* The only item of a list of types or of schemas that is not null, if there is just one. */
static json_object *only_choice(rewrite_walk *walk, json_object *schema, const char *key) {
    json_object *choices = json_get(schema, key), *found = NULL;
    for (size_t i = 0; i < json_length(choices); i++) {
        json_object *choice = json_object_array_get_idx(choices, i);
        if (message_is_text(is_object(choice) ? json_get(choice, "type") : choice, "null"))
            continue;
        if (found)
            return NULL;
        found = choice;
    }
    if (found && json_length(choices) > 1)
        walk->failed |= !json_put(schema, "nullable", json_object_new_boolean(true));
    return json_object_get(found);
}

static void settle_type(rewrite_walk *walk, json_object *schema) {
    json_object *type = only_choice(walk, schema, "type");
    if (type)
        rewrite_put(walk, schema, "type", type);
    if (json_get(schema, "const")) {
        json_object *values = json_object_new_array();
        append(walk, values, take(schema, "const"));
        rewrite_put(walk, schema, "enum", values);
    }
    json_object *values = json_get(schema, "enum");
    bool is_text = json_length(values) > 0;
    for (size_t i = 0; i < json_length(values); i++)
        is_text &= json_object_is_type(json_object_array_get_idx(values, i), json_type_string);
    const char *implied = json_get(schema, "properties") ? "object"
                          : json_get(schema, "items")    ? "array"
                          : is_text                      ? "string"
                                                         : NULL;
    if (implied && !json_get(schema, "type"))
        walk->failed |= !json_put_string(schema, "type", implied);
}

static void dissolve(rewrite_walk *walk, json_object *schema) {
    json_object *required = json_get(schema, "required"); /* merging adds to it */
    if (json_object_is_type(required, json_type_array))
        rewrite_put(walk, schema, "required", map_members(walk, required, share));
    json_object_object_del(schema, "$defs");
    json_object_object_del(schema, "definitions");
    if (json_get_string(schema, "$ref"))
        inline_reference(walk, schema);
    json_object *parts = take(schema, "allOf");
    for (size_t i = 0; i < json_length(parts); i++)
        merge(walk, schema, json_object_array_get_idx(parts, i));
    json_object_put(parts);
    for (size_t i = 0; i < COUNT_OF(unions); i++) {
        json_object *choice = only_choice(walk, schema, unions[i]);
        if (choice)
            json_object_object_del(schema, unions[i]);
        merge(walk, schema, choice);
        json_object_put(choice);
    }
    settle_type(walk, schema);
}

json_object *rewrite_inline(rewrite_walk *walk, json_object *schema) {
    if (!is_object(schema))
        return json_object_get(schema);
    if (walk->depth == REWRITE_MAX_DEPTH) {
        walk->is_partial = true;
        return json_object_new_object();
    }
    walk->open[walk->depth++] = schema;
    json_object *copy = rewrite_map(walk, schema, rewrite_inline);
    if (!walk->failed)
        dissolve(walk, copy);
    walk->depth--;
    return copy;
}

/* ---- Outlines -------------------------------------------------------------------------------- */

static void set_types(rewrite_walk *walk, json_object *schema, const json_object *choices) {
    static const char *const names[] = {"string", "integer", "number", "boolean",
                                        "array",  "object",  "null"};
    json_object *types = json_object_new_array();
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        bool occurs = false;
        for (size_t at = 0; at < json_length(choices); at++) {
            json_object *type = json_get(json_object_array_get_idx(choices, at), "type");
            occurs |= message_is_text(type, names[i]);
            for (size_t k = 0; k < json_length(type); k++)
                occurs |= message_is_text(json_object_array_get_idx(type, k), names[i]);
        }
        if (occurs)
            append(walk, types, json_object_new_string(names[i]));
    }
    if (json_length(types))
        rewrite_put(
            walk, schema, "type",
            json_object_get(json_length(types) > 1 ? types : json_object_array_get_idx(types, 0)));
    json_object_put(types);
}

json_object *rewrite_outline(rewrite_walk *walk, json_object *schema) {
    json_object *copy = rewrite_map(walk, schema, rewrite_outline);
    if (!is_object(copy))
        return copy;
    for (size_t i = 0; i < COUNT_OF(unions); i++) {
        json_object *choices = take(copy, unions[i]);
        if (!json_get(copy, "type"))
            set_types(walk, copy, choices);
        json_object_put(choices);
    }
    json_object_object_del(copy, "additionalProperties");
    json_object_object_del(copy, "patternProperties");
    json_object_object_del(copy, "prefixItems");
    if (message_is_text(json_get(copy, "type"), "object") && !json_get(copy, "properties"))
        walk->failed |= !json_put(copy, "properties", json_object_new_object());
    return copy;
}
