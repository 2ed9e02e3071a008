#include "hub/name.h"

#include "base/gguf_names.h"
#include "base/memory.h"

#include <curl/curl.h>
#include <string.h>
#include <strings.h>

static bool skip(const char **text, const char *prefix) {
    bool found = strncasecmp(*text, prefix, strlen(prefix)) == 0;
    *text += found ? strlen(prefix) : 0;
    return found;
}

static bool skip_host(const char **text) {
    const char *rest = *text;
    if (skip(text, hub_path_format("%s/", hub_endpoint().text).text) || skip(text, "hf://"))
        return true;
    if (!skip(&rest, "https://"))
        skip(&rest, "http://");
    skip(&rest, "www.");
    if (!skip(&rest, HUB_SHORT_HOST) && !skip(&rest, "huggingface.co/"))
        return false;
    *text = rest;
    return true;
}

/* Moves so many bytes of the text into a revision or a tag. */
static bool take(const char **text, size_t size, bool is_escaped,
                 char field[HUB_MAX_NAME_BYTES + 1]) {
    int plain_size = (int)size;
    char *plain =
        is_escaped && size ? curl_easy_unescape(NULL, *text, (int)size, &plain_size) : NULL;
    bool ok = plain_size <= HUB_MAX_NAME_BYTES && !*field && (plain || !is_escaped);
    if (ok)
        memcpy(field, plain ? plain : *text, (size_t)plain_size);
    curl_free(plain);
    *text += size;
    return ok && strlen(field) == (size_t)plain_size && hub_is_file_name(field);
}

static size_t revision_size(const char *text) {
    const char *last = text;
    skip(&last, "refs/pr/");
    return (size_t)(last - text) + strcspn(last, "/?#");
}

/* A link to a file that is no GGUF, such as config.json, means its whole model. */
static bool read_link(const char *text, hub_name *name) {
    bool is_folder = skip(&text, "/tree/");
    if ((is_folder || skip(&text, "/blob/") || skip(&text, "/resolve/")) &&
        !take(&text, revision_size(text), true, name->revision))
        return false;
    skip(&text, "/");
    const char *shown = strstr(text, "show_file_info=");
    size_t size = strcspn(text, "?#");
    if (shown && !size) {
        text = strchr(shown, '=') + 1;
        size = strcspn(text, "&#");
        is_folder = false;
    }
    size -= size && text[size - 1] == '/';
    if (size && !take(&text, size, true, name->tag))
        return false;
    if (!is_folder && !gguf_name_read(name->tag, &(gguf_name){0}))
        name->tag[0] = '\0';
    return true;
}

bool hub_name_read(const char *text, hub_name *name) {
    *name = (hub_name){0};
    if (strlen(text) >= HUB_PATH_BYTES)
        return false;
    name->has_host = skip_host(&text);
    size_t size = strcspn(text, "/:@");
    if (text[size] == '/')
        size += 1 + strcspn(text + size + 1, name->has_host ? "/:@?#" : ":@");
    if (size > HUB_MAX_ID_BYTES)
        return false;
    memcpy(name->id, text, size);
    text += size;
    while (*text == ':' || *text == '@') {
        bool is_tag = *text++ == ':';
        if (!take(&text, strcspn(text, is_tag ? "@" : ":"), false,
                  is_tag ? name->tag : name->revision))
            return false;
    }
    if (strcasecmp(name->tag, "latest") == 0) /* as Ollama writes the default */
        name->tag[0] = '\0';
    return !*text || read_link(text, name);
}

static bool open_as(const char *id, const hub_name *name, const char *cache,
                    hub_repository *repository) {
    hub_path whole = hub_path_format("%s@%s", id, *name->revision ? name->revision : "main");
    return repository_open(repository, cache, whole.text);
}

bool hub_name_open(const hub_name *name, const char *cache, hub_repository *repository) {
    if (!open_as(name->id, name, cache, repository))
        return false;
    file_list ids = {0};
    if (!file_exists(repository->folder.text))
        repository_list(cache, &ids, NULL);
    for (size_t i = 0; i < ids.count; i++)
        if (strcasecmp(ids.names[i], name->id) == 0)
            open_as(ids.names[i], name, cache, repository);
    file_list_close(&ids);
    return true;
}
