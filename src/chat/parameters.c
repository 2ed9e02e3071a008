/* Tools' parameters, in a form whose structure the template shows. Many templates spell a schema
 * out in their own way, and pass over what they do not expect. */
#include "base/memory.h"
#include "chat/probe.h"
#include "chat/rewrite.h"
#include "chat/typing.h"

#include <ctype.h>
#include <string.h>

typedef struct fitter {
    prober probe;
    const template_caps *caps;
    const tool_writer *writer;
    /* What the prompt must hold for the schema that is being tried: */
    json_object *words; /* each with its count */
    unsigned types;     /* a bit for each of type_words */
    bool has_reference;
    bool wants_types; /* at this point of the schema */
    bool wants_all;   /* also descriptions, and null */
} fitter;

/* Each type, and another way to say it. */
static const char *const type_words[][2] = {
    {"null", "none"},    {"string", "string"}, {"integer", "number"}, {"number", "float"},
    {"boolean", "bool"}, {"array", "[]"},      {"object", "{"},
};

static bool is_object(const json_object *json) {
    return json_object_is_type(json, json_type_object);
}

static bool has_any(const json_object *schema, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (json_get(schema, keys[i]))
            return true;
    return false;
}

static bool is_combined(const json_object *schema) {
    static const char *const keys[] = {"$ref", "allOf", "anyOf", "oneOf"};
    return has_any(schema, keys, COUNT_OF(keys));
}

/* Whether types lie within it that its own type does not tell. */
static bool has_inner_types(const json_object *schema) {
    static const char *const keys[] = {"patternProperties", "prefixItems"};
    return is_combined(schema) || has_any(schema, keys, COUNT_OF(keys)) ||
           is_object(json_get(schema, "additionalProperties")) ||
           json_length(json_get(schema, "type")) || json_length(json_get(schema, "items"));
}

static bool has_structure(const json_object *schema) {
    static const char *const keys[] = {"properties", "items", "enum", "const"};
    return has_inner_types(schema) || has_any(schema, keys, COUNT_OF(keys));
}

/* ---- Names that a template takes for keywords ------------------------------------------------ */

static void disguise_own_names(rewrite_walk *walk, json_object *copy) {
    static const char *const keywords[] = {"description", "type", "properties", "required",
                                           "nullable"};
    const fitter *self = walk->user;
    json_object *properties = json_get(copy, "properties");
    for (size_t i = 0; self->caps->hides_keyword_names && i < COUNT_OF(keywords); i++) {
        if (!json_get(properties, keywords[i]))
            continue;
        buffer name = {0};
        buffer_add_string(&name, keywords[i]);
        tools_add_blank(self->writer, &name);
        walk->failed |= name.failed;
        rewrite_put(walk, properties, buffer_string(&name),
                    json_object_get(json_get(properties, keywords[i])));
        json_object_object_del(properties, keywords[i]);
        buffer_free(&name);
    }
}

static json_object *disguise_names(rewrite_walk *walk, json_object *schema) {
    json_object *copy = rewrite_map(walk, schema, disguise_names);
    disguise_own_names(walk, copy);
    return copy;
}

/* ---- Trying a parameter on the template ------------------------------------------------------ */

/* Adds `change` to the count of each word of the text. If `origins` is given, the template's own
 * words do not count. */
static void count_words(rewrite_walk *walk, const char *text, const char *origins, int change) {
    fitter *self = walk->user;
    buffer word = {0};
    for (size_t at = 0; !at || text[at - 1]; at++) {
        uint8_t byte = (uint8_t)text[at];
        if ((byte >= 0x80 || isalnum(byte)) && (!origins || origins[at] == TEXT_USER)) {
            buffer_add_byte(&word, text[at]);
        } else if (word.size) {
            int count = json_object_get_int(json_get(self->words, word.data)) + change;
            if (count > 0)
                walk->failed |= !json_put_integer(self->words, word.data, count);
            else
                json_object_object_del(self->words, word.data);
            buffer_truncate(&word, 0);
        }
    }
    walk->failed |= word.failed;
    buffer_free(&word);
}

static void want_value(rewrite_walk *walk, json_object *value) {
    if (json_object_is_type(value, json_type_string) || json_is_number(value))
        count_words(walk, json_object_get_string(value), NULL, 1);
}

static void want_type(fitter *self, json_object *type) {
    for (size_t i = 0; i < COUNT_OF(type_words); i++)
        self->types |= (unsigned)message_is_text(type, type_words[i][0]) << i;
    for (size_t i = 0; i < json_length(type); i++)
        want_type(self, json_object_array_get_idx(type, i));
}

