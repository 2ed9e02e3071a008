/* A chat's messages, and the choice of which of them still fit in the context window. */
#pragma once

#include "ingle.h"

/* Zeroed, it is empty. It owns its texts. A turn is a user's message and the answer to it. */
typedef struct transcript {
    ingle_message *messages; /* the user's and the assistant's by turns */
    size_t count, capacity;
    char *system; /* or NULL */
    ingle_thinking thinking;
} transcript;

void transcript_free(transcript *self);
/* NULL removes it. */
bool transcript_set_system(transcript *self, const char *text, ingle_error *error);
/* Adds the message of whoever is next to speak. */
bool transcript_add(transcript *self, const char *text, ingle_error *error);
void transcript_remove(transcript *self, size_t first, size_t count);

/* The prompt for the last message, which is the user's, with room for more than `answer_tokens`.
 * Sets *left_out to the number of oldest messages that had to go for that, without removing them.
 * Fails with INGLE_ERROR_CONTEXT if leaving out all earlier turns is not enough. */
ingle_prompt *transcript_fit(const transcript *self, const ingle_model *model,
                             int32_t answer_tokens, size_t *left_out, ingle_error *error);
