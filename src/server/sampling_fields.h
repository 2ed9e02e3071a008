/* The fields that say how an answer's tokens are drawn and where it ends, under OpenAI's names and
 * those of vLLM, llama.cpp and Ollama. Each is obeyed or refused. */
#pragma once

#include "server/job.h"

enum { SAMPLING_FIELDS_MAX_BIASES = 4096, SAMPLING_FIELDS_MAX_STOP_TOKENS = 256 };

/* Changes the job's options, which hold the defaults. `stop_name` is the protocol's for `stop`.
 */
bool sampling_fields_read(job *self, json_object *body, const char *stop_name);
