#include "hub/repository.h"

#include "base/file.h"
#include "base/system.h"
#include "base/utf8.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

bool hub_is_hash(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool hub_is_blob_hash(const char *text) {
    return hub_is_hash(text, HUB_SHA1_DIGITS) || hub_is_hash(text, HUB_SHA256_DIGITS);
}

bool hub_is_file_name(const char *name) {
    for (const char *at = name; *at; at++)
        if ((uint8_t)*at < ' ' || *at == 0x7F) /* names are shown on terminals */
            return false;
    size_t size = strlen(name);
    return size <= HUB_MAX_NAME_BYTES && utf8_valid_size(name, size) == size &&
           file_name_is_safe(name);
}

/* The hub's own rule. The oldest models have no owner. */
static bool is_id(const char *id) {
    const char *slash = strchr(id, '/');
    return strspn(id, ALPHANUMERIC "_-./") == strlen(id) && strspn(id, ALPHANUMERIC "_") &&
           (!slash || (strspn(slash + 1, ALPHANUMERIC "_") && !strchr(slash + 1, '/'))) &&
           !strstr(id, "--") && !strstr(id, "..");
}

bool repository_set_commit(hub_repository *repository, const char *commit) {
    if (!hub_is_hash(commit, HUB_SHA1_DIGITS))
        return false;
    memcpy(repository->commit, commit, sizeof repository->commit);
    return true;
}

hub_path repository_ref(const hub_repository *repository) {
    return hub_path_format("%s/refs/%s", repository->folder.text, repository->revision);
}

/* Empty if there is no such ref. */
static hub_path read_ref(const hub_repository *repository) {
    hub_path commit = {""};
    FILE *file = fopen(repository_ref(repository).text, "re");
    if (file) {
        if (fscanf(file, "%64s", commit.text) != 1)
            commit.text[0] = '\0';
        fclose(file);
    }
    return commit;
}

bool repository_read_ref(hub_repository *repository) {
    return repository_set_commit(repository, read_ref(repository).text);
}

bool repository_open(hub_repository *repository, const char *cache, const char *name) {
    *repository = (hub_repository){0};
    size_t id_size = strcspn(name, "@");
    const char *revision = name[id_size] ? name + id_size + 1 : "main";
    if (id_size > HUB_MAX_ID_BYTES || !hub_is_file_name(revision))
        return false;
    memcpy(repository->id, name, id_size);
    memcpy(repository->revision, revision, strlen(revision) + 1);
    const char *id = repository->id;
    if (!is_id(id))
        return false;
    int owner_size = (int)strcspn(id, "/");
    hub_path flat = id[owner_size]
                        ? hub_path_format("%.*s--%s", owner_size, id, id + owner_size + 1)
                        : hub_path_format("%s", id);
    repository->folder = hub_path_format("%s/" HUB_FOLDER_PREFIX "%s", cache, flat.text);
    repository->locks = hub_path_format("%s/.locks/" HUB_FOLDER_PREFIX "%s", cache, flat.text);
    if (!repository_set_commit(repository, revision))
        repository_read_ref(repository);
    return true;
}

/* Rewrites "models--owner--name" as "owner/name", and anything else as "". */
static void make_id(char *name) {
    size_t prefix =
        string_starts_with(name, HUB_FOLDER_PREFIX) ? strlen(HUB_FOLDER_PREFIX) : strlen(name);
    memmove(name, name + prefix, strlen(name + prefix) + 1);
    char *dashes = strstr(name, "--");
    if (dashes) {
        *dashes = '/';
        memmove(dashes + 1, dashes + 2, strlen(dashes + 2) + 1);
    }
}

bool repository_list(const char *cache, file_list *ids, ingle_error *error) {
    *ids = (file_list){0};
    bool ok = !file_exists(cache) || file_list_open(cache, ids, error);
    for (size_t i = 0; i < ids->count; i++)
        make_id(ids->names[i]);
    return ok;
}

hub_path repository_snapshot(const hub_repository *repository) {
    return hub_path_format("%s/snapshots/%s", repository->folder.text, repository->commit);
}

hub_path repository_file(const hub_repository *repository, const char *name) {
    return hub_path_format("%s/%s", repository_snapshot(repository).text, name);
}

hub_path repository_blob(const hub_repository *repository, const char *hash) {
    return hub_path_format("%s/blobs/%s", repository->folder.text, hash);
}

static hub_path lack_path(const hub_repository *repository, const char *name) {
    return hub_path_format("%s/.no_exist/%s/%s", repository->folder.text, repository->commit, name);
}

bool repository_has(const hub_repository *repository, const char *name) {
    return file_exists(repository_file(repository, name).text);
}

bool repository_lacks(const hub_repository *repository, const char *name) {
    return file_exists(lack_path(repository, name).text);
}

static bool add_remedy(int number, ingle_error *error) {
    const char *remedy = number == ENOSPC || number == EDQUOT || number == EFBIG
                             ? "free some space, or set HF_HOME to a folder on a larger disk"
                             : "set HF_HOME to a folder that you can write to";
    return error && error->status != INGLE_ERROR_MEMORY &&
           error_set(error, INGLE_ERROR_IO, "%s; %s", error->message, remedy);
}

bool repository_write_error(const char *action, const char *path, ingle_error *error) {
    int number = errno;
    error_write_errno(error, action, path);
    return add_remedy(number, error);
}

bool repository_make_parent(const char *path, ingle_error *error) {
    hub_path parent = hub_path_format("%.*s", (int)(strrchr(path, '/') - path), path);
    return file_make_folders(parent.text, error) || add_remedy(errno, error);
}

/* A name that no other writer will choose, and that repository_sweep knows. */
static hub_path draft_path(const hub_repository *repository) {
    return repository_blob(repository,
                           hub_path_format("%016" PRIx64 ".incomplete", system_random()).text);
}

void repository_sweep(const hub_repository *repository) {
    enum { DAY_SECONDS = 24 * 60 * 60 };
    file_list names = {0};
    file_list_open(repository_blob(repository, "").text, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        hub_path path = repository_blob(repository, names.names[i]);
        struct stat status;
        if (string_ends_with(path.text, ".incomplete") && lstat(path.text, &status) == 0 &&
            time(NULL) - status.st_mtime > DAY_SECONDS)
            unlink(path.text);
    }
    file_list_close(&names);
}

static bool publish(bool drafted, const char *draft, const char *path, ingle_error *error) {
    if (drafted && rename(draft, path) == 0)
        return true;
    repository_write_error("write", path, error);
    unlink(draft);
    return false;
}

bool repository_write_file(const hub_repository *repository, const char *path, const char *text,
                           ingle_error *error) {
    hub_path draft = draft_path(repository);
    if (!repository_make_parent(path, error) || !repository_make_parent(draft.text, error))
        return false;
    FILE *file = fopen(draft.text, "we");
    bool drafted = file && fputs(text, file) >= 0;
    if (file && fclose(file) != 0)
        drafted = false;
    return publish(drafted, draft.text, path, error);
}

bool repository_write_ref(const hub_repository *repository, ingle_error *error) {
    return strcmp(repository->revision, repository->commit) == 0 ||
           strcmp(read_ref(repository).text, repository->commit) == 0 ||
           repository_write_file(repository, repository_ref(repository).text, repository->commit,
                                 error);
}

/* It only saves a request, so it may fail. */
void repository_note_lack(const hub_repository *repository, const char *name) {
    if (!repository_lacks(repository, name))
        repository_write_file(repository, lack_path(repository, name).text, "", NULL);
}

bool repository_link(const hub_repository *repository, const char *name, const char *hash,
                     ingle_error *error) {
    hub_path path = repository_file(repository, name), draft = draft_path(repository);
    if (!repository_make_parent(path.text, error))
        return false;
    hub_path target = hub_path_format("../../blobs/%s", hash);
    for (const char *slash = name; (slash = strchr(slash, '/')); slash++)
        target = hub_path_format("../%s", target.text);
    bool drafted = symlink(target.text, draft.text) == 0;
    /* On a file system without links, the snapshot holds the files themselves. */
    if (!drafted && (errno == EPERM || errno == ENOTSUP || errno == ENOSYS))
        drafted = rename(repository_blob(repository, hash).text, draft.text) == 0;
    return publish(drafted, draft.text, path.text, error);
}
