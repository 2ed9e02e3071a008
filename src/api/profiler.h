/* Stands between the engine and its device, and adds a profile of the ops to each step's report. */
#pragma once

#include "engine/engine.h"
#include "program/program.h"

typedef struct profiler profiler;

/* Puts itself in the place of the runner and the callback in `options`. Free it with free(), after
 * the engine. */
profiler *profiler_attach(engine_options *options, const program *code,
                          uint64_t cache_bytes_per_token, ingle_error *error);
