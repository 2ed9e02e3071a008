#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

enum { MAX_INDENT = 24 };

term schema_space(grammar *rules) {
    term spaces = term_repeat(rules, term_string(rules, " "), 0, MAX_INDENT);
    term tabs = term_repeat(rules, term_string(rules, "\t"), 1, MAX_INDENT / 4);
    term line = term_then(rules, term_string(rules, "\n"), term_or(rules, spaces, tabs));
    return term_maybe(rules, term_or(rules, term_string(rules, " "), line));
}

static int32_t number_clause(schema_compiler *self, numbering *table, const clause *all) {
    return numbering_add(self->memory, table, all,
                         offsetof(clause, parts) + all->count * sizeof *all->parts);
}

term clause_rule(schema_compiler *self, const clause *all) {
    int32_t number = all->types ? number_clause(self, &self->clauses, all) : -1;
    if (number < 0)
        return TERM_NEVER;
    int32_t *rule = &self->clauses.keys.items[number].value;
    return *rule = *rule ? *rule : term_rule(self->rules);
}

/* ---- Clauses --------------------------------------------------------------------------------- */

/* Makes its first choice; or if that is no anyOf or oneOf, those that are not. A recursion comes to
 * the same clause at each depth, so this is done once. Returns a place in `cases`, or -1. */
static int32_t find_cases(schema_compiler *self, const clause *all) {
    clause bare = *all;
    bare.bare_text = NULL;
    bare.place = bare.depth = 0;
    int32_t number = number_clause(self, &self->bare_clauses, &bare),
            first = (int32_t)self->cases.count;
    if (number < 0 || self->bare_clauses.keys.items[number].value)
        return number < 0 ? -1 : self->bare_clauses.keys.items[number].value - 1;
    self->bare_clauses.keys.items[number].value = first + 1;
    clause_list cases = {0};
    if (clause_has_role(all, ROLE_ANY_OF) || clause_has_role(all, ROLE_ONE_OF)) {
        clause_part choice = clause_take_choice(&bare);
        clause_split(self, &bare, &choice, &cases);
    } else {
        clause_expand(self, &bare, ROLE_NOT, self->effort.max_cases, &cases);
    }
    for (size_t i = 0; i <= cases.count; i++) {
        number = i < cases.count ? number_clause(self, &self->bare_clauses, &cases.items[i]) : -1;
        (void)LIST_ADD(self->memory, self->cases, number);
    }
    free(cases.items);
    return grammar_arena_is_sound(self->memory) ? first : -1;
}

static term write_cases(schema_compiler *self, const clause *all) {
    term ways = TERM_NEVER;
    clause one;
    for (int32_t at = find_cases(self, all); at >= 0 && self->cases.items[at] >= 0; at++) {
        const numbered_key *key = &self->bare_clauses.keys.items[self->cases.items[at]];
        memcpy(&one, key->bytes, key->size);
        one.bare_text = all->bare_text;
        one.place = all->place;
        one.depth = all->depth;
        ways = term_or(self->rules, ways, clause_rule(self, &one));
    }
    return ways;
}

static term write_listed(schema_compiler *self, const clause *all) {
    term ways = TERM_NEVER;
    for (int32_t i = clause_listed_count(all); i-- > 0 && grammar_arena_is_sound(self->memory);)
        ways = term_or(self->rules, schema_write_listed(self, all, i), ways);
    return ways;
}

static term write_clause(schema_compiler *self, const clause *all) {
    FOR_PARTS (part, all)
        if (part->role >= ROLE_ANY_OF)
            return write_cases(self, all);
    if (clause_listed_count(all) >= 0)
        return write_listed(self, all);
    unsigned types = clause_meant_types(all);
    term ways = schema_write_scalars(self, all, types);
    if (all->depth >= self->effort.max_depth)
        return ways;
    if (types & VALUE_ARRAY)
        ways = term_or(self->rules, ways, schema_write_array(self, all));
    return types & VALUE_OBJECT ? term_or(self->rules, ways, schema_write_object(self, all)) : ways;
}

/* Gives their bodies to the rules from clause `first` on, and settles the terms. */
static void write_rules(schema_compiler *self, size_t first, term first_term) {
    clause all;
    for (size_t i = first; i < self->clauses.keys.count && grammar_arena_spend(self->memory, 256);
         i++) {
        numbered_key next = self->clauses.keys.items[i];
        memcpy(&all, next.bytes, next.size);
        term_define(self->rules, next.value, write_clause(self, &all));
    }
    grammar_settle(self->rules, first_term);
}

