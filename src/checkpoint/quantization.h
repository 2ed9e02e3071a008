/* What config.json says about quantized weights. Errors are sticky, as in config.h. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/weight.h"

bool quantization_has_bits(int32_t bits);
/* Of a width that the user asks for, where 0 means none. */
bool quantization_check_bits(int32_t bits, ingle_error *error);
const char *quantization_mode_name(weight_mode mode);

/* The mode's own group and bits. Only affine has others. */
weight_format quantization_usual(weight_mode mode);

/* Whether the experts, and nothing else, are mxfp4, as gpt-oss is published. */
bool quantization_of_experts(config root);

/* Returns MLX's settings, which other checkpoints lack. Refuses the schemes that ingle does not
 * read. */
config quantization_open(config root);

/* Reads MLX's settings, or one module's object in them. The type is left for the caller. */
weight_format quantization_read(config settings);
