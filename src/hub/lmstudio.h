/* The models that LM Studio has downloaded, which are only ever read:
 *
 *   models/OWNER/NAME/                 GGUF files, or an MLX checkpoint
 *   settings.json                      may move `models`, by its downloadsFolder
 *   .internal/model-index-cache.json   the keys that LM Studio has given them
 */
#pragma once

#include "hub/entries.h"

#define LM_STUDIO "LM Studio"

/* Each is called by its key, such as "qwen3-8b"; or "qwen3-8b@q4_k_m", or its path below `models`,
 * where that would not tell it from another. Its first alias is that path. */
void lmstudio_list(entry_list *list);
