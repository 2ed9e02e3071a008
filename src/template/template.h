/* The Jinja that chat templates use, set up as transformers sets it up. A parsed template is
 * read-only, and any number of threads may render it. */
#pragma once

#include "base/json.h"
#include "tokenizer/tokenizer.h"

enum {
    TEMPLATE_MAX_SOURCE_BYTES = 1000000,
    TEMPLATE_MAX_NESTING = 100, /* of blocks and brackets in the source */
    TEMPLATE_MAX_DEPTH = 500,   /* of blocks, expressions, calls and values while rendering */
    TEMPLATE_MAX_STEPS = 100000000,
    TEMPLATE_MAX_RANGE = 100000,
    TEMPLATE_MAX_TEXT_BYTES = 32000000, /* the output, and any one string */
    TEMPLATE_MAX_MEMORY_BYTES = 512000000,
};

typedef struct template_tree template_tree;

/* Copies what it needs of the source. Errors give the line. */
template_tree *template_parse(const char *source, size_t size, ingle_error *error);
void template_free(template_tree *tree);

/* Whether a variable of this name occurs in the template. */
bool template_mentions(const template_tree *tree, const char *name);

/* Says who wrote a JSON string, array or object, and all in it that has no mark of its own. What
 * is not marked counts as TEXT_USER. Of two marks on one value, the less trusted stays. */
void template_mark(json_object *json, text_origin origin);

/* Appends the output to `text`, and a text_origin for each of its bytes to `origins`. `variables`
 * is a JSON object whose strings are valid UTF-8. Errors give the line. */
bool template_render(const template_tree *tree, json_object *variables, buffer *text,
                     buffer *origins, ingle_error *error);
