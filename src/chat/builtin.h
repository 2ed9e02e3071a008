/* Chat templates for GGUF files that have none, as many of Ollama's do not. */
#pragma once

#include "base/buffer.h"
#include "base/gguf.h"
#include "base/json.h"

/* Appends the source of the template that fits the `count` tokens, or nothing if the model is not
 * evidently made for chat. Fails with INGLE_ERROR_TEMPLATE if it is, but none fits. `modelfile` is
 * NULL, or has Ollama's "template" and "renderer". */
bool builtin_choose(const gguf_file *file, const gguf_string *tokens, size_t count,
                    const json_object *modelfile, buffer *source, ingle_error *error);
