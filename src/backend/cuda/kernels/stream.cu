/* Matmuls for one or two tokens, and for a few pairs. */
#include "backend/cuda/kernels/stream.cuh"

#define DEFINE_FOR_SET(set)                                 \
    DEFINE_STREAM(stream, set, false, false, STREAM_TOKENS) \
    DEFINE_STREAM(stream_moe, set, false, true, STREAM_TOKENS)
FOR_EACH_SMALL_SET(DEFINE_FOR_SET)
DEFINE_STREAM(stream_moe, all, false, true,
              STREAM_TOKENS) /* which serves matmuls without pairs too */
