/* Strings, numbers and words, and the values that a schema lists. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { FREE_DIGITS = 18 }; /* on each side of the point, in a number that has no bounds */

/* ---- What the keywords allow ----------------------------------------------------------------- */

/* Zod gives the formats of its own a pattern too, and that says all that they mean. */
static const char *pattern_of_format(schema_compiler *self, const clause_part *part) {
    const char *name = json_object_get_string(part_get(part, "format"));
    const char *pattern = name ? schema_format_pattern(name) : "";
    if (name && strcmp(name, "time") == 0 && part_get(part, "pattern"))
        return ""; /* Zod's times have no offset, which the format would demand */
    if (!pattern && !part_get(part, "pattern"))
        schema_fail(self, part->schema, "format", INGLE_ERROR_UNSUPPORTED,
                    "this format cannot be enforced; give a pattern as well, or instead");
    return pattern ? pattern : "";
}

static const automaton *pattern_of(schema_compiler *self, const clause_part *part) {
    json_object *pattern = part_get(part, "pattern");
    const automaton *texts = pattern ? grammar_pattern(self->rules, json_object_get_string(pattern),
                                                       (size_t)json_object_get_string_len(pattern))
                                     : automaton_anything(self->shop);
    schema_blame(self, part->schema, "pattern");
    return texts;
}

const automaton *clause_texts(schema_compiler *self, const clause *all) {
    const automaton *texts = automaton_anything(self->shop);
    for (const clause_part *part = all->parts; part < all->parts + all->count && texts; part++) {
        texts = automaton_both(self->shop, texts, pattern_of(self, part));
        schema_blame(self, part->schema, "pattern");
        const char *format = pattern_of_format(self, part);
        if (*format)
            texts = automaton_both(self->shop, texts,
                                   grammar_pattern(self->rules, format, strlen(format)));
        schema_blame(self, part->schema, "format");
    }
    return texts;
}

static void add_bounds(number_range *range, const clause_part *part, bool is_upper) {
    json_object *inclusive = part_get(part, is_upper ? "maximum" : "minimum");
    json_object *exclusive = part_get(part, is_upper ? "exclusiveMaximum" : "exclusiveMinimum");
    if (json_is_number(exclusive))
        number_bound(range, json_object_get_string(exclusive), is_upper, true);
    if (inclusive)
        number_bound(range, json_object_get_string(inclusive), is_upper,
                     !json_is_number(exclusive) && json_object_get_boolean(exclusive));
}

number_range clause_range(schema_compiler *self, const clause *all) {
    number_range range = number_any(!(all->types & VALUE_FRACTION));
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++) {
        add_bounds(&range, part, false);
        add_bounds(&range, part, true);
        json_object *step = part_get(part, "multipleOf");
        if (step && !number_step(&range, json_object_get_string(step)))
            schema_fail(self, part->schema, "multipleOf", INGLE_ERROR_UNSUPPORTED,
                        "it must be positive, below 1e%d, and of at most %d decimal places",
                        NUMBER_WHOLE_DIGITS, NUMBER_PLACES);
    }
    return range;
}

static bool has_bounds(const clause *all) {
    return clause_find(all, "minimum") || clause_find(all, "maximum") ||
           clause_find(all, "exclusiveMinimum") || clause_find(all, "exclusiveMaximum") ||
           clause_find(all, "multipleOf");
}

/* ---- Listed values --------------------------------------------------------------------------- */

