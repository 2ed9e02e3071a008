/* OpenAI's Responses: /v1/responses and the paths below it. */
#pragma once

#include "server/history.h"
#include "server/routes.h"

extern const protocol responses_protocol, responses_count_protocol;

/* What `encrypted_content` begins with. The reasoning follows as it is: it is no secret. */
#define RESPONSES_PLAIN_MARK "plain:"

/* The name under which the model knows the client's search for tools. */
#define RESPONSES_SEARCH "tool_search"

typedef enum response_tool_kind {
    RESPONSE_FUNCTION,
    RESPONSE_CUSTOM, /* it takes free text, which the model gives as the argument "input" */
    RESPONSE_SEARCH,
} response_tool_kind;

/* A tool as the client knows it, and as the model does. */
typedef struct response_tool {
    const char *shown, *name;
    const char *space; /* its namespace, or NULL */
    response_tool_kind kind;
    const struct response_tool *next;
} response_tool;

/* What reads a request's tools and items. */
typedef struct response_reader {
    job *work;
    history past;
    const response_tool *tools; /* the latest first; in the job's memory */
    bool has_search;            /* the client can find deferred tools */
    bool has_begun;             /* the model has spoken, so a prompt is cached */
    json_object *text;          /* of the last configuration_update that has one; borrowed */
} response_reader;

/* Puts together the items of `previous_response_id`, and those of `input` with their references
 * resolved, into an array (json_object_put, also after a failure). `own` is where the latter begin.
 */
bool responses_gather(job *work, json_object *body, json_object **items, size_t *own);
/* All of a request that goes into the prompt. `self` needs only `work`. Takes the bytes of what
 * the model cannot read out of the items, so that they are not stored. */
bool responses_read_conversation(response_reader *self, conversation *talk, json_object *body,
                                 json_object *items, size_t own);

/* The `tools` of a request or an item. They are told of in a turn of that role; if it is NULL, the
 * template lists them. */
bool responses_read_tools(response_reader *self, json_object *holder, const char *role);
/* The `tools` of a configuration_update. */
bool responses_change_tools(response_reader *self, json_object *change);
/* The name that the model knows, for an object with a `name` and perhaps a `namespace`. */
bool responses_read_name(response_reader *self, json_object *object, const char **shown);
/* Puts such names into a `tool_choice`. */
bool responses_rename_choice(response_reader *self, json_object *choice);

/* GET and DELETE /v1/responses/{id} */
bool responses_get(const server_view *view, buffer *reply, failure *problem);
bool responses_delete(const server_view *view, buffer *reply, failure *problem);
