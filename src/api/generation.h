/* What a checkpoint says about sampling: in generation_config.json or, if it is older, config.json.
 */
#pragma once

#include "base/json.h"
#include "engine/request.h"

/* Sets the rules' defaults and biases. `folder` may be NULL. `is_given` is set if the checkpoint
 * has a setting that shapes the distribution, even at its neutral value. */
bool generation_read(const char *folder, request_rules *rules, bool *is_given, ingle_error *error);
/* The same in two steps: the fallbacks, and then an object like generation_config.json's, which
 * errors name as `place`. */
void generation_start(request_rules *rules);
bool generation_take(const json_object *settings, const char *place, request_rules *rules,
                     bool *is_given, ingle_error *error);
