#include "hub/cached.h"

#include "base/gguf_projectors.h"
#include "base/memory.h"
#include "hub/fetch.h"
#include "hub/fetch_gguf.h"
#include "hub/links.h"
#include "hub/quantizations.h"
#include "hub/snapshot.h"

#include <string.h>
#include <sys/stat.h>

/* ---- Without the hub ------------------------------------------------------------------------- */

/* A blob is named by its hash, so damage shows without the hub. */
static bool verify_file(const char *path, const hub_options *options, ingle_error *error) {
    hub_path target = links_target(path);
    const char *hash = strrchr(target.text, '/'), *name = strrchr(path, '/');
    struct stat status;
    if (!hash || !hub_is_blob_hash(++hash) || !name || !hub_is_file_name(++name) ||
        stat(path, &status) != 0)
        return true;
    hub_file file = download_describe(name, hash, (uint64_t)status.st_size);
    bool sound;
    return download_verify(path, &file, options, &sound, error) &&
           (sound ||
            error_set(error, INGLE_ERROR_FORMAT,
                      "%s is damaged, and HF_HUB_OFFLINE is set; unset it to download", name));
}

static bool verify_snapshot(const hub_repository *repository, const hub_options *options,
                            ingle_error *error) {
    file_list names = {0};
    bool ok = file_list_open(repository_snapshot(repository).text, &names, error);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = verify_file(repository_file(repository, names.names[i]).text, options, error);
    file_list_close(&names);
    return ok;
}

static bool verify_parts(const char *first, const hub_options *options, ingle_error *error) {
    bool ok = true;
    for (int part = 1; ok && part <= quantizations_part_count(first); part++)
        ok = verify_file(quantizations_part(first, part).text, options, error);
    char *projector = gguf_projector_guess_beside(first);
    ok = ok && (!projector || verify_file(projector, options, error));
    free(projector);
    return ok;
}

static bool refuse_offline(bool is_begun, ingle_error *error) {
    return error_set(error, INGLE_ERROR_NOT_FOUND,
                     "it is %s the cache, and HF_HUB_OFFLINE is set; unset it to download",
                     is_begun ? "only partly in" : "not in");
}

static bool is_fatal(const ingle_error *failure) {
    return failure->status == INGLE_ERROR_CANCELLED || failure->status == INGLE_ERROR_MEMORY;
}

/* ---- Checkpoints and adapters ---------------------------------------------------------------- */

static bool complete_folder(hub_repository *repository, snapshot_state state,
                            const hub_options *options, hub_path *path, ingle_error *error) {
    *path = repository_snapshot(repository);
    if (hub_is_offline())
        return state == SNAPSHOT_PARTIAL
                   ? refuse_offline(file_exists(repository->folder.text), error)
                   : !options->refresh || verify_snapshot(repository, options, error);
    if (options->refresh || state == SNAPSHOT_PARTIAL)
        return fetch_snapshot(repository, "", options, false, path, error);
    if (state == SNAPSHOT_WHOLE)
        return true;
    hub_repository completed = *repository;
    hub_path found;
    ingle_error failure = {0};
    if (fetch_snapshot(&completed, "", options, true, &found, &failure))
        *path = found;
    else if (is_fatal(&failure))
        return error_pass(&failure, error);
    else
        hub_notify(options,
                   "The cache may lack the tokenizer or the chat template of %s, or its settings "
                   "for images, and they could not be fetched: %s",
                   repository->id, failure.message);
    return true;
}

/* ---- GGUF ------------------------------------------------------------------------------------ */

static bool explain_offline(const quantization_list *held, const char *tag, ingle_error *error) {
    if (gguf_names_choose(&held->files, tag).match || !held->count)
        return refuse_offline(held->count > 0, error);
    return quantizations_refuse(held, tag, "HF_HUB_OFFLINE is set, and the cache", error);
}

