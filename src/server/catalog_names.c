/* Finding a model in the catalog by any of its names. */
#include "base/memory.h"
#include "server/catalog.h"
#include "server/job.h"

#include <string.h>
#include <strings.h>

const catalog_entry *catalog_find(const catalog *self, const char *name) {
    for (size_t i = 0; i < self->count; i++)
        if (strcmp(self->entries[i].name, name) == 0)
            return &self->entries[i];
    return NULL;
}

static const char *without_host(const char *name) {
    static const char *const hosts[] = {"hf.co/", "huggingface.co/", "https://hf.co/",
                                        "https://huggingface.co/"};
    for (size_t i = 0; i < COUNT_OF(hosts); i++)
        if (strncasecmp(name, hosts[i], strlen(hosts[i])) == 0)
            return name + strlen(hosts[i]);
    return name;
}

static bool answers_to(const catalog_entry *self, const char *name) {
    name = without_host(name);
    for (const char *alias = self->aliases; *alias; alias += strlen(alias) + 1)
        if (strcasecmp(without_host(alias), name) == 0)
            return true;
    return (*self->tool || strchr(self->name, ':')) &&
           strcasecmp(without_host(self->name), name) == 0;
}

/* One that is offered comes first, and then one of the cache's own. */
static const catalog_entry *match(const catalog *self, const char *name) {
    const catalog_entry *best = catalog_find(self, name);
    if (best)
        return best;
    for (size_t i = 0; i < self->count; i++) {
        const catalog_entry *each = &self->entries[i];
        if (answers_to(each, name) && (!best || 2 * !each->fault.status + !*each->tool >
                                                    2 * !best->fault.status + !*best->tool))
            best = each;
    }
    return best;
}

/* The hub ignores letter case, so a model may have been pulled under any. */
static const catalog_entry *match_id(const catalog *self, const char *id) {
    const catalog_entry *alike = NULL;
    for (size_t i = 0; i < self->count; i++) {
        const catalog_entry *each = &self->entries[i];
        if (strcmp(each->name, id) == 0)
            return each;
        if (strcasecmp(each->name, id) == 0 && !each->is_linked)
            alike = each;
    }
    return alike;
}

const catalog_entry *catalog_match(const catalog *self, const char *name) {
    char bare[CATALOG_NAME_BYTES];
    catalog_copy_name(bare, name, job_bare_size(name, strlen(name)));
    const catalog_entry *pulled = match_id(self, without_host(bare)), *found = match(self, name);
    found = found ? found : match(self, bare);
    return found ? found : pulled;
}

void catalog_doubt(catalog *self, const char *name) {
    const catalog_entry *refused = catalog_match(self, name);
    if (refused && refused->fault.status)
        self->entries[refused - self->entries].is_doubted = true;
}

void catalog_copy_name(char name[CATALOG_NAME_BYTES], const char *text, size_t size) {
    size = MIN(size, CATALOG_NAME_BYTES - 1);
    for (size_t i = 0; i < size; i++)
        name[i] = (char)(text[i] ? text[i] : '?');
    name[size] = '\0';
}
