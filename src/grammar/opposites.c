/* A value fails a schema if it fails any of its keywords, so each gives a case. A keyword that a
 * validator might ignore gives none, and nor does one whose opposite cannot be written. */
#include "grammar/compiler.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

enum { MAX_FOREIGN_CASES = 3, MAX_PAIRED_BRANCHES = 4 };

#define WITH_MEMBER_THAT_FAILS "{'type':'object','required':['$'],'properties':{'$':{'not':'@'}}}"

typedef struct opposer {
    schema_compiler *compiler;
    const clause *rest;
    clause_part own; /* the schema that is to fail */
    part_role role;
    clause_list *cases;
    numbering names; /* that `rest` has for members */
    size_t name_count;
} opposer;

static void offer(opposer *self, const clause *narrower) {
    clause_offer(self->compiler, self->rest, narrower, self->cases);
}

static void offer_with(opposer *self, json_object *schema) {
    clause narrower = *self->rest;
    clause_add(self->compiler, &narrower, schema);
    offer(self, &narrower);
}

static void offer_form(opposer *self, const char *form, const char *name, json_object *value) {
    offer_with(self, schema_derive(self->compiler, form, name, value));
}

/* `holds` may be NULL. */
static void offer_failing(opposer *self, json_object *holds, json_object *fails,
                          json_object *fails_too) {
    clause narrower = *self->rest;
    clause_add(self->compiler, &narrower, holds);
    clause_add_opposite(self->compiler, &narrower, fails, self->role);
    if (fails_too)
        clause_add_opposite(self->compiler, &narrower, fails_too, self->role);
    offer(self, &narrower);
}

/* ---- Any value ------------------------------------------------------------------------------- */

static void oppose_keyword(opposer *self, const char *keyword, part_role role, unsigned types) {
    if (!part_find(&self->own, keyword, NULL))
        return;
    clause narrower = *self->rest;
    clause_part opposite = {self->own.schema, role};
    narrower.types &= types;
    clause_add_part(self->compiler, &narrower, opposite);
    for (size_t i = 0; i < part_unlisted_count(&opposite); i++) {
        json_object *value = part_unlisted_value(&opposite, i);
        if (value_type(value) & VALUE_CONTAINER & narrower.types)
            clause_add_opposite(self->compiler, &narrower, schema_spell(self->compiler, value),
                                ROLE_NOT);
    }
    offer(self, &narrower);
}

static void oppose_bound(opposer *self, const char *inclusive, const char *exclusive,
                         const char *other_inclusive, const char *other_exclusive) {
    static const char form[] = "{'type':'number','$':'@'}";
    json_object *bound = part_get(&self->own, inclusive), *strict = part_get(&self->own, exclusive);
    bool is_flagged =
        !json_is_number(strict) && json_object_get_boolean(strict) && self->compiler->draft <= 4;
    if (bound)
        offer_form(self, form, is_flagged ? other_inclusive : other_exclusive, bound);
    if (json_is_number(strict) && self->compiler->draft > 4)
        offer_form(self, form, other_inclusive, strict);
}

static void oppose_counts(opposer *self, const char *form, const char *least, const char *most) {
    double min = json_object_get_double(part_get(&self->own, least));
    json_object *max = part_get(&self->own, most);
    if (min > 0)
        offer_with(self, schema_derive_count(self->compiler, form, most,
                                             (int64_t)MIN(min, UNBOUNDED) - 1));
    if (max && json_object_get_double(max) < UINT16_MAX) /* no answer would get further */
        offer_with(
            self, schema_derive_count(self->compiler, form, least, json_object_get_int64(max) + 1));
}

static void oppose_branches(opposer *self, json_object *branches, bool is_exclusive) {
    size_t count = json_length(branches);
    clause narrower = *self->rest;
    for (size_t i = 0; i < count; i++)
        clause_add_opposite(self->compiler, &narrower, json_object_array_get_idx(branches, i),
                            self->role);
    offer(self, &narrower);
    for (size_t i = 0; is_exclusive && count <= MAX_PAIRED_BRANCHES && i < count; i++)
        for (size_t at = 0; at < i; at++) {
            narrower = *self->rest;
            clause_add(self->compiler, &narrower, json_object_array_get_idx(branches, at));
            clause_add(self->compiler, &narrower, json_object_array_get_idx(branches, i));
            offer(self, &narrower);
        }
}

static void oppose_each(opposer *self, json_object *schemas) {
    for (size_t i = 0; i < json_length(schemas); i++)
        offer_failing(self, NULL, json_object_array_get_idx(schemas, i), NULL);
}

