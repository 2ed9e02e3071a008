/* An FP8 checkpoint is for transformers, not MLX, and so has its source's own tensors. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Puts an entry for each tensor of floats in the place of the model's entries. Those that an FP8
 * matrix was made of are FP8, as far as transformers reads them so. */
bool mirror_tensors(checkpoint *source, ingle_error *error);

/* Adds the quantization_config of such entries to the source's config.json. */
bool mirror_put_settings(checkpoint *source);