/* Notes what a schema says, and copies it without the text that might say the same by chance. */
static json_object *trace(rewrite_walk *walk, json_object *schema) {
    fitter *self = walk->user;
    bool wanted_types = self->wants_types;
    self->wants_types |= has_inner_types(schema);
    if (self->wants_types)
        want_type(self, json_get(schema, "type"));
    json_object *copy = rewrite_map(walk, schema, trace);
    self->wants_types = wanted_types;
    if (!is_object(copy))
        return copy;
    self->has_reference |= json_get(schema, "$ref") != NULL;
    self->types |= self->wants_all && json_object_get_boolean(json_get(schema, "nullable"));
    want_value(walk, json_get(schema, "const"));
    for (size_t i = 0; i < json_length(json_get(schema, "enum")); i++)
        want_value(walk, json_object_array_get_idx(json_get(schema, "enum"), i));
    disguise_own_names(walk, copy);
    if (is_object(json_get(copy, "properties"))) {
        json_object_iter property;
        json_object_object_foreachC(json_get(copy, "properties"), property) {
            count_words(walk, property.key, NULL, 1);
        }
    }
    if (self->wants_all && json_get_string(schema, "description"))
        want_value(walk, json_get(schema, "description"));
    else
        walk->failed |= !json_put_string(copy, "description", "");
    json_object_object_del(copy, "required");
    json_object_object_del(copy, "default");
    json_object_object_del(copy, "title");
    return copy;
}

static bool has_wanted(rewrite_walk *walk) {
    fitter *self = walk->user;
    buffer *text = &self->probe.text;
    count_words(walk, buffer_string(text), self->probe.origins.data, -1);
    for (size_t at = 0; at < text->size; at++)
        text->data[at] = (char)tolower((uint8_t)text->data[at]);
    for (size_t i = 0; i < COUNT_OF(type_words); i++)
        if (self->types >> i & 1 && !probe_has(&self->probe, type_words[i][0]) &&
            !probe_has(&self->probe, type_words[i][1]))
            return false;
    return json_object_object_length(self->words) == 0;
}

/* Whether the template prints this parameter without some of its names, values or types. */
static bool is_lost(rewrite_walk *walk, json_object *schema, bool wants_all) {
    fitter *self = walk->user;
    self->words = json_object_new_object();
    if (!self->words)
        return !(walk->failed = true);
    self->types = 0;
    self->has_reference = false;
    self->wants_types = self->wants_all = wants_all;
    probe_offer_parameter(&self->probe, trace(walk, schema));
    bool lost =
        self->has_reference || (probe_render(&self->probe, "[" USER "]") && !has_wanted(walk));
    json_object_put(self->words);
    return lost;
}

/* ---- Mending what is lost -------------------------------------------------------------------- */

/* Adds a schema, as JSON, to the description of `holder`. */
static bool spell_out(json_object *holder, const char *about, json_object *schema,
                      ingle_error *error) {
    buffer text = {0};
    buffer_add_format(&text, "%s%sJSON Schema: ", about ? about : "", about && *about ? " " : "");
    message_add_value(&text, schema);
    return message_set_buffer(holder, "description", &text, error);
}

static json_object *fit_parameter(rewrite_walk *walk, json_object *schema, bool is_inlined) {
    if (!has_structure(schema) || (!is_inlined && !is_lost(walk, schema, false)))
        return json_object_get(schema);
    json_object *inlined = rewrite_inline(walk, schema);
    if (!is_object(inlined) || (!walk->is_partial && !is_lost(walk, inlined, true)))
        return inlined;
    walk->is_partial |= !((const fitter *)walk->user)->caps->describes_parameters;
    json_object *outline = rewrite_outline(walk, inlined);
    json_object_object_del(inlined, "description");
    if (!walk->is_partial) /* else the tool's description tells all */
        walk->failed |= !spell_out(outline, json_get_string(outline, "description"), inlined, NULL);
    json_object_put(inlined);
    return outline;
}

static json_object *share(rewrite_walk *walk, json_object *schema) {
    (void)walk;
    return json_object_get(schema);
}