static bool may_lack_projector(const hub_repository *at, const char *path) {
    char *projector = gguf_projector_guess_beside(path);
    gguf_file header = {0};
    bool lacks = !projector && !repository_lacks(at, FETCH_ANY_PROJECTOR) &&
                 gguf_open(path, &header, NULL) && gguf_projector_is_usual(&header);
    gguf_close(&header);
    free(projector);
    return lacks;
}

/* The model runs without it, if the hub cannot be reached. */
static bool complete_projector(hub_repository at, const char *path, const hub_options *options,
                               ingle_error *error) {
    ingle_error failure = {0};
    if (options->text_only || !may_lack_projector(&at, path))
        return true;
    const char *file = path + strlen(repository_file(&at, "").text);
    if (fetch_projector(&at, file, options, &failure))
        return true;
    if (is_fatal(&failure))
        return error_pass(&failure, error);
    hub_notify(options, "%s will not see images, as no mmproj file could be fetched: %s", file,
               failure.message);
    return true;
}

/* A quantization that is new to the cache comes from the latest commit, not from the others'. */
static bool complete_gguf(hub_repository *repository, const char *tag,
                          const quantization_list *held, const hub_options *options, hub_path *path,
                          ingle_error *error) {
    bool is_sure;
    const quantization *found = quantizations_find(held, tag, options->text_only, &is_sure);
    hub_path cached = found ? quantization_path(repository, found) : (hub_path){""};
    *path = cached;
    if (hub_is_offline())
        return found ? !options->refresh || verify_parts(path->text, options, error)
                     : explain_offline(held, tag, error);
    if (is_sure && !options->refresh)
        return !repository_set_commit(repository, found->commit) ||
               complete_projector(*repository, path->text, options, error);
    bool can_do_without = found && !options->refresh;
    ingle_error failure = {0};
    repository->commit[0] = '\0';
    if (fetch_snapshot(repository, tag, options, can_do_without, path, &failure))
        return complete_projector(*repository, path->text, options, error);
    if (!can_do_without || is_fatal(&failure) ||
        (*repository->commit && failure.status != INGLE_ERROR_NOT_FOUND))
        return error_pass(&failure, error);
    hub_notify(options, "Using %s from the cache, as the hub named no other: %s", found->file,
               failure.message);
    *path = cached;
    return true;
}

/* ---- Either ---------------------------------------------------------------------------------- */

static bool means_checkpoint(const hub_repository *repository, const char *tag) {
    return !*tag && snapshot_examine(repository, false) != SNAPSHOT_PARTIAL;
}

bool cached_is_whole(const hub_repository *repository, const char *tag) {
    if (means_checkpoint(repository, tag))
        return true;
    quantization_list held;
    bool is_sure = false;
    if (quantizations_open(repository, &held, NULL))
        quantizations_find(&held, tag, false, &is_sure);
    quantizations_close(&held);
    return is_sure;
}

bool cached_complete(hub_repository *repository, const char *tag, const hub_options *options,
                     hub_path *path, ingle_error *error) {
    if (options->wants_adapter && *tag)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "ingle reads no adapter in GGUF; give one that PEFT or mlx-lm has saved");
    if (options->wants_adapter)
        return complete_folder(repository,
                               snapshot_has_adapter(repository) ? SNAPSHOT_WHOLE : SNAPSHOT_PARTIAL,
                               options, path, error);
    quantization_list held = {0};
    bool is_folder =
        means_checkpoint(repository, tag) ||
        (!*tag && options->wants_tokenizer && repository_has(repository, "tokenizer.json"));
    bool ok = is_folder || quantizations_open(repository, &held, error);
    if (ok && (*tag || held.count))
        ok = complete_gguf(repository, tag, &held, options, path, error);
    else if (ok)
        ok = complete_folder(repository, snapshot_examine(repository, options->text_only), options,
                             path, error);
    quantizations_close(&held);
    return ok;
}
