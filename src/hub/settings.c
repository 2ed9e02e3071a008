#include "hub/settings.h"

#include "base/file.h"
#include "base/memory.h"

#include <ctype.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

hub_path hub_path_format(const char *format, ...) {
    hub_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

const char *hub_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either_variable(const char *name, const char *older_name) {
    const char *value = hub_variable(name);
    return value ? value : hub_variable(older_name);
}

hub_path hub_path_expand(const char *path) {
    if (strcmp(path, "~") != 0 && !string_starts_with(path, "~/"))
        return hub_path_format("%s", path);
    const char *home = hub_variable("HOME");
    struct passwd entry, *user = NULL;
    char strings[HUB_PATH_BYTES];
    if (!home && getpwuid_r(getuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        home = user->pw_dir;
    return hub_path_format("%s%s", home ? home : "~", path + 1);
}

static hub_path home_file(const char *name) {
    const char *home = hub_variable("HF_HOME"), *caches = hub_variable("XDG_CACHE_HOME");
    if (home)
        return hub_path_format("%s/%s", hub_path_expand(home).text, name);
    return hub_path_format("%s/huggingface/%s", hub_path_expand(caches ? caches : "~/.cache").text,
                           name);
}

bool hub_cache_folder(hub_path *folder, ingle_error *error) {
    const char *chosen = either_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    *folder = chosen ? hub_path_expand(chosen) : home_file("hub");
    return strlen(folder->text) <= HUB_MAX_FOLDER_BYTES ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the path of the model cache is longer than %d bytes; set HF_HUB_CACHE to a "
                     "shorter one",
                     HUB_MAX_FOLDER_BYTES);
}

hub_path hub_endpoint(void) {
    const char *chosen = hub_variable("HF_ENDPOINT");
    hub_path endpoint = hub_path_format("%s", chosen ? chosen : "https://huggingface.co");
    for (size_t size = strlen(endpoint.text); size && endpoint.text[size - 1] == '/'; size--)
        endpoint.text[size - 1] = '\0';
    return endpoint;
}

static bool is_true(const char *value) {
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT_OF(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0)
            return true;
    return false;
}

bool hub_is_offline(void) {
    return is_true(either_variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

/* The token goes into a header, so it must be one printable word. Messages never quote it. */
static bool clean_token(const char *text, const char *source, char token[HUB_MAX_TOKEN_BYTES],
                        ingle_error *error) {
    static const char spaces[] = " \t\r\n";
    text += strspn(text, spaces);
    size_t size = 0;
    while (isgraph((unsigned char)text[size]))
        size++;
    if (size >= HUB_MAX_TOKEN_BYTES || text[size + strspn(text + size, spaces)])
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "%s must hold a token alone: one word of fewer than %d characters", source,
                         HUB_MAX_TOKEN_BYTES);
    memcpy(token, text, size);
    token[size] = '\0';
    return true;
}

bool hub_token(char token[HUB_MAX_TOKEN_BYTES], ingle_error *error) {
    token[0] = '\0';
    if (is_true(hub_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return true;
    const char *given = either_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (given)
        return clean_token(given, "HF_TOKEN", token, error);
    const char *chosen = hub_variable("HF_TOKEN_PATH");
    hub_path path = chosen ? hub_path_expand(chosen) : home_file("token");
    if (access(path.text, R_OK) != 0) /* a shared HF_HOME may hold somebody else's */
        return true;
    buffer text = {0};
    bool ok = file_read_text(path.text, HUB_MAX_TOKEN_BYTES, &text, error) &&
              clean_token(buffer_string(&text), path.text, token, error);
    buffer_free(&text);
    return ok;
}
