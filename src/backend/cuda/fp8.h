/* Matmuls of FP8 weights and many tokens, on Hopper's 8-bit tensor cores. */
#pragma once

#include "backend/cuda/device.h"

/* Launches the job and returns true, unless it must have 16-bit products. */
bool cuda_fp8_multiply(cuda *device, const op *source, cuda_matmul job);
