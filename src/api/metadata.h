/* What a GGUF file, and Ollama's settings beside it, say about answers and embeddings. */
#pragma once

#include "base/json.h"
#include "engine/request.h"

/* As generation_read. `modelfile` may be NULL. */
bool metadata_read_generation(const gguf_file *file, const json_object *modelfile,
                              request_rules *rules, bool *is_given, ingle_error *error);
/* Overwrites the pooling, and sets is_embedder, if the file gives one. */
bool metadata_read_pooling(const gguf_file *file, request_rules *rules, ingle_error *error);

/* Adds the end tokens that the file gives by their ids. */
bool metadata_read_end_ids(const gguf_file *file, token_list *ends, ingle_error *error);
/* Files list few end tokens, and leave the rest to be known by their spelling. This adds those, and
 * the stop strings that spell a special token. It needs the rules' vocabulary and syntax. */
bool metadata_complete_ends(request_rules *rules, ingle_error *error);
