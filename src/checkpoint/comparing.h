/* Whether two tensors hold the same bytes. Neither is left in memory. */
#pragma once

#include "checkpoint/safetensors.h"

/* Reads both whole, unless they differ. `threads` may be 0, for one on each core. */
bool tensors_differ(const tensor *a, const tensor *b, int32_t threads, ingle_error *fault);
/* Reads a few samples. */
bool tensors_seem_different(const tensor *a, const tensor *b);
