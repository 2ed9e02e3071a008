/* What the tests of GPUs' kernels share. */
#pragma once

#include "device.h"

/* Those that INGLE_DEVICES names, with commas between. */
static inline bool gpu_device(int32_t index, device_name *name) {
    const char *names = getenv("INGLE_DEVICES");
    for (names = names ? names : "cuda,cuda:portable,cuda:like-8-28-100,cuda:like-12-170-100";
         names && index; index--)
        names = strchr(names, ',') ? strchr(names, ',') + 1 : NULL;
    if (names)
        snprintf(name->text, sizeof name->text, "%.*s", (int)strcspn(names, ","), names);
    return names != NULL;
}

/* Keeps a device open throughout, as the driver takes long to make a context. */
static inline int hold_card(void **state) {
    ingle_error error;
    device_name name;
    gpu_device(0, &name);
    if (!(*state = backend_open(name.text, &(backend_options){0}, &error)))
        print_error("%s\n", error.message);
    return *state ? 0 : -1;
}

static inline int free_card(void **state) {
    backend_close(*state);
    return 0;
}

/* Each variant must come near the reference, however the tokens are chunked. `chunks` ends with 0.
 * Frees the program. */
static inline void check_on_card(const char *what, program *code, run_plan plan,
                                 const int32_t *chunks, float tolerance) {
    size_t count = (size_t)plan.tokens * (size_t)code->ops[code->op_count - 1].input.width;
    plan.device = "reference";
    plan.chunk = plan.tokens;
    float *expected = run_tokens(code, plan);
    device_name name;
    for (int32_t i = 0; gpu_device(i, &name); i++)
        for (const int32_t *chunk = chunks; *chunk; chunk++) {
            char label[256];
            snprintf(label, sizeof label, "%s on %s in chunks of %d", what, name.text, *chunk);
            plan.device = name.text;
            plan.chunk = *chunk;
            float *got = run_tokens(code, plan);
            assert_near(label, got, expected, count, tolerance);
            free(got);
        }
    free(expected);
    program_free(code);
}
