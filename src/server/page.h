/* The chat page, whose files are in the binary. They hold no secret, so they need no key. */
#pragma once

#include "server/httpd.h"

/* Answers a request for "/" or for "/page/NAME". */
bool page_reply(httpd_connection *connection, failure *problem);
