/* What the routes that embed and rerank share. */
#pragma once

#include "server/job.h"

/* Reads a request for truncation, in any client's spelling, and the choice of a prompt. The options
 * then point into the body. */
bool text_inputs_read(job *self, json_object *body, ingle_input_options *options);

/* Sets one of the job's prompts and frees it; or, if it is NULL, completes the library's failure. A
 * failure names the input by its index, unless it stands `alone`. */
bool text_inputs_add(job *self, size_t index, ingle_prompt *prompt, bool alone);

static inline ingle_text text_inputs_view(json_object *string) {
    return (ingle_text){json_object_get_string(string), (size_t)json_object_get_string_len(string)};
}
