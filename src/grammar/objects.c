/* An object's named members come in the schema's order, and any others after them. */
#include "grammar/compiler.h"

#include "base/memory.h"
#include "grammar/regex.h"

#include <string.h>

#define BARE_KEY "^[A-Za-z_][\\w-]*$"
#define TAGGED_KEY "^[^<>\\x00-\\x1f]+$"

enum { MAX_BARE_KEY = 64, MAX_KEY_PATTERNS = 6 }; /* characters; and patterns, in all their mixes */

typedef struct object_writer {
    schema_compiler *compiler;
    const clause *all;
    clause keys;     /* by propertyNames */
    numbering names; /* each with its NUL; the value says whether it is required */
    bool has_tags;
    term open, first_gap, gap, last_gap, close;
} object_writer;

static const automaton *pattern_text(schema_compiler *self, const char *pattern) {
    return grammar_pattern(self->rules, pattern, strlen(pattern));
}

/* ---- Keys ------------------------------------------------------------------------------------ */

static bool has_tags(const schema_compiler *self, value_place place) {
    return place == PLACE_OUTERMOST && self->notation->kind == NOTATION_TAGS;
}

static bool has_keywords(const schema_compiler *self, value_place place) {
    return place == PLACE_OUTERMOST && self->notation->kind == NOTATION_PYTHON;
}

/* The keys that need no quotes, or NULL. */
static const automaton *bare_keys(schema_compiler *self, value_place place) {
    if (has_tags(self, place))
        return pattern_text(self, TAGGED_KEY);
    return has_keywords(self, place) || self->notation->kind == NOTATION_GEMMA
               ? pattern_text(self, BARE_KEY)
               : NULL;
}

static term frame_key(schema_compiler *self, term key, value_place place) {
    grammar *rules = self->rules;
    if (has_tags(self, place))
        return TERM_JOIN(rules, self->notation->before_key, key, self->notation->after_key);
    return TERM_JOIN(rules, key, term_string(rules, has_keywords(self, place) ? "=" : ":"),
                     term_maybe(rules, term_string(rules, " ")));
}

term schema_write_key(schema_compiler *self, const char *key, value_place place) {
    size_t size = strlen(key);
    if (size <= 4 * (size_t)MAX_BARE_KEY && automaton_accepts(bare_keys(self, place), key, size))
        return frame_key(self, term_bytes(self->rules, key, size), place);
    return has_tags(self, place)
               ? TERM_NEVER
               : frame_key(self, schema_write_literal_string(self, key, size), place);
}

static term write_other_key(object_writer *self, const automaton *keys) {
    schema_compiler *compiler = self->compiler;
    int32_t min = clause_count(&self->keys, "minLength"),
            max = clause_count(&self->keys, "maxLength");
    const automaton *bare = bare_keys(compiler, self->all->place);
    term key = term_text(compiler->rules, automaton_both(compiler->shop, keys, bare), STYLE_RAW,
                         min, MIN(max, MAX_BARE_KEY));
    if (!self->has_tags)
        key = term_or(compiler->rules, key, schema_write_string(compiler, keys, min, max));
    return frame_key(compiler, key, self->all->place);
}

/* ---- Members --------------------------------------------------------------------------------- */

/* `name` is NULL for a member that the schema does not name. */
static term write_member(object_writer *self, term key, const char *name, clause *value) {
    schema_compiler *compiler = self->compiler;
    const schema_notation *notation = compiler->notation;
    if (!self->has_tags)
        return term_then(compiler->rules, key, clause_rule(compiler, value));
    value->place = PLACE_TAGGED;
    value->bare_text = notation->bare_text(notation->user, name);
    return TERM_JOIN(compiler->rules, key, clause_rule(compiler, value), notation->after_value);
}

static term write_named(object_writer *self, const char *name) {
    schema_compiler *compiler = self->compiler;
    if (self->keys.count || self->keys.types != VALUE_ANY) {
        json_object *key = json_object_new_string(name);
        bool is_allowed = key ? clause_may_accept(compiler, &self->keys, key)
                              : workshop_fail(compiler->shop, INGLE_ERROR_MEMORY, "out of memory");
        json_object_put(key);
        if (!is_allowed)
            return TERM_NEVER;
    }
    clause value = clause_inside(self->all);
    clause_add_member(compiler, &value, self->all, name);
    return write_member(self, schema_write_key(compiler, name, self->all->place), name, &value);
}

