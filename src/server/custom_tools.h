/* OpenAI's custom tools take one text. A model sees each as a function with the argument "input".
 */
#pragma once

#include "base/json.h"

/* A grammar in the tool's format is shown to the model, which is not held to it. NULL if memory
 * runs out. */
json_object *custom_tool_parameters(const json_object *tool);
/* Changes a whole call's arguments to its input, which lies in the result (json_object_put). If the
 * model has not kept to the one argument, the tool gets its JSON, and can say so. */
json_object *custom_tool_input(const char **text, size_t *size);
