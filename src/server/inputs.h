/* The fields that several of OpenAI's routes share, read into a job. */
#pragma once

#include "server/job.h"

enum { INPUTS_MAX_BIASES = 4096 };

/* Sampling settings, `n`, `stop`, `ignore_eos`, `stream` and `stream_options`. */
bool inputs_read_generation(job *self, json_object *body);

/* A field that holds text, token ids, or a list of either. Read the job's options first. */
bool inputs_read_prompts(job *self, json_object *body, const char *name);

/* An array of ids, into the job's memory. */
bool inputs_read_tokens(job *self, json_object *array, const char *name, ingle_prompt *prompt);

/* `messages`, and all else that the template is given (ingle_prompt_free). */
ingle_prompt *inputs_read_conversation(job *self, json_object *body);
