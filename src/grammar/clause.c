/* Gathers the schemas that apply to one value. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <string.h>

enum { MAX_WATCHERS = 16 };

bool part_find(const clause_part *part, const char *keyword, json_object **value) {
    return part->role == ROLE_OWN && json_object_object_get_ex(part->schema, keyword, value) &&
           (!part->draft || schema_draft_has(part->draft, keyword));
}

/* ---- Adding ---------------------------------------------------------------------------------- */

static clause_part *find_part(clause *all, const json_object *schema, unsigned role) {
    for (clause_part *part = all->parts; part < all->parts + all->count; part++)
        if (part->schema == schema && part->role == role)
            return part;
    return NULL;
}

void clause_add_part(schema_compiler *self, clause *all, clause_part part) {
    clause_part *known = find_part(all, part.schema, part.role);
    if (known)
        known->watchers |= part.watchers;
    else if (all->count < CLAUSE_MAX_SCHEMAS)
        all->parts[all->count++] = part;
    else
        schema_fail(self, part.schema, "allOf", INGLE_ERROR_LIMIT,
                    "more than %d schemas apply to one value", CLAUSE_MAX_SCHEMAS);
}

/* The commonest condition needs no choice. */
static bool is_scalar_constant(const schema_compiler *self, json_object *schema) {
    json_object *constant;
    return json_object_object_get_ex(schema, "const", &constant) &&
           json_object_object_length(schema) == 1 && schema_draft_has(self->draft, "const") &&
           !(value_type(constant) & VALUE_CONTAINER);
}

void clause_add_opposite(schema_compiler *self, clause *all, json_object *schema, part_role role) {
    bool is_boolean = json_object_is_type(schema, json_type_boolean);
    if (!schema ||
        (is_boolean ? json_object_get_boolean(schema) : !json_object_object_length(schema)))
        all->types = 0;
    else if (!is_boolean)
        clause_add_part(
            self, all,
            (clause_part){schema, is_scalar_constant(self, schema) ? ROLE_NOT_CONST : role});
}

/* Once the bits are used up, the schema sees nothing evaluated, which is safe. */
static uint16_t watcher_bit(clause *all, json_object *schema) {
    if (!json_get(schema, "unevaluatedItems") && !json_get(schema, "unevaluatedProperties"))
        return 0;
    const clause_part *known = find_part(all, schema, ROLE_OWN);
    return known                               ? known->own_bit
           : all->watcher_count < MAX_WATCHERS ? 1u << all->watcher_count++
                                               : 0;
}

static void add_schema(schema_compiler *self, clause *all, json_object *schema, uint16_t watchers,
                       int depth);

static void add_each(schema_compiler *self, clause *all, json_object *schemas, uint16_t watchers,
                     int depth) {
    for (size_t i = 0; i < json_length(schemas); i++)
        add_schema(self, all, json_object_array_get_idx(schemas, i), watchers, depth + 1);
}

static void add_schema(schema_compiler *self, clause *all, json_object *schema, uint16_t watchers,
                       int depth) {
    if (!grammar_arena_spend(self->memory, 32) || !schema)
        return;
    if (json_object_is_type(schema, json_type_boolean)) {
        all->types = json_object_get_boolean(schema) ? all->types : 0;
        return;
    }
    if (depth > SCHEMA_MAX_REFERENCE_DEPTH && self->is_lenient)
        return;
    if (depth > SCHEMA_MAX_REFERENCE_DEPTH)
        schema_fail(self, schema, "$ref", INGLE_ERROR_LIMIT,
                    "references go in a circle, or more than %d deep", SCHEMA_MAX_REFERENCE_DEPTH);
    schema_facts facts = schema_study(self, schema);
    uint16_t draft = all->is_judged && !schema_is_derived(schema) ? (uint16_t)self->draft : 0;
    clause_part own = {schema, ROLE_OWN, draft, 0, facts.has_own ? watcher_bit(all, schema) : 0};
    own.watchers = watchers |= own.own_bit;
    all->types &= facts.types;
    add_each(self, all, facts.implied, watchers, depth);
    if (facts.siblings && !all->is_judged && schema_study(self, facts.siblings).types & all->types)
        add_schema(self, all, facts.siblings, 0, depth);
    if (facts.is_indirect || !grammar_arena_is_sound(self->memory))
        return;
    if (facts.has_own)
        clause_add_part(self, all, own);
    add_each(self, all, json_get(schema, "allOf"), watchers, depth);
    if (json_get(schema, "anyOf"))
        clause_add_part(self, all, (clause_part){schema, ROLE_ANY_OF, 0, watchers});
    if (json_get(schema, "oneOf"))
        clause_add_part(self, all, (clause_part){schema, ROLE_ONE_OF, 0, watchers});
    if (all->is_judged)
        return;
    add_each(self, all, facts.extras, 0, depth);
    if (json_get(schema, "if") && (json_get(schema, "then") || json_get(schema, "else")))
        clause_add_part(self, all, (clause_part){schema, ROLE_IF, 0, watchers});
    if (json_get(schema, "not"))
        clause_add_opposite(self, all, json_get(schema, "not"), ROLE_NOT);
}

