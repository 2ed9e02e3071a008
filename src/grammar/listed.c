/* The values that a schema lists, in enum or const. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

unsigned value_type(const json_object *value) {
    static const unsigned types[] = {
        [json_type_null] = VALUE_NULL,     [json_type_boolean] = VALUE_BOOLEAN,
        [json_type_int] = VALUE_INTEGER,   [json_type_double] = VALUE_FRACTION,
        [json_type_string] = VALUE_STRING, [json_type_array] = VALUE_ARRAY,
        [json_type_object] = VALUE_OBJECT,
    };
    unsigned type = types[json_object_get_type(value)];
    double number = type == VALUE_FRACTION ? json_object_get_double(value) : 0.5;
    return number == floor(number) ? VALUE_INTEGER : type;
}

bool values_are_equal(json_object *a, json_object *b) {
    if (json_is_number(a) && json_is_number(b) &&
        json_object_get_type(a) != json_object_get_type(b))
        return json_object_get_double(a) == json_object_get_double(b);
    if (json_object_get_type(a) != json_object_get_type(b) || !(value_type(a) & VALUE_CONTAINER))
        return json_object_equal(a, b);
    if (json_object_is_type(a, json_type_array)) {
        size_t at = 0, count = json_length(a);
        while (at < count && count == json_length(b) &&
               values_are_equal(json_object_array_get_idx(a, at), json_object_array_get_idx(b, at)))
            at++;
        return at == count && count == json_length(b);
    }
    json_object_object_foreach(a, key, member) {
        json_object *other;
        if (!json_object_object_get_ex(b, key, &other) || !values_are_equal(member, other))
            return false;
    }
    return json_object_object_length(a) == json_object_object_length(b);
}

int32_t clause_listed_count(const clause *all) {
    if (all->is_spelt)
        return -1;
    json_object *listing = clause_find(all, "enum");
    return clause_find(all, "const") ? 1
           : listing                 ? (int32_t)json_length(json_get(listing, "enum"))
                                     : -1;
}

json_object *clause_listed_value(const clause *all, int32_t index) {
    json_object *constant = clause_find(all, "const");
    return constant ? json_get(constant, "const")
                    : json_object_array_get_idx(json_get(clause_find(all, "enum"), "enum"),
                                                (size_t)index);
}

size_t part_unlisted_count(const clause_part *part) {
    return part->role == ROLE_NOT_ENUM ? json_length(json_get(part->schema, "enum"))
                                       : part->role == ROLE_NOT_CONST;
}

json_object *part_unlisted_value(const clause_part *part, size_t index) {
    return part->role == ROLE_NOT_ENUM
               ? json_object_array_get_idx(json_get(part->schema, "enum"), index)
               : json_get(part->schema, "const");
}

/* ---- Whether the other keywords allow one ---------------------------------------------------- */

static bool part_lists(schema_compiler *self, const clause_part *part, json_object *value) {
    json_object *choices = part_get(part, "enum"), *constant;
    if (part_find(part, "const", &constant) && !values_are_equal(constant, value))
        return false;
    for (size_t i = 0; i < part_unlisted_count(part) && grammar_arena_spend(self->memory, 2); i++)
        if (values_are_equal(part_unlisted_value(part, i), value))
            return false;
    for (size_t i = 0; i < json_length(choices) && grammar_arena_spend(self->memory, 2); i++)
        if (values_are_equal(json_object_array_get_idx(choices, i), value))
            return true;
    return !choices;
}

static bool matches(schema_compiler *self, const char *pattern, size_t pattern_size, unsigned mode,
                    json_object *value, int32_t length) {
    text_set texts = grammar_regex(self->rules, pattern, pattern_size, mode | REGEX_COUNTED);
    size_t size = (size_t)json_object_get_string_len(value);
    return grammar_arena_spend(self->memory, (int64_t)size) && length >= texts.min &&
           length <= texts.max &&
           automaton_accepts(texts.machine, json_object_get_string(value), size);
}

static bool string_fits(schema_compiler *self, const clause *all, json_object *value) {
    const char *text = json_object_get_string(value);
    int32_t size = json_object_get_string_len(value), length = 0;
    for (int32_t at = 0; at < size; at++)
        length += (text[at] & 0xC0) != 0x80;
    FOR_PARTS (part, all) {
        bool must_fail = part->role == ROLE_NOT_PATTERN;
        json_object *pattern =
            must_fail ? json_get(part->schema, "pattern") : part_get(part, "pattern");
        const char *format = all->is_judged ? NULL : part_format(self, part, true);
        bool fails = pattern && matches(self, json_object_get_string(pattern),
                                        (size_t)json_object_get_string_len(pattern),
                                        must_fail || all->is_judged ? REGEX_POSSIBLE : 0, value,
                                        length) == must_fail;
        if (!schema_blame(self, part->schema, "pattern") || fails ||
            (format && !matches(self, format, strlen(format), 0, value, length)))
            return false;
    }
    return length >= clause_count(all, "minLength") && length <= clause_count(all, "maxLength");
}

static bool number_fits(schema_compiler *self, const clause *all, json_object *value) {
    const char *text = json_object_get_string(value);
    if (!clause_has_bounds(all) || (all->is_judged && !number_is_exact(text)))
        return true;
    number_range range = clause_range(self, all);
    return number_is_in(&range, text);
}

