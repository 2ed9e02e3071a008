/* What earlier trials found, in the user's cache folder. A verdict that cannot be read counts as
 * none, and one that cannot be written is lost. */
#pragma once

#include "base/error.h"

/* What a verdict is about. */
typedef struct verdict_key {
    char text[512];
} verdict_key;

/* Whether the device can be opened without a crash or a hang. A driver tells its version only once
 * it is open, so this key has what usually changes along with it. */
verdict_key verdict_on_opening(const char *name);
/* Whether it passes a part of the self-test. */
verdict_key verdict_on_kernels(const char *name, const char *identity, int32_t part);

/* Returns whether there is a verdict. `fault` is then empty for a pass. */
bool verdict_recall(const verdict_key *key, ingle_error *fault);
/* `reason` is NULL for a pass. */
void verdict_remember(const verdict_key *key, const char *reason);
void verdict_forget(const verdict_key *key);