/* Members that the schema does not name are written only where it speaks of them, or names none. */
static bool invites_others(const clause *all) {
    return !clause_find(all, "properties") || clause_find(all, "additionalProperties") ||
           clause_find(all, "patternProperties");
}

typedef struct key_pattern {
    const clause_part *part;
    const automaton *keys;
    json_object *schema;
} key_pattern;

static size_t list_patterns(object_writer *self, key_pattern patterns[MAX_KEY_PATTERNS]) {
    size_t count = 0;
    for (const clause_part *part = self->all->parts; part < self->all->parts + self->all->count;
         part++) {
        json_object *own = part_get(part, "patternProperties");
        if (!own)
            continue;
        json_object_object_foreach(own, pattern, schema) {
            if (count == MAX_KEY_PATTERNS)
                return schema_fail(self->compiler, part->schema, "patternProperties",
                                   INGLE_ERROR_LIMIT, "it is limited to %d patterns",
                                   MAX_KEY_PATTERNS);
            patterns[count++] = (key_pattern){part, pattern_text(self->compiler, pattern), schema};
        }
        schema_blame(self->compiler, part->schema, "patternProperties");
    }
    return count;
}

static const automaton *unnamed_keys(object_writer *self) {
    schema_compiler *compiler = self->compiler;
    buffer named = {0};
    buffer_add_string(&named, "\\x00"); /* which readers of JSON cut keys at */
    for (size_t i = 0; i < self->names.keys.count; i++) {
        const numbered_key *name = &self->names.keys.items[i];
        buffer_add_string(&named, i ? "|" : "|^(");
        regex_add_literal(&named, name->bytes, name->size - 1);
    }
    buffer_add_string(&named, self->names.keys.count ? ")$" : "");
    if (named.failed)
        (void)workshop_fail(compiler->shop, INGLE_ERROR_MEMORY, "out of memory");
    const automaton *taken = grammar_pattern(compiler->rules, buffer_string(&named), named.size);
    buffer_free(&named);
    return automaton_without(compiler->shop, clause_texts(compiler, &self->keys), taken);
}

/* For the keys that match just the patterns whose bits are in `mix`. */
static clause value_for_mix(object_writer *self, const key_pattern *patterns, size_t count,
                            unsigned mix) {
    clause value = clause_inside(self->all);
    for (const clause_part *part = self->all->parts; part < self->all->parts + self->all->count;
         part++) {
        bool has_matched = false;
        for (size_t i = 0; i < count; i++)
            if (mix >> i & 1 && patterns[i].part == part) {
                clause_add(self->compiler, &value, patterns[i].schema);
                has_matched = true;
            }
        if (!has_matched)
            clause_add(self->compiler, &value, part_get(part, "additionalProperties"));
    }
    return value;
}

static term write_unnamed(object_writer *self) {
    workshop *shop = self->compiler->shop;
    key_pattern patterns[MAX_KEY_PATTERNS];
    size_t count = list_patterns(self, patterns);
    if (!invites_others(self->all) || !(self->keys.types & VALUE_STRING) ||
        clause_listed_count(&self->keys) >= 0)
        return TERM_NEVER;
    term ways = TERM_NEVER;
    bool needs_match = count && !clause_find(self->all, "additionalProperties");
    for (unsigned mix = needs_match; mix < 1u << count; mix++) {
        clause value = value_for_mix(self, patterns, count, mix);
        const automaton *keys = value.types ? unnamed_keys(self) : NULL;
        for (size_t i = 0; i < count; i++)
            keys =
                (mix >> i & 1 ? automaton_both : automaton_without)(shop, keys, patterns[i].keys);
        if (keys)
            ways = term_or(self->compiler->rules, ways,
                           write_member(self, write_other_key(self, keys), NULL, &value));
    }
    return ways;
}

/* ---- The object ------------------------------------------------------------------------------ */

static void add_name(object_writer *self, const char *name, bool is_required) {
    int32_t number = numbering_add(self->compiler->shop, &self->names, name, strlen(name) + 1);
    if (number >= 0)
        self->names.keys.items[number].value |= is_required;
}

