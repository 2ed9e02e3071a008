/* The chat's earlier entries, kept in $XDG_STATE_HOME/ingle/history for their owner alone. */
#pragma once

#include <stdio.h> /* which histedit.h needs first */

#include <histedit.h>

/* Returns what has been saved (history_wend), or NULL if memory runs out. */
HistoryW *saved_history_load(void);

/* Adds an entry to the file, unless it starts with a space or is very long. Says
 * so, once, if the file cannot be written. */
void saved_history_add(const wchar_t *entry);
