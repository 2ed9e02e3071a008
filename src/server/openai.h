/* OpenAI's protocols, and the parts of their replies that they share. */
#pragma once

#include "server/job.h"

extern const protocol chat_protocol, completions_protocol, embeddings_protocol, rerank_protocol;
extern const protocol tokenize_protocol, detokenize_protocol, template_protocol;

/* What tells a chat's replies from a completion's. */
typedef struct openai_shape {
    const char *id_prefix, *object, *chunk_object;
    /* Moves what a choice holds into the output, as members that follow its index. */
    void (*write_choice)(job *self, job_choice *choice);
} openai_shape;

/* Streams what the choice holds. */
void openai_write_chunk(job *self, const openai_shape *shape, job_choice *choice);
void openai_finish(job *self, const openai_shape *shape);
void openai_write_error(buffer *out, const failure *problem, bool in_stream);

/* Clients complete JSON that is only cut off, and would run the call. So the text of a broken
 * call's end goes to the protocol as the last piece of its arguments. */
void openai_spoil_call(job *self, job_choice *choice, const ingle_event *event);

/* A token as a string; as "bytes:\xf0\x9f" if it is not whole characters. */
void openai_write_token(buffer *out, const ingle_model *model, int32_t token);
void openai_write_logprob(buffer *out, float logprob);
/* Adds a token's entry, with its alternatives, to a list that has no brackets yet. */
void openai_add_logprobs(buffer *list, const ingle_model *model, const ingle_event *event);
/* Whether it is an end token or a stop token, which has no such entry. */
bool openai_ends_answer(const job *self, int32_t token);
