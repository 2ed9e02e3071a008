/* Opens a model in each way, and runs what loads. */
#pragma once

#include "backend/backend.h"
#include "base/memory.h"
#include "models/model.h"

#include <assert.h>

enum { MAX_RUN_PARAMETERS = 100000 };

static inline void run(const model_network *network) {
    int32_t tokens[] = {0, network->info.vocab_size - 1}, page = 0, saves[] = {-1, 0};
    step_output output = {.row = 1, .wants_logprob = true};
    step batch = {2, tokens, 1, &(step_sequence){0, 2, 0, &page}, 1, 1, &output, .saves = saves};
    step_limits limits = {2, 1, 1, 2, 16, 1, .state_slots = 1};
    backend *device = backend_open("cpu", &(backend_options){.threads = 1}, NULL);
    if (device && device->type->compile(device, &network->code, &limits, NULL))
        backend_run(device, &batch, NULL);
    backend_close(device);
}

static inline void open_and_run(const char *path) {
    const model_options variants[] = {{0}, {.quantize = "4"}, {.config_only = true}};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        ingle_error error = {0};
        model_network *network = model_open(path, &variants[i], &error);
        assert(network || (error.status != INGLE_OK && error.message[0]));
        if (network && network->info.parameters <= MAX_RUN_PARAMETERS)
            run(network);
        model_close(network);
    }
}
