#include "hub/lmstudio.h"

#include "base/gguf_names.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/name.h"
#include "hub/snapshot.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

enum { GGUF_DEPTH = 2 };

typedef struct survey {
    entry_list *list;
    size_t first;       /* of LM Studio's entries */
    json_object *index; /* may be NULL */
} survey;

/* ---- Names ----------------------------------------------------------------------------------- */

static hub_path lower(hub_path text) {
    for (char *at = text.text; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    return text;
}

/* LM Studio makes a key of the repository's name, less the format or the bits at its end. */
static hub_path make_key(const char *repository) {
    hub_path key = lower(hub_path_format("%s", repository));
    char *end = strrchr(key.text, '-');
    if (end && (strcmp(end, "-gguf") == 0 || fnmatch("-[0-9]bit", end, 0) == 0 ||
                strcmp(end, "-bf16") == 0))
        *end = '\0';
    return key;
}

static void add_name(entry_list *list, hub_entry *entry, const char *key, const char *tag) {
    entry_add_alias(entry, entries_format(list, "%s", key));
    if (*tag && !strchr(key, '@'))
        entry_add_alias(entry, entries_format(list, "%s@%s", key, tag));
}

/* A model of LM Studio's catalog, such as "qwen/qwen3-8b", stands for files that have keys too. */
static void add_indexed_names(const survey *self, hub_entry *entry, const char *below,
                              const char *tag, bool of_catalog) {
    json_object *rows = json_get(self->index, "models");
    for (size_t i = 0; i < json_length(rows); i++) {
        json_object *row = json_object_array_get_idx(rows, i),
                    *stands_for = json_get(row, "virtual");
        const char *key = json_get_string(row, "defaultIdentifier");
        const char *places[] = {json_get_string(json_get(row, "entryPoint"), "absPath"),
                                json_get_string(row, "concreteModelDirAbsolutePath"),
                                json_get_string(stands_for, "concreteModelIndexedModelIdentifier"),
                                json_get_string(row, "indexedModelIdentifier")};
        bool is_meant = false;
        for (size_t j = 0; j < COUNT_OF(places); j++)
            is_meant |= places[j] && (strcmp(places[j], entry->model.folder) == 0 ||
                                      strcmp(places[j], below) == 0);
        if (is_meant && key && hub_is_file_name(key) && (stands_for != NULL) == of_catalog)
            add_name(self->list, entry, key, tag);
    }
}

/* `file` is "" for a checkpoint. The aliases are the candidates for its id, the best first. */
static hub_entry *add_model(const survey *self, const char *models, const char *id,
                            const char *file, const char *tag) {
    entry_list *list = self->list;
    const char *below = entries_format(list, "%s%s%s", id, *file ? "/" : "", file);
    hub_path path = hub_path_format("%s/%s", models, below);
    hub_entry *entry = hub_is_file_name(below) ? entries_add(list, "", path.text) : NULL;
    if (!entry)
        return NULL;
    entry->model.tool = LM_STUDIO;
    entry->model.complete = model_files_measure(path.text, &entry->model.bytes) &&
                            (*file || snapshot_has_weights(path.text));
    entry_add_alias(entry, below);
    hub_path low = lower(hub_path_format("%s", tag)), key = make_key(strchr(id, '/') + 1);
    const char *type = string_starts_with(low.text, "ud-") ? low.text + strlen("ud-") : low.text;
    add_indexed_names(self, entry, below, type, true);
    add_indexed_names(self, entry, below, type, false);
    add_name(list, entry, key.text, type);
    hub_path owner = lower(hub_path_format("%.*s", (int)strcspn(id, "/"), id));
    if (*type) /* with no tag, it could hide a checkpoint on the hub */
        entry_add_alias(entry, entries_format(list, "%s/%s@%s", owner.text, key.text, type));
    add_name(list, entry, lower(hub_path_format("%s", strchr(id, '/') + 1)).text, type);
    return entry;
}

static bool is_shared(const survey *self, const hub_entry *own, const char *name) {
    for (size_t i = self->first; i < self->list->count; i++)
        if (&self->list->items[i] != own && entry_answers_to(&self->list->items[i], name, true))
            return true;
    return false;
}

static void choose_ids(const survey *self) {
    for (size_t i = self->first; i < self->list->count; i++) {
        hub_entry *entry = &self->list->items[i];
        const char *id = entry->aliases[0];
        for (size_t j = entry->model.alias_count; j-- > 1;)
            if (!string_starts_with(entry->aliases[j], HUB_SHORT_HOST) &&
                !is_shared(self, entry, entry->aliases[j]))
                id = entry->aliases[j];
        entry->model.id = id ? id : "";
    }
}

/* ---- Folders --------------------------------------------------------------------------------- */

/* The default quantization comes first, and so takes the names that they share. */
static void add_ggufs(const survey *self, const char *models, const char *id,
                      const file_list *files) {
    size_t first = gguf_names_choose(files, "").index;
    for (size_t n = 0; n < files->count; n++) {
        size_t i = (first + n) % files->count, start;
        const char *file = files->names[i];
        size_t size = gguf_name_find_tag(file, &start);
        hub_entry *entry = add_model(self, models, id, file,
                                     hub_path_format("%.*s", (int)size, file + start).text);
        if (!entry)
            continue;
        entry_add_alias(entry, entries_format(self->list, HUB_SHORT_HOST "%s:%s", id,
                                              gguf_names_tag(files, i).text));
        entry_add_alias(entry, entries_format(self->list, HUB_SHORT_HOST "%s:%s", id, file));
        if (n == 0)
            entry_add_alias(entry, entries_format(self->list, HUB_SHORT_HOST "%s", id));
    }
}

static void add_repository(const survey *self, const char *models, const char *id) {
    hub_path folder = hub_path_format("%s/%s", models, id);
    if (model_files_are_in(folder.text)) {
        hub_path name = lower(hub_path_format("%s", strchr(id, '/') + 1));
        const char *rest = name.text + strlen(make_key(name.text).text);
        hub_entry *entry = add_model(self, models, id, "", *rest ? rest + 1 : "");
        if (entry)
            entry_add_alias(entry, entries_format(self->list, HUB_SHORT_HOST "%s", id));
    }
    file_list files;
    self->list->failed |= !gguf_names_list(folder.text, GGUF_DEPTH, &files, NULL);
    add_ggufs(self, models, id, &files);
    file_list_close(&files);
}

static void add_models(const survey *self, const char *models) {
    file_list owners;
    file_list_open(models, &owners, NULL);
    for (size_t i = 0; i < owners.count; i++) {
        file_list names;
        file_list_open(hub_path_format("%s/%s", models, owners.names[i]).text, &names, NULL);
        for (size_t j = 0; j < names.count; j++)
            if (*owners.names[i] != '.' && *names.names[j] != '.')
                add_repository(self, models,
                               hub_path_format("%s/%s", owners.names[i], names.names[j]).text);
        file_list_close(&names);
    }
    file_list_close(&owners);
}

/* One folder may be reached in several ways. */
static bool is_new(const char *folder, struct stat *seen, size_t *count) {
    struct stat *own = &seen[*count];
    if (stat(folder, own) != 0)
        return false;
    for (size_t i = 0; i < *count; i++)
        if (seen[i].st_dev == own->st_dev && seen[i].st_ino == own->st_ino)
            return false;
    ++*count;
    return true;
}

/* Empty if there is none. Some versions put the path in quotes. */
static hub_path read_home_pointer(void) {
    buffer text = {0};
    file_read_text(hub_path_expand("~/.lmstudio-home-pointer").text, HUB_MAX_FOLDER_BYTES, &text,
                   NULL);
    const char *start = buffer_string(&text) + strspn(buffer_string(&text), "\" \t\r\n");
    size_t size = strlen(start);
    while (size && strchr("\" \t\r\n", start[size - 1]))
        size--;
    hub_path home = hub_path_format("%.*s", (int)size, start);
    buffer_free(&text);
    return home;
}

void lmstudio_list(entry_list *list) {
    const char *chosen = hub_variable("LMSTUDIO_HOME");
    hub_path pointed = chosen ? hub_path_format("%s", chosen) : read_home_pointer();
    const char *homes[] = {pointed.text, "~/.lmstudio", "~/.cache/lm-studio"};
    struct stat seen[2 * COUNT_OF(homes)];
    size_t seen_count = 0;
    survey self = {list, list->count};
    for (size_t i = 0; i < (chosen ? 1 : COUNT_OF(homes)); i++) {
        hub_path home = hub_path_expand(homes[i]);
        if (!file_is_folder(home.text))
            continue;
        json_object *settings;
        json_read_object(home.text, "settings.json", false, &settings, NULL);
        json_read_object(home.text, ".internal/model-index-cache.json", false, &self.index, NULL);
        const char *moved = json_get_string(settings, "downloadsFolder");
        hub_path folders[] = {hub_path_expand(moved ? moved : ""),
                              hub_path_format("%s/models", home.text)};
        for (size_t j = 0; j < COUNT_OF(folders); j++)
            if (is_new(folders[j].text, seen, &seen_count))
                add_models(&self, folders[j].text);
        json_object_put(self.index);
        json_object_put(settings);
    }
    choose_ids(&self);
}
