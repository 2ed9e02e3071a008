/* Anthropic's protocol: POST /v1/messages and /v1/messages/count_tokens. */
#pragma once

#include "server/conversation.h"

extern const protocol messages_protocol, messages_count_protocol;

/* All of a request that goes into the prompt. */
bool messages_read_conversation(conversation *talk, job *work, json_object *body);
void messages_write_error(buffer *out, const failure *problem, uint64_t request_id);
