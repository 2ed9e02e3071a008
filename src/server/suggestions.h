/* GET /api/suggestions: a few models to start with, and which of them fit. */
#pragma once

#include "server/routes.h"

bool suggestions_answer(const server_view *view, buffer *reply, failure *problem);
