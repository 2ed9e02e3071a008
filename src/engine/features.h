/* Gets each task the features of its next image or recording, from a small cache or from the
 * encoder. A task holds one item's at a time, and is blocked while it lacks them. All of this needs
 * the lock. */
#pragma once

#include "media/item.h"

#include <sys/queue.h>

struct engine;
struct engine_task;

typedef struct media_features {
    uint64_t scope; /* as of prefixes, so that nobody can tell what others have sent */
    media_digest digest;
    float *rows;
    size_t bytes;
    int32_t holders;
    medium kind;
    TAILQ_ENTRY(media_features) link;
} media_features;

typedef struct feature_cache {
    TAILQ_HEAD(, media_features) ready; /* least recently used first */
    int32_t count;
    size_t bytes;            /* with the next */
    media_features *ordered; /* NULL, or what the encoder is filling */
    bool lacks_room;         /* for the image that is due */
} feature_cache;

/* Once the encoder has stopped. */
void features_free(feature_cache *self);

/* Between steps: takes what the encoder has made, unblocks tasks, and orders the next image.
 * Returns whether there is more to do at once. */
bool features_attend(struct engine *core);
/* After a task has advanced: lets go of an image that it has passed, and blocks it if the next is
 * not at hand. */
void features_move_on(struct engine_task *task);
/* No step may still be reading them. An encoding that nobody waits for is abandoned. */
void features_release(struct engine_task *task);
