/* What a stream is sent while its request waits, before its dialect has begun the reply. */
#pragma once

#include "server/job.h"

/* Whether a request to the dialect may ask for a stream. */
bool early_may_stream(const dialect *speech);
void early_write_keep_alive(buffer *out, const dialect *speech);
void early_write_error(buffer *out, const dialect *speech, const failure *problem, uint64_t id);
