/* Bracketed paste. libedit cannot show a line that is taller than the screen, so a long paste is
 * set aside, and a label such as "[paste 1: 60 lines]" stands for it while the line is edited. */
#pragma once

#include "base/buffer.h"

/* Zeroed, it is empty. */
typedef struct paste_store {
    struct paste *items;
    size_t count, capacity;
} paste_store;

/* Reads standard input up to the mark that ends a paste, and appends the text or its label to
 * `shown`. Fails if memory runs out or there is more than INPUT_MAX_PROMPT_BYTES. */
bool paste_read(paste_store *store, buffer *shown);

/* Puts each paste in place of its label. Returns whether there was any. */
bool paste_expand(const paste_store *store, buffer *entry);

void paste_store_free(paste_store *store);
