/* What quantizing each matrix costs. */
#pragma once

#include "quantize/rounder.h"

/* For each entry that `is_free` and has a quantized format: quantizes it alone, on the inputs of
 * `survey`, and sets costs[entry] to the mean divergence that this causes on `probe`. */
bool sensitivity_measure(const rounder *tool, const corpus *survey, const corpus *probe,
                         double *costs, ingle_error *error);
