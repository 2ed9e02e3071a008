/* Launching the streaming kernels. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/stream_arguments.h"

/* Shares a job out over a grid, or returns false if none fits. */
bool cuda_stream_grid(const card *gpu, cuda_stream *job, card_grid *grid);
void cuda_stream_launch(card *gpu, card_grid grid, const cuda_stream *job);
/* Likewise for a matmul of at most so many runs, of up to STREAM_WIDE_TOKENS each. */
bool cuda_stream_runs_grid(const card *gpu, cuda_stream *job, int32_t runs, card_grid *grid);
