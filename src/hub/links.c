#include "hub/links.h"

#include "base/gguf_names.h"
#include "hub/hub.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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

/* A file keeps its own name, by which its other parts are found, even if it is a link itself. */
static bool make_absolute(const char *path, hub_path *absolute, ingle_error *error) {
    const char *slash = strrchr(path, '/'), *file = file_is_folder(path) ? ""
                                                    : slash              ? slash + 1
                                                                         : path;
    hub_path folder = hub_path_format("%.*s", (int)(strlen(path) - strlen(file)), path);
    char *real = realpath(*folder.text ? folder.text : ".", NULL);
    if (!real)
        return error_errno(error, "find", path);
    *absolute = hub_path_format("%s%s%s", real, *file ? "/" : "", file);
    free(real);
    return true;
}

char *hub_link(const char *given, const char *model, const char *name, ingle_error *error) {
    hub_path namesake, target;
    if (!make_absolute(given, &namesake, error) || !make_absolute(model, &target, error))
        return NULL;
    const char *own = strrchr(namesake.text, '/') + 1;
    gguf_name read = {strlen(own)};
    if (!file_is_folder(given))
        gguf_name_read(own, &read);
    char *chosen =
        name ? string_format("%s", name) : string_format("%.*s", (int)read.stem_size, own);
    if (chosen ? make_link(target.text, chosen, error) : error_memory(error))
        return chosen;
    free(chosen);
    return NULL;
}
