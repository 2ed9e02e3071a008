/* `ingle inspect --fp16`: whether a model's numbers fit in 16-bit floats. */
#pragma once

#include "cli/model_flags.h"

/* `path` is a text to run, or NULL. */
bool ranges_show(const model_settings *model, const char *path, bool as_json, ingle_error *error);
