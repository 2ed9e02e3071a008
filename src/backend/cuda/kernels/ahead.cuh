/* Asking for memory long before it is needed. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

/* Fetches a multiple of 16 bytes as far as L2. */
DEVICE void prefetch_run(const uint8_t *source, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}
