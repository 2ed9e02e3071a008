/* What a stream is sent while its request waits, before its protocol has begun the reply. */
#pragma once

#include "server/job.h"

/* Whether a request to the protocol may ask for a stream that begins so. Ollama's never do. */
bool early_may_stream(const protocol *spoken);
void early_write_keep_alive(buffer *out, const protocol *spoken);
void early_write_error(buffer *out, const protocol *spoken, const failure *problem, uint64_t id);
