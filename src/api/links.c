/* Naming the user's folders, and removing models. */
#include "base/error.h"
#include "base/file.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "models/model.h"

/* Reads the configuration and the weights' headers, so that a mistake shows now. */
static bool check_folder(const char *given, ingle_error *error) {
    hub_path path = hub_path_expand(given);
    if (!file_is_folder(path.text))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%.400s is not a folder; give the one that holds config.json", given);
    return model_check(path.text, &(model_options){0}, error);
}

char *ingle_link(const char *folder, const char *name, ingle_error *error) {
    return check_folder(folder, error) ? hub_link(folder, name, error) : NULL;
}

bool ingle_remove(const char *name, bool *was_link, ingle_error *error) {
    return hub_remove(name, was_link ? was_link : &(bool){false}, error);
}
