/* Quantizes the matrices of one op, on the inputs that a stream holds for it. */
#pragma once

#include "quantize/gptq.h"
#include "quantize/shards.h"
#include "quantize/stream.h"

typedef struct rounder {
    const checkpoint *source; /* its entries give the formats */
    const program *code;      /* of the float model */
    algebra tools;
    int32_t threads;
    bool plain;           /* MLX's rule, which needs no inputs */
    feedback head_inputs; /* for an embedding that is also the head */
} rounder;

typedef struct rounding_order {
    const stream *inputs;
    const stream *truth;          /* the float model's, if `inputs` is not; or NULL */
    const checkpoint_entry *only; /* or NULL for all */
    shard_writer *output;         /* or NULL */
} rounding_order;

/* A copy of an op that has the rounded values. It must not be moved. */
typedef struct rounded_op {
    op action;
    weight matrices[MATMUL_MAX_PARTS];
    uint8_t *memory[MATMUL_MAX_PARTS];
} rounded_op;

bool rounder_is_tied(const program *code);

/* Fills head_inputs, if the head is tied, from a pass of the float model. */
bool rounder_prepare(rounder *self, const corpus *text, ingle_error *error);

/* The entry that a row of an op's matrix comes from. */
checkpoint_entry *rounder_find_entry(const checkpoint *source, const weight *matrix, int32_t row);

/* Free the result even if this fails. */
bool rounder_run(const rounder *self, const op *action, rounding_order order, rounded_op *result,
                 ingle_error *error);
void rounded_op_free(rounded_op *self);

/* Quantizes every op in turn, each on the inputs that the quantized ops before it give. */
bool rounder_run_all(const rounder *self, const corpus *text, shard_writer *output,
                     ingle_error *error);

/* For experts.c: a run of rows that have the same inputs, which may be NULL for MLX's rule. */
typedef struct rounding_task {
    const rounder *owner;
    const op *action;
    rounding_order order;
    rounded_op *result;
} rounding_task;

bool rounder_wants(const rounding_task *task, int32_t part, int32_t row);
bool rounder_round(const rounding_task *task, int32_t part, int32_t first_row, int32_t row_count,
                   const feedback *inputs, ingle_error *error);
bool rounder_round_experts(const rounding_task *task, ingle_error *error);
