/* What a checkpoint's smaller files say about the end of an answer, and about embedding. */
#pragma once

#include "engine/request.h"

#define GENERATION_FILE "generation_config.json"

/* Adds the ids that config.json and generation_config.json give for the end of an answer. */
bool settings_read_end_ids(const char *folder, token_list *ends, ingle_error *error);
/* Adds the end tokens that the tokenizer's configuration spells. */
bool settings_read_end_names(const char *folder, const tokenizer *vocabulary, token_list *ends,
                             ingle_error *error);

/* Adds an end token, unless it is negative or there already. */
bool settings_add_end(token_list *ends, int32_t id, ingle_error *error);

bool settings_read_is_embedder(const char *folder, bool *is_embedder, ingle_error *error);
