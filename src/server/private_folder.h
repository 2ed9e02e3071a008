#pragma once

#include "base/error.h"

/* Makes a folder that only its owner can enter, and any missing parents. One that is there already
 * is left as it is. */
bool private_folder_make(const char *path, ingle_error *error);