/* ---- Schemas --------------------------------------------------------------------------------- */

static bool is_live(const schema_compiler *self, term rule) {
    return self->rules->terms.items[rule].is_live;
}

/* Lets the values at this depth for which nothing can be written be any of their types. */
static void relax(schema_compiler *self, int depth, term first_term) {
    size_t count = self->clauses.keys.count;
    bool has_changed = false;
    for (size_t i = 0; i < count && grammar_arena_spend(self->memory, 4); i++) {
        numbered_key one = self->clauses.keys.items[i];
        const clause *all = one.bytes;
        if (all->depth != depth || !all->count || is_live(self, one.value))
            continue;
        term_define(
            self->rules, one.value,
            clause_rule(self, &(clause){all->bare_text, all->types, all->place, all->depth}));
        has_changed = true;
    }
    if (has_changed)
        write_rules(self, count, first_term);
}

static void compiler_free(schema_compiler *self) {
    for (size_t i = 0; i < self->facts.count; i++) {
        json_object_put(self->facts.items[i].implied);
        json_object_put(self->facts.items[i].extras);
    }
    free(self->facts.items);
    numbering_free(&self->checked);
    numbering_free(&self->clauses);
    numbering_free(&self->bare_clauses);
    free(self->cases.items);
    json_object_put(self->derived);
    json_object_put(self->places);
}

/* Works on a copy of `settings`, in which it sets only `has_siblings`. */
static term compile(schema_compiler *settings, const schema_options *options) {
    schema_compiler self = *settings;
    grammar *rules = self.rules;
    term first_term = (term)rules->terms.count;
    self.space = schema_space(rules);
    self.comma = term_then(rules, term_string(rules, ","), self.space);
    self.quote =
        self.notation->kind == NOTATION_GEMMA ? self.notation->quote : term_string(rules, "\"");
    if (!(self.derived = json_object_new_object()))
        return grammar_arena_fail(self.memory, INGLE_ERROR_MEMORY, "out of memory");
    clause all = {.types = options->only_objects ? VALUE_OBJECT : VALUE_ANY,
                  .place = PLACE_OUTERMOST};
    clause_add(&self, &all, self.root);
    if (options->other_names)
        clause_add(&self, &all,
                   schema_derive(&self, "{'patternProperties':{'^name\\\\Z':{'not':{'enum':'@'}}}}",
                                 NULL, options->other_names));
    term whole = clause_rule(&self, &all);
    write_rules(&self, 0, first_term);
    for (int depth = self.effort.max_depth;
         self.is_lenient && !self.has_siblings && depth > 0 && !is_live(&self, whole); depth--)
        relax(&self, depth, first_term);
    settings->has_siblings = self.has_siblings;
    compiler_free(&self);
    if (!grammar_arena_is_sound(self.memory))
        grammar_truncate(rules, first_term);
    return grammar_arena_is_sound(self.memory) ? whole : TERM_NEVER;
}

/* Where the whole is too much, less of what the schema accepts is written. */
term schema_compile(grammar *rules, json_object *schema, const schema_notation *notation,
                    schema_options options) {
    static const schema_effort efforts[] = {{24, 256}, {12, 16}, {7, 2}, {24, 2, true}};
    grammar_arena *memory = &rules->memory;
    if (!schema_is_schema(schema))
        return grammar_arena_fail(memory, INGLE_ERROR_ARGUMENT, "a schema must be an object");
    schema_compiler self = {
        rules, memory, schema, notation, options.is_lenient, schema_draft(schema)};
    for (size_t i = 0;;) {
        self.effort = efforts[i];
        grammar_arena_reserve earlier = grammar_arena_begin_trial(memory);
        term whole = compile(&self, &options);
        grammar_arena_end_trial(memory, earlier);
        bool is_last =
            i + 1 == COUNT_OF(efforts) || (efforts[i + 1].only_outline && !options.is_lenient);
        if (!is_last && memory->fault.status == INGLE_ERROR_LIMIT) {
            i++;
        } else if (self.has_siblings && !is_live(&self, whole)) {
            self.has_siblings = false;
            self.ignores_siblings = true;
        } else {
            return whole;
        }
        grammar_arena_forgive(memory);
    }
}
