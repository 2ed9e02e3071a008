/* The added tokens that the files beside tokenizer.json give, as transformers reads them. */
#pragma once

#include "tokenizer/added.h"

/* Call after tokenizer.json's own. Each of the files may be absent. */
bool additions_read(added_tokens *added, const normalizer *rules, const char *folder,
                    ingle_error *error);
