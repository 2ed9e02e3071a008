/* Naming the user's folders and files, and removing models. */
#include "base/error.h"
#include "base/model_files.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "models/model.h"

#include <stdlib.h>

/* Reads the configuration and the weights' headers, so that a mistake shows now. */
char *ingle_link(const char *folder, const char *name, ingle_error *error) {
    hub_path given = hub_path_expand(folder);
    if (!file_exists(given.text)) {
        error_write(error, INGLE_ERROR_NOT_FOUND,
                    "%.400s is not a folder or a file; give a GGUF, or the folder that holds "
                    "config.json",
                    folder);
        return NULL;
    }
    char *model = model_files_find(given.text, "", error), *chosen = NULL;
    if (model && model_check(model, &(model_options){0}, error))
        chosen = hub_link(given.text, model, name, error);
    free(model);
    return chosen;
}

bool ingle_remove(const char *name, bool *was_link, ingle_error *error) {
    return hub_remove(name, was_link ? was_link : &(bool){false}, error);
}
