/* Reads the chat's entries from the terminal, with libedit. There is one editor at a time. */
#pragma once

#include "base/buffer.h"

typedef struct editor editor;

editor *editor_open(ingle_error *error);
void editor_close(editor *self);

/* Fills an empty buffer with one entry in UTF-8: a line, with whatever was pasted into it, or the
 * lines between two """. Ctrl-C leaves it empty. Returns false at the end of input. */
bool editor_read(editor *self, buffer *entry);
