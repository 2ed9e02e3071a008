/* Shared by the files that compile a schema. They work on a clause: a list of schemas that must all
 * hold. Each clause becomes one rule, so references may go in circles. */
#pragma once

#include "grammar/schema.h"

enum { CLAUSE_MAX_SCHEMAS = 128, SCHEMA_MAX_REFERENCE_DEPTH = 64 };

/* Drafts of JSON Schema go by their numbers, up to 7. */
enum { DRAFT_2019 = 8, DRAFT_2020 };

typedef enum value_place {
    PLACE_INSIDE,
    PLACE_OUTERMOST,
    PLACE_TAGGED, /* a string is bare here */
} value_place;

/* What a part takes from its schema. */
typedef enum part_role {
    ROLE_OWN, /* the keywords that need no choice */
    /* The opposite of one keyword. */
    ROLE_NOT_ENUM,
    ROLE_NOT_CONST,
    ROLE_NOT_PATTERN,
    ROLE_NOT_MULTIPLE,
    /* Choices that are yet to be made, in this order. */
    ROLE_ANY_OF,
    ROLE_ONE_OF,
    ROLE_NOT,        /* the opposite of the whole schema, by any of its keywords */
    ROLE_RATHER_NOT, /* the same, unless that takes a member which the clause does not name */
    ROLE_IF,
} part_role;

typedef struct clause_part {
    json_object *schema;
    uint16_t role;
    uint16_t draft; /* if not 0, keywords that this draft lacks do not count */
    /* A bit stands for a schema with unevaluatedItems or unevaluatedProperties: those that see what
     * this part evaluates, and the part's own. */
    uint16_t watchers, own_bit;
} clause_part;

/* Its bytes, up to the last part in use, are a key. */
typedef struct clause {
    const automaton *bare_text; /* with PLACE_TAGGED */
    uint8_t types;              /* that it allows */
    uint8_t place;
    uint8_t depth; /* of the arrays and objects around the value */
    /* It stands for all that a validator might accept, rather than for what is safe to write. */
    bool is_judged;
    bool is_spelt; /* a part spells out one of its listed values, so the lists no longer count */
    uint8_t watcher_count;
    uint16_t count;
    clause_part parts[CLAUSE_MAX_SCHEMAS];
} clause;

typedef LIST_OF(clause) clause_list;

#define FOR_PARTS(part, all) \
    for (const clause_part *(part) = (all)->parts; (part) < (all)->parts + (all)->count; (part)++)

/* What is found out about a schema once. */
typedef struct schema_facts {
    unsigned types;
    bool has_own; /* keywords for ROLE_OWN */
    /* Arrays of schemas that say what its references and rarer keywords do. A validator of the
     * schema's draft ignores the keywords behind `extras`. */
    json_object *implied, *extras;
    bool is_indirect;      /* only `implied` counts, as beside a $ref up to draft 7 */
    json_object *siblings; /* a schema of the keywords beside such a $ref, or NULL */
    const bool *overlaps;  /* of the branches of its oneOf; NULL until they are needed */
} schema_facts;

/* How much of a schema is written out. */
typedef struct schema_effort {
    int max_depth;     /* or a model that repeats itself would never leave a recursion */
    size_t max_cases;  /* of one value, by `if`, `not` and dependencies */
    bool only_outline; /* of the outermost value's members, only the types count */
} schema_effort;

typedef struct schema_compiler {
    grammar *rules;
    grammar_arena *memory;
    json_object *root;
    const schema_notation *notation;
    bool is_lenient;
    int draft;
    term space, comma, quote;
    numbering checked; /* schemas by address, in the order of `facts` */
    LIST_OF(schema_facts) facts;
    json_object *derived; /* owns the schemas that were made here, under keys that say how */
    json_object *places;  /* NULL until a reference needs it; see references.c */

    schema_effort effort;
    /* Authors mean what they put beside a $ref, so it is enforced if that leaves some value. */
    bool ignores_siblings, has_siblings;
    numbering clauses; /* whose values are their rules */
    /* Clauses with no depth or place. A value is one more than where the clause's cases begin in
     * `cases`, which has their numbers here, and then -1. */
    numbering bare_clauses;
    LIST_OF(int32_t) cases;
    int proof_depth;
    bool has_blamed;
} schema_compiler;

static inline clause clause_any(void) {
    return (clause){.types = VALUE_ANY};
}

static inline clause clause_inside(const clause *container) {
    return (clause){.types = VALUE_ANY, .depth = container->depth + 1, container->is_judged};
}