/* `source` is a schema whose enum is known to have the value, or NULL. */
static bool fits(schema_compiler *self, const clause *all, json_object *value,
                 const json_object *source) {
    unsigned type = value_type(value);
    if (!(type & all->types) || !grammar_arena_spend(self->memory, 8 + 8 * all->count))
        return false;
    FOR_PARTS (part, all)
        if ((part->schema != source || part->role != ROLE_OWN) && !part_lists(self, part, value))
            return false;
    return type & VALUE_NUMBER ? number_fits(self, all, value)
                               : type != VALUE_STRING || string_fits(self, all, value);
}

bool clause_may_accept(schema_compiler *self, const clause *all, json_object *value) {
    return fits(self, all, value, NULL);
}

bool clause_keeps_listed(schema_compiler *self, const clause *all, int32_t index) {
    return fits(self, all, clause_listed_value(all, index),
                clause_find(all, "const") ? NULL : clause_find(all, "enum"));
}

bool clause_looks_inside(const schema_compiler *self, const clause *all, json_object *value) {
    bool looks = clause_keyword_types(all) & value_type(value) ||
                 (all->place == PLACE_OUTERMOST && self->notation->kind != NOTATION_JSON);
    FOR_PARTS (part, all)
        looks |= schema_is_derived(part->schema) && !part_find(part, "const", NULL);
    return looks && value_type(value) & VALUE_CONTAINER;
}

/* ---- Writing --------------------------------------------------------------------------------- */

term schema_write_literal_string(schema_compiler *self, const char *text, size_t size) {
    static const char meant[] = "\"\\\n\r\t", letters[] = "\"\\nrt";
    grammar *rules = self->rules;
    bool is_raw = self->notation->kind == NOTATION_GEMMA;
    const automaton *texts = self->notation->texts;
    term rest = !texts || automaton_accepts(texts, text, size) ? self->quote : TERM_NEVER;
    while (size-- > 0 && rest) {
        const char *special = memchr(meant, text[size], sizeof meant - 1);
        char spelling[8] = {text[size]};
        if (!is_raw && special)
            snprintf(spelling, sizeof spelling, "\\%c", letters[special - meant]);
        else if (!is_raw && (uint8_t)text[size] < ' ')
            snprintf(spelling, sizeof spelling, "\\u%04x", (uint8_t)text[size]);
        rest = term_then(rules, term_string(rules, spelling), rest);
    }
    return term_then(rules, self->quote, rest);
}

static term write_literal(schema_compiler *self, json_object *value, value_place place);

static term write_literal_container(schema_compiler *self, json_object *value) {
    grammar *rules = self->rules;
    LIST_OF(term) parts = {0};
    bool is_object = json_object_is_type(value, json_type_object);
    (void)LIST_ADD(self->memory, parts, term_string(rules, is_object ? "{" : "["));
    for (size_t i = 0; i < json_length(value); i++) {
        term item = write_literal(self, json_object_array_get_idx(value, i), PLACE_INSIDE);
        (void)LIST_ADD(self->memory, parts, term_then(rules, i ? self->comma : self->space, item));
    }
    if (is_object) {
        json_object_object_foreach(value, key, member) {
            term whole = TERM_JOIN(rules, parts.count > 1 ? self->comma : self->space,
                                   schema_write_key(self, key, PLACE_INSIDE),
                                   write_literal(self, member, PLACE_INSIDE));
            (void)LIST_ADD(self->memory, parts, whole);
        }
    }
    term whole = TERM_JOIN(rules, term_join(rules, parts.items, parts.count),
                           parts.count > 1 ? self->space : TERM_EMPTY,
                           term_string(rules, is_object ? "}" : "]"));
    free(parts.items);
    return whole;
}

static term write_literal(schema_compiler *self, json_object *value, value_place place) {
    unsigned type = value_type(value);
    if (type & VALUE_CONTAINER)
        return write_literal_container(self, value);
    const char *text = value ? json_object_get_string(value) : "null";
    if (!text)
        return grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    if (type == VALUE_STRING)
        return schema_write_literal_string(self, text, (size_t)json_object_get_string_len(value));
    return type & VALUE_NUMBER ? term_string(self->rules, text)
                               : schema_write_word(self, text, place);
}

term schema_write_listed(schema_compiler *self, const clause *all, int32_t index) {
    json_object *value = clause_listed_value(all, index);
    if (!clause_keeps_listed(self, all, index))
        return TERM_NEVER;
    if (clause_looks_inside(self, all, value)) {
        clause spelt = *all;
        spelt.is_spelt = true;
        clause_add(self, &spelt, schema_spell(self, value));
        return clause_rule(self, &spelt);
    }
    const char *text =
        json_object_is_type(value, json_type_double) ? json_object_get_string(value) : NULL;
    if (text && !(all->types & VALUE_FRACTION) &&
        !strpbrk(text, "eE")) /* 1.0 is no integer in draft 4 */
        return term_bytes(self->rules, text, strcspn(text, "."));
    if (value_type(value) != VALUE_STRING || all->place != PLACE_TAGGED)
        return write_literal(self, value, all->place);
    size_t size = (size_t)json_object_get_string_len(value);
    text = json_object_get_string(value);
    return automaton_accepts(all->bare_text, text, size) ? term_bytes(self->rules, text, size)
                                                         : TERM_NEVER;
}
