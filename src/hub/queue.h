/* The files that a snapshot lacks, and bringing them in together. */
#pragma once

#include "hub/listing.h"

/* Queues a file unless the snapshot has it. Counts it in `found` unless the hub lacks it. A refresh
 * does not take cached files on trust, so it mends one that is damaged. */
bool queue_want(fetch *job, const char *name, int *found, ingle_error *error);

/* No file enters the snapshot until all have arrived, so that half a model never looks whole. */
bool queue_download(fetch *job, ingle_error *error);
