/* Finding a model among those that other tools have downloaded. */
#pragma once

#include "hub/entries.h"

/* Adds Ollama's, and then LM Studio's. */
bool foreign_list(entry_list *list, ingle_error *error);

/* By one of the tool's names for it, or by that of the hub's model that it is a copy of; or NULL.
 */
const hub_entry *foreign_find(const entry_list *list, const char *name);

/* Adds to an error what the tools have that is like the name, or that they could not be asked. */
bool foreign_add_hint(const entry_list *list, const char *name, ingle_error *error);