int32_t clause_listed_count(const clause *all) {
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

static unsigned type_of(const json_object *value) {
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

static bool are_equal(json_object *a, json_object *b) {
    if (json_is_number(a) && json_is_number(b) &&
        json_object_get_type(a) != json_object_get_type(b))
        return json_object_get_double(a) == json_object_get_double(b);
    return json_object_equal(a, b);
}

bool clause_lists_again(const clause *all, int32_t index) {
    int32_t at = 0;
    while (at < index && !are_equal(clause_listed_value(all, at), clause_listed_value(all, index)))
        at++;
    return at < index;
}

static bool part_lists(schema_compiler *self, const clause_part *part, json_object *value) {
    json_object *choices = part_get(part, "enum"), *constant;
    if (!part->choice && json_object_object_get_ex(part->schema, "const", &constant) &&
        !are_equal(constant, value))
        return false;
    for (size_t i = 0; i < json_length(choices) && workshop_spend(self->shop, 2); i++)
        if (are_equal(json_object_array_get_idx(choices, i), value))
            return true;
    return !choices;
}

/* A text that the schema itself spells out is taken to be of its format. */
static bool string_fits(schema_compiler *self, const clause *all, json_object *value) {
    const char *text = json_object_get_string(value);
    int32_t size = json_object_get_string_len(value), length = 0;
    for (int32_t at = 0; at < size; at++)
        length += (text[at] & 0xC0) != 0x80;
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++)
        if (!workshop_spend(self->shop, size) ||
            !automaton_accepts(pattern_of(self, part), text, (size_t)size))
            return false;
    return length >= clause_count(all, "minLength") && length <= clause_count(all, "maxLength");
}

/* `source` is a schema whose enum is known to have the value, or NULL. */
static bool fits(schema_compiler *self, const clause *all, json_object *value,
                 const json_object *source) {
    unsigned type = type_of(value);
    if (!(type & all->types) || !workshop_spend(self->shop, 8 + 8 * all->count))
        return false;
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++)
        if (part->schema != source && !part_lists(self, part, value))
            return false;
    if (type & VALUE_NUMBER && has_bounds(all)) {
        number_range range = clause_range(self, all);
        return number_is_in(&range, json_object_get_string(value));
    }
    return type != VALUE_STRING || string_fits(self, all, value);
}

bool clause_may_accept(schema_compiler *self, const clause *all, json_object *value) {
    return fits(self, all, value, NULL);
}

/* ---- Writing --------------------------------------------------------------------------------- */

term schema_write_string(schema_compiler *self, const automaton *texts, int32_t min, int32_t max) {
    notation_kind kind = self->notation->kind;
    text_style style = kind == NOTATION_GEMMA    ? STYLE_RAW
                       : kind == NOTATION_PYTHON ? STYLE_PYTHON
                                                 : STYLE_JSON;
    if (self->notation->texts)
        texts = automaton_both(self->shop, texts, self->notation->texts);
    return TERM_JOIN(self->rules, self->quote, term_text(self->rules, texts, style, min, max),
                     self->quote);
}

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

/* Templates write Python's words between tags too, so models have learnt them there. */
static term write_word(schema_compiler *self, const char *json, value_place place) {
    const char *python = *json == 'n' ? "None" : *json == 't' ? "True" : "False";
    bool has_both = self->notation->kind == NOTATION_PYTHON || place == PLACE_TAGGED;
    return term_or(self->rules, term_string(self->rules, json),
                   has_both ? term_string(self->rules, python) : TERM_NEVER);
}

static term write_literal(schema_compiler *self, json_object *value, value_place place);

static term write_literal_container(schema_compiler *self, json_object *value) {
    grammar *rules = self->rules;
    LIST_OF(term) parts = {0};
    bool is_object = json_object_is_type(value, json_type_object);
    (void)LIST_ADD(self->shop, parts, term_string(rules, is_object ? "{" : "["));
    for (size_t i = 0; i < json_length(value); i++) {
        term item = write_literal(self, json_object_array_get_idx(value, i), PLACE_INSIDE);
        (void)LIST_ADD(self->shop, parts, term_then(rules, i ? self->comma : self->space, item));
    }
    if (is_object) {
        json_object_object_foreach(value, key, member) {
            term whole = TERM_JOIN(rules, parts.count > 1 ? self->comma : self->space,
                                   schema_write_key(self, key, PLACE_INSIDE),
                                   write_literal(self, member, PLACE_INSIDE));
            (void)LIST_ADD(self->shop, parts, whole);
        }
    }
    term whole = TERM_JOIN(rules, term_join(rules, parts.items, parts.count),
                           parts.count > 1 ? self->space : TERM_EMPTY,
                           term_string(rules, is_object ? "}" : "]"));
    free(parts.items);
    return whole;
}

