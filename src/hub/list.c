/* Listing the links, the cache and other tools' models. */
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/foreign.h"
#include "hub/hub.h"
#include "hub/links.h"
#include "hub/quantizations.h"
#include "hub/snapshot.h"

#include <string.h>
#include <sys/stat.h>

static uint64_t folder_bytes(const char *folder) {
    file_list files;
    uint64_t bytes = 0;
    file_list_open(folder, &files, NULL);
    for (size_t i = 0; i < files.count; i++) {
        struct stat status;
        if (stat(hub_path_format("%s/%s", folder, files.names[i]).text, &status) == 0 &&
            S_ISREG(status.st_mode))
            bytes += (uint64_t)status.st_size;
    }
    file_list_close(&files);
    return bytes;
}

/* For a model whose main branch is not cached, or not yet whole. */
static void choose_newest_snapshot(hub_repository *repository) {
    hub_path snapshots = hub_path_format("%s/snapshots", repository->folder.text);
    file_list commits;
    file_list_open(snapshots.text, &commits, NULL);
    time_t newest = 0;
    for (size_t i = 0; i < commits.count; i++) {
        struct stat status;
        if (stat(hub_path_format("%s/%s", snapshots.text, commits.names[i]).text, &status) == 0 &&
            status.st_mtime >= newest && repository_set_commit(repository, commits.names[i]))
            newest = status.st_mtime;
    }
    file_list_close(&commits);
}

static void add_checkpoint(entry_list *list, hub_repository *repository, bool is_beside_ggufs) {
    if (!*repository->commit)
        choose_newest_snapshot(repository);
    hub_path snapshot = repository_snapshot(repository);
    uint64_t bytes = 0;
    if (!is_beside_ggufs)
        bytes = folder_bytes(repository_blob(repository, "").text);
    else if (!model_files_measure(snapshot.text, &bytes))
        return;
    bytes = bytes ? bytes : folder_bytes(snapshot.text);
    const char *folder = *repository->commit ? snapshot.text : repository->folder.text;
    hub_entry *entry = bytes ? entries_add(list, repository->id, folder) : NULL;
    if (!entry)
        return;
    entry->model.bytes = bytes;
    entry->model.complete = snapshot_examine(repository, false) != SNAPSHOT_PARTIAL;
    if (!entry->model.complete && snapshot_has_adapter(repository)) {
        entry->model.complete = true;
        entry->model.family = "lora";
        entry->model.fault = "it is an adapter, which --lora takes";
    }
}

static void add_tag(entry_list *list, hub_entry *entry, const char *id, const char *tag) {
    entry_add_alias(entry, entries_format(list, "%s%s%s", id, *tag ? ":" : "", tag));
}

static void add_quantizations(entry_list *list, const hub_repository *repository,
                              const quantization_list *held) {
    const char *id = repository->id;
    for (size_t i = 0; i < held->files.count; i++) {
        const quantization *best = quantizations_of_file(held, held->files.names[i]);
        hub_path name = hub_path_format("%s:%s", id, gguf_names_tag(&held->files, i).text);
        hub_entry *entry = entries_add(list, name.text, quantization_path(repository, best).text);
        if (!entry)
            return;
        entry->model.bytes = best->bytes;
        entry->model.complete = best->is_whole;
        if (quantizations_find(held, "", false, &(bool){false}) == best)
            add_tag(list, entry, id, "");
        for (size_t j = 0; j < held->count; j++) {
            const char *tag = quantization_noted_tag(&held->items[j]);
            if (tag && quantizations_find(held, tag, false, &(bool){false}) == best)
                add_tag(list, entry, id, tag);
        }
    }
}

static void add_repository(entry_list *list, hub_repository *repository) {
    quantization_list held;
    if (quantizations_open(repository, &held, NULL)) {
        add_quantizations(list, repository, &held);
        add_checkpoint(list, repository, held.count > 0);
    } else {
        list->failed = true;
    }
    quantizations_close(&held);
}

static void add_link(entry_list *list, const char *name, const char *link) {
    hub_entry *entry = entries_add(list, name, links_target(link).text);
    if (!entry)
        return;
    ingle_cached_model *model = &entry->model;
    model->link = entries_format(list, "%s", link);
    model->complete =
        model_files_measure(file_is_folder(link) ? link : model->folder, &model->bytes);
    if (file_is_folder(link))
        model->bytes = folder_bytes(link);
}

static bool gather(entry_list *list, ingle_error *error) {
    hub_path cache, link;
    if (!hub_cache_folder(&cache, error))
        return false;
    hub_path folder = links_folder(cache.text);
    file_list ids = {0}, links = {0};
    bool ok = repository_list(cache.text, &ids, error) &&
              (!file_exists(folder.text) || file_list_open(folder.text, &links, error));
    for (size_t i = 0; ok && i < links.count; i++)
        if (links_find(cache.text, links.names[i], &link))
            add_link(list, links.names[i], link.text);
    hub_repository repository;
    for (size_t i = 0; ok && i < ids.count; i++)
        if (repository_open(&repository, cache.text, ids.names[i]))
            add_repository(list, &repository);
    file_list_close(&ids);
    file_list_close(&links);
    return ok && foreign_list(list, error);
}

/* Of namesakes, the one that hub_resolve takes comes first, and hides the others. */
static int compare(const void *first, const void *second) {
    const hub_entry *one = *(const hub_entry *const *)first,
                    *other = *(const hub_entry *const *)second;
    int order = strcmp(one->model.id, other->model.id);
    if (!order)
        order =
            (other->model.link || other->model.complete) - (one->model.link || one->model.complete);
    return order ? order : (one > other) - (one < other);
}

typedef void visitor(void *user, const ingle_cached_model *model);

static void visit_entry(const hub_entry *entry, visitor *visit, void *user) {
    ingle_cached_model model = entry->model;
    model.aliases = entry->aliases;
    json_object *config;
    json_read_object(model.link ? model.link : model.folder, "config.json", false, &config, NULL);
    const char *family = json_get_string(config, "model_type");
    if (!*model.family && family && hub_is_file_name(family))
        model.family = family;
    visit(user, &model);
    json_object_put(config);
}

bool hub_list(visitor *visit, void *user, ingle_error *error) {
    entry_list list = {0};
    const hub_entry **order = NULL;
    bool ok = gather(&list, error) &&
              ((order = mem_array(list.count, sizeof(hub_entry *))) || error_memory(error));
    for (size_t i = 0; ok && i < list.count; i++)
        order[i] = &list.items[i];
    if (ok)
        qsort(order, list.count, sizeof(hub_entry *), compare);
    for (size_t i = 0; ok && i < list.count; i++)
        if (!order[i]->is_elsewhere &&
            (!i || strcmp(order[i]->model.id, order[i - 1]->model.id) != 0))
            visit_entry(order[i], visit, user);
    free(order);
    entries_free(&list);
    return ok;
}
