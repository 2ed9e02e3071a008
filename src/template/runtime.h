/* What parsing and rendering run in: an arena, the limits, and a way out. All their memory is in
 * the arena, so a failure leaves by longjmp, and no function in this module returns an error. */
#pragma once

#include "base/arena.h"
#include "base/memory.h"
#include "template/template.h"

#if !defined(__wasm__)
#include <setjmp.h>
#endif

typedef struct runtime {
    arena memory;
    ingle_error *error;
    ingle_status fault; /* what runtime_fail reports */
    int line;           /* of the source, for errors; 0 for none */
    int depth;
    size_t steps;
#if !defined(__wasm__)
    jmp_buf escape;
#endif
    /* Rendering only. */
    struct value *globals;        /* by the index of the name */
    const struct value *captured; /* the output of the block that has just ended */
    struct scope *spare_scopes;
    struct binding *spare_bindings;
} runtime;

/* Calls `work`, and returns false if it failed. */
bool runtime_try(runtime *run, void (*work)(runtime *run, void *task), void *task);

/* Leaves with the error that is already in run->error. */
_Noreturn void runtime_escape(runtime *run);
#define runtime_fail(run, ...) \
    (error_write((run)->error, (run)->fault, __VA_ARGS__), runtime_escape(run))
_Noreturn void runtime_exceed(runtime *run, int limit, const char *unit);

/* Zeroed; lives as long as the arena. */
void *runtime_allocate(runtime *run, size_t count, size_t item_bytes);

static inline void runtime_spend(runtime *run, size_t steps) {
    run->steps += steps;
    if (run->steps > TEMPLATE_MAX_STEPS)
        runtime_exceed(run, TEMPLATE_MAX_STEPS, "steps");
}

/* Charges for one quick pass over some bytes. */
static inline void runtime_scan(runtime *run, size_t bytes) {
    runtime_spend(run, 1 + bytes / 8);
}

/* Brackets anything that recurses, to bound the stack. */
static inline void runtime_enter(runtime *run) {
    runtime_spend(run, 1);
    if (++run->depth > TEMPLATE_MAX_DEPTH)
        runtime_exceed(run, TEMPLATE_MAX_DEPTH, "levels of depth");
}

static inline void runtime_leave(runtime *run) {
    run->depth--;
}
