/* Shows that a clause allows no value, or that no value satisfies two. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

enum { MAX_APART_DEPTH = 6, MAX_VOID_DEPTH = 4 };

static bool counts_are_apart(const clause *a, const clause *b, const char *min, const char *max) {
    return clause_count(a, min) > clause_count(b, max) ||
           clause_count(b, min) > clause_count(a, max);
}

/* ---- Two clauses ----------------------------------------------------------------------------- */

static bool are_apart(schema_compiler *self, const clause *a, const clause *b, int depth);

static bool list_is_apart(schema_compiler *self, const clause *a, const clause *b) {
    int32_t count = clause_listed_count(a), at = 0;
    while (at < count && !(clause_may_accept(self, b, clause_listed_value(a, at)) &&
                           clause_may_accept(self, a, clause_listed_value(a, at))))
        at++;
    return at == count;
}

static bool members_are_apart(schema_compiler *self, const clause *a, const clause *b,
                              const char *key, int depth) {
    clause in_a = clause_inside(a), in_b = clause_inside(b);
    clause_add_member(self, &in_a, a, key);
    clause_add_member(self, &in_b, b, key);
    return are_apart(self, &in_a, &in_b, depth + 1);
}

static bool requires(const clause *object, const char *key) {
    FOR_PARTS (part, object) {
        json_object *required = part_get(part, "required");
        for (size_t i = 0; i < json_length(required); i++)
            if (strcmp(json_object_get_string(json_object_array_get_idx(required, i)), key) == 0)
                return true;
    }
    return false;
}

/* By a member that `a` must have. With `is_second`, those that `b` must have were tried. */
static bool a_member_is_apart(schema_compiler *self, const clause *a, const clause *b,
                              bool is_second, int depth) {
    FOR_PARTS (part, a) {
        json_object *required = part_get(part, "required");
        const char *tag = clause_tag(a, part);
        if (tag && members_are_apart(self, a, b, tag, depth))
            return true;
        for (size_t i = 0;
             i < json_length(required) && grammar_arena_spend(self->memory, (int64_t)i); i++) {
            const char *key = json_object_get_string(json_object_array_get_idx(required, i));
            if (!(is_second && requires(b, key)) && members_are_apart(self, a, b, key, depth))
                return true;
        }
    }
    return false;
}

static bool branches_are_apart(schema_compiler *self, const clause *a, const clause *b, int depth) {
    if (!clause_has_role(a, ROLE_ANY_OF) && !clause_has_role(a, ROLE_ONE_OF))
        return false;
    clause rest = *a;
    clause_part choice = clause_take_choice(&rest);
    json_object *branches = json_get(choice.schema, choice.role == ROLE_ONE_OF ? "oneOf" : "anyOf");
    for (size_t i = 0; i < json_length(branches); i++) {
        clause branch = rest;
        clause_add(self, &branch, json_object_array_get_idx(branches, i));
        if (!are_apart(self, &branch, b, depth + 1))
            return false;
    }
    return true;
}

static bool ranges_are_apart(schema_compiler *self, const clause *a, const clause *b) {
    number_range first = clause_range(self, a), second = clause_range(self, b);
    return first.high < second.low || second.high < first.low;
}

static bool are_apart(schema_compiler *self, const clause *a, const clause *b, int depth) {
    unsigned shared = a->types & b->types;
    if (!shared || depth > MAX_APART_DEPTH ||
        !grammar_arena_spend(self->memory, 32 + 8 * (a->count + b->count)))
        return !shared;
    if (list_is_apart(self, a, b) || list_is_apart(self, b, a))
        return true;
    if (shared & VALUE_NUMBER && ranges_are_apart(self, a, b))
        shared &= ~VALUE_NUMBER;
    if (counts_are_apart(a, b, "minLength", "maxLength"))
        shared &= ~VALUE_STRING;
    if (counts_are_apart(a, b, "minItems", "maxItems"))
        shared &= ~VALUE_ARRAY;
    if (counts_are_apart(a, b, "minProperties", "maxProperties"))
        shared &= ~VALUE_OBJECT;
    if (shared == VALUE_OBJECT &&
        (a_member_is_apart(self, a, b, false, depth) || a_member_is_apart(self, b, a, true, depth)))
        return true;
    return !shared || branches_are_apart(self, a, b, depth) ||
           branches_are_apart(self, b, a, depth);
}

bool clauses_are_apart(schema_compiler *self, const clause *a, const clause *b) {
    return are_apart(self, a, b, 0);
}

bool clause_fails(schema_compiler *self, const clause *all, json_object *schema) {
    clause judged = {.types = VALUE_ANY, .is_judged = true};
    clause_add(self, &judged, schema);
    return are_apart(self, all, &judged, 0);
}

/* ---- One clause ------------------------------------------------------------------------------ */

/* One schema alone is taken to allow something. */
static bool inner_is_void(schema_compiler *self, const clause *inner) {
    if (!inner->types || self->proof_depth == MAX_VOID_DEPTH ||
        (inner->count < 2 && !clause_has_role(inner, ROLE_NOT) && !clause_find(inner, "enum") &&
         !clause_find(inner, "const")))
        return !inner->types;
    clause_list cases = {0};
    self->proof_depth++;
    bool is_void = clause_is_void(self, inner, 0) ||
                   (clause_expand(self, inner, ROLE_ANY_OF, 1, &cases) && cases.count == 0);
    self->proof_depth--;
    free(cases.items);
    return is_void;
}

static bool speaks_of(const clause *object, int first, const char *key) {
    for (const clause_part *part = object->parts + first; part < object->parts + object->count;
         part++)
        if (json_get(part_get(part, "properties"), key) || part_get(part, "additionalProperties"))
            return true;
    return false;
}

static bool objects_are_void(schema_compiler *self, const clause *all, int first) {
    FOR_PARTS (part, all) {
        json_object *required = part_get(part, "required");
        for (size_t i = 0; i < json_length(required) && grammar_arena_spend(self->memory, 8); i++) {
            const char *key = json_object_get_string(json_object_array_get_idx(required, i));
            if (part < all->parts + first && !speaks_of(all, first, key))
                continue;
            clause member = clause_inside(all);
            clause_add_member(self, &member, all, key);
            if (inner_is_void(self, &member))
                return true;
        }
    }
    return counts_are_apart(all, all, "minProperties", "maxProperties");
}

static bool arrays_are_void(schema_compiler *self, const clause *all) {
    enum { ITEMS_TRIED = 4 };
    for (int32_t i = 0; i < MIN(clause_count(all, "minItems"), ITEMS_TRIED); i++) {
        clause item = clause_inside(all);
        FOR_PARTS (part, all)
            clause_add(self, &item, part_item(part, (size_t)i));
        if (inner_is_void(self, &item))
            return true;
    }
    return counts_are_apart(all, all, "minItems", "maxItems");
}

bool clause_is_void(schema_compiler *self, const clause *all, int first) {
    if (!all->types || !grammar_arena_spend(self->memory, 64 + 16 * all->count))
        return true;
    int32_t count = clause_listed_count(all), at = 0;
    while (at < count && !clause_keeps_listed(self, all, at))
        at++;
    if (count >= 0)
        return at == count;
    return (!(all->types & VALUE_OBJECT) || objects_are_void(self, all, first)) &&
           (!(all->types & VALUE_ARRAY) || arrays_are_void(self, all)) &&
           (all->types == VALUE_ANY || clause_scalar_count(self, all, 1) == 0);
}
