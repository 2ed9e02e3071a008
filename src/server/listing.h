/* /v1/models and /v1/models/{id}. */
#pragma once

#include "server/routes.h"

/* The object "sampling": what a request gets that says nothing. */
void listing_write_sampling(buffer *reply, const ingle_request_options *defaults);
bool listing_answer_all(const server_view *view, buffer *reply, failure *problem);
bool listing_answer_one(const server_view *view, buffer *reply, failure *problem);
