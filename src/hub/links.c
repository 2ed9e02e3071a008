/* Adding to the cache and taking from it, other than by downloads. */
#include "hub/links.h"

#include "base/file.h"
#include "hub/hub.h"
#include "hub/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPEN_FOLDERS = 16 };

hub_path links_folder(const char *cache) {
    return hub_path_format("%s/.ingle-links", cache);
}

/* A link's name is an id that has no owner, so it cannot be taken for a path. */
static bool name_link(const char *cache, const char *name, hub_repository *namesake,
                      hub_path *link) {
    *link = hub_path_format("%s/%s", links_folder(cache).text, name);
    return !strpbrk(name, "/@") && repository_open(namesake, cache, name);
}

bool links_find(const char *cache, const char *name, hub_path *link) {
    struct stat status;
    return name_link(cache, name, &(hub_repository){0}, link) && lstat(link->text, &status) == 0 &&
           S_ISLNK(status.st_mode);
}

hub_path links_target(const char *link) {
    hub_path target = {""};
    if (readlink(link, target.text, sizeof target.text - 1) < 0)
        target.text[0] = '\0';
    return target;
}

/* ---- Linking --------------------------------------------------------------------------------- */

static bool make_link(const char *target, const char *name, ingle_error *error) {
    hub_path cache, link;
    hub_repository namesake;
    if (!hub_cache_folder(&cache, error))
        return false;
    if (!name_link(cache.text, name, &namesake, &link))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "\"%.300s\" cannot be a model's name; give one of up to %d letters, "
                         "digits and underscores, with single dots and dashes after the first",
                         name, HUB_MAX_ID_BYTES);
    if (file_exists(namesake.folder.text))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "a downloaded model is called %s; give another name", name);
    if (!repository_make_parent(link.text, error))
        return false;
    if (symlink(target, link.text) == 0)
        return true;
    if (errno != EEXIST)
        return repository_write_error("write", link.text, error);
    hub_path other = links_target(link.text);
    return strcmp(other.text, target) == 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "%s already stands for %.400s; give another name, or first run `ingle rm %s`",
                     name, other.text, name);
}

char *hub_link(const char *folder, const char *name, ingle_error *error) {
    char *target = realpath(hub_path_expand(folder).text, NULL), *chosen = NULL;
    if (!target) {
        (void)error_errno(error, "find", folder);
        return NULL;
    }
    chosen = string_format("%s", name ? name : strrchr(target, '/') + 1);
    if (!(chosen ? make_link(target, chosen, error) : error_memory(error))) {
        free(chosen);
        chosen = NULL;
    }
    free(target);
    return chosen;
}

/* ---- Removing -------------------------------------------------------------------------------- */

static bool is_being_downloaded(const hub_repository *repository) {
    file_list locks;
    bool is_held = false;
    file_list_open(repository->locks.text, &locks, NULL);
    for (size_t i = 0; i < locks.count; i++) {
        hub_path path = hub_path_format("%s/%s", repository->locks.text, locks.names[i]);
        int file = open(path.text, O_RDONLY | O_CLOEXEC);
        if (file < 0)
            continue;
        is_held |= flock(file, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        close(file);
    }
    file_list_close(&locks);
    return is_held;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

bool hub_remove(const char *name, bool *was_link, ingle_error *error) {
    hub_path cache, link;
    if (!hub_cache_folder(&cache, error))
        return false;
    if ((*was_link = links_find(cache.text, name, &link)))
        return unlink(link.text) == 0 || error_errno(error, "remove", link.text);
    hub_repository repository;
    if (!repository_open(&repository, cache.text, name) || !file_exists(repository.folder.text))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "there is no model \"%.400s\"; give a name that `ingle list` shows", name);
    if (strchr(name, '@'))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "one revision cannot be removed alone; give %s to remove them all",
                         repository.id);
    if (is_being_downloaded(&repository))
        return error_set(error, INGLE_ERROR_IO, "%s is being downloaded; stop that first", name);
    bool released = shared_release(cache.text, &repository, error);
    /* It follows no symbolic link, so nothing outside the cache is lost. */
    if (nftw(repository.folder.text, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0)
        return error_errno(error, "remove", repository.folder.text);
    return released ||
           error_prefix(error, "%s is gone, but not its files in the cache's own blobs folder",
                        name);
}
