/* Weights, repacked into the panels that kernels.h describes. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/spans.h"
#include "base/error.h"
#include "base/thread_pool.h"

typedef struct cpu_matrix {
    const weight *source;
    weight_format format;
    int32_t member_rows; /* each expert or head starts a new panel */
    int32_t panel_rows;
    const cpu_kernels *kernels;
    input_form form;
    size_t input_bytes; /* of one token */
    int32_t member_panels;
    int32_t panel_count;
    size_t panel_bytes;
    size_t member_bytes; /* from one member's panels to the next's */
    bool mapped;         /* it stays in its file, and has no `panels`: whoever needs one packs it */
    uint8_t *panels;
} cpu_matrix;

/* All of a program's matrices, in one stretch of memory. Zeroed, it is empty. */
typedef struct cpu_matrices {
    cpu_matrix *items;
    size_t count, capacity;
    uint8_t *memory;
    size_t bytes;
} cpu_matrices;

/* NULL unless the weight has been added. Valid until the next addition. */
const cpu_matrix *cpu_matrices_find(const cpu_matrices *set, const weight *source);
bool cpu_matrices_add(cpu_matrices *set, cpu_matrix planned);
/* Reads every weight, giving back its file's memory on the way. */
bool cpu_matrices_pack(cpu_matrices *set, thread_pool *workers, ingle_error *error);
void cpu_matrices_free(cpu_matrices *set);

/* panels.c */
/* `format` is the source's, or FORMAT_OF_SHORTS. */
cpu_matrix cpu_matrix_plan(const weight *source, weight_format format, int32_t members,
                           const cpu_kernels *kernels);
/* Zeros for floats. */
cpu_spans cpu_matrix_spans(const cpu_matrix *matrix);
/* The rows of the panels before one. */
int32_t cpu_matrix_rows_before(const cpu_matrix *matrix, int32_t panel);
/* Reads one panel's rows into `target`. */
void cpu_matrix_pack_panel(const cpu_matrix *matrix, int32_t panel, uint8_t *scratch,
                           uint8_t *target);
size_t cpu_matrix_scratch_bytes(const cpu_matrix *matrix);

/* The same values as weight_read_floats gives, for a table that is also the output head. */
void cpu_matrix_read_row(const cpu_matrix *matrix, int32_t row, float *values);
