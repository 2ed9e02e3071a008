/* Matmuls and Cholesky factors of float matrices, on the CPU back end's kernels. Results do not
 * depend on the number of threads. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"
#include "quantize/progress.h"

typedef struct algebra {
    thread_pool *workers;
    const cpu_kernels *kernels;
    float *rooms;      /* in pairs, for the two sides of a block */
    reporter progress; /* a relay's: once it refuses, results are left unfinished */
} algebra;

bool algebra_open(algebra *self, int32_t threads, ingle_error *error);
void algebra_close(algebra *self);

/* Item (i, j) is at data[i * down + j * across]. */
typedef struct operand {
    const float *data;
    size_t down, across;
} operand;

static inline operand by_rows(const float *data, size_t stride) {
    return (operand){data, stride, 1};
}

static inline operand transposed(const float *data, size_t stride) {
    return (operand){data, 1, stride};
}

/* sums [rows][columns] += factor * left [rows][depth] * right [depth][columns] */
typedef struct gemm {
    float *sums;
    size_t stride;
    operand left, right;
    size_t rows, columns, depth;
    float factor;
    bool lower; /* what lies above the diagonal may be left out */
} gemm;

void algebra_add(const algebra *self, gemm job);
/* The same, from within a task of the thread pool. */
void algebra_add_alone(const algebra *self, gemm job, int32_t thread);

/* `matrix` is [rows][size]. Its first `size` rows are H, of which the lower triangle is read, and
 * becomes L such that L L' = H. Any further rows B become B / L'. */
void algebra_factor(const algebra *self, float *matrix, size_t rows, size_t size);

float algebra_dot(const float *left, const float *right, size_t count);
