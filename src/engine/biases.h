/* What a checkpoint adds to the logits of all its answers, and the sampling settings of one row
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

/* These fail only if memory runs out. */
bool biases_add(bias_list *list, int32_t token, float value);
/* Adds the checkpoint's biases that count in every row. */
bool biases_add_constant(bias_list *list, const model_biases *biases, int32_t vocab_size);
/* Adds those that depend on the row's history. */
bool biases_add_varying(bias_list *list, const model_biases *biases, const step_output *row,
                        int32_t vocab_size);
/* Adds the logit_bias of `sampling`, and makes the whole list its logit_bias. */
bool biases_lend(bias_list *list, ingle_sampling *sampling);

void biases_free(model_biases *biases);
