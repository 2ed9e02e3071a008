/* Taking a link, a repository or one of its quantizations from the cache. */
#include "base/gguf_projectors.h"
#include "hub/foreign.h"
#include "hub/links.h"
#include "hub/name.h"
#include "hub/quantizations.h"
#include "hub/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPEN_FOLDERS = 16 };

static bool is_locked(const hub_repository *repository, const char *lock) {
    int file =
        open(hub_path_format("%s/%s", repository->locks.text, lock).text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    bool is_held = flock(file, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(file);
    return is_held;
}

static bool is_being_downloaded(const hub_repository *repository) {
    file_list locks;
    bool is_held = false;
    file_list_open(repository->locks.text, &locks, NULL);
    for (size_t i = 0; i < locks.count; i++)
        is_held |= is_locked(repository, locks.names[i]);
    file_list_close(&locks);
    return is_held;
}

static bool refuse_busy(const char *name, ingle_error *error) {
    return error_set(error, INGLE_ERROR_IO, "%s is being downloaded; stop that first", name);
}

/* ---- A repository ---------------------------------------------------------------------------- */

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

static bool remove_repository(const char *cache, const hub_repository *repository,
                              ingle_error *error) {
    if (is_being_downloaded(repository))
        return refuse_busy(repository->id, error);
    bool released = shared_release(cache, repository, NULL, error);
    /* It follows no symbolic link, so nothing outside the cache is lost. */
    if (nftw(repository->folder.text, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0)
        return error_errno(error, "remove", repository->folder.text);
    return released ||
           error_prefix(error, "%s is gone, but not its files in the cache's own blobs folder",
                        repository->id);
}

/* ---- One quantization ------------------------------------------------------------------------ */

/* Whether there is a link to the blob below a path; or, with NULL, any file. */
static bool holds(const char *path, const char *hash) {
    struct stat status;
    if (lstat(path, &status) != 0)
        return false;
    if (!S_ISDIR(status.st_mode))
        return !hash || string_ends_with(links_target(path).text, hash);
    file_list names;
    bool found = !file_list_open(path, &names, NULL);
    for (size_t i = 0; !found && i < names.count; i++) {
        char *inner = file_join(path, names.names[i]);
        found = !inner || holds(inner, hash);
        free(inner);
    }
    file_list_close(&names);
    return found;
}

static bool holds_in(const hub_repository *repository, const char *folder, const char *hash) {
    return holds(hub_path_format("%s/%s", repository->folder.text, folder).text, hash);
}

static bool remove_file(const char *path, ingle_error *error) {
    return unlink(path) == 0 || errno == ENOENT || error_errno(error, "remove", path);
}

static bool remove_blob(const char *cache, const hub_repository *repository, const char *hash,
                        ingle_error *error) {
    hub_path blob = repository_blob(repository, hash);
    return holds_in(repository, "snapshots", hash) ||
           (shared_release(cache, repository, hash, error) && remove_file(blob.text, error) &&
            remove_file(hub_path_format("%s.incomplete", blob.text).text, error));
}

static bool remove_part(const char *cache, const hub_repository *at, const char *name,
                        ingle_error *error) {
    hub_path path = repository_file(at, name), target = links_target(path.text);
    const char *hash = strrchr(target.text, '/');
    if (!remove_file(path.text, error) || !remove_file(quantizations_header(at, name).text, error))
        return false;
    if (strchr(name, '/')) /* if it is empty now */
        rmdir(hub_path_format("%.*s", (int)(strrchr(path.text, '/') - path.text), path.text).text);
    return !hash || !hub_is_blob_hash(hash + 1) || remove_blob(cache, at, hash + 1, error);
}

static const char *awaited_blob(const quantization *copy, size_t index) {
    json_object *blobs = json_get(copy->note, "blobs");
    return index < json_length(blobs)
               ? json_object_get_string(json_object_array_get_idx(blobs, index))
               : NULL;
}

/* They stay while the commit has another model. */
static bool remove_projectors(const char *cache, const hub_repository *at,
                              const quantization_list *held, const char *file, ingle_error *error) {
    for (size_t i = 0; i < held->count; i++)
        if (strcmp(held->items[i].commit, at->commit) == 0 &&
            strcmp(held->items[i].file, file) != 0)
            return true;
    file_list names;
    bool ok = gguf_names_list_all(repository_snapshot(at).text, SNAPSHOT_DEPTH, &names, error);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = !gguf_projector_is_name(names.names[i]) || !hub_is_file_name(names.names[i]) ||
             remove_part(cache, at, names.names[i], error);
    file_list_close(&names);
    return ok;
}

static bool remove_copy(const char *cache, const hub_repository *repository,
                        const quantization_list *held, const quantization *copy,
                        ingle_error *error) {
    hub_repository at = *repository;
    bool ok = repository_set_commit(&at, copy->commit);
    for (int part = 1; ok && part <= quantizations_part_count(copy->file); part++) {
        hub_path name = quantizations_part(copy->file, part);
        ok = *name.text ? remove_part(cache, &at, name.text, error) : error_memory(error);
    }
    ok = ok && remove_projectors(cache, &at, held, copy->file, error);
    for (size_t i = 0; ok && awaited_blob(copy, i); i++)
        ok = remove_blob(cache, &at, awaited_blob(copy, i), error);
    return ok && (!copy->note ||
                  remove_file(quantizations_note_path(&at, json_get_string(copy->note, "revision"),
                                                      quantization_noted_tag(copy))
                                  .text,
                              error));
}

/* A tag that a name merely contains is not enough to delete by, unless it fetched that file. */
static const char *choose_file(const quantization_list *held, const char *tag) {
    gguf_choice choice = gguf_names_choose(&held->files, tag);
    if (choice.match >= GGUF_MATCHES_TAG)
        return held->files.names[choice.index];
    for (size_t i = 0; i < held->count; i++)
        if (held->items[i].note && strcasecmp(quantization_noted_tag(&held->items[i]), tag) == 0)
            return held->items[i].file;
    return NULL;
}

static bool remove_quantization(const char *cache, const hub_repository *repository,
                                const quantization_list *held, const char *file,
                                ingle_error *error) {
    for (size_t i = 0; i < held->count; i++)
        for (size_t j = 0;
             strcmp(held->items[i].file, file) == 0 && awaited_blob(&held->items[i], j); j++)
            if (is_locked(repository,
                          hub_path_format("%s.lock", awaited_blob(&held->items[i], j)).text))
                return refuse_busy(file, error);
    for (size_t i = 0; i < held->count; i++)
        if (strcmp(held->items[i].file, file) == 0 &&
            !remove_copy(cache, repository, held, &held->items[i], error))
            return false;
    return holds_in(repository, "snapshots", NULL) || holds_in(repository, "blobs", NULL) ||
           held->files.count > 1 || is_being_downloaded(repository) ||
           remove_repository(cache, repository, error);
}

/* ---- By name --------------------------------------------------------------------------------- */

static bool refuse_foreign(const ingle_cached_model *model, ingle_error *error) {
    if (model->manifest)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "%s belongs to %s, whose files ingle never changes; run `ollama rm %s`",
                         model->id, model->tool, model->id);
    return error_set(error, INGLE_ERROR_ARGUMENT,
                     "%s belongs to %s, whose files ingle never changes; delete it there, under My "
                     "Models",
                     model->id, model->tool);
}

static bool remove_model(const char *name, const char *cache, const hub_entry *other,
                         quantization_list *held, ingle_error *error) {
    hub_name read;
    hub_repository repository;
    bool exists = hub_name_read(name, &read) && hub_name_open(&read, cache, &repository) &&
                  file_exists(repository.folder.text);
    if (exists && *read.tag && !quantizations_open(&repository, held, error))
        return false;
    const char *file = exists && *read.tag ? choose_file(held, read.tag) : NULL;
    bool is_ours = exists && (file || !*read.tag);
    if (other && (!is_ours ||
                  (strcmp(other->model.id, name) == 0 && !string_starts_with(name, repository.id))))
        return refuse_foreign(&other->model, error);
    if (exists && *read.revision && !(read.has_host && strcmp(read.revision, "main") == 0))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "one revision cannot be removed alone; give %s%s%s to remove them all",
                         repository.id, *read.tag ? ":" : "", read.tag);
    if (!is_ours && held->count)
        return quantizations_refuse(held, read.tag, "the cache", error);
    if (!is_ours)
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "there is no model \"%.400s\"; give a name that `ingle list` shows", name);
    /* Ollama's ":latest" is one quantization, and must not be read as all. */
    if (!file && strchr(name + strcspn(name, "/"), ':'))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "give a tag that `ingle list` shows, or %s to remove all that it has",
                         repository.id);
    return file ? remove_quantization(cache, &repository, held, file, error)
                : remove_repository(cache, &repository, error);
}

bool hub_remove(const char *name, bool *was_link, ingle_error *error) {
    hub_path cache, link;
    if (!hub_cache_folder(&cache, error))
        return false;
    if ((*was_link = links_find(cache.text, name, &link)))
        return unlink(link.text) == 0 || error_errno(error, "remove", link.text);
    entry_list others = {0};
    quantization_list held = {0};
    bool ok = foreign_list(&others, error) &&
              remove_model(name, cache.text, foreign_find(&others, name), &held, error);
    quantizations_close(&held);
    entries_free(&others);
    return ok;
}
