/* How the parts of a matmul become the sections of a matrix on the card. */
#pragma once

#include "backend/cuda/kernels/tile_formats.h"
#include "program/program.h"

/* Where a part's rows go, in each member. */
typedef struct part_place {
    int32_t section;
    int32_t first_row, row_step;
} part_place;

typedef struct sections_plan {
    op_matmul parts;
    cuda_matrix matrix; /* with no pointers yet */
    part_place places[MATMUL_MAX_PARTS];
} sections_plan;

/* For an op's first matrix or, in EXPERTS, its second. The plan is empty if there is none.
 *
 * Neighbouring parts that are stored alike share a section, in which a gate and its value take
 * alternate rows. A gated matrix of two sections needs a kernel after it to apply the gates. */
sections_plan sections_plan_of(const op *source, int index);

/* Of a row of results that wait for their gates; 0 if the op has none such. */
int32_t sections_ungated_floats(const op *source);
