/* Ollama's templates of one exchange: text, .System, .Prompt and .Response, and conditions on them.
 */
#pragma once

#include "base/buffer.h"

/* Appends a Jinja template that writes a conversation as Ollama would. Returns false, and appends
 * nothing, if the source has any other part of Go's language. */
bool go_template_translate(const char *source, buffer *jinja);
