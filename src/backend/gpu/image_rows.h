/* What images add to a program and to a step, in the terms of every GPU. */
#pragma once

#include "backend/gpu/forms.h"
#include "program/step.h"

/* Whether it has an op that only encoders have, and none that only language models have. Its steps
 * may be so long that single launches have to be cut into pieces. */
bool gpu_is_encoder(const program *code);

/* How many of a row's supplied floats the program reads. */
int32_t gpu_supplied_width(const program *code);

/* Writes the rows that are supplied, and returns how many. */
int32_t gpu_supplied_write(const step *batch, int32_t *rows);

/* How many rows from this one on are supplied, and lie one after the other. */
int32_t gpu_supplied_run(const step *batch, int32_t row, int32_t width);

/* Writes what each row sees. Returns false instead if that is what MASK_CAUSAL gives. */
bool gpu_reaches_write(const step *batch, const op_attend *attend, gpu_reach *reaches);
