/* Names for the user's own folders and files. Each is a symbolic link in the cache's
 * ".ingle-links". */
#pragma once

#include "hub/repository.h"

hub_path links_folder(const char *cache);
/* False if there is no link of that name. What it points to need not exist. */
bool links_find(const char *cache, const char *name, hub_path *link);
/* Empty if it cannot be read. */
hub_path links_target(const char *link);
