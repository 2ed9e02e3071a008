/* The grammar of a whole reply that is bound by a schema, a pattern or to calls: free reasoning,
 * and then JSON or calls in the model's own syntax, all such that the splitter reads them back as
 * they are. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "chat/syntax.h"
#include "grammar/grammar.h"
#include "tokenizer/tokenizer.h"

typedef struct reply_grammar {
    term start;         /* TERM_NEVER if nothing binds the reply */
    term after_cut;     /* once the thinking budget has closed the reasoning */
    json_object *tools; /* that the reply may call, or NULL */
} reply_grammar;

typedef struct reply_grammar_model {
    const tokenizer *vocabulary;
    const token_list *ends;
    chat_syntax syntax;
    bool can_think;
} reply_grammar_model;

/* Adds all that reply_grammar_build reads of the prompt and the options. */
void reply_grammar_add_key(const reply_grammar_model *model, const ingle_prompt *prompt,
                           const ingle_request_options *options, buffer *key);
/* `rules` is zeroed but for its arena's `cancels`, and must be freed either way, as must
 * roots->tools. */
bool reply_grammar_build(grammar *rules, const reply_grammar_model *model,
                         const ingle_prompt *prompt, const ingle_request_options *options,
                         reply_grammar *roots, ingle_error *error);