static bool fit_function(fitter *self, json_object *function, ingle_error *error) {
    const template_caps *caps = self->caps;
    json_object *root = json_get(function, "parameters");
    bool opens_root = is_combined(root) && !caps->copies_combined_root &&
                      !(caps->copies_schemas && json_get(root, "properties"));
    if (!root || (caps->copies_schemas && !opens_root))
        return true;
    rewrite_walk walk = rewrite_walk_start(root);
    walk.user = self;
    json_object *fitted =
        opens_root ? rewrite_inline(&walk, root) : rewrite_map(&walk, root, share);
    walk.is_partial |=
        is_combined(fitted) || json_get(json_get(fitted, "additionalProperties"), "type");
    json_object *properties = json_get(fitted, "properties");
    if (is_object(properties) && !caps->copies_schemas) {
        json_object_iter property;
        json_object_object_foreachC(properties, property) {
            rewrite_put(&walk, properties, property.key,
                        fit_parameter(&walk, property.val, opens_root));
        }
    }
    bool ok = (!walk.is_partial ||
               spell_out(function, json_get_string(function, "description"), root, error)) &&
              message_set(function, "parameters", disguise_names(&walk, fitted), error);
    json_object_put(fitted);
    return ok && (!walk.failed || error_memory(error));
}

bool chat_parameters_fit(const chat_format *format, const chat_template *template,
                         const tool_writer *writer, json_object *tools, ingle_error *error) {
    fitter self = {{format, template, .forgives_limits = true}, &template->caps, writer};
    bool ok = true;
    for (size_t i = 0; ok && i < json_length(tools); i++)
        ok = fit_function(&self, typing_function_at(tools, i), error);
    return probe_finish(&self.probe, ok ? error : NULL) && ok;
}

/* ---- Mending what a template fails on -------------------------------------------------------- */

static bool fill_member(json_object *object, const char *key, const char *text, bool *filled,
                        ingle_error *error) {
    if (!json_object_is_type(object, json_type_object) || json_get(object, key))
        return true;
    *filled = true;
    return message_set_parsed(object, key, text, error);
}

/* Fills in what OpenAI lets a tool leave out, but some templates count on. */
static bool complete_tools(json_object *tools, bool *filled, ingle_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_length(tools); i++) {
        json_object *function = typing_function_at(tools, i);
        ok = fill_member(function, "description", "\"\"", filled, error) &&
             fill_member(function, "parameters", "{\"type\":\"object\"}", filled, error) &&
             fill_member(json_get(function, "parameters"), "properties", "{}", filled, error);
        json_object *properties = json_get(json_get(function, "parameters"), "properties");
        if (!json_object_is_type(properties, json_type_object))
            continue;
        json_object_iter property;
        json_object_object_foreachC(properties, property) {
            ok = ok && fill_member(property.val, "description", "\"\"", filled, error);
        }
    }
    return ok;
}

/* Leaves a parameter one type at most, and moves the rest of its schema into its description. */
static bool simplify_parameter(json_object *properties, const char *name, bool *changed,
                               ingle_error *error) {
    json_object *schema = json_get(properties, name), *type = json_get(schema, "type");
    const char *about = json_get_string(schema, "description");
    bool has_type = json_object_is_type(type, json_type_string);
    if (about && has_type && json_object_object_length(schema) == 2)
        return true;
    *changed = true;
    json_object *simple = json_object_new_object();
    json_object *kept = json_object_get(json_get(schema, "description"));
    if (about)
        json_object_object_del(schema, "description");
    bool ok = (!has_type || message_set(simple, "type", json_object_get(type), error)) &&
              spell_out(simple, about, schema, error);
    json_object_put(kept);
    return message_set(properties, name, simple, error) && ok;
}

/* Templates that spell schemas out fail on some, such as a list of types or a numbered default. */
static bool simplify_tools(json_object *tools, bool *changed, ingle_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_length(tools); i++) {
        json_object *properties =
            json_get(json_get(typing_function_at(tools, i), "parameters"), "properties");
        if (!json_object_is_type(properties, json_type_object))
            continue;
        json_object_iter property;
        json_object_object_foreachC(properties, property) {
            ok = ok && simplify_parameter(properties, property.key, changed, error);
        }
    }
    return ok;
}

bool chat_parameters_mend(const chat_format *format, const chat_template *template,
                          json_object *tools, bool *changed, ingle_error *error) {
    static bool (*const remedies[])(json_object *, bool *, ingle_error *) = {complete_tools,
                                                                             simplify_tools};
    prober probe = {format, template, .forgives_limits = true};
    bool ok = true;
    if (tools)
        probe_set_value(&probe, "tools", json_object_get(tools));
    for (size_t i = 0; ok && tools && i < COUNT_OF(remedies) && !probe_render(&probe, "[" USER "]");
         i++)
        ok = remedies[i](tools, changed, error);
    return probe_finish(&probe, ok ? error : NULL) && ok;
}
