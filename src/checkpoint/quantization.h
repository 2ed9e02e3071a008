/* What config.json says about quantized weights. Errors are sticky, as in config.h. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/format.h"

/* What a model is quantized to if nobody says. */
#define QUANTIZATION_USUAL format_usual(FORMAT_AFFINE4)

/* The affine format of a width that the user asks for. */
bool quantization_find_width(int32_t bits, format_id *id, ingle_error *error);
/* The usual format of one of MLX's modes, by its name. */
bool quantization_find_mode(const char *name, format_id *id);
const char *quantization_mode_name(weight_format format);

/* Whether the experts, and nothing else, are mxfp4, as gpt-oss is published. */
bool quantization_of_experts(config root);

/* Returns MLX's settings, which other checkpoints lack. Refuses the schemes that ingle does not
 * read. */
config quantization_open(config root);

/* Reads MLX's settings, or one module's object in them. The type is left for the caller. */
weight_format quantization_read(config settings);
/* Fails only for lack of memory. */
bool quantization_write(json_object *settings, weight_format format);
