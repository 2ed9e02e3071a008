/* Keeps the engine full of a batch's requests, and writes their results. */
#pragma once

#include "cli/batch_output.h"
#include "cli/batch_request.h"

typedef struct batch {
    batch_input input;
    batch_output output;
    batch_rules rules;
    served_model served;
    job_defaults defaults;
    uint32_t model, settings;  /* for batch_entry */
    uint32_t failure_settings; /* with the context window too, as a larger one may mend a failure */
    uint64_t total;            /* of requests */
    /* Of this run. */
    job_usage usage;
    uint64_t done;
    double seconds;
} batch;

/* Runs the requests that the output lacks. Ctrl-C makes it fail with INGLE_ERROR_CANCELLED. */
bool batch_run(batch *work, ingle_error *error);
