/* Stored responses on disk, a file for each. For one thread at a time, which may have to wait. A
 * file that cannot be written is left out, and one that is damaged is deleted. */
#pragma once

#include "base/error.h"

typedef struct response_name {
    uint64_t scope, id;
} response_name;

typedef struct response_files response_files;

/* Is given each response, oldest first, and says whether to keep it. */
typedef bool response_found_fn(void *user, response_name name, const char *input,
                               const char *reply);

/* When the files come to more than `max_bytes`, the oldest go. */
response_files *response_files_open(const char *folder, uint64_t max_bytes,
                                    response_found_fn *found, void *user, ingle_error *error);
void response_files_close(response_files *self);

void response_files_write(response_files *self, response_name name, const char *input,
                          const char *reply);
void response_files_delete(response_files *self, response_name name);
/* Makes the deletions so far survive a loss of power. */
void response_files_sync(response_files *self);
