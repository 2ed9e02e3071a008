/* The environment variables that huggingface_hub reads, with the meanings that it gives them. */
#pragma once

#include "base/error.h"

/* Every part of a path in the cache has a limit, and the limits add up to less than this. */
enum { HUB_PATH_BYTES = 4096, HUB_MAX_FOLDER_BYTES = 2048, HUB_MAX_TOKEN_BYTES = 8192 };

/* A path or a URL as a value: `file_exists(hub_path_format("%s/x", folder).text)`. */
typedef struct hub_path {
    char text[HUB_PATH_BYTES];
} hub_path;

hub_path hub_path_format(const char *format, ...) PRINTF_LIKE(1);
/* Replaces a leading "~" with the home folder. */
hub_path hub_path_expand(const char *path);

/* NULL if the variable is unset or empty. */
const char *hub_variable(const char *name);

bool hub_cache_folder(hub_path *folder, ingle_error *error);
/* With no slash at its end. */
hub_path hub_endpoint(void);
bool hub_is_offline(void);
/* Empty if the user has none. */
bool hub_token(char token[HUB_MAX_TOKEN_BYTES], ingle_error *error);
