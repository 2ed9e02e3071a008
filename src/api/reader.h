/* Setting up a loaded model to embed texts, or to score pairs of them. */
#pragma once

#include "base/json.h"
#include "template/template.h"

struct ingle_model;

/* How a reranker reads a query and a document. Zeroed, as its tokenizer frames a pair. */
typedef struct pair_format {
    template_tree *tree; /* NULL, or it takes messages with the roles query and document */
    bool owns_tree;
    char *variables;    /* its others, as a JSON object */
    bool ignores_types; /* that the tokenizer gives the second text */
} pair_format;

/* Call once the network and the text are loaded, and the purpose is known. `path` is NULL for a
 * shape. What is wrong goes to the model's pooling_fault, unless it is of no other use. */
bool reader_prepare(struct ingle_model *model, const char *path, ingle_error *error);
void pair_format_free(pair_format *format);
