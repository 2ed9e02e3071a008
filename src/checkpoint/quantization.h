/* What config.json says about quantized weights. Errors are sticky, as in config.h. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/weight.h"

enum { QUANTIZATION_DEFAULT_GROUP = 64 };

bool quantization_has_bits(int32_t bits);

/* Returns MLX's settings, which are absent in a float checkpoint. Refuses every other scheme. */
config quantization_open(config root);

/* Sets the bits and the group from MLX's settings, or from one module's object in them. */
void quantization_read(config settings, weight_format *format);
