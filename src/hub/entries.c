#include "hub/entries.h"

#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

const char *entries_format(entry_list *list, const char *format, ...) {
    hub_path text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.text, sizeof text.text, format, arguments);
    va_end(arguments);
    const char *copy = arena_string(&list->strings, text.text, strlen(text.text));
    list->failed |= !copy;
    return copy ? copy : "";
}

hub_entry *entries_add(entry_list *list, const char *id, const char *path) {
    if (!MEM_GROW(list->items, list->capacity, list->count + 1)) {
        list->failed = true;
        return NULL;
    }
    hub_entry *entry = &list->items[list->count++];
    *entry = (hub_entry){{entries_format(list, "%s", id), entries_format(list, "%s", path), ""}};
    return entry;
}

static bool is_same(const char *one, const char *other, bool in_any_case) {
    return (in_any_case ? strcasecmp : strcmp)(one, other) == 0;
}

bool entry_answers_to(const hub_entry *entry, const char *name, bool in_any_case) {
    for (size_t i = 0; i < entry->model.alias_count; i++)
        if (is_same(entry->aliases[i], name, in_any_case))
            return true;
    return is_same(entry->model.id, name, in_any_case);
}

void entry_add_alias(hub_entry *entry, const char *alias) {
    if (entry->model.alias_count < HUB_MAX_ALIASES && !entry_answers_to(entry, alias, false))
        entry->aliases[entry->model.alias_count++] = alias;
}

bool entry_is_sound(const hub_entry *entry) {
    return entry->model.complete && !entry->model.fault;
}

/* What is whole comes before what is not. */
const hub_entry *entries_find(const entry_list *list, const char *name, bool in_any_case) {
    const hub_entry *best = NULL;
    int best_rank = 0;
    for (size_t i = 0; i < list->count; i++) {
        const hub_entry *entry = &list->items[i];
        if (!entry_answers_to(entry, name, in_any_case))
            continue;
        int rank = 1 + entry->model.complete + 2 * is_same(entry->model.id, name, in_any_case) +
                   2 * (strcmp(entry->model.id, name) == 0);
        if (rank > best_rank) {
            best = entry;
            best_rank = rank;
        }
    }
    return best;
}

void entries_free(entry_list *list) {
    free(list->items);
    arena_free(&list->strings);
    *list = (entry_list){0};
}
