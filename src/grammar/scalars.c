/* Strings, numbers and words. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

enum { FREE_DIGITS = 18 }; /* on each side of the point, in a number that has no bounds */

/* ---- Strings --------------------------------------------------------------------------------- */

const char *part_format(const schema_compiler *self, const clause_part *part, bool is_wide) {
    const char *name = json_object_get_string(part_get(part, "format"));
    if (!name || (strcmp(name, "time") == 0 && part_get(part, "pattern")))
        return NULL; /* Zod's times have no offset, which the format would demand */
    return schema_format_pattern(name, self->draft, is_wide);
}

static void narrow(schema_compiler *self, text_set *texts, const char *pattern, size_t size) {
    text_set own = grammar_regex(self->rules, pattern, size, REGEX_COUNTED);
    *texts = (text_set){grammar_both(self->rules, texts->machine, own.machine),
                        MAX(texts->min, own.min), MIN(texts->max, own.max)};
}

static const automaton *unlisted_texts(schema_compiler *self, const clause_part *part) {
    buffer expression = {0};
    buffer_add_string(&expression, "(?!)");
    for (size_t i = 0; i < part_unlisted_count(part); i++) {
        json_object *value = part_unlisted_value(part, i);
        if (value_type(value) != VALUE_STRING)
            continue;
        buffer_add_byte(&expression, '|');
        regex_add_literal(&expression, json_object_get_string(value),
                          (size_t)json_object_get_string_len(value));
    }
    if (expression.failed)
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_MEMORY, "out of memory");
    text_set texts =
        grammar_regex(self->rules, buffer_string(&expression), expression.size, REGEX_WHOLE);
    buffer_free(&expression);
    return texts.machine;
}

text_set clause_texts(schema_compiler *self, const clause *all) {
    grammar *rules = self->rules;
    text_set texts = {automaton_anything(self->memory), clause_count(all, "minLength"),
                      clause_count(all, "maxLength")};
    FOR_PARTS (part, all) {
        json_object *pattern = part->role == ROLE_NOT_PATTERN ? json_get(part->schema, "pattern")
                                                              : part_get(part, "pattern");
        const char *text = json_object_get_string(pattern),
                   *format = part_format(self, part, false);
        size_t size = (size_t)json_object_get_string_len(pattern);
        if (part->role == ROLE_NOT_PATTERN)
            texts.machine = grammar_without(
                rules, texts.machine, grammar_regex(rules, text, size, REGEX_POSSIBLE).machine);
        else if (pattern)
            narrow(self, &texts, text, size);
        schema_blame(self, part->schema, "pattern");
        if (format)
            narrow(self, &texts, format, strlen(format));
        schema_blame(self, part->schema, "format");
        if (part_unlisted_count(part))
            texts.machine = grammar_without(rules, texts.machine, unlisted_texts(self, part));
    }
    return texts;
}

static const automaton *quotable(schema_compiler *self, const automaton *texts) {
    return self->notation->texts ? grammar_both(self->rules, texts, self->notation->texts) : texts;
}

term schema_write_string(schema_compiler *self, text_set texts) {
    notation_kind kind = self->notation->kind;
    text_style style = kind == NOTATION_GEMMA    ? STYLE_RAW
                       : kind == NOTATION_PYTHON ? STYLE_PYTHON
                                                 : STYLE_JSON;
    return TERM_JOIN(
        self->rules, self->quote,
        term_text(self->rules, quotable(self, texts.machine), style, texts.min, texts.max),
        self->quote);
}

static term write_free_string(schema_compiler *self, const clause *all) {
    text_set texts = clause_texts(self, all);
    term whole =
        all->place == PLACE_TAGGED
            ? term_text(self->rules, grammar_both(self->rules, texts.machine, all->bare_text),
                        STYLE_RAW, texts.min, texts.max)
            : schema_write_string(self, texts);
    const char *keyword = texts.min > clause_count(all, "minLength") ? "pattern" : "minLength";
    if (texts.min > 0)
        schema_blame(self, clause_find(all, keyword), keyword);
    return whole;
}

/* ---- Numbers --------------------------------------------------------------------------------- */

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
    FOR_PARTS (part, all) {
        add_bounds(&range, part, false);
        add_bounds(&range, part, true);
        json_object *step = part_get(part, "multipleOf");
        if (step && !number_step(&range, json_object_get_string(step)))
            schema_fail(self, part->schema, "multipleOf", INGLE_ERROR_UNSUPPORTED,
                        "it must be positive, below 1e%d, and of at most %d decimal places",
                        NUMBER_WHOLE_DIGITS, NUMBER_PLACES);
    }
    FOR_PARTS (part, all)
        if (part->role == ROLE_NOT_MULTIPLE)
            number_avoid(&range, json_object_get_string(json_get(part->schema, "multipleOf")));
    return range;
}

