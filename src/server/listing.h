/* /v1/models and /v1/models/{id}. */
#pragma once

#include "server/routes.h"

bool listing_answer_all(const server_view *view, buffer *reply, failure *problem);
bool listing_answer_one(const server_view *view, buffer *reply, failure *problem);
