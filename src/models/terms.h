/* LORA ops for the matrices of a program. Each function follows a matrix's rows back to the
 * checkpoint's module, and puts every adapter's factors for that module in the matrix's order. */
#pragma once

#include "base/thread_pool.h"
#include "checkpoint/lora/set.h"
#include "program/program.h"

typedef struct term_maker {
    const adapter_set *set;
    const weight *embedding;
    thread_pool *workers; /* for DoRA, once there is any. The caller frees it */
    size_t stacks_taken;  /* items of the set's */
    uint64_t bytes;       /* of all the terms so far */
} term_maker;

/* Whether any adapter has factors for a matrix. */
bool terms_exist(const term_maker *self, const weight *matrix);

/* These have no pieces if no adapter changes the op. */
op_lora terms_for_table(term_maker *self, const op *embed);
/* Its parts' results lie side by side. `state` is that of a DELTA_NET that it feeds, or NULL. */
op_lora terms_for_matmul(term_maker *self, const op_matmul *matmul, bool is_head,
                         const program_state *state);
/* Call it once for each EXPERTS, in order. */
op_lora terms_for_experts(term_maker *self, const op_experts *experts);
/* The two HEADS of latent attention share a module. `which` is one of them. */
op_lora terms_for_heads(term_maker *self, const op_heads *keys, const op_heads *values,
                        const op_heads *which);
