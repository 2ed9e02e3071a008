/* Rotates a model's residual stream, which spreads its few large channels over all the others. An
 * RMS norm does not notice, once its gains have moved into the matrices that read it; so the
 * rotation folds into the weights, and the model computes what it did. */
#pragma once

#include "quantize/corpus.h"
#include "quantize/subject.h"

/* Writes a rotated copy of a float checkpoint's weights, with any adapter merged, and its config
 * into `folder`. Refuses a model that uses its stream in any other way, and says how. */
bool rotation_write(const subject *model, const char *folder, int32_t threads, reporter progress,
                    ingle_error *error);
