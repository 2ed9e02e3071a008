/* Other servers' fields for which the engine has nothing. To ignore one would change the answer in
 * silence, so each is refused, unless its value asks for nothing. */
#pragma once

#include "server/job.h"

/* `fields` is a body, or Ollama's `options`. */
bool foreign_refuse(job *self, json_object *fields);
