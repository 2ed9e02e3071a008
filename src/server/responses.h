/* OpenAI's Responses: /v1/responses and the paths below it. */
#pragma once

#include "server/conversation.h"
#include "server/routes.h"

extern const dialect responses_dialect, responses_count_dialect;

/* What `encrypted_content` begins with. The reasoning follows as it is: it is no secret. */
#define RESPONSES_PLAIN_MARK "plain:"

/* A tool as the client knows it, and as the model does. */
typedef struct response_tool {
    const char *shown, *name;
    const char *space; /* its namespace, or NULL */
    bool is_custom;    /* it takes free text, which the model gives as the argument "input" */
    const struct response_tool *next;
} response_tool;

/* Puts together the items of `previous_response_id`, and those of `input` with their references
 * resolved, into an array (json_object_put, also after a failure). `own` is where the latter begin.
 */
bool responses_gather(job *work, json_object *body, json_object **items, size_t *own);
/* All of a request that goes into the prompt. The list of tools lies in the job's memory. */
bool responses_read_conversation(conversation *talk, job *work, json_object *body,
                                 json_object *items, size_t own, const response_tool **tools);

/* GET and DELETE /v1/responses/{id} */
bool responses_get(const server_view *view, buffer *reply, failure *problem);
bool responses_delete(const server_view *view, buffer *reply, failure *problem);
