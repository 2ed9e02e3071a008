/* Follows references within a schema. The compiler's `places` has each schema that has a URI under
 * that; the base URI of each that refers, under its address; and under "*", "**" and so on, with a
 * dynamic anchor's name after them, each schema that has that anchor. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <ctype.h>
#include <string.h>

/* ---- URIs ------------------------------------------------------------------------------------ */

/* Of its scheme and its authority. */
static size_t origin_size(const char *uri) {
    size_t size = strcspn(uri, ":/?#");
    size = uri[size] == ':' ? size + 1 : 0;
    return strncmp(uri + size, "//", 2) == 0 ? size + 2 + strcspn(uri + size + 2, "/?#") : size;
}

static size_t folder_size(const char *uri, size_t origin, size_t size) {
    while (size > origin && uri[size - 1] != '/')
        size--;
    return size;
}

/* Adds the URI that the reference means, without its fragment. */
static void add_joined(buffer *uri, const char *base, const char *reference) {
    size_t origin = origin_size(base), kept = folder_size(base, origin, strcspn(base, "?"));
    for (;;) {
        if (string_starts_with(reference, "../") && kept > origin + 1)
            kept = folder_size(base, origin, kept - 1);
        else if (!string_starts_with(reference, "./"))
            break;
        reference = strchr(reference, '/') + 1;
    }
    size_t size = strcspn(reference, "#");
    if (size == 0)
        kept = strlen(base);
    else if (string_starts_with(reference, "//"))
        kept = origin ? strcspn(base, "/") : 0;
    else if (origin_size(reference) || *reference == '/')
        kept = *reference == '/' ? origin : 0;
    buffer_add(uri, base, kept);
    if (size && origin && kept == origin && *reference != '/')
        buffer_add_byte(uri, '/');
    buffer_add(uri, reference, size);
}

/* ---- Places ---------------------------------------------------------------------------------- */

/* The first to take a key keeps it. Frees the key. */
static void add_place(schema_compiler *self, char *key, json_object *value) {
    if (!key)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    else if (grammar_arena_spend(self->memory, (int64_t)strlen(key)) &&
             !json_get(self->places, key))
        derived_put(self, self->places, key, value);
    free(key);
}

static void add_dynamic_anchor(schema_compiler *self, const char *name, json_object *schema) {
    char *first = string_format("* %s", name);
    add_place(self, string_format(first && json_get(self->places, first) ? "** %s" : "* %s", name),
              schema);
    free(first);
}

static void add_anchors(schema_compiler *self, json_object *schema, const char *base) {
    static const char *const keywords[] = {"$id", "id", "$anchor", "$dynamicAnchor"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        const char *name = json_get_string(schema, keywords[i]);
        const char *anchor = !name || i >= 2     ? name
                             : strchr(name, '#') ? strchr(name, '#') + 1
                                                 : NULL;
        if (anchor && *anchor)
            add_place(self, string_format("%s#%s", base, anchor), schema);
    }
    if (json_get_string(schema, "$dynamicAnchor"))
        add_dynamic_anchor(self, json_get_string(schema, "$dynamicAnchor"), schema);
    if (json_get(schema, "$recursiveAnchor"))
        add_dynamic_anchor(self, "", schema);
    if (json_get(schema, "$ref") || json_get(schema, "$dynamicRef") ||
        json_get(schema, "$recursiveRef"))
        add_place(self, string_format("@ %p", (void *)schema),
                  schema_derive(self, "'$'", base, NULL));
}

static bool is_one_of(const char *name, const char *const *names) {
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names;
}

