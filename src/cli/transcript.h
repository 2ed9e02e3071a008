/* A chat's messages, and the choice of which of them still fit in the context window. */
#pragma once

#include "base/json.h"

/* Zeroed, it is empty. A turn is a user's message and the answer to it. */
typedef struct transcript {
    json_object *messages; /* NULL, or OpenAI's: the user's and the assistant's by turns */
    size_t first;          /* those before it no longer fit, and are kept only to be saved */
    char *system;          /* or NULL */
    ingle_thinking thinking;
} transcript;

void transcript_free(transcript *self);
/* NULL removes it. */
bool transcript_set_system(transcript *self, const char *text, ingle_error *error);
size_t transcript_count(const transcript *self);
/* Takes over the message of whoever is next to speak. NULL means that memory has run out. */
bool transcript_add(transcript *self, json_object *message, ingle_error *error);
bool transcript_add_answer(transcript *self, const char *text, ingle_error *error);
/* Hands over the last message (json_object_put). */
json_object *transcript_take_last(transcript *self);
void transcript_clear(transcript *self);

/* A new array of the system prompt and the messages from one on. NULL if memory runs out. */
json_object *transcript_list(const transcript *self, size_t first);
/* The prompt for those (ingle_prompt_free). */
ingle_prompt *transcript_render(const transcript *self, const ingle_model *model, size_t first,
                                ingle_error *error);
/* The prompt for the last message, which is the user's, with room for more than `answer_tokens`.
 * Sets *first to the oldest message that it holds. Fails with INGLE_ERROR_CONTEXT if leaving out
 * all earlier turns is not enough. */
ingle_prompt *transcript_fit(const transcript *self, const ingle_model *model,
                             int32_t answer_tokens, size_t *first, ingle_error *error);

/* The text of a message, without its images. */
const char *transcript_text(const json_object *message);
