/* Grammars that are compiled once, for many requests. */
#include "api/checks.h"
#include "api/model.h"
#include "engine/grammar_matcher.h"

ingle_grammar *ingle_grammar_new(ingle_model *model, const ingle_prompt *prompt,
                                 const ingle_request_options *options, ingle_cancel_fn *cancels,
                                 void *user, ingle_error *error) {
    static const ingle_request_options unbound;
    int32_t vocab_size = model->info.vocab_size;
    options = options ? options : &unbound;
    bool ok = (prompt || error_set(error, INGLE_ERROR_ARGUMENT, "a grammar needs a prompt")) &&
              check_tokens(prompt->tokens, prompt->count, vocab_size, error) &&
              (!check_is_bound(options) || api_has_tokenizer(model, error));
    return ok ? compiled_grammar_new(&model->rules, vocab_size, prompt, options, cancels, user,
                                     error)
              : NULL;
}

void ingle_grammar_free(ingle_grammar *grammar) {
    compiled_grammar_release(grammar);
}

uint64_t ingle_grammar_bytes(const ingle_grammar *grammar, int32_t requests) {
    return grammar ? compiled_grammar_bytes(grammar, requests) : 0;
}
