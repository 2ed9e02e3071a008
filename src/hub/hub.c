#include "hub/hub.h"

#include "base/file.h"
#include "base/gguf.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/download.h"
#include "hub/fetch.h"
#include "hub/links.h"
#include "hub/snapshot.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

void hub_notify(const hub_options *options, const char *format, ...) {
    hub_path text;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text.text, sizeof text.text, format, arguments);
    va_end(arguments);
    if (options->on_notice)
        options->on_notice(options->user, text.text);
}

bool hub_may_continue(const hub_options *options, const char *file, uint64_t size,
                      ingle_error *error) {
    return !options->progress || options->progress(options->user, file, 0, size) ||
           error_set(error, INGLE_ERROR_CANCELLED, "the download was cancelled");
}

/* ---- Resolving a name ------------------------------------------------------------------------ */

static bool refuse_file(const char *path, ingle_error *error) {
    if (string_ends_with(path, ".gguf"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "%s is a GGUF file, which ingle does not read; give the folder or the "
                         "Hugging Face id of a safetensors version of the model",
                         path);
    return error_set(error, INGLE_ERROR_ARGUMENT,
                     "%s is a file; give the model's folder, the one that holds config.json", path);
}

/* A blob is named by its hash, so damage shows without the hub. */
static bool verify_offline(const hub_repository *repository, const hub_options *options,
                           ingle_error *error) {
    file_list names = {0};
    bool ok = file_list_open(repository_snapshot(repository).text, &names, error), sound = true;
    for (size_t i = 0; ok && i < names.count; i++) {
        hub_path path = repository_file(repository, names.names[i]);
        hub_path target = links_target(path.text);
        const char *hash = strrchr(target.text, '/');
        struct stat status;
        if (!hash || !hub_is_blob_hash(++hash) || !hub_is_file_name(names.names[i]) ||
            stat(path.text, &status) != 0)
            continue;
        hub_file file = download_describe(names.names[i], hash, (uint64_t)status.st_size);
        ok = download_verify(path.text, &file, options, &sound, error) &&
             (sound || error_set(error, INGLE_ERROR_FORMAT,
                                 "%s is damaged, and HF_HUB_OFFLINE is set; unset it to download",
                                 file.name));
    }
    file_list_close(&names);
    return ok;
}

static bool complete(hub_repository *repository, const hub_options *options, ingle_error *error) {
    snapshot_state state = snapshot_examine(repository, options->text_only);
    if (hub_is_offline() && state != SNAPSHOT_PARTIAL)
        return !options->refresh || verify_offline(repository, options, error);
    if (hub_is_offline())
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "it is %s the cache, and HF_HUB_OFFLINE is set; unset it to download",
                         file_exists(repository->folder.text) ? "only partly in" : "not in");
    if (options->refresh || state == SNAPSHOT_PARTIAL)
        return fetch_snapshot(repository, options, false, error);
    if (state == SNAPSHOT_WHOLE)
        return true;
    hub_repository completed = *repository;
    ingle_error failure = {0};
    if (fetch_snapshot(&completed, options, true, &failure))
        *repository = completed;
    else if (failure.status == INGLE_ERROR_CANCELLED || failure.status == INGLE_ERROR_MEMORY)
        return error_set(error, failure.status, "%s", failure.message);
    else
        hub_notify(options,
                   "The cache may lack the tokenizer or the chat template of %s, and they "
                   "could not be fetched: %s",
                   repository->id, failure.message);
    return true;
}

