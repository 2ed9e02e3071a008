/* EXPERTS and HEADS, once each row's members have been chosen. A GPU's host uses this too, for the
 * experts that the GPU lacks. */
#pragma once

#include "backend/cpu/matrix.h"
#include "backend/routing.h"

/* Working memory that an op needs while it runs. */
typedef struct cpu_room {
    size_t shared_bytes;
    size_t thread_bytes;
} cpu_room;

typedef struct cpu_floats {
    float *first;
    size_t stride; /* from row to row */
} cpu_floats;

typedef struct cpu_pairs {
    const op *source;
    const cpu_matrix *matrices[EXPERT_PARTS]; /* HEADS has one */
    int32_t rows, picks;
    const expert_pick *choices; /* [row][pick]; those whose expert is negative are left out */
    const int32_t *adapters;    /* [row], if the op has any */
    cpu_floats input, output;   /* experts are added to the output */
    thread_pool *workers;
    uint8_t *shared_room, *thread_rooms;
    size_t thread_bytes;
    /* 0, or only so many of each expert's inner values count: whole spans and blocks of the last
     * matrix. Not with adapters. */
    int32_t inner;
    bool clears; /* the rows of the output that have any expert, first */
} cpu_pairs;

int32_t cpu_moe_members(const op *source); /* 1 for any other op */
/* For up to so many rows. It needs only the fields up to `picks`. */
cpu_room cpu_pairs_room(const cpu_pairs *work);
void cpu_pairs_run(const cpu_pairs *work);
