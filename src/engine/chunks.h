/* The second half of a plan: how many rows each running job gets. Part of the scheduler. */
#pragma once

#include "engine/scheduler.h"

/* Sorts the batch, and sets its jobs' rows, of which some may get none. */
void chunks_grant(scheduler *self);
