#include "hub/shared.h"

#include "base/file.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static bool resolve(const char *path, hub_path *real) {
    char *found = realpath(path, NULL);
    bool exists = found != NULL;
    *real = hub_path_format("%s", exists ? found : "");
    free(found);
    return exists;
}

/* The cache is found by name, as the store or a repository may be a link to another disk. */
bool shared_find(const char *blob, hub_path *stored) {
    enum { BLOB_DEPTH = 3 };
    struct stat status;
    hub_path cache = hub_path_format("%s", blob), real, place;
    for (int i = 0; i < BLOB_DEPTH && strchr(cache.text, '/'); i++)
        *strrchr(cache.text, '/') = '\0';
    if (lstat(blob, &status) != 0 || !S_ISLNK(status.st_mode) || !resolve(blob, &real))
        return false;
    const char *hash = strrchr(real.text, '/') + 1;
    *stored = hub_path_format("%s/blobs/%.2s/%s", cache.text, hash, hash);
    return hub_is_hash(hash, HUB_SHA256_DIGITS) && resolve(stored->text, &place) &&
           strcmp(real.text, place.text) == 0;
}

/* The files in the store that one repository links to. */
typedef struct holding {
    char hash[HUB_SHA256_DIGITS + 1];
    bool is_shared;
} holding;

typedef struct holdings {
    holding *items;
    size_t count, capacity;
} holdings;

static int compare_holdings(const void *first, const void *second) {
    return strcmp(first, second); /* the hash comes first */
}

static bool list_holdings(const char *folder, const char *blob, holdings *found,
                          ingle_error *error) {
    hub_path blobs = hub_path_format("%s/blobs", folder), stored;
    file_list names = {0};
    struct stat status;
    bool is_absent = stat(blobs.text, &status) != 0 && (errno == ENOENT || errno == ENOTDIR);
    bool ok = is_absent || file_list_open(blobs.text, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        if ((blob && strcmp(blob, names.names[i]) != 0) ||
            !shared_find(hub_path_format("%s/%s", blobs.text, names.names[i]).text, &stored))
            continue;
        if (!(ok =
                  MEM_GROW(found->items, found->capacity, found->count + 1) || error_memory(error)))
            break;
        holding *item = &found->items[found->count++];
        memcpy(item->hash, strrchr(stored.text, '/') + 1, sizeof item->hash);
        item->is_shared = false;
    }
    file_list_close(&names);
    return ok;
}

/* The lists of links are only hints, so the other repositories themselves are looked at. */
static bool mark_shared(const char *cache, const char *own_name, holdings *own,
                        ingle_error *error) {
    qsort(own->items, own->count, sizeof *own->items, compare_holdings);
    file_list names = {0};
    holdings others = {0};
    bool ok = file_list_open(cache, &names, error);
    for (size_t i = 0; ok && i < names.count; i++)
        if (strstr(names.names[i], "--") && strcmp(names.names[i], own_name) != 0)
            ok = list_holdings(hub_path_format("%s/%s", cache, names.names[i]).text, NULL, &others,
                               error);
    if (others.count)
        qsort(others.items, others.count, sizeof *others.items, compare_holdings);
    for (size_t i = 0; others.count && i < own->count; i++)
        own->items[i].is_shared = bsearch(&own->items[i], others.items, others.count,
                                          sizeof *others.items, compare_holdings);
    free(others.items);
    file_list_close(&names);
    return ok;
}

/* Under the lock, the list shows a link that was made in the meantime. */
static bool lists_other_link(const char *cache, const char *own_name, const char *refs) {
    FILE *file = fopen(refs, "re");
    bool found = false;
    for (hub_path line, stored; file && !found && fgets(line.text, sizeof line.text, file);) {
        line.text[strcspn(line.text, "\r\n")] = '\0';
        found = !string_starts_with(line.text, hub_path_format("%s/", own_name).text) &&
                shared_find(hub_path_format("%s/%s", cache, line.text).text, &stored) &&
                string_ends_with(refs, hub_path_format("%s.refs", strrchr(stored.text, '/')).text);
    }
    if (file)
        fclose(file);
    return found;
}

static bool release(const char *cache, const char *own_name, const char *hash, ingle_error *error) {
    hub_path stored = hub_path_format("%s/blobs/%.2s/%s", cache, hash, hash);
    hub_path refs = hub_path_format("%s.refs", stored.text);
    hub_path lock_path = hub_path_format("%s.lock", stored.text);
    int lock = open(lock_path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (lock < 0)
        return error_errno(error, "create", lock_path.text);
    fchmod(lock, 0666); /* as huggingface_hub does, for a cache that several users share */
    flock(lock, LOCK_EX);
    bool ok = true;
    if (!lists_other_link(cache, own_name, refs.text)) {
        ok = unlink(stored.text) == 0 || errno == ENOENT ||
             error_errno(error, "remove", stored.text);
        if (ok)
            unlink(refs.text);
    }
    close(lock);
    return ok;
}

bool shared_release(const char *cache, const hub_repository *repository, const char *blob,
                    ingle_error *error) {
    const char *name = strrchr(repository->folder.text, '/') + 1;
    holdings own = {0};
    bool ok = list_holdings(repository->folder.text, blob, &own, error) &&
              (!own.count || mark_shared(cache, name, &own, error));
    for (size_t i = 0; ok && i < own.count; i++)
        ok = own.items[i].is_shared || release(cache, name, own.items[i].hash, error);
    free(own.items);
    return ok;
}