/* ---- keywords.c ------------------------------------------------------------------------------ */

/* If there is a new fault, says that it lies in this keyword. Returns whether there is none. */
bool schema_blame(schema_compiler *self, const json_object *schema, const char *name);
#define schema_fail(self, schema, keyword, ...) \
    ((void)grammar_arena_fail((self)->memory, __VA_ARGS__), schema_blame(self, schema, keyword))

bool schema_is_schema(const json_object *value);
int schema_draft(const json_object *root);
/* Whether a validator of the draft knows the keyword. */
bool schema_draft_has(int draft, const char *name);
/* Checks the keywords of a schema that is an object. If lenient, passes over those of no use.
 */
schema_facts schema_study(schema_compiler *self, json_object *schema);
/* The types that its keywords are about, other than enum and const. */
unsigned clause_keyword_types(const clause *all);

/* ---- derive.c -------------------------------------------------------------------------------- */

/* A schema from a form: JSON with single quotes, in which '$' stands for the name, and '@' for the
 * value. The same arguments give the same schema. */
json_object *schema_derive(schema_compiler *self, const char *form, const char *name,
                           json_object *value);
json_object *schema_derive_count(schema_compiler *self, const char *form, const char *name,
                                 int64_t count);
/* A schema for just this array or object, that does not list it. */
json_object *schema_spell(schema_compiler *self, json_object *value);
/* These add a reference to the value, and do nothing after a fault. */
void derived_put(schema_compiler *self, json_object *object, const char *key, json_object *value);
void derived_append(schema_compiler *self, json_object *array, json_object *value);
/* A derived schema only narrows: it does not say what its author expects to be written. */
static inline bool schema_is_derived(json_object *schema) {
    return json_object_get_userdata(schema) != NULL;
}

/* ---- references.c ---------------------------------------------------------------------------- */

/* What the schema's keyword refers to; NULL on a fault. */
json_object *schema_resolve(schema_compiler *self, json_object *schema, const char *keyword);

/* ---- clause.c -------------------------------------------------------------------------------- */

/* Adds a schema, with those that it refers to or must all satisfy. */
void clause_add(schema_compiler *self, clause *all, json_object *schema);
/* The same for a schema that `choice` has chosen. */
void clause_add_chosen(schema_compiler *self, clause *all, const clause_part *choice,
                       json_object *schema);
void clause_add_part(schema_compiler *self, clause *all, clause_part part);
void clause_add_opposite(schema_compiler *self, clause *all, json_object *schema, part_role role);
/* The watchers that see a value evaluated by `others`: the part's additionalProperties, one of its
 * unevaluated keywords, or NULL. */
unsigned part_evaluators(const schema_compiler *self, const clause_part *part, json_object *others);
/* Adds the schemas that `object` has for a member, but for unevaluatedProperties. Returns the
 * watchers that see it evaluated. */
unsigned clause_add_member(schema_compiler *self, clause *member, const clause *object,
                           const char *key);
/* Adds the keyword's schemas, but for those of the watchers in `evaluated`. */
void clause_add_unevaluated(schema_compiler *self, clause *inner, const clause *container,
                            const char *keyword, unsigned evaluated);
/* A tag is a member that `discriminator` and `properties` both name. Readers choose a branch by it,
 * so it is always written, required or not. Returns the one that the part asks for, or NULL. */
const char *clause_tag(const clause *object, const clause_part *part);
/* The first part that has the keyword, or NULL. */
json_object *clause_find(const clause *all, const char *name);
/* The same, of the parts that are not derived. */
bool clause_states(const clause *all, const char *name);
bool clause_has_role(const clause *all, part_role role);
/* The tightest of a keyword such as minItems or maxItems; 0 or UNBOUNDED without any. */
int32_t clause_count(const clause *all, const char *name);
/* A schema that names no type is taken to mean those that its keywords are about. */
unsigned clause_meant_types(const clause *all);
/* Takes out the choice that is to be made first; its schema is NULL if there is none. */
clause_part clause_take_choice(clause *all);
/* Whether the part has the keyword, which may be null. */
bool part_find(const clause_part *part, const char *keyword, json_object **value);

static inline json_object *part_get(const clause_part *part, const char *keyword) {
    json_object *value;
    return part_find(part, keyword, &value) ? value : NULL;
}

/* ---- choices.c ------------------------------------------------------------------------------- */

/* Adds a clause for each way to make the choice, which has been taken out of `rest`. */
void clause_split(schema_compiler *self, const clause *rest, const clause_part *choice,
                  clause_list *cases);
