/* Streaming kernels for the most usual matrices: 4-bit affine, in groups of 64 or more. */
#include "backend/cuda/kernels/stream.cuh"

DEFINE_STREAM(stream, usual, true, false, STREAM_TOKENS)
DEFINE_STREAM(stream_wide, usual, true, false, STREAM_WIDE_TOKENS)
DEFINE_STREAM(stream_moe, usual, true, true, STREAM_TOKENS)
DEFINE_STREAM(stream, integers, true, false, 1)
DEFINE_STREAM(stream_moe, integers, true, true, 1)
