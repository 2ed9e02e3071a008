/* The fields that several routes share, read into a job. */
#pragma once

#include "server/job.h"

enum { INPUTS_MAX_BIASES = 4096 };

/* Sampling settings, stop strings, `ignore_eos` and `stream`. */
bool inputs_read_answer(job *self, json_object *body, const char *stop_name);
/* The shape of the answer's text, in any dialect's spelling, or NULL. `name` must be static. */
bool inputs_read_format(job *self, json_object *format, const char *name);
/* Both of those, `n` and `stream_options`, as chat and completions have them. */
bool inputs_read_generation(job *self, json_object *body);

/* A field that holds text, token ids, or a list of either. Read the job's options first. */
bool inputs_read_prompts(job *self, json_object *body, const char *name);

/* An array of ids, into the job's memory. */
bool inputs_read_tokens(job *self, json_object *array, const char *name, ingle_prompt *prompt);
