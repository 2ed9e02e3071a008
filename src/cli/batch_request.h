/* From a line of a batch to the body that the server would get. A line is one of:
 *
 *   {"custom_id": ..., "method": "POST", "url": "/v1/...", "body": {...}}, as OpenAI has it
 *   such a body alone, with "messages", "prompt" or "input", and any "custom_id" or "id"
 *   an array of messages
 *   a prompt: a JSON string, or in a file of plain text, the line itself
 */
#pragma once

#include "cli/batch_input.h"
#include "server/job.h"

/* How to take the lines that are not OpenAI's. */
typedef struct batch_rules {
    bool is_text;       /* the file is not JSON */
    bool is_raw;        /* a prompt is continued, and is not a user's message */
    bool embeds;        /* a prompt or an input is to be embedded */
    const char *system; /* NULL, or for a conversation that has none */
    ingle_thinking thinking;
    const char *schema; /* NULL, or the JSON of one for a request that has no format */
} batch_rules;

typedef struct batch_request {
    buffer custom_id; /* as JSON */
    const protocol *protocol;
    json_object *body;
} batch_request;

/* Fills a zeroed request, whose id is set even if it fails. Free it either way. */
bool batch_request_read(batch_request *self, const batch_line *line, const batch_rules *rules,
                        failure *problem);
void batch_request_free(batch_request *self);
