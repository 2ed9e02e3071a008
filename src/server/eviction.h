/* Which models are unloaded to make room for another. */
#pragma once

#include "server/company.h"

/* Sets `must_leave` on loaded models until those that stay take no more than `bytes`, or none is
 * left to choose. */
void eviction_choose(model_manager *models, const company *together, uint64_t bytes);
