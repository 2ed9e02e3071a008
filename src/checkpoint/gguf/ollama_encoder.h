/* Ollama keeps an encoder in the model's own file, with tensors as in llama.cpp's projectors but
 * other names for some. */
#pragma once

#include "checkpoint/gguf/source.h"

/* The type of projector that the model's own encoder amounts to, or NULL if it has none. */
const char *ollama_encoder_type(const gguf_source *model);
/* By llama.cpp's name, in a projector of either kind. NULL if there is none. */
gguf_entry *projector_find(const gguf_source *self, const char *name);
/* Queries, keys and values as one matrix of floats, for Ollama may have quantized only some. */
const weight *ollama_encoder_stack(checkpoint *source, const weight *const parts[3]);
