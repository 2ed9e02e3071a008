/* An object's named members come in the schema's order, and any others after them. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

#define BARE_KEY "^[A-Za-z_][\\w-]*$"
#define TAGGED_KEY "^[^<>\\x00-\\x1f]+$"
#define TRIMMED_KEY "^[^\\s\"']([^\"']*[^\\s\"'])?$" /* which a reader of tags leaves as it is */

enum { MAX_BARE_KEY = 64, MAX_KEY_PATTERNS = 64 }; /* characters; and patterns */
enum { FEW_KEY_PATTERNS = 6 }; /* among more, a key that is not named matches two at most */

typedef struct key_pattern {
    const clause_part *part;
    const automaton *sure, *possible;
    json_object *schema;
} key_pattern;

typedef struct object_writer {
    schema_compiler *compiler;
    const clause *all;
    clause_list keys; /* the cases of propertyNames */
    numbering names;
    LIST_OF(key_pattern) patterns;
    int32_t min, max;
    term other;          /* a member that is not named */
    int32_t other_count; /* at least so many keys are there for those, up to `min` */
    bool has_tags;
    term first_gap, gap, last_gap, empty, close;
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
        return TERM_JOIN(rules, term_mark(rules, MARK_TAG_KEY), key, self->notation->after_key);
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

static term write_other_key(object_writer *self, text_set keys) {
    schema_compiler *compiler = self->compiler;
    grammar *rules = compiler->rules;
    text_set bare = {grammar_both(rules, keys.machine, bare_keys(compiler, self->all->place)),
                     keys.min, MIN(keys.max, MAX_BARE_KEY)};
    if (self->has_tags) {
        bare.machine = grammar_both(rules, bare.machine, pattern_text(compiler, TRIMMED_KEY));
        keys = bare;
    } else if (compiler->notation->texts) {
        keys.machine = grammar_both(rules, keys.machine, compiler->notation->texts);
    }
    term key = term_or(rules, term_text(rules, bare.machine, STYLE_RAW, bare.min, bare.max),
                       self->has_tags ? TERM_NEVER : schema_write_string(compiler, keys));
    if (key && self->other_count > 1)
        self->other_count =
            automaton_count(compiler->memory, keys.machine, keys.min, keys.max, self->other_count);
    return frame_key(compiler, term_then(rules, key, term_mark(rules, MARK_GUARD)),
                     self->all->place);
}

/* ---- Members --------------------------------------------------------------------------------- */

/* `name` is NULL for a member that the schema does not name. */
static term write_member(object_writer *self, term key, const char *name, clause *value) {
    schema_compiler *compiler = self->compiler;
    const schema_notation *notation = compiler->notation;
    if (compiler->effort.only_outline)
        value->count = 0;
    if (!self->has_tags)
        return term_then(compiler->rules, key, clause_rule(compiler, value));
    value->place = PLACE_TAGGED;
    unsigned types = VALUE_ANY;
    value->bare_text = notation->bare_text(notation->user, name, &types);
    value->types &= types;
    return term_then(compiler->rules, key, clause_rule(compiler, value));
}

clause clause_member(schema_compiler *self, const clause *object, const char *key) {
    clause value = clause_inside(object);
    unsigned evaluated = clause_add_member(self, &value, object, key);
    clause_add_unevaluated(self, &value, object, "unevaluatedProperties", evaluated);
    return value;
}

static bool allows_key(object_writer *self, const char *name) {
    schema_compiler *compiler = self->compiler;
    for (size_t i = 0; i < self->keys.count; i++)
        if (!self->keys.items[i].count ||
            clause_may_accept(compiler, &self->keys.items[i],
                              schema_derive(compiler, "'$'", name, NULL)))
            return true;
    return false;
}

static term write_named(object_writer *self, const char *name) {
    schema_compiler *compiler = self->compiler;
    if (!allows_key(self, name))
        return TERM_NEVER;
    clause value = clause_member(compiler, self->all, name);
    return write_member(self, schema_write_key(compiler, name, self->all->place), name, &value);
}

static bool speaks_of_others(const clause *object) {
    return clause_states(object, "additionalProperties") ||
           clause_states(object, "unevaluatedProperties");
}

/* That is where it speaks of them, or names none. */
bool clause_invites_others(const clause *object) {
    FOR_PARTS (part, object) {
        json_object *others = part_get(part, "additionalProperties");
        if (json_object_is_type(others, json_type_boolean) && !json_object_get_boolean(others) &&
            !part_get(part, "patternProperties"))
            return false;
    }
    return !clause_states(object, "properties") || speaks_of_others(object) ||
           clause_states(object, "patternProperties");
}

static void list_patterns(object_writer *self) {
    schema_compiler *compiler = self->compiler;
    FOR_PARTS (part, self->all) {
        json_object *own = part_get(part, "patternProperties");
        if (!own)
            continue;
        json_object_object_foreach(own, pattern, schema) {
            if (self->patterns.count == MAX_KEY_PATTERNS)
                (void)grammar_arena_fail(compiler->memory, INGLE_ERROR_LIMIT,
                                         "it is limited to %d patterns", MAX_KEY_PATTERNS);
            key_pattern one = {
                part, pattern_text(compiler, pattern),
                grammar_regex(compiler->rules, pattern, strlen(pattern), REGEX_POSSIBLE).machine,
                schema};
            (void)LIST_ADD(compiler->memory, self->patterns, one);
        }
        schema_blame(compiler, part->schema, "patternProperties");
    }
}

static const automaton *named_keys(object_writer *self) {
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
        (void)grammar_arena_fail(compiler->memory, INGLE_ERROR_MEMORY, "out of memory");
    const automaton *taken = grammar_pattern(compiler->rules, buffer_string(&named), named.size);
    buffer_free(&named);
    return taken;
}

/* For the keys that match just the patterns whose bits are in `mix`. */
static term write_mix(object_writer *self, text_set keys, uint64_t mix) {
    schema_compiler *compiler = self->compiler;
    clause value = clause_inside(self->all);
    unsigned evaluated = 0;
    bool is_invited =
        !clause_states(self->all, "patternProperties") || speaks_of_others(self->all) || mix;
    FOR_PARTS (part, self->all) {
        bool has_matched = false;
        for (size_t i = 0; i < self->patterns.count; i++)
            if (mix >> i & 1 && self->patterns.items[i].part == part) {
                clause_add(compiler, &value, self->patterns.items[i].schema);
                has_matched = true;
            }
        json_object *others = has_matched ? NULL : part_get(part, "additionalProperties");
        clause_add(compiler, &value, others);
        evaluated |= has_matched ? part->watchers : part_evaluators(compiler, part, others);
    }
    clause_add_unevaluated(compiler, &value, self->all, "unevaluatedProperties", evaluated);
    if (!value.types || !is_invited)
        return TERM_NEVER;
    keys.machine = grammar_without(compiler->rules, keys.machine, named_keys(self));
    return write_member(self, write_other_key(self, keys), NULL, &value);
}

/* Divides the keys by whether they match each pattern from `next` on. */
static term write_mixes(object_writer *self, text_set keys, size_t next, uint64_t mix) {
    grammar *rules = self->compiler->rules;
    if (!keys.machine || next == self->patterns.count)
        return keys.machine ? write_mix(self, keys, mix) : TERM_NEVER;
    const key_pattern *pattern = &self->patterns.items[next];
    text_set others = keys;
    others.machine = grammar_without(rules, keys.machine, pattern->possible);
    term ways = write_mixes(self, others, next + 1, mix);
    if (self->patterns.count > FEW_KEY_PATTERNS && __builtin_popcountll(mix) == 2)
        return ways;
    keys.machine = grammar_both(rules, keys.machine, pattern->sure);
    return term_or(rules, ways, write_mixes(self, keys, next + 1, mix | 1ull << next));
}

static term write_unnamed(object_writer *self) {
    term ways = TERM_NEVER;
    list_patterns(self);
    for (size_t i = 0; i < self->keys.count; i++)
        if (clause_listed_count(&self->keys.items[i]) < 0)
            ways = term_or(
                self->compiler->rules, ways,
                write_mixes(self, clause_texts(self->compiler, &self->keys.items[i]), 0, 0));
    return ways;
}

/* ---- The object ------------------------------------------------------------------------------ */

static void add_name(schema_compiler *self, numbering *names, const char *name, bool is_required) {
    int32_t number = numbering_add(self->memory, names, name, strlen(name) + 1);
    if (number >= 0)
        names->keys.items[number].value |= is_required;
}

void clause_list_names(schema_compiler *self, const clause *object, numbering *names) {
    FOR_PARTS (part, object) {
        json_object *properties = part_get(part, "properties");
        if (!properties)
            continue;
        json_object_object_foreach(properties, name, schema) {
            (void)schema;
            add_name(self, names, name, false);
        }
    }
    FOR_PARTS (part, object) {
        json_object *required = part_get(part, "required");
        const char *tag = clause_tag(object, part);
        if (tag)
            add_name(self, names, tag, true);
        for (size_t i = 0; i < json_length(required); i++)
            add_name(self, names, json_object_get_string(json_object_array_get_idx(required, i)),
                     true);
    }
}

/* Keys that propertyNames lists count as named, and come in its order. */
static void gather_keys(object_writer *self) {
    schema_compiler *compiler = self->compiler;
    clause rule = {.types = VALUE_STRING};
    FOR_PARTS (part, self->all)
        clause_add(compiler, &rule, part_get(part, "propertyNames"));
    clause_expand(compiler, &rule, ROLE_ANY_OF, compiler->effort.max_cases, &self->keys);
    bool invites_others = clause_invites_others(self->all);
    if (clause_states(self->all, "properties"))
        clause_list_names(compiler, self->all, &self->names);
    for (size_t at = 0; invites_others && at < self->keys.count; at++)
        for (int32_t i = 0; i < clause_listed_count(&self->keys.items[at]); i++) {
            json_object *key = clause_listed_value(&self->keys.items[at], i);
            if (value_type(key) == VALUE_STRING)
                add_name(compiler, &self->names, json_object_get_string(key), false);
        }
    if (!clause_states(self->all, "properties"))
        clause_list_names(compiler, self->all, &self->names);
}

/* What follows the named members, when `count` of them were written. */
static term write_ending(object_writer *self, int32_t count) {
    grammar *rules = self->compiler->rules;
    int32_t missing = self->min - count;
    term ways = missing <= 0 ? (count ? self->last_gap : self->empty) : TERM_NEVER;
    if (missing <= self->other_count && count < self->max) {
        term more =
            term_repeat(rules, term_then(rules, self->gap, self->other), MAX(missing - 1, 0),
                        self->max == UNBOUNDED ? self->max : self->max - count - 1);
        ways = term_or(rules, ways,
                       TERM_JOIN(rules, count ? self->gap : self->first_gap, self->other, more,
                                 self->last_gap));
    }
    return term_then(rules, ways, self->close);
}

/* Only a closing tag can be marked, so one must come before a key that may be a repeat. */
static void use_tags(object_writer *self, const schema_notation *tags) {
    grammar *rules = self->compiler->rules;
    term mark = self->other ? term_mark(rules, MARK_TAG_NEXT) : TERM_EMPTY;
    self->first_gap = tags->before_key;
    self->gap = term_or(rules, TERM_JOIN(rules, tags->after_value, mark, tags->before_key),
                        self->other ? TERM_NEVER : tags->next_key);
    self->last_gap = term_or(rules, term_then(rules, tags->after_value, tags->end), tags->last);
    self->empty = tags->end;
    self->close = TERM_EMPTY;
}

/* Works backwards. rests[n] is what may follow once n members have been written; without a
 * maxProperties, the last stands for any more as well. */
static term write_members(object_writer *self) {
    schema_compiler *compiler = self->compiler;
    grammar *rules = compiler->rules;
    int32_t count = (int32_t)self->names.keys.count, max = self->max;
    int32_t last = MIN(max == UNBOUNDED ? MAX(self->min, 1) : max, count);
    term *rests = grammar_arena_array(compiler->memory, (size_t)last + 1, sizeof *rests);
    for (int32_t n = 0; rests && n <= last; n++)
        rests[n] = write_ending(self, n);
    for (int32_t i = count - 1; rests && i >= 0 && grammar_arena_spend(compiler->memory, last);
         i--) {
        const numbered_key *name = &self->names.keys.items[i];
        term member = write_named(self, name->bytes);
        for (int32_t n = 0; n <= MIN(i, last); n++) {
            term with = TERM_JOIN(rules, n ? self->gap : self->first_gap, member,
                                  n < max ? rests[MIN(n + 1, last)] : TERM_NEVER);
            rests[n] = term_or(rules, with, name->value ? TERM_NEVER : rests[n]);
        }
    }
    return rests ? rests[0] : TERM_NEVER;
}

term schema_write_object(schema_compiler *compiler, const clause *all) {
    grammar *rules = compiler->rules;
    object_writer self = {compiler, all, .min = clause_count(all, "minProperties"),
                          clause_count(all, "maxProperties"),
                          .has_tags = has_tags(compiler, all->place)};
    bool is_call = has_keywords(compiler, all->place);
    term open = self.has_tags ? TERM_EMPTY : term_string(rules, is_call ? "(" : "{");
    self.first_gap = self.last_gap = compiler->space;
    self.gap = compiler->comma;
    self.empty = TERM_EMPTY;
    self.close = term_string(rules, is_call ? ")" : "}");
    gather_keys(&self);
    self.other_count = self.min;
    if (clause_invites_others(all) || (size_t)self.min > self.names.keys.count)
        self.other = write_unnamed(&self);
    if (self.other)
        open = term_then(rules, open, term_mark(rules, self.has_tags ? MARK_TAGS : MARK_DISTINCT));
    if (self.has_tags)
        use_tags(&self, compiler->notation);
    term whole = term_then(rules, open, write_members(&self));
    numbering_free(&self.names);
    free(self.keys.items);
    free(self.patterns.items);
    return whole;
}
