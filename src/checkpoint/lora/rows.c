/* Rows of a base model's matrix, with an adapter's product added. */
#include "checkpoint/lora/adapter.h"

#include "base/memory.h"

#include <math.h>

enum { QUADS = 8, SPAN = 4 * QUADS };

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

static size_t floats_bytes(const weight *matrix) {
    return ROUND_UP((size_t)matrix->columns * sizeof(float), 16);
}

size_t adapter_row_bytes(const weight *matrix) {
    return 2 * floats_bytes(matrix) + weight_scratch_bytes(matrix);
}

float *adapter_read_row(const weight *matrix, const int32_t *order, int32_t row, void *scratch) {
    float *stored = scratch, *ordered = stored + floats_bytes(matrix) / sizeof(float);
    weight_read_floats(matrix, row, (char *)scratch + 2 * floats_bytes(matrix), stored);
    for (int32_t i = 0; order && i < matrix->columns; i++)
        ordered[order[i]] = stored[i];
    return order ? ordered : stored;
}

static void add_span(const float *up, const float *down, size_t rank, size_t columns,
                     float *values) {
    quad sums[QUADS] = {0};
    for (size_t k = 0; k < rank; k++, down += columns) {
#pragma GCC unroll 8
        for (size_t i = 0; i < QUADS; i++)
            sums[i] += up[k] * ((const quad *)down)[i];
    }
    for (size_t i = 0; i < QUADS; i++)
        ((quad *)values)[i] += sums[i];
}

float adapter_add_row(const adapter_module *module, int32_t row, float *values) {
    size_t rank = (size_t)module->rank, columns = (size_t)module->columns, at = 0;
    const float *up = module->up + (size_t)row * rank;
    const float *down = module->down + (size_t)(row / module->rows) * rank * columns;
    for (; at + SPAN <= columns; at += SPAN)
        add_span(up, down + at, rank, columns, values + at);
    for (; at < columns; at++)
        for (size_t k = 0; k < rank; k++)
            values[at] += up[k] * down[k * columns + at];
    if (!module->magnitudes)
        return 1;
    double squares = 0;
    for (size_t i = 0; i < columns; i++)
        squares += (double)values[i] * values[i];
    return squares > 0 ? (float)(module->magnitudes[row] / sqrt(squares)) : 0;
}
