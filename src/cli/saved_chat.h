/* The file of /save and /load:
 *
 *   {"format": "ingle-chat", "version": 1, "model": NAME, "messages": [...]}
 *
 * The messages are OpenAI's, with their images as data: URLs. */
#pragma once

#include "base/buffer.h"
#include "cli/transcript.h"

enum { SAVED_CHAT_MAX_BYTES = 1000000000 };

/* Replaces whatever is there, all at once. */
bool saved_chat_write(const transcript *past, const char *model, const char *path,
                      ingle_error *error);
/* Fills an empty transcript, which is to be freed either way, and appends the model's name. */
bool saved_chat_parse(const char *text, size_t size, transcript *past, buffer *model,
                      ingle_error *error);
bool saved_chat_read(const char *path, transcript *past, buffer *model, ingle_error *error);
