#include "hub/hub.h"

#include "base/gguf.h"
#include "base/gguf_names.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/cached.h"
#include "hub/foreign.h"
#include "hub/links.h"
#include "hub/name.h"
#include "hub/ollama.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

/* ---- Paths and links ------------------------------------------------------------------------- */

/* Whatever is not plainly a part of a checkpoint is left for the loader to explain. */
static bool check_file(const char *path, ingle_error *error) {
    const char *slash = strrchr(path, '/');
    return !model_file_has(slash ? slash + 1 : path, MODEL_TEXT | MODEL_WEIGHTS) ||
           gguf_is_file(path) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "%s is a file; give the model's folder, the one that holds config.json", path);
}

static bool open_path(const char *given, const char *tag, const hub_options *options,
                      hub_path *path, ingle_error *error) {
    if (options->wants_adapter ||
        (options->wants_tokenizer && !*tag && file_exists_in(given, "tokenizer.json"))) {
        *path = hub_path_format("%s", given);
        return true;
    }
    if (!file_is_folder(given) && ollama_is_manifest(given) && !gguf_is_file(given))
        return ollama_open(given, path, options->modelfile, error);
    char *found = model_files_find(given, tag, error);
    if (!found)
        return false;
    *path = hub_path_format("%s", found);
    free(found);
    if (!file_is_folder(path->text))
        return check_file(path->text, error);
    return !options->refresh || file_exists_in(path->text, "config.json") ||
           error_set(error, INGLE_ERROR_NOT_FOUND,
                     "%.400s is a folder with no config.json and no GGUF, and so not a model; give "
                     "a Hugging Face id, from a place that has no folder of that name",
                     given);
}

/* Cuts "FOLDER:TAG" at its colon, if the folder holds GGUFs. */
static const char *split_tag(hub_path *name) {
    char *colon = strrchr(name->text, ':');
    if (!colon || !colon[1])
        return NULL;
    *colon = '\0';
    file_list models;
    bool has_any = gguf_names_list(name->text, 1, &models, NULL) && models.count;
    file_list_close(&models);
    return has_any ? colon + 1 : NULL;
}

/* A GGUF's other parts lie beside it, and not beside the link. */
static bool open_link(const char *name, const char *link, const hub_options *options,
                      hub_path *path, ingle_error *error) {
    hub_path target = links_target(link);
    if (!file_exists(link))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%s stands for %.400s, which is gone; run `ingle rm %s`, and link it anew",
                         name, target.text, name);
    return open_path(file_is_folder(link) ? link : target.text, "", options, path, error);
}

/* ---- Downloads, ours and other tools' -------------------------------------------------------- */

static bool open_foreign(const hub_entry *entry, const char *name, bool is_id,
                         const hub_options *options, hub_path *path, ingle_error *error) {
    const ingle_cached_model *model = &entry->model;
    if (options->refresh)
        hub_notify(options, "%s belongs to %s, which keeps it up to date.", model->id, model->tool);
    else if (is_id && (strcmp(name, model->id) != 0 || !strpbrk(name, ":@")))
        hub_notify(options, "Using %s's copy of %s.", model->tool, name);
    *path = hub_path_format("%s", model->folder);
    return !model->manifest || ollama_open(model->manifest, path, options->modelfile, error);
}

static bool download(const char *name, hub_repository *repository, const char *tag,
                     const hub_options *options, hub_path *path, ingle_error *error) {
    if (cached_complete(repository, tag, options, path, error))
        return true;
    hub_path owner = hub_path_format("%.*s", (int)strcspn(name, "/"), name);
    return error_prefix(error, "cannot fetch %s%s", name,
                        file_is_folder(owner.text) ? " (no folder has that name)" : "");
}

static bool refuse_name(const char *name, ingle_error *error) {
    return error_set(
        error, INGLE_ERROR_NOT_FOUND,
        "there is no %s \"%.300s\", and that is not a Hugging Face id or a name that "
        "`ingle list` shows; check the path, or give an id such as " INGLE_DEFAULT_MODEL,
        gguf_name_read(name, &(gguf_name){0}) ? "file" : "folder", name);
}

/* A name that `ingle list` shows means what it shows. An update asks the hub first. */
static bool find_model(const char *name, const char *cache, const hub_options *options,
                       entry_list *others, hub_path *path, ingle_error *error) {
    hub_name read;
    hub_repository repository;
    /* A bare word is a mistake, unless another program has cached a model of that name. */
    bool is_id = hub_name_read(name, &read) && hub_name_open(&read, cache, &repository) &&
                 (strchr(repository.id, '/') || file_exists(repository.folder.text));
    bool is_cached = is_id && !options->wants_adapter && cached_is_whole(&repository, read.tag);
    if (!options->wants_adapter && !(is_cached && string_starts_with(name, repository.id)) &&
        !foreign_list(others, error))
        return false;
    const hub_entry *other = foreign_find(others, name);
    bool is_listed = other && strcmp(other->model.id, name) == 0;
    bool is_sound = other && entry_is_sound(other);
    if (other && (!is_id || (!options->refresh &&
                             (is_sound ? is_listed || !is_cached : is_listed && !read.has_host))))
        return open_foreign(other, name, is_id, options, path, error);
    if (is_id ? download(name, &repository, read.tag, options, path, error)
              : refuse_name(name, error))
        return true;
    if (other && error->status == INGLE_ERROR_NOT_FOUND)
        return open_foreign(other, name, is_id, options, path, error);
    return foreign_add_hint(others, name, error);
}

static bool find_path(const char *name, const hub_options *options, hub_path *path,
                      ingle_error *error) {
    hub_path given = hub_path_expand(name), cache;
    const char *tag = file_exists(given.text) ? "" : split_tag(&given);
    if (tag)
        return open_path(given.text, tag, options, path, error);
    if (!hub_cache_folder(&cache, error))
        return false;
    if (links_find(cache.text, name, &given))
        return open_link(name, given.text, options, path, error);
    entry_list others = {0};
    bool ok = find_model(name, cache.text, options, &others, path, error);
    entries_free(&others);
    return ok;
}

char *hub_resolve(const char *name, const hub_options *options, ingle_error *error) {
    hub_path path;
    ingle_error fault = {0};
    static const hub_options defaults = {0};
    options = options ? options : &defaults;
    bool found = find_path(name, options, &path, &fault);
    char *copy = found ? mem_string(path.text) : NULL;
    if (!copy)
        (void)(found ? error_memory(error) : error_pass(&fault, error));
    if (!copy && options->modelfile) {
        json_object_put(*options->modelfile);
        *options->modelfile = NULL;
    }
    return copy;
}