/* `is_map`: its keys are names, and not keywords. */
static void add_places(schema_compiler *self, json_object *value, const char *base, bool is_map) {
    static const char *const maps[] = {"properties",   "patternProperties", "definitions", "$defs",
                                       "dependencies", "dependentSchemas",  NULL};
    static const char *const data[] = {"enum", "const", "default", "examples", NULL};
    for (size_t i = 0; i < json_length(value); i++)
        add_places(self, json_object_array_get_idx(value, i), base, false);
    if (!json_object_is_type(value, json_type_object) || !grammar_arena_spend(self->memory, 32))
        return;
    const char *id = json_get_string(value, self->draft <= 4 ? "id" : "$id");
    const char *other_id = json_get_string(value, self->draft <= 4 ? "$id" : "id");
    buffer uri = {0};
    if (id || other_id) {
        add_joined(&uri, base, id ? id : other_id);
        add_place(self, uri.failed ? NULL : string_format("%s#", buffer_string(&uri)), value);
        if (value == self->root || (id && !(self->draft < DRAFT_2019 && json_get(value, "$ref"))))
            base = buffer_string(&uri);
    }
    if (value == self->root)
        add_place(self, string_format("%s#", base), value);
    add_anchors(self, value, base);
    json_object_object_foreach(value, key, member) {
        if (is_map || !is_one_of(key, data))
            add_places(self, member, base, !is_map && is_one_of(key, maps));
    }
    buffer_free(&uri);
}

/* Frees the key. */
static json_object *find_place(schema_compiler *self, char *key) {
    json_object *found = key ? json_get(self->places, key) : NULL;
    if (!key)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    free(key);
    return found;
}

/* ---- References ------------------------------------------------------------------------------ */

/* Reads one step of a JSON pointer in a URI's fragment, and returns the rest. */
static const char *read_step(const char *at, buffer *step) {
    for (buffer_truncate(step, 0); *at && *at != '/'; at++) {
        if (*at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            buffer_add_byte(step, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else if (*at == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_add_byte(step, *++at == '0' ? '~' : '/');
        } else {
            buffer_add_byte(step, *at);
        }
    }
    return at;
}

static json_object *follow_pointer(schema_compiler *self, json_object *found, const char *pointer) {
    buffer step = {0};
    for (const char *at = pointer; *at && found;) {
        at = read_step(at + 1, &step);
        char *end;
        size_t index = strtoul(buffer_string(&step), &end, 10);
        bool is_index = step.size && !*end && index < json_length(found);
        found = is_index ? json_object_array_get_idx(found, index)
                         : json_get(found, buffer_string(&step));
    }
    if (step.failed)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    buffer_free(&step);
    return found;
}

json_object *schema_resolve(schema_compiler *self, json_object *schema, const char *keyword) {
    if (!self->places) {
        if (!(self->places = json_object_new_object()))
            (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
        add_places(self, self->root, "", false);
    }
    const char *reference = json_get_string(schema, keyword), *mark = strchr(reference, '#');
    const char *fragment = mark ? mark + 1 : "";
    const char *base =
        json_object_get_string(find_place(self, string_format("@ %p", (void *)schema)));
    bool is_pointer = *fragment == '/';
    buffer uri = {0};
    grammar_arena_spend(self->memory, 64 + (int64_t)strlen(reference));
    add_joined(&uri, base ? base : "", reference);
    json_object *found = find_place(
        self, uri.failed ? NULL
                         : string_format("%s#%s", buffer_string(&uri), is_pointer ? "" : fragment));
    bool is_elsewhere = !found && *reference != '#';
    buffer_free(&uri);
    found = is_pointer ? follow_pointer(self, found, fragment) : found;
    if (!found && is_pointer && *reference == '#') /* an id is often meant as no more than a name */
        found = follow_pointer(self, self->root, fragment);
    bool is_dynamic =
        strcmp(keyword, "$ref") != 0 && find_place(self, string_format("** %s", fragment));
    if (schema_is_schema(found) && !is_dynamic)
        return found;
    if (!self->is_lenient)
        schema_fail(self, schema, keyword,
                    is_elsewhere || is_dynamic ? INGLE_ERROR_UNSUPPORTED : INGLE_ERROR_ARGUMENT,
                    "%s",
                    is_elsewhere ? "only a reference into this schema is followed"
                    : is_dynamic ? "more than one schema has its anchor"
                                 : "it points to no schema");
    return NULL;
}