bool clause_has_bounds(const clause *all) {
    return clause_find(all, "minimum") || clause_find(all, "maximum") ||
           clause_find(all, "exclusiveMinimum") || clause_find(all, "exclusiveMaximum") ||
           clause_find(all, "multipleOf") || clause_has_role(all, ROLE_NOT_MULTIPLE);
}

typedef LIST_OF(number_range) range_list;

/* What lies between the numbers that it must not be. */
static range_list list_ranges(schema_compiler *self, const clause *all) {
    range_list ranges = {0};
    number_range whole = clause_range(self, all);
    if (!(all->types & VALUE_INTEGER))
        number_avoid(&whole, "1");
    (void)LIST_ADD(self->memory, ranges, whole);
    FOR_PARTS (part, all)
        for (size_t i = 0; i < part_unlisted_count(part); i++) {
            json_object *value = part_unlisted_value(part, i);
            for (size_t at = json_is_number(value) ? ranges.count : 0;
                 at-- > 0 && grammar_arena_spend(self->memory, 32);) {
                number_range below = ranges.items[at], above = below;
                number_bound(&below, json_object_get_string(value), true, true);
                number_bound(&above, json_object_get_string(value), false, true);
                ranges.items[at] = number_is_empty(&below) ? above : below;
                if (!number_is_empty(&below) && !number_is_empty(&above))
                    (void)LIST_ADD(self->memory, ranges, above);
            }
        }
    return ranges;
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
    range_list ranges = list_ranges(self, all);
    term ways = TERM_NEVER;
    if (ranges.count == 1 && all->types & VALUE_INTEGER && !clause_has_bounds(all) &&
        ranges.items->low == number_any(is_integer).low &&
        ranges.items->high == number_any(is_integer).high)
        ways = write_free_number(self->rules, is_integer);
    else
        for (size_t i = 0; i < ranges.count; i++)
            ways =
                term_or(self->rules, ways, term_number(self->rules, &ranges.items[i], is_integer));
    free(ranges.items);
    return ways;
}

/* ---- All of them ----------------------------------------------------------------------------- */

/* Templates write Python's words between tags too, so models have learnt them there. */
term schema_write_word(schema_compiler *self, const char *json, value_place place) {
    const char *python = *json == 'n' ? "None" : *json == 't' ? "True" : "False";
    bool has_both = self->notation->kind == NOTATION_PYTHON || place == PLACE_TAGGED;
    return term_or(self->rules, term_string(self->rules, json),
                   has_both ? term_string(self->rules, python) : TERM_NEVER);
}

static const struct {
    const char *json;
    unsigned type;
} words[] = {{"null", VALUE_NULL}, {"true", VALUE_BOOLEAN}, {"false", VALUE_BOOLEAN}};

static bool allows_word(const clause *all, unsigned types, size_t word) {
    FOR_PARTS (part, all)
        for (size_t i = 0; types & words[word].type && i < part_unlisted_count(part); i++) {
            json_object *value = part_unlisted_value(part, i);
            if (value_type(value) == words[word].type &&
                (!value || json_object_get_boolean(value) == (word == 1)))
                return false;
        }
    return types & words[word].type;
}

term schema_write_scalars(schema_compiler *self, const clause *all, unsigned types) {
    grammar *rules = self->rules;
    term ways = TERM_NEVER;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (allows_word(all, types, i))
            ways = term_or(rules, ways, schema_write_word(self, words[i].json, all->place));
    if (types & VALUE_NUMBER)
        ways = term_or(rules, ways, write_number(self, all));
    return types & VALUE_STRING ? term_or(rules, ways, write_free_string(self, all)) : ways;
}

int32_t clause_scalar_count(schema_compiler *self, const clause *all, int32_t most) {
    unsigned types = clause_meant_types(all);
    int64_t count = 0;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        count += allows_word(all, types, i);
    range_list ranges = types & VALUE_NUMBER ? list_ranges(self, all) : (range_list){0};
    for (size_t i = 0; i < ranges.count; i++)
        count += number_count(&ranges.items[i], most);
    free(ranges.items);
    if (types & VALUE_STRING && count < most) {
        text_set texts = clause_texts(self, all);
        count += automaton_count(self->memory, quotable(self, texts.machine), texts.min, texts.max,
                                 most);
    }
    return (int32_t)MIN(count, most);
}