static term write_literal(schema_compiler *self, json_object *value, value_place place) {
    unsigned type = type_of(value);
    if (type & (VALUE_ARRAY | VALUE_OBJECT))
        return write_literal_container(self, value);
    const char *text = value ? json_object_get_string(value) : "null";
    if (!text)
        return workshop_fail(self->shop, INGLE_ERROR_MEMORY, "out of memory");
    if (type == VALUE_STRING)
        return schema_write_literal_string(self, text, (size_t)json_object_get_string_len(value));
    return type & VALUE_NUMBER ? term_string(self->rules, text) : write_word(self, text, place);
}

static void check_container(schema_compiler *self, const clause *all) {
    json_object *listing =
        clause_find(all, "const") ? clause_find(all, "const") : clause_find(all, "enum");
    if (clause_keyword_types(all) & (VALUE_ARRAY | VALUE_OBJECT) ||
        (all->place == PLACE_OUTERMOST && self->notation->kind != NOTATION_JSON))
        schema_fail(
            self, listing, clause_find(all, "const") ? "const" : "enum", INGLE_ERROR_UNSUPPORTED,
            "an array or an object cannot be listed here, or beside keywords about its insides");
}

term schema_write_listed(schema_compiler *self, const clause *all, int32_t index) {
    json_object *value = clause_listed_value(all, index);
    if (!fits(self, all, value, clause_find(all, "const") ? NULL : clause_find(all, "enum")))
        return TERM_NEVER;
    if (type_of(value) & (VALUE_ARRAY | VALUE_OBJECT))
        check_container(self, all);
    if (type_of(value) != VALUE_STRING || all->place != PLACE_TAGGED)
        return write_literal(self, value, all->place);
    const char *text = json_object_get_string(value);
    size_t size = (size_t)json_object_get_string_len(value);
    return automaton_accepts(all->bare_text, text, size) ? term_bytes(self->rules, text, size)
                                                         : TERM_NEVER;
}

static term write_free_number(grammar *rules, bool is_integer) {
    term digit = term_byte(rules, '0', '9'), zero = term_string(rules, "0");
    term whole =
        term_then(rules, term_byte(rules, '1', '9'), term_repeat(rules, digit, 0, FREE_DIGITS - 1));
    term sign = term_maybe(rules, term_string(rules, "-"));
    if (is_integer)
        return term_or(rules, zero, term_then(rules, sign, whole));
    term fraction =
        term_then(rules, term_string(rules, "."), term_repeat(rules, digit, 1, FREE_DIGITS));
    term exponent =
        TERM_JOIN(rules, term_or(rules, term_string(rules, "e"), term_string(rules, "E")),
                  term_or(rules, sign, term_string(rules, "+")), term_repeat(rules, digit, 1, 2));
    return TERM_JOIN(rules, sign, term_or(rules, zero, whole), term_maybe(rules, fraction),
                     term_maybe(rules, exponent));
}

static term write_number(schema_compiler *self, const clause *all) {
    bool is_integer = !(all->types & VALUE_FRACTION);
    if (!has_bounds(all))
        return write_free_number(self->rules, is_integer);
    number_range range = clause_range(self, all);
    return term_number(self->rules, &range, is_integer);
}

static term write_free_string(schema_compiler *self, const clause *all) {
    const automaton *texts = clause_texts(self, all);
    int32_t min = clause_count(all, "minLength"), max = clause_count(all, "maxLength");
    term whole = all->place == PLACE_TAGGED
                     ? term_text(self->rules, automaton_both(self->shop, texts, all->bare_text),
                                 STYLE_RAW, min, max)
                     : schema_write_string(self, texts, min, max);
    if (min > 0)
        schema_blame(self, clause_find(all, "minLength"), "minLength");
    return whole;
}

term schema_write_scalars(schema_compiler *self, const clause *all, unsigned types) {
    grammar *rules = self->rules;
    term ways = types & VALUE_NULL ? write_word(self, "null", all->place) : TERM_NEVER;
    if (types & VALUE_BOOLEAN)
        ways = term_or(rules, ways,
                       term_or(rules, write_word(self, "true", all->place),
                               write_word(self, "false", all->place)));
    if (types & VALUE_NUMBER)
        ways = term_or(rules, ways, write_number(self, all));
    return types & VALUE_STRING ? term_or(rules, ways, write_free_string(self, all)) : ways;
}
