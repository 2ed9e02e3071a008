/* Turns a clause that has choices into cases that have fewer. */
#include "grammar/compiler.h"

#include "base/memory.h"

enum { SPLITS_PER_CASE = 16, SPARE_SPLITS = 2 * CLAUSE_MAX_SCHEMAS };

static void add_case(schema_compiler *self, const clause *one, clause_list *cases) {
    if (one->types && grammar_arena_spend(self->memory, 64))
        (void)LIST_ADD(self->memory, *cases, *one);
}

void clause_offer(schema_compiler *self, const clause *base, const clause *narrower,
                  clause_list *cases) {
    if (!clause_is_void(self, narrower, base->count))
        add_case(self, narrower, cases);
}

/* For each pair of branches, whether the second may accept what is written for the first. Long
 * lists of constants are common, so those are compared directly. */
static const bool *find_overlaps(schema_compiler *self, json_object *branches) {
    size_t count = json_length(branches);
    bool *overlaps = grammar_arena_array(self->memory, count, MAX(count, 1));
    LIST_OF(struct judged_branch {
        json_object *constant;
        clause all;
    })
    judged = {0};
    for (size_t i = 0; i < count && grammar_arena_spend(self->memory, 1000); i++) {
        struct judged_branch other = {NULL, {.types = VALUE_ANY, .is_judged = true}};
        clause_add(self, &other.all, json_object_array_get_idx(branches, i));
        other.constant =
            clause_listed_count(&other.all) == 1 ? clause_listed_value(&other.all, 0) : NULL;
        (void)LIST_ADD(self->memory, judged, other);
    }
    for (size_t i = 0; i < judged.count && grammar_arena_spend(self->memory, 2 * (int64_t)count);
         i++) {
        json_object *constant = judged.items[i].constant;
        clause branch = clause_any();
        clause_add(self, &branch, json_object_array_get_idx(branches, i));
        for (size_t at = 0; at < judged.count; at++)
            overlaps[i * count + at] =
                at != i && (constant && judged.items[at].constant
                                ? values_are_equal(constant, judged.items[at].constant)
                                : !clauses_are_apart(self, &branch, &judged.items[at].all));
    }
    free(judged.items);
    return overlaps;
}

static const bool *overlaps_of(schema_compiler *self, json_object *schema) {
    int32_t number = numbering_add(self->memory, &self->checked, &schema, sizeof schema);
    if (number >= 0 && !self->facts.items[number].overlaps) {
        const bool *overlaps = find_overlaps(self, json_get(schema, "oneOf"));
        self->facts.items[number].overlaps = overlaps;
    }
    return number < 0 ? NULL : self->facts.items[number].overlaps;
}

/* A branch of oneOf must also fail each other branch that it is not plainly apart from. */
static void split_branches(schema_compiler *self, const clause *rest, const clause_part *choice,
                           clause_list *cases) {
    json_object *branches =
        json_get(choice->schema, choice->role == ROLE_ONE_OF ? "oneOf" : "anyOf");
    const bool *overlaps = choice->role == ROLE_ONE_OF ? overlaps_of(self, choice->schema) : NULL;
    size_t count = json_length(branches);
    for (size_t i = 0;
         i < count && grammar_arena_spend(self->memory, overlaps ? (int64_t)count / 8 : 0); i++) {
        clause branch = *rest;
        clause_add_chosen(self, &branch, choice, json_object_array_get_idx(branches, i));
        for (size_t at = 0; overlaps && at < count && branch.types; at++) {
            json_object *other = json_object_array_get_idx(branches, at);
            if (overlaps[i * count + at] && !clause_fails(self, &branch, other))
                clause_add_opposite(self, &branch, other,
                                    self->is_lenient ? ROLE_RATHER_NOT : ROLE_NOT);
        }
        add_case(self, &branch, cases);
    }
}

/* Where cases are too many, the first are kept; so what asks for less comes first. */
static void split_condition(schema_compiler *self, const clause *rest, const clause_part *choice,
                            clause_list *cases) {
    json_object *condition = json_get(choice->schema, "if");
    clause narrower = *rest;
    bool is_apart = clause_fails(self, rest, condition);
    if (!is_apart)
        clause_add_opposite(self, &narrower, condition, ROLE_NOT);
    clause_add_chosen(self, &narrower, choice, json_get(choice->schema, "else"));
    clause_offer(self, rest, &narrower, cases);
    if (is_apart)
        return;
    narrower = *rest;
    clause_add_chosen(self, &narrower, choice, condition);
    clause_add_chosen(self, &narrower, choice, json_get(choice->schema, "then"));
    clause_offer(self, rest, &narrower, cases);
}

void clause_split(schema_compiler *self, const clause *rest, const clause_part *choice,
                  clause_list *cases) {
    if (choice->role == ROLE_IF)
        split_condition(self, rest, choice, cases);
    else if (choice->role >= ROLE_NOT)
        clause_split_opposite(self, rest, choice, cases);
    else
        split_branches(self, rest, choice, cases);
}

static void reverse(clause *first, clause *end) {
    for (; end - first > 1; first++, end--) {
        clause kept = *first;
        *first = end[-1];
        end[-1] = kept;
    }
}

/* Goes depth first, so that it has whole cases to show whenever it stops. */
bool clause_expand(schema_compiler *self, const clause *all, part_role first_role, size_t most,
                   clause_list *cases) {
    clause_list open = {0};
    add_case(self, all, &open);
    for (size_t splits = SPARE_SPLITS + most * SPLITS_PER_CASE;
         open.count && cases->count < most && splits && grammar_arena_spend(self->memory, 64);) {
        size_t first = --open.count;
        clause rest = open.items[first];
        clause_part choice = clause_take_choice(&rest);
        if (choice.role < first_role) {
            add_case(self, &open.items[first], cases);
            continue;
        }
        if (choice.role >= ROLE_NOT)
            rest.types = clause_meant_types(&rest);
        clause_split(self, &rest, &choice, &open);
        reverse(open.items + first, open.items + open.count);
        splits--;
    }
    free(open.items);
    return open.count == 0;
}