static bool find_folder(const char *name, const hub_options *options, hub_path *folder,
                        ingle_error *error) {
    *folder = hub_path_expand(name);
    if (file_exists(folder->text) && (options->wants_adapter || gguf_is_file(folder->text)))
        return true;
    if (file_exists(folder->text) && !file_is_folder(folder->text))
        return refuse_file(name, error);
    if (file_exists(folder->text))
        return !options->refresh ||
               file_exists(hub_path_format("%s/config.json", folder->text).text) ||
               error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%.400s is a folder with no config.json, and so not a model; give a "
                         "Hugging Face id, from a place that has no folder of that name",
                         name);
    hub_path cache;
    if (!hub_cache_folder(&cache, error))
        return false;
    if (links_find(cache.text, name, folder))
        return file_is_folder(folder->text) ||
               error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%s stands for %.400s, which is gone; run `ingle rm %s`, and link it anew",
                         name, links_target(folder->text).text, name);
    /* A bare word is a mistake, unless another program has cached a model of that name. */
    hub_repository repository;
    if (!repository_open(&repository, cache.text, name) ||
        (!strchr(repository.id, '/') && !file_exists(repository.folder.text)))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "there is no folder \"%.400s\", and that is not a Hugging Face id; check "
                         "the path, or give an id such as " INGLE_DEFAULT_MODEL,
                         name);
    if (!complete(&repository, options, error)) {
        hub_path owner = hub_path_format("%.*s", (int)strcspn(name, "/"), name);
        return error_prefix(error, "cannot fetch %s%s", name,
                            file_is_folder(owner.text) ? " (no folder has that name)" : "");
    }
    *folder = repository_snapshot(&repository);
    return true;
}

char *hub_resolve(const char *name, const hub_options *options, ingle_error *error) {
    hub_path folder;
    if (!find_folder(name, options ? options : &(hub_options){0}, &folder, error))
        return NULL;
    char *copy = mem_string(folder.text);
    if (!copy)
        (void)error_memory(error);
    return copy;
}

/* ---- Listing the cache ----------------------------------------------------------------------- */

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

typedef void visitor(void *user, const ingle_cached_model *model);

static void visit_with_family(ingle_cached_model model, const char *folder, visitor *visit,
                              void *user) {
    json_object *config;
    json_read_object(folder, "config.json", false, &config, NULL);
    const char *family = json_get_string(config, "model_type");
    model.family = family && hub_is_file_name(family) ? family : "";
    visit(user, &model);
    json_object_put(config);
}

static void describe(hub_repository *repository, visitor *visit, void *user) {
    if (!*repository->commit)
        choose_newest_snapshot(repository);
    hub_path snapshot = repository_snapshot(repository);
    uint64_t blob_bytes = folder_bytes(repository_blob(repository, "").text);
    ingle_cached_model model = {
        .id = repository->id,
        .folder = *repository->commit ? snapshot.text : repository->folder.text,
        .bytes = blob_bytes ? blob_bytes : folder_bytes(snapshot.text),
        .complete = snapshot_examine(repository, false) != SNAPSHOT_PARTIAL,
    };
    if (model.bytes)
        visit_with_family(model, snapshot.text, visit, user);
}

static void describe_link(const char *name, const char *link, visitor *visit, void *user) {
    hub_path target = links_target(link);
    ingle_cached_model model = {name, target.text, .bytes = folder_bytes(link),
                                .complete = model_files_are_in(link), .link = link};
    visit_with_family(model, link, visit, user);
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

static bool list_if_there(const char *folder, file_list *names, ingle_error *error) {
    return !file_exists(folder) || file_list_open(folder, names, error);
}

bool hub_list(visitor *visit, void *user, ingle_error *error) {
    hub_path cache, link;
    file_list ids = {0}, links = {0};
    bool ok = hub_cache_folder(&cache, error) && list_if_there(cache.text, &ids, error) &&
              list_if_there(links_folder(cache.text).text, &links, error);
    for (size_t i = 0; i < ids.count; i++)
        make_id(ids.names[i]);
    file_list_sort(&ids);
    /* Merges the two lists. A link hides a download of its name, as it does for hub_resolve. */
    for (size_t i = 0, j = 0; ok && (i < ids.count || j < links.count);) {
        int order = i == ids.count     ? 1
                    : j == links.count ? -1
                                       : strcmp(ids.names[i], links.names[j]);
        const char *name = order < 0 ? ids.names[i] : links.names[j];
        i += order <= 0;
        j += order >= 0;
        hub_repository repository;
        if (order >= 0 && links_find(cache.text, name, &link))
            describe_link(name, link.text, visit, user);
        else if (order <= 0 && repository_open(&repository, cache.text, name))
            describe(&repository, visit, user);
    }
    file_list_close(&ids);
    file_list_close(&links);
    return ok;
}
