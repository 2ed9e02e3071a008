#include "device/speed.h"

#include "backend/backend.h"
#include "base/system.h"
#include "models/model.h"

enum {
    PROMPT_TOKENS = 128,
    ANSWER_TOKENS = 32,
    CONTEXT = PROMPT_TOKENS + ANSWER_TOKENS,
    PAGE_SIZE = 16,
    PAGES = CONTEXT / PAGE_SIZE,
};

static bool run_rows(backend *device, int32_t position, int32_t count, ingle_error *error) {
    static const ingle_sampling greedy = {.top_p = 1, .repetition_penalty = 1, .has_seed = true};
    int32_t tokens[CONTEXT], pages[PAGES];
    for (int32_t i = 0; i < CONTEXT; i++)
        tokens[i] = pages[i / PAGE_SIZE] = i / PAGE_SIZE;
    step_output last = {count - 1, .sampling = &greedy, .history = tokens,
                        .history_count = position + count};
    step batch = {count, tokens + position, 1, &(step_sequence){0, count, position, pages}, 1, 1,
                  &last};
    return backend_run(device, &batch, error);
}

static bool time_round(backend *device, int32_t answer_tokens, stage_listener listener,
                       ingle_device_report *report, ingle_error *error) {
    stage_begin(listener, "timing a prompt");
    double start = system_seconds();
    bool ok = run_rows(device, 0, PROMPT_TOKENS, error);
    report->prefill_tokens_per_second = PROMPT_TOKENS / (system_seconds() - start);
    stage_begin(listener, "timing an answer");
    start = system_seconds();
    for (int32_t i = 0; ok && i < answer_tokens; i++)
        ok = run_rows(device, PROMPT_TOKENS + i, 1, error);
    report->decode_tokens_per_second = answer_tokens / (system_seconds() - start);
    return ok;
}

bool speed_measure(const char *name, stage_listener listener, ingle_device_report *report,
                   ingle_error *error) {
    stage_begin(listener, "loading " INGLE_DOCTOR_MODEL);
    step_limits limits = {PROMPT_TOKENS, 1, 1, CONTEXT, PAGE_SIZE, PAGES};
    model_network *network = model_open(INGLE_DOCTOR_MODEL, NULL, error);
    backend *device = network ? backend_open(name, &(backend_options){0}, error) : NULL;
    /* The first round warms the device up. */
    bool ok = device && device->type->compile(device, &network->code, &limits, error) &&
              time_round(device, 1, listener, report, error) &&
              time_round(device, ANSWER_TOKENS, listener, report, error);
    backend_close(device);
    model_close(network);
    return ok;
}
