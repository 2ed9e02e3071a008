/* What a checkpoint says about sampling: in generation_config.json or, if it is older, config.json.
 */
#pragma once

#include "engine/request.h"

/* Sets the rules' defaults and biases. `folder` may be NULL. `is_given` is set if the checkpoint
 * has a setting that shapes the distribution, even at its neutral value. */
bool generation_read(const char *folder, request_rules *rules, bool *is_given, ingle_error *error);
