/* The models on this machine, as they are gathered from the cache and from other tools. */
#pragma once

#include "base/arena.h"
#include "hub/settings.h"

enum { HUB_MAX_ALIASES = 16 };

typedef struct hub_entry {
    ingle_cached_model model; /* but for `aliases` */
    const char *aliases[HUB_MAX_ALIASES];
    bool is_elsewhere; /* it has no weights here, and is not listed */
} hub_entry;

/* A zeroed list is empty. Running out of memory sets `failed`, so callers check once. */
typedef struct entry_list {
    hub_entry *items;
    size_t count, capacity;
    arena strings;
    bool failed;
    const char *closed_store; /* NULL, or a folder of Ollama's that may not be read */
} entry_list;

/* Valid until the next is added. NULL if memory runs out. */
hub_entry *entries_add(entry_list *list, const char *id, const char *path);
/* A string that lasts as long as the list. Never NULL. */
const char *entries_format(entry_list *list, const char *format, ...) PRINTF_LIKE(2);
/* Keeps the pointer. */
void entry_add_alias(hub_entry *entry, const char *alias);
bool entry_answers_to(const hub_entry *entry, const char *name, bool in_any_case);
bool entry_is_sound(const hub_entry *entry);
/* The first of that id, or else of that alias; or NULL. */
const hub_entry *entries_find(const entry_list *list, const char *name, bool in_any_case);
void entries_free(entry_list *list);