static void gather_names(object_writer *self) {
    const clause_part *first = self->all->parts, *end = first + self->all->count;
    for (const clause_part *part = first; part < end; part++) {
        json_object *properties = part_get(part, "properties");
        clause_add(self->compiler, &self->keys, part_get(part, "propertyNames"));
        if (!properties)
            continue;
        json_object_object_foreach(properties, name, schema) {
            (void)schema;
            add_name(self, name, false);
        }
    }
    for (int32_t i = 0; invites_others(self->all) && i < clause_listed_count(&self->keys); i++)
        if (json_object_is_type(clause_listed_value(&self->keys, i), json_type_string))
            add_name(self, json_object_get_string(clause_listed_value(&self->keys, i)), false);
    for (const clause_part *part = first; part < end; part++) {
        json_object *required = part_get(part, "required");
        const char *tag = clause_tag(self->all, part);
        if (tag)
            add_name(self, tag, true);
        for (size_t i = 0; i < json_length(required); i++)
            add_name(self, json_object_get_string(json_object_array_get_idx(required, i)), true);
    }
    clause_part choice = clause_take_choice(&self->keys);
    if (choice.schema)
        schema_fail(self->compiler, choice.schema, choice.choice, INGLE_ERROR_UNSUPPORTED,
                    "it cannot be enforced in propertyNames");
}

/* What follows the named members, when `count` of them were written. The model could give one
 * other key twice, so others add no more than one to what is sure. */
static term write_ending(object_writer *self, term other, int32_t count, int32_t min, int32_t max) {
    grammar *rules = self->compiler->rules;
    term ways = count >= min ? (count ? self->last_gap : TERM_EMPTY) : TERM_NEVER;
    if (count + 1 >= min && count < max) {
        term more = term_repeat(rules, term_then(rules, self->gap, other), 0,
                                max == UNBOUNDED ? max : max - count - 1);
        ways = term_or(
            rules, ways,
            TERM_JOIN(rules, count ? self->gap : self->first_gap, other, more, self->last_gap));
    }
    return term_then(rules, ways, self->close);
}

/* Works backwards. rests[n] is what may follow once n members have been written; without a
 * maxProperties, the last stands for any more as well. */
static term write_members(object_writer *self) {
    schema_compiler *compiler = self->compiler;
    grammar *rules = compiler->rules;
    int32_t min = clause_count(self->all, "minProperties"),
            max = clause_count(self->all, "maxProperties");
    int32_t count = (int32_t)self->names.keys.count;
    int32_t last = MIN(max == UNBOUNDED ? MAX(min, 1) : max, count);
    term other = write_unnamed(self);
    if (other && min > count + 1 && min <= max)
        return schema_fail(compiler, clause_find(self->all, "minProperties"), "minProperties",
                           INGLE_ERROR_UNSUPPORTED,
                           "it cannot be enforced above 1 for members that are not named");
    term *rests = workshop_array(compiler->shop, (size_t)last + 1, sizeof *rests);
    for (int32_t n = 0; rests && n <= last; n++)
        rests[n] = write_ending(self, other, n, min, max);
    for (int32_t i = count - 1; rests && i >= 0 && workshop_spend(compiler->shop, last); i--) {
        const numbered_key *name = &self->names.keys.items[i];
        term member = write_named(self, name->bytes);
        for (int32_t n = 0; n <= MIN(i, last); n++) {
            term with = TERM_JOIN(rules, n ? self->gap : self->first_gap, member,
                                  n < max ? rests[MIN(n + 1, last)] : TERM_NEVER);
            rests[n] = term_or(rules, with, name->value ? TERM_NEVER : rests[n]);
        }
    }
    return rests ? term_then(rules, self->open, rests[0]) : TERM_NEVER;
}

term schema_write_object(schema_compiler *compiler, const clause *all) {
    grammar *rules = compiler->rules;
    object_writer self = {compiler, all, clause_any(), .has_tags = has_tags(compiler, all->place)};
    bool is_call = has_keywords(compiler, all->place);
    self.open = self.has_tags ? TERM_EMPTY : term_string(rules, is_call ? "(" : "{");
    self.first_gap = self.last_gap = self.has_tags ? TERM_EMPTY : compiler->space;
    self.gap = self.has_tags ? TERM_EMPTY : compiler->comma;
    self.close = self.has_tags ? compiler->notation->end : term_string(rules, is_call ? ")" : "}");
    gather_names(&self);
    term whole = write_members(&self);
    numbering_free(&self.names);
    return whole;
}
