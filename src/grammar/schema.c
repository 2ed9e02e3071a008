#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

enum { MAX_INDENT = 24, MAX_PROOF_DEPTH = 6, MAX_SET_CHOICES = 12 };

term schema_space(grammar *rules) {
    term spaces = term_repeat(rules, term_string(rules, " "), 0, MAX_INDENT);
    term tabs = term_repeat(rules, term_string(rules, "\t"), 1, MAX_INDENT / 4);
    term line = term_then(rules, term_string(rules, "\n"), term_or(rules, spaces, tabs));
    return term_maybe(rules, term_or(rules, term_string(rules, " "), line));
}

term clause_rule(schema_compiler *self, const clause *all) {
    size_t size = offsetof(clause, parts) + (size_t)all->count * sizeof *all->parts;
    int32_t number = all->types ? numbering_add(self->shop, &self->clauses, all, size) : -1;
    if (number < 0)
        return TERM_NEVER;
    int32_t *rule = &self->clauses.keys.items[number].value;
    return *rule = *rule ? *rule : term_rule(self->rules);
}

/* ---- Arrays ---------------------------------------------------------------------------------- */

static json_object *tuple_of(const clause_part *part) {
    json_object *items = part_get(part, "items");
    return json_object_is_type(items, json_type_array) ? items : part_get(part, "prefixItems");
}

/* The schema of the items after the tuple, or NULL. */
static json_object *rest_of(const clause_part *part) {
    json_object *items = part_get(part, "items");
    return json_object_is_type(items, json_type_array) ? part_get(part, "additionalItems") : items;
}

static clause item_at(schema_compiler *self, const clause *all, int32_t index) {
    clause item = clause_inside(all);
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++)
        clause_add(self, &item,
                   (size_t)index < json_length(tuple_of(part))
                       ? json_object_array_get_idx(tuple_of(part), (size_t)index)
                       : rest_of(part));
    return item;
}

static term write_item(schema_compiler *self, const clause *all, int32_t index) {
    clause item = item_at(self, all, index);
    return term_then(self->rules, index ? self->comma : self->space, clause_rule(self, &item));
}

/* A grammar cannot compare items, but it can have a term for each set of a few listed values. */
static term write_set(schema_compiler *self, const clause *all, const json_object *demand,
                      int32_t min, int32_t max) {
    grammar *rules = self->rules;
    clause item = item_at(self, all, 0);
    int32_t count = clause_listed_count(&item);
    bool is_plain = !clause_take_choice(&item).schema;
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++)
        is_plain &= !tuple_of(part);
    if (!is_plain || count < 0 || count > MAX_SET_CHOICES)
        return schema_fail(self, demand, "uniqueItems", INGLE_ERROR_UNSUPPORTED,
                           "it can be enforced only for items from an enum of up to %d values",
                           MAX_SET_CHOICES);
    term values[MAX_SET_CHOICES];
    for (int32_t i = 0; i < count; i++)
        values[i] = clause_lists_again(&item, i) ? TERM_NEVER : schema_write_listed(self, &item, i);
    term *rests = workshop_array(self->shop, (size_t)1 << count, sizeof *rests);
    for (int32_t used = (1 << count) - 1; rests && used >= 0; used--) {
        int32_t size = __builtin_popcount((unsigned)used);
        term next = TERM_NEVER;
        for (int32_t i = 0; i < count && size < max; i++)
            if (!(used >> i & 1))
                next = term_or(rules, next, term_then(rules, values[i], rests[used | 1 << i]));
        rests[used] = term_or(rules, term_then(rules, used ? self->comma : self->space, next),
                              size < min ? TERM_NEVER
                              : used     ? self->space
                                         : TERM_EMPTY);
    }
    return TERM_JOIN(rules, term_string(rules, "["), rests ? rests[0] : TERM_NEVER,
                     term_string(rules, "]"));
}

