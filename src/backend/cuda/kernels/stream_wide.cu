/* Matmuls for three to eight tokens, and for runs of so many. */
#include "backend/cuda/kernels/stream.cuh"

#define DEFINE_FOR_SET(set) DEFINE_STREAM(stream_wide, set, false, false, STREAM_WIDE_TOKENS)
FOR_EACH_SMALL_SET(DEFINE_FOR_SET)
