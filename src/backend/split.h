/* A back end that is made of several, each of which runs some consecutive ops of the program. Rows
 * pass from one to the next through the host's memory. */
#pragma once

#include "backend/backend.h"

enum { SPLIT_MAX_DEVICES = 16 };

typedef struct split_share {
    backend *device;
    size_t first_op; /* 0 for the first. The last device has all that follows, and any drafter */
} split_share;

/* Takes the devices over, even if it fails. What must be set in them before `compile` has been. */
backend *split_open(const split_share *shares, int32_t count, ingle_error *error);

/* Takes the first name off a list with commas between, which is NULL once there are no more. */
bool split_next_name(const char **list, char *name, size_t size);