static term write_array(schema_compiler *self, const clause *all) {
    grammar *rules = self->rules;
    int32_t min = clause_count(all, "minItems"), max = clause_count(all, "maxItems"), named = 0;
    bool has_rest = false;
    for (const clause_part *part = all->parts; part < all->parts + all->count; part++) {
        named = MAX(named, (int32_t)json_length(tuple_of(part)));
        has_rest |= rest_of(part) != NULL;
        if (max > 1 && json_object_get_boolean(part_get(part, "uniqueItems")))
            return write_set(self, all, part->schema, min, max);
    }
    if (named && !has_rest) /* a tuple is given no more items than it must have */
        max = MIN(max, MAX(named, min));
    int32_t first = MIN(MAX(named, 1), max);
    term rest = term_repeat(rules, first < max ? write_item(self, all, first) : TERM_NEVER,
                            MAX(min - first, 0), max == UNBOUNDED ? max : max - first);
    for (int32_t i = first - 1; i >= 0 && workshop_is_sound(self->shop); i--) {
        rest = TERM_JOIN(rules, write_item(self, all, i), rest, i ? TERM_EMPTY : self->space);
        rest = i < min ? rest : term_maybe(rules, rest);
    }
    return TERM_JOIN(rules, term_string(rules, "["), rest, term_string(rules, "]"));
}

/* ---- Showing that no value satisfies two clauses --------------------------------------------- */

static bool are_apart(schema_compiler *self, const clause *a, const clause *b, int depth);

static clause with_branch(schema_compiler *self, const clause *all, clause_part choice,
                          size_t index) {
    clause branch = *all;
    clause_add(self, &branch,
               json_object_array_get_idx(json_get(choice.schema, choice.choice), index));
    return branch;
}

static bool list_is_apart(schema_compiler *self, const clause *a, const clause *b) {
    int32_t count = clause_listed_count(a), at = 0;
    while (at < count && !(clause_may_accept(self, b, clause_listed_value(a, at)) &&
                           clause_may_accept(self, a, clause_listed_value(a, at))))
        at++;
    return at == count;
}

static bool members_are_apart(schema_compiler *self, const clause *a, const clause *b,
                              const char *key, int depth) {
    clause in_a = clause_any(), in_b = clause_any();
    clause_add_member(self, &in_a, a, key);
    clause_add_member(self, &in_b, b, key);
    return are_apart(self, &in_a, &in_b, depth + 1);
}

static bool a_member_is_apart(schema_compiler *self, const clause *a, const clause *b, int depth) {
    for (const clause_part *part = a->parts; part < a->parts + a->count; part++) {
        json_object *required = part_get(part, "required");
        const char *tag = clause_tag(a, part);
        if (tag && clause_has_tag(b, tag) && members_are_apart(self, a, b, tag, depth))
            return true;
        for (size_t i = 0; i < json_length(required) && workshop_is_sound(self->shop); i++) {
            const char *key = json_object_get_string(json_object_array_get_idx(required, i));
            if (members_are_apart(self, a, b, key, depth))
                return true;
        }
    }
    return false;
}

static bool branches_are_apart(schema_compiler *self, const clause *a, const clause *b, int depth) {
    clause rest = *a;
    clause_part choice = clause_take_choice(&rest);
    for (size_t i = 0; choice.schema && i < json_length(json_get(choice.schema, choice.choice));
         i++) {
        clause branch = with_branch(self, &rest, choice, i);
        if (!are_apart(self, &branch, b, depth + 1))
            return false;
    }
    return choice.schema != NULL;
}

static bool counts_are_apart(const clause *a, const clause *b, const char *min, const char *max) {
    return clause_count(a, min) > clause_count(b, max) ||
           clause_count(b, min) > clause_count(a, max);
}

static bool ranges_are_apart(schema_compiler *self, const clause *a, const clause *b) {
    number_range first = clause_range(self, a), second = clause_range(self, b);
    return first.high < second.low || second.high < first.low;
}

