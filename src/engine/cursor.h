/* Gives the logits that follow any tokens, and keeps its pages from one call to the next, so that
 * only what has changed is computed. It runs batched with every other task. */
#pragma once

#include "engine/engine.h"

typedef struct cursor cursor;

cursor *cursor_new(engine *core, int32_t lora, ingle_error *error);
void cursor_free(cursor *self);

/* Waits for the engine. There is at least one token, and no more than the context holds. */
bool cursor_read(cursor *self, const int32_t *tokens, int32_t count, float *logits,
                 ingle_error *error);
