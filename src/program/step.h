/* Everything that changes from one run of a program to the next: a ragged batch of prompt chunks
 * and decode tokens over a paged cache, and what is wanted back. The engine owns all of it. */
#pragma once

#include "program/program.h"

/* Consecutive tokens of one sequence. */
typedef struct step_sequence {
    int32_t first_row;
    int32_t row_count;
    int32_t position; /* of the first; the cache holds all earlier ones */
    /* Position p lies in slot p % page_size of pages[p / page_size]. Slots past the sequence's end
     * may hold anything. No other sequence of the step has a page that this one writes. */
    const int32_t *pages;
} step_sequence;

/* A row whose result is wanted. */
typedef struct step_output {
    int32_t row;
    float *hidden; /* NULL, or receives the row's last hidden state */

    /* The rest is for the first step.logits_count outputs alone. */
    float *logits;                  /* NULL, or receives them as the model gave them */
    const ingle_sampling *sampling; /* NULL: `token` is given. `seed` is always set */
    const int32_t *history;         /* the sequence's tokens, up to and with this row's */
    int32_t history_count;
    int32_t answer_start; /* in history: where presence and frequency penalties begin to count */
    int32_t draw;         /* the noise is a function of the seed, this number and the token */
    bool wants_logprob;
    int32_t top_count; /* at most INGLE_MAX_TOP_LOGPROBS and the vocabulary's size */

    /* Results. Log-probabilities are the model's own, before any sampling setting. */
    int32_t token; /* -1 if the logits were NaN or infinite */
    float logprob;
    ingle_token_value top[INGLE_MAX_TOP_LOGPROBS]; /* likeliest first; on a tie, the lower id */
} step_output;

typedef struct step {
    int32_t token_count;
    int32_t *tokens;
    int32_t sequence_count;
    step_sequence *sequences; /* in order of rows, which they cover */
    int32_t output_count;     /* at most token_count; in any order of rows */
    int32_t logits_count;
    step_output *outputs;
    /* NULL, or one zero for each of the program's ops, to which a back end may add its time. Ops
     * that are fused give theirs to the one that does most of the work. */
    double *op_seconds;
} step;

static inline int32_t step_row_count(const step *batch, row_kind rows) {
    return rows == ROWS_TOKENS    ? batch->token_count
           : rows == ROWS_OUTPUTS ? batch->output_count
                                  : batch->logits_count;
}

/* The most that a step may hold, and the size of the cache. */
typedef struct step_limits {
    int32_t tokens;
    int32_t sequences;
    int32_t logits;
    int32_t context;   /* positions in a sequence */
    int32_t page_size; /* a multiple of 16 */
    int32_t pages;
} step_limits;

/* All that the engine sees of a model on a device. `run` fills in the results, and fails only if
 * the device does. */
typedef struct step_runner {
    bool (*run)(void *self, step *batch, ingle_error *error);
    void *self;
} step_runner;
