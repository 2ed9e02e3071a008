/* The sizes of well-known models, for timing them on random weights. */
#pragma once

#include "base/json.h"

#define SHAPE_PREFIX "shape:"

enum { SHAPE_FLOATS = -1 };

/* The config.json of "NAME" or "NAME:TYPE". Release it with json_object_put. With no type, the
 * weights are quantized to `bits`, or to 4 if that is 0, unless it is SHAPE_FLOATS. */
bool shapes_make_config(const char *name, int32_t bits, json_object **settings, ingle_error *error);
