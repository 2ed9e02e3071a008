/* A batch's output, in OpenAI's lines. Each is appended as soon as its request ends, and its id is
 * all that a later run needs, so no other file can disagree with it:
 *
 *   batch_req_v1_NUMBER_MODEL_SETTINGS_DIGEST     see batch_entry
 */
#pragma once

#include "base/buffer.h"
#include "cli/batch_ledger.h"
#include "server/failure.h"

typedef struct batch_output {
    const char *path;
    int file;
    bool is_stream; /* a pipe or a device, which cannot be read back */
    bool is_new;
    batch_ledger *ledger;
    uint64_t size;      /* of its whole lines */
    bool lacks_newline; /* after the last of them */
    bool is_sorted, has_dropped;
    uint64_t last_number;
    uint64_t count, failed; /* entries, and of those */
} batch_output;

/* Locks the file, and reads what earlier runs left. It changes nothing, and refuses a file that
 * holds anything else. "-" is standard output. Close it either way. */
bool batch_output_open(batch_output *self, const char *path, ingle_error *error);
/* Forgets an entry, so that its request is run again. */
void batch_output_drop(batch_output *self, const batch_entry *entry);
/* Removes the dropped lines, and one that was cut short. */
bool batch_output_begin(batch_output *self, ingle_error *error);
/* `reply` is JSON. If the entry has failed there is `problem` instead, and `reply` is NULL unless
 * the line was good enough to be a request. `place` is the line in the input. */
bool batch_output_add(batch_output *self, batch_entry entry, const buffer *custom_id,
                      const buffer *reply, const failure *problem, uint64_t place,
                      ingle_error *error);
/* Puts the lines in the order of their requests, and on the disk. */
bool batch_output_finish(batch_output *self, ingle_error *error);
/* Deletes a file that it made and left empty. */
void batch_output_close(batch_output *self);

/* Reads a whole line's id, and whether it has failed. False if it is not one of ours. */
bool batch_output_parse(const char *line, size_t size, batch_entry *entry);