static void oppose_logic(opposer *self) {
    const clause_part *own = &self->own;
    json_object *condition = part_get(own, "if");
    oppose_each(self, part_get(own, "allOf"));
    if (part_get(own, "anyOf"))
        oppose_branches(self, part_get(own, "anyOf"), false);
    if (part_get(own, "oneOf"))
        oppose_branches(self, part_get(own, "oneOf"), true);
    if (part_get(own, "not"))
        offer_with(self, part_get(own, "not"));
    if (condition && part_get(own, "then"))
        offer_failing(self, condition, part_get(own, "then"), NULL);
    if (condition && part_get(own, "else"))
        offer_failing(self, NULL, condition, part_get(own, "else"));
}

/* ---- Arrays ---------------------------------------------------------------------------------- */

/* Of the items after the tuple, the first is the one to fail. */
static void oppose_items(opposer *self) {
    schema_compiler *compiler = self->compiler;
    const clause_part *own = &self->own;
    for (size_t index = 0; index <= part_tuple_length(own); index++) {
        char form[96];
        snprintf(form, sizeof form,
                 "{'type':'array','minItems':%zu,'prefixItems':[],'of':{'not':'@'}}", index + 1);
        json_object *item = part_item(own, index);
        json_object *made = item ? schema_derive(compiler, form, NULL, item) : NULL;
        json_object *tuple = json_get(made, "prefixItems");
        for (size_t at = json_length(tuple); made && at <= index; at++)
            derived_append(compiler, tuple,
                           at < index ? schema_derive(compiler, "true", NULL, NULL)
                                      : json_get(made, "of"));
        if (made)
            offer_with(self, made);
    }
    json_object *least = part_get(own, "minContains");
    if (part_get(own, "contains") && (!least || json_object_get_double(least) > 0))
        offer_form(self, "{'type':'array','items':{'not':'@'}}", NULL, part_get(own, "contains"));
}

/* ---- Objects --------------------------------------------------------------------------------- */

static bool is_named(opposer *self, const char *key) {
    return numbering_add(self->compiler->memory, &self->names, key, strlen(key) + 1) <
           (int32_t)self->name_count;
}

/* To leave out a member that would not be written anyway costs nothing, so no other case is needed
 * for objects. Returns whether there is one. */
static bool oppose_required(opposer *self) {
    static const char form[] = "{'type':'object','properties':{'$':false}}";
    json_object *required = part_get(&self->own, "required");
    for (int wants_named = 0; wants_named < 2; wants_named++)
        for (size_t i = 0; i < json_length(required); i++) {
            const char *key = json_object_get_string(json_object_array_get_idx(required, i));
            if (is_named(self, key) != wants_named)
                continue;
            offer_form(self, form, key, NULL);
            if (!wants_named && !clause_invites_others(self->rest))
                return true;
        }
    return false;
}

static void oppose_member(opposer *self, const char *key) {
    schema_compiler *compiler = self->compiler;
    const clause_part *own = &self->own;
    json_object *schema = json_get(part_get(own, "properties"), key),
                *patterns = part_get(own, "patternProperties");
    bool is_additional = !schema;
    if (schema)
        offer_form(self, WITH_MEMBER_THAT_FAILS, key, schema);
    if (patterns) {
        json_object_object_foreach(patterns, pattern, matching) {
            size_t size = strlen(pattern);
            is_additional &= !automaton_accepts(
                grammar_regex(compiler->rules, pattern, size, REGEX_POSSIBLE).machine, key,
                strlen(key));
            if (automaton_accepts(grammar_pattern(compiler->rules, pattern, size), key,
                                  strlen(key)))
                offer_form(self, WITH_MEMBER_THAT_FAILS, key, matching);
        }
        schema_blame(compiler, own->schema, "patternProperties");
    }
    if (is_additional && part_get(own, "additionalProperties"))
        offer_form(self, WITH_MEMBER_THAT_FAILS, key, part_get(own, "additionalProperties"));
    clause keys = {.types = VALUE_ANY, .is_judged = true};
    clause_add(compiler, &keys, part_get(own, "propertyNames"));
    if ((keys.count || keys.types != VALUE_ANY) &&
        !clause_may_accept(compiler, &keys, schema_derive(compiler, "'$'", key, NULL)))
        offer_form(self, "{'type':'object','required':['$']}", key, NULL);
}