/* False where that is not plain to see. */
static bool are_apart(schema_compiler *self, const clause *a, const clause *b, int depth) {
    unsigned shared = a->types & b->types;
    if (!shared || depth > MAX_PROOF_DEPTH || !workshop_spend(self->shop, 32))
        return !shared;
    if (list_is_apart(self, a, b) || list_is_apart(self, b, a))
        return true;
    if (shared & VALUE_NUMBER && ranges_are_apart(self, a, b))
        shared &= ~VALUE_NUMBER;
    if (counts_are_apart(a, b, "minLength", "maxLength"))
        shared &= ~VALUE_STRING;
    if (counts_are_apart(a, b, "minItems", "maxItems"))
        shared &= ~VALUE_ARRAY;
    if (shared == VALUE_OBJECT &&
        (a_member_is_apart(self, a, b, depth) || a_member_is_apart(self, b, a, depth)))
        return true;
    return !shared || branches_are_apart(self, a, b, depth) ||
           branches_are_apart(self, b, a, depth);
}

/* ---- Clauses --------------------------------------------------------------------------------- */

/* oneOf is anyOf, if no two of its branches overlap. */
static term write_choice(schema_compiler *self, const clause *rest, clause_part choice) {
    term ways = TERM_NEVER;
    size_t count = json_length(json_get(choice.schema, choice.choice));
    for (size_t i = 0; i < count && workshop_is_sound(self->shop); i++) {
        clause branch = with_branch(self, rest, choice, i);
        for (size_t at = 0; *choice.choice == 'o' && at < i && workshop_is_sound(self->shop);
             at++) {
            clause earlier = with_branch(self, rest, choice, at);
            if (!are_apart(self, &earlier, &branch, 0))
                schema_fail(self, choice.schema, "oneOf", INGLE_ERROR_UNSUPPORTED,
                            "a value might satisfy both branch %zu and branch %zu; use anyOf", at,
                            i);
        }
        ways = term_or(self->rules, ways, clause_rule(self, &branch));
    }
    return ways;
}

static term write_listed(schema_compiler *self, const clause *all) {
    term ways = TERM_NEVER;
    for (int32_t i = clause_listed_count(all); i-- > 0 && workshop_is_sound(self->shop);)
        ways = term_or(self->rules, schema_write_listed(self, all, i), ways);
    return ways;
}

static term write_clause(schema_compiler *self, clause *all) {
    clause_part choice = clause_take_choice(all);
    if (choice.schema)
        return write_choice(self, all, choice);
    if (clause_listed_count(all) >= 0)
        return write_listed(self, all);
    /* A schema that names no type is taken to mean those that its keywords are about. */
    unsigned meant = all->types == VALUE_ANY ? clause_keyword_types(all) : 0;
    unsigned types = meant ? meant : all->types;
    term ways = schema_write_scalars(self, all, types);
    if (all->depth == VALUE_MAX_DEPTH)
        return ways;
    if (types & VALUE_ARRAY)
        ways = term_or(self->rules, ways, write_array(self, all));
    return types & VALUE_OBJECT ? term_or(self->rules, ways, schema_write_object(self, all)) : ways;
}

term schema_compile(grammar *rules, json_object *schema, const schema_notation *notation,
                    bool only_objects) {
    if (!json_object_is_type(schema, json_type_object) &&
        !json_object_is_type(schema, json_type_boolean))
        return workshop_fail(&rules->shop, INGLE_ERROR_ARGUMENT, "a schema must be an object");
    schema_compiler self = {rules, &rules->shop, schema, notation, schema_space(rules)};
    self.comma = term_then(rules, term_string(rules, ","), self.space);
    self.quote = notation->kind == NOTATION_GEMMA ? notation->quote : term_string(rules, "\"");
    clause all = {.types = only_objects ? VALUE_OBJECT : VALUE_ANY, .place = PLACE_OUTERMOST};
    clause_add(&self, &all, schema);
    term whole = clause_rule(&self, &all);
    for (size_t i = 0; i < self.clauses.keys.count && workshop_spend(self.shop, 64); i++) {
        numbered_key next = self.clauses.keys.items[i];
        memcpy(&all, next.bytes, next.size);
        term_define(rules, next.value, write_clause(&self, &all));
    }
    numbering_free(&self.clauses);
    return whole;
}
