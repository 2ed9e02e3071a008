/* Threads that share out loops. They spin briefly between loops and then sleep. A loop ends when
 * its tasks are done, not when every thread has seen it, so a slow or absent thread holds up
 * nothing that it has not started. */
#pragma once

#include "ingle.h"

enum { TEAM_MAX_THREADS = 1024 };

typedef struct team team;

/* `thread` is below the team's size, and no two tasks run on one at once. */
typedef void team_task_fn(void *context, int32_t task, int32_t thread);

/* The size of the team that `wanted` asks for: 0 means one thread for each core. */
int32_t team_threads_for(int32_t wanted);

/* The thread that calls team_for counts as one of `threads`, which may be 0 as above. */
team *team_new(int32_t threads, ingle_error *error);
void team_free(team *workers);
int32_t team_size(const team *workers);

/* Runs tasks 0 to count - 1 and returns when all are done. Each thread takes a contiguous share in
 * order, then helps others with theirs. One caller at a time. */
void team_for(team *workers, int32_t count, team_task_fn *run, void *context);
