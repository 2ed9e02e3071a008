#include "server/private_folder.h"

#include "base/file.h"
#include "base/memory.h"

#include <libgen.h>
#include <sys/stat.h>

bool private_folder_make(const char *path, ingle_error *error) {
    char *copy = mem_string(path);
    bool ok = copy ? file_make_folders(dirname(copy), error) : error_memory(error);
    free(copy);
    /* If it fails, the second call finds the folder there, or words the cause. */
    return ok && (mkdir(path, 0700) == 0 || file_make_folders(path, error));
}
