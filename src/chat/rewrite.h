/* Rewriting the JSON Schema of a tool's parameters into the few forms that templates spell out.
 * Each function returns a new reference and leaves its argument as it was. */
#pragma once

#include "base/json.h"

enum {
    REWRITE_MAX_DEPTH = 32,    /* of schemas within schemas, through references */
    REWRITE_MAX_GROWTH = 4,    /* the bytes that references bring in, to those of the whole */
    REWRITE_FREE_BYTES = 4096, /* and those that they may bring in besides */
};

typedef struct rewrite_walk {
    bool failed; /* for want of memory */
    void *user;
    /* For rewrite_inline: */
    json_object *root;
    size_t bytes_left;
    const json_object *open[REWRITE_MAX_DEPTH];
    int depth;
    bool is_partial; /* a reference or a constraint had to be left out */
} rewrite_walk;

rewrite_walk rewrite_walk_start(json_object *root);

/* A copy in which `change` has replaced each schema that lies directly within this one. */
json_object *rewrite_map(rewrite_walk *walk, json_object *schema,
                         json_object *(*change)(rewrite_walk *, json_object *));
/* Takes `value`, which may be NULL for null. */
void rewrite_put(rewrite_walk *walk, json_object *object, const char *key, json_object *value);

/* The same schema without `$ref`, `allOf` or `const`, and with `nullable` for a union with null. */
json_object *rewrite_inline(rewrite_walk *walk, json_object *schema);
/* A looser schema, which has only the types of a union, and no further properties or tuples. */
json_object *rewrite_outline(rewrite_walk *walk, json_object *schema);
