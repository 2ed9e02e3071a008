/* EXPERTS whose weights stay in main memory, and simulated routing. Without base.offloads_experts,
 * these do nothing for the first. backend/offload has all that does not depend on CUDA. */
#pragma once

#include "backend/cuda/device.h"

/* Adds to `needs`. Like cuda_layout_plan, it touches no card and may be done again. */
bool cuda_offload_plan(cuda *device, backend_needs *needs, ingle_error *error);
/* After cuda_layout_take. */
void cuda_offload_load(cuda *device);
/* Waits for the card and stops the threads. The rest is freed once the card has been closed. */
void cuda_offload_stop(cuda *device);
void cuda_offload_free(cuda *device);

/* The first comes before a step's kernels are launched, and the second once they have ended. */
void cuda_offload_begin(cuda *device, const step *batch);
void cuda_offload_end(cuda *device, step *batch);

/* cuda_moe_encode, and all that comes before and after it. */
void cuda_experts_encode(cuda *device, const stage *experts, const cuda_shape *shape);
