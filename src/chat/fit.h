/* Checks the arguments of a call that no grammar has held to its schema. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* Whether the function's grammar would allow them. That is less than its schema accepts, and never
 * more. Marks the buffer as failed if memory runs out. */
bool fit_arguments(const json_object *function, buffer *arguments);
