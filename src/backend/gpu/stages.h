/* A program with its neighbouring ops fused, as a GPU runs it. */
#pragma once

#include "program/program.h"

/* What became of each op. The fields that an op does not use are zero. */
typedef struct stage {
    const op *source;
    bool absorbed; /* a later stage does its work */

    const op *norm;    /* MATMUL, EXPERTS, EXPORT: is applied to its input first */
    bool packed_input; /* MATMUL: the stage that wrote its input packed it */
    bool packs_output; /* MATMUL, ATTEND */

    /* ATTEND, or a KV_WRITE of PART_FILL: all or some of what came before it */
    const op *query_norm;
    const op *key_norm;
    const op *rope;
    const op *write;
} stage;

/* What a back end's kernels can do. All of them fuse what comes before attention. */
typedef struct stage_rules {
    const char *name;
    bool (*reaches)(const program *code, const op *source); /* the op's columns */
    bool fuses_norms;
    int32_t packed_columns; /* 0, or a packed input is a multiple of so many */
} stage_rules;

/* Kernels load four floats at a time. */
static inline bool view_is_aligned(view part) {
    return part.column % 4 == 0;
}

/* Fills stages[op_count]. Refuses an op whose columns the kernels cannot reach. */
bool stages_fuse(const program *code, stage_rules rules, stage *stages, ingle_error *error);

/* As program_plan, for buffers that live as long as the stages need them. */
bool stages_plan(const program *code, const stage *stages, const int32_t max_rows[3],
                 buffer_place *places, size_t *total_floats, ingle_error *error);

/* What a stage reads. */
static inline view stage_input(const stage *self) {
    return self->norm ? self->norm->input : self->source->input;
}
