/* The fields that several routes share, read into a job. */
#pragma once

#include "server/job.h"

/* What every protocol that generates takes: sampling, lengths, stops, the formats below, the
 * cache's salt and `stream`. Call it before reading a conversation. */
bool inputs_read_answer(job *self, json_object *body, const char *stop_name);
/* That, `n`, log-probabilities under llama.cpp's name, and `stream_options`: for chat and
 * completions. */
bool inputs_read_generation(job *self, json_object *body);
bool inputs_read_salt(job *self, json_object *body);
/* Adds Ollama's and llama.cpp's fields for thinking to the body, under the names that we read. */
bool inputs_rename_thinking(job *self, json_object *body);

/* The shape of the answer's text, in any protocol's spelling, or NULL. `name` must be static. */
bool inputs_read_format(job *self, json_object *format, const char *name);
/* `response_format`, and its like in vLLM, llama.cpp and Ollama. A request may give one. */
bool inputs_read_formats(job *self, json_object *body);

/* A field that holds text, token ids, or a list of either. Read the job's options first. */
bool inputs_read_prompts(job *self, json_object *body, const char *name);

/* An array of ids, into the job's memory. */
bool inputs_read_tokens(job *self, json_object *array, const char *name, ingle_prompt *prompt);