void clause_add(schema_compiler *self, clause *all, json_object *schema) {
    add_schema(self, all, schema, 0, 0);
}

void clause_add_chosen(schema_compiler *self, clause *all, const clause_part *choice,
                       json_object *schema) {
    add_schema(self, all, schema, choice->watchers, 0);
}

/* ---- Members --------------------------------------------------------------------------------- */

/* Where dialects differ on whether a pattern matches, a value is written for both cases, and judged
 * by neither. Returns whether additionalProperties is not to count. */
static bool add_matching(schema_compiler *self, clause *member, const clause_part *part,
                         const char *key) {
    json_object *patterns = part_get(part, "patternProperties");
    size_t size = strlen(key);
    bool has_matched = false;
    if (!patterns)
        return false;
    json_object_object_foreach(patterns, pattern, schema) {
        const automaton *sure = grammar_pattern(self->rules, pattern, strlen(pattern));
        const automaton *possible =
            grammar_regex(self->rules, pattern, strlen(pattern), REGEX_POSSIBLE).machine;
        if (!schema_blame(self, part->schema, "patternProperties") ||
            !grammar_arena_spend(self->memory, (int64_t)size))
            break;
        if (automaton_accepts(member->is_judged ? sure : possible, key, size))
            clause_add(self, member, schema);
        has_matched |= automaton_accepts(member->is_judged ? possible : sure, key, size);
    }
    return has_matched;
}

/* Under draft 2019-09, Python's jsonschema counts only `true`. */
unsigned part_evaluators(const schema_compiler *self, const clause_part *part,
                         json_object *others) {
    bool counts = self->draft != DRAFT_2019 || json_object_is_type(others, json_type_boolean);
    return others && counts ? part->watchers : 0;
}

unsigned clause_add_member(schema_compiler *self, clause *member, const clause *object,
                           const char *key) {
    unsigned evaluated = 0;
    FOR_PARTS (part, object) {
        json_object *own = json_get(part_get(part, "properties"), key);
        clause_add(self, member, own);
        bool is_covered = add_matching(self, member, part, key) || own;
        json_object *others = is_covered ? NULL : part_get(part, "additionalProperties");
        clause_add(self, member, others);
        evaluated |= is_covered ? part->watchers : part_evaluators(self, part, others);
    }
    grammar_arena_spend(self->memory, 4 * (int64_t)object->count);
    return evaluated;
}

void clause_add_unevaluated(schema_compiler *self, clause *inner, const clause *container,
                            const char *keyword, unsigned evaluated) {
    FOR_PARTS (part, container)
        evaluated |= part_evaluators(self, part, part_get(part, keyword)) & (part->own_bit - 1);
    FOR_PARTS (part, container)
        if (!(part->own_bit & evaluated))
            clause_add(self, inner, part_get(part, keyword));
}

const char *clause_tag(const clause *object, const clause_part *part) {
    const char *tag = json_get_string(part_get(part, "discriminator"), "propertyName");
    FOR_PARTS (other, object)
        if (tag && json_get(part_get(other, "properties"), tag))
            return tag;
    return NULL;
}

/* ---- Reading --------------------------------------------------------------------------------- */

json_object *clause_find(const clause *all, const char *name) {
    FOR_PARTS (part, all)
        if (part_find(part, name, NULL))
            return part->schema;
    return NULL;
}

bool clause_states(const clause *all, const char *name) {
    FOR_PARTS (part, all)
        if (part_find(part, name, NULL) && !schema_is_derived(part->schema))
            return true;
    return false;
}

bool clause_has_role(const clause *all, part_role role) {
    FOR_PARTS (part, all)
        if (part->role == role)
            return true;
    return false;
}

int32_t clause_count(const clause *all, const char *name) {
    bool is_least = name[1] == 'i';
    double count = is_least ? 0 : UNBOUNDED;
    FOR_PARTS (part, all) {
        json_object *own = part_get(part, name);
        if (own && (json_object_get_double(own) > count) == is_least)
            count = MIN(json_object_get_double(own), UNBOUNDED - 1);
    }
    return (int32_t)count;
}

unsigned clause_meant_types(const clause *all) {
    unsigned meant =
        all->types == VALUE_ANY && clause_listed_count(all) < 0 ? clause_keyword_types(all) : 0;
    return meant ? meant : all->types;
}

clause_part clause_take_choice(clause *all) {
    clause_part *first = NULL, *end = all->parts + all->count;
    for (clause_part *part = all->parts; part < end; part++)
        if (part->role >= ROLE_ANY_OF && (!first || MAX(part->role, ROLE_ONE_OF) < first->role))
            first = part;
    if (!first)
        return (clause_part){0};
    clause_part choice = *first;
    memmove(first, first + 1, (size_t)(end - first - 1) * sizeof *first);
    all->count--;
    return choice;
}