/* Makes the choices from `first_role` on, until there are `most` cases. Returns whether there are
 * no more. */
bool clause_expand(schema_compiler *self, const clause *all, part_role first_role, size_t most,
                   clause_list *cases);
/* Adds a clause that is `base` and more, unless it plainly allows nothing. */
void clause_offer(schema_compiler *self, const clause *base, const clause *narrower,
                  clause_list *cases);

/* ---- opposites.c ----------------------------------------------------------------------------- */

/* clause_split for a schema that must not hold. */
void clause_split_opposite(schema_compiler *self, const clause *rest, const clause_part *choice,
                           clause_list *cases);

/* ---- proofs.c: each is false where that is not plain to see ---------------------------------- */

/* Whether `b` accepts nothing that is written for `a`. */
bool clauses_are_apart(schema_compiler *self, const clause *a, const clause *b);
/* The same for all that a validator might take the schema to accept. */
bool clause_fails(schema_compiler *self, const clause *all, json_object *schema);
/* Whether nothing can be written for it, owing to its parts from `first` on. */
bool clause_is_void(schema_compiler *self, const clause *all, int first);

/* ---- scalars.c ------------------------------------------------------------------------------- */

/* schema_format_pattern for its format. */
const char *part_format(const schema_compiler *self, const clause_part *part, bool is_wide);
bool clause_has_bounds(const clause *all);
/* By patterns, formats and lengths. */
text_set clause_texts(schema_compiler *self, const clause *all);
number_range clause_range(schema_compiler *self, const clause *all);
/* How many scalars can be written, at least; it stops counting at `most`. */
int32_t clause_scalar_count(schema_compiler *self, const clause *all, int32_t most);

term schema_write_string(schema_compiler *self, text_set texts);
term schema_write_word(schema_compiler *self, const char *json, value_place place);
term schema_write_scalars(schema_compiler *self, const clause *all, unsigned types);

/* ---- listed.c -------------------------------------------------------------------------------- */

unsigned value_type(const json_object *value);
bool values_are_equal(json_object *a, json_object *b);
/* How many values its first enum or const lists, or -1 if it has neither. */
int32_t clause_listed_count(const clause *all);
json_object *clause_listed_value(const clause *all, int32_t index);
/* The same for a part that is the opposite of one; 0 for any other. */
size_t part_unlisted_count(const clause_part *part);
json_object *part_unlisted_value(const clause_part *part, size_t index);
/* Goes by all its keywords but the choices, and those about the insides of arrays and objects. */
bool clause_may_accept(schema_compiler *self, const clause *all, json_object *value);
bool clause_keeps_listed(schema_compiler *self, const clause *all, int32_t index);
/* Whether a listed array or object needs more than clause_may_accept to be written. */
bool clause_looks_inside(const schema_compiler *self, const clause *all, json_object *value);

term schema_write_literal_string(schema_compiler *self, const char *text, size_t size);
/* One of the listed values, if the other keywords allow it. */
term schema_write_listed(schema_compiler *self, const clause *all, int32_t index);

/* ---- formats.c ------------------------------------------------------------------------------- */

/* An expression for the usual texts of the format, or if `is_wide`, for all that may be of it; NULL
 * if it says nothing of a text. */
const char *schema_format_pattern(const char *name, int draft, bool is_wide);

/* ---- arrays.c -------------------------------------------------------------------------------- */

/* The schema that the part has for an item, or NULL. */
json_object *part_item(const clause_part *part, size_t index);
size_t part_tuple_length(const clause_part *part);
clause clause_item(schema_compiler *self, const clause *array, int32_t index);
term schema_write_array(schema_compiler *self, const clause *all);

/* ---- objects.c ------------------------------------------------------------------------------- */

/* Numbers the keys that it names, each with its NUL; a value says whether that is required. */
void clause_list_names(schema_compiler *self, const clause *object, numbering *names);
/* Whether members that it does not name are written. */
bool clause_invites_others(const clause *object);
clause clause_member(schema_compiler *self, const clause *object, const char *key);
/* A key, and what separates it from its value. */
term schema_write_key(schema_compiler *self, const char *key, value_place place);
term schema_write_object(schema_compiler *compiler, const clause *all);

/* ---- variety.c ------------------------------------------------------------------------------- */

/* How many distinct values can be written, at least, if any can; it stops counting at `most`. */
int32_t clause_variety(schema_compiler *self, const clause *all, int32_t most);

/* ---- schema.c -------------------------------------------------------------------------------- */

/* The clause's rule, whose body is compiled later. */
term clause_rule(schema_compiler *self, const clause *all);
