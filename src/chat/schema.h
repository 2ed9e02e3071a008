/* Rewriting the JSON Schema of a tool's parameters into the few forms that templates spell out.
 * Each function returns a new reference and leaves its argument as it was. */
#pragma once

#include "base/json.h"

enum {
    SCHEMA_MAX_DEPTH = 32,    /* of schemas within schemas, through references */
    SCHEMA_MAX_GROWTH = 4,    /* the bytes that references bring in, to those of the whole */
    SCHEMA_FREE_BYTES = 4096, /* and those that they may bring in besides */
};

typedef struct schema_walk {
    bool failed; /* for want of memory */
    void *user;
    /* For schema_inline: */
    json_object *root;
    size_t bytes_left;
    const json_object *open[SCHEMA_MAX_DEPTH];
    int depth;
    bool is_partial; /* a reference or a constraint had to be left out */
} schema_walk;

schema_walk schema_walk_start(json_object *root);

/* A copy in which `change` has replaced each schema that lies directly within this one. */
json_object *schema_map(schema_walk *walk, json_object *schema,
                        json_object *(*change)(schema_walk *, json_object *));
/* Takes `value`, which may be NULL for null. */
void schema_put(schema_walk *walk, json_object *object, const char *key, json_object *value);

/* The same schema without `$ref`, `allOf` or `const`, and with `nullable` for a union with null. */
json_object *schema_inline(schema_walk *walk, json_object *schema);
/* A looser schema, which has only the types of a union, and no further properties or tuples. */
json_object *schema_outline(schema_walk *walk, json_object *schema);