/* An object with members, all of which fail. */
static void oppose_unnamed(opposer *self) {
    schema_compiler *compiler = self->compiler;
    const clause_part *own = &self->own;
    json_object *patterns = part_get(own, "patternProperties"),
                *properties = part_get(own, "properties");
    if (part_get(own, "propertyNames"))
        offer_form(self, "{'type':'object','minProperties':1,'propertyNames':{'not':'@'}}", NULL,
                   part_get(own, "propertyNames"));
    if (patterns) {
        json_object_object_foreach(patterns, pattern, schema) {
            offer_form(self,
                       "{'type':'object','minProperties':1,'propertyNames':{'pattern':'$'},'"
                       "additionalProperties':{'not':'@'}}",
                       pattern, schema);
        }
    }
    if (!part_get(own, "additionalProperties") || patterns)
        return;
    json_object *made =
        schema_derive(compiler, "{'type':'object','minProperties':1,'properties':{},'of':'@'}",
                      NULL, own->schema);
    derived_put(
        compiler, made, "additionalProperties",
        schema_derive(compiler, "{'not':'@'}", NULL, part_get(own, "additionalProperties")));
    if (properties) {
        json_object_object_foreach(properties, key, schema) {
            (void)schema;
            derived_put(compiler, json_get(made, "properties"), key,
                        schema_derive(compiler, "false", NULL, NULL));
        }
    }
    offer_with(self, made);
}

/* A member that only the failing schema names is a last resort, unless any may be written. */
static void oppose_objects(opposer *self, size_t first_case) {
    bool invites_others = clause_invites_others(self->rest);
    clause_list_names(self->compiler, self->rest, &self->names);
    self->name_count = self->names.keys.count;
    if (oppose_required(self))
        return;
    oppose_counts(self, "{'type':'object','$':'@'}", "minProperties", "maxProperties");
    for (size_t i = 0; i < self->name_count && grammar_arena_is_sound(self->compiler->memory); i++)
        oppose_member(self, self->names.keys.items[i].bytes);
    if (invites_others)
        oppose_unnamed(self);
    json_object *properties = part_get(&self->own, "properties");
    size_t most = self->cases->count + MAX_FOREIGN_CASES;
    if (!properties ||
        (!invites_others && (self->cases->count > first_case || self->role == ROLE_RATHER_NOT)))
        return;
    json_object_object_foreach(properties, key, schema) {
        if (self->cases->count < most && !is_named(self, key))
            offer_form(self, WITH_MEMBER_THAT_FAILS, key, schema);
    }
}

/* ---- Schemas --------------------------------------------------------------------------------- */

static void oppose(opposer *self) {
    schema_facts facts = schema_study(self->compiler, self->own.schema);
    size_t first_case = self->cases->count;
    clause narrower = *self->rest;
    narrower.types &= ~facts.types;
    offer(self, &narrower);
    oppose_each(self, facts.implied);
    if (facts.is_indirect || !grammar_arena_is_sound(self->compiler->memory))
        return;
    unsigned types = self->rest->types & facts.types;
    oppose_keyword(self, "enum", ROLE_NOT_ENUM, types);
    oppose_keyword(self, "const", ROLE_NOT_CONST, types);
    oppose_logic(self);
    if (types & VALUE_NUMBER) {
        oppose_bound(self, "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum");
        oppose_bound(self, "maximum", "exclusiveMaximum", "minimum", "exclusiveMinimum");
        oppose_keyword(self, "multipleOf", ROLE_NOT_MULTIPLE, VALUE_NUMBER);
    }
    if (types & VALUE_STRING) {
        oppose_counts(self, "{'type':'string','$':'@'}", "minLength", "maxLength");
        oppose_keyword(self, "pattern", ROLE_NOT_PATTERN, VALUE_STRING);
    }
    if (types & VALUE_ARRAY) {
        oppose_counts(self, "{'type':'array','$':'@'}", "minItems", "maxItems");
        oppose_items(self);
    }
    if (types & VALUE_OBJECT)
        oppose_objects(self, first_case);
}

static bool must_hold(schema_compiler *self, const clause *all, json_object *schema) {
    FOR_PARTS (part, all)
        if (part->role == ROLE_OWN && grammar_arena_spend(self->memory, 16) &&
            json_object_equal(part->schema, schema))
            return true;
    return false;
}

void clause_split_opposite(schema_compiler *self, const clause *rest, const clause_part *choice,
                           clause_list *cases) {
    uint16_t draft = schema_is_derived(choice->schema) ? 0 : (uint16_t)self->draft;
    opposer work = {self, rest, {choice->schema, ROLE_OWN, draft}, choice->role, cases};
    size_t first_case = cases->count;
    bool is_apart = clause_fails(self, rest, choice->schema);
    if (!is_apart && !must_hold(self, rest, choice->schema))
        oppose(&work);
    if (is_apart || (choice->role == ROLE_RATHER_NOT && cases->count == first_case))
        offer(&work, rest);
    numbering_free(&work.names);
}
