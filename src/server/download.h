/* A model's download on a thread of its own, and its progress as Ollama's lines of JSON. */
#pragma once

#include "base/buffer.h"
#include "server/failure.h"

#include <stdatomic.h>

typedef struct download download;

/* Refuses what cannot be on the hub. */
bool download_check_name(const char *name, failure *problem);

/* `notify` is called on the download's thread when there are new lines. NULL if memory runs out. */
download *download_new(const atomic_bool *is_cancelled, void (*notify)(void *user), void *user);
void download_free(download *self);

/* If it is cancelled, what has arrived is kept. */
bool download_run(download *self, const char *name, failure *problem);
/* Into an empty buffer, on any thread. */
void download_take_lines(download *self, buffer *lines);
