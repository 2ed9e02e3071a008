/* What a checkpoint or a request adds to the logits, and the sampling settings of one row
 * with that in their logit_bias. A bias of -INFINITY bans a token. */
#pragma once

#include "program/step.h"
#include "tokenizer/tokenizer.h"

/* Starts zeroed. */
typedef struct bias_list {
    ingle_token_value *items; /* free */
    size_t count, capacity;
} bias_list;

typedef struct model_biases {
    bias_list always;
    bias_list at_start; /* of an answer */
    /* Each of these counts where the text ends with its run of tokens. The runs lie in `runs` in
     * the same order, each closed by -1. */
    bias_list after_runs;
    token_list runs;
} model_biases;

/* Those without an error fail only if memory runs out. */
bool biases_add(bias_list *list, int32_t token, float value);
/* Adds the biases that count in every row. */
bool biases_add_constant(bias_list *list, const model_biases *biases, int32_t vocab_size);
/* Adds those that depend on the row's history. */
bool biases_add_varying(bias_list *list, const model_biases *biases, const step_output *row,
                        int32_t vocab_size);
/* Bans each token that would end a run of `size` tokens that the row's history has already. */
bool biases_ban_repeats(bias_list *list, const step_output *row, int32_t size);
/* Adds a bias for the last of some tokens, where it follows the others. */
bool biases_add_run(model_biases *biases, const int32_t *tokens, size_t count, float value);
/* Bans a word's tokens, and those that it has after a space. */
bool biases_ban_word(model_biases *biases, const tokenizer *vocabulary, const char *word,
                     ingle_error *error);
/* Adds the logit_bias of `sampling`, and makes the whole list its logit_bias. */
bool biases_lend(bias_list *list, ingle_sampling *sampling);

void biases_free(model_biases *biases);
