/* The emulated GPU, as the stand-in for Metal sees it. */
#pragma once

#include "emulator.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { THREADGROUP_MEMORY = 32768 };

/* Memory that kernels can reach, with room to note who last used each word. */
typedef struct region {
    char *bytes;
    size_t size;
    struct history *histories; /* made when first needed */
} region;

typedef struct bound_region {
    region *whole; /* NULL if nothing is bound */
    size_t offset;
} bound_region;

/* Zeroed pages, of which only those that are touched take memory, between unreadable ones. */
void *pages_reserve(size_t bytes);
void pages_release(void *pages, size_t bytes);
void region_forget(region *memory);

/* threads.c: runs a whole dispatch. */
void machine_run(const emulated_kernel *kernel, const bound_region bindings[MAX_BINDINGS],
                 const uint64_t groups[3], unsigned threads, size_t room_bytes);

/* Who is running. Numbers from SOME_LANES on stand for several threads. */
enum { SOME_LANES = MAX_THREADS /* plus the simdgroup */, SOME_THREADS = 2 * MAX_THREADS };
typedef struct machine_state {
    const emulated_kernel *kernel; /* NULL between dispatches */
    size_t array_bytes[MAX_ARRAYS];
    unsigned group[3];
    unsigned thread;
    const char *stacks;
    size_t stacks_size;
} machine_state;
extern machine_state machine;

/* memory.c: finds overruns and races. */
void memory_begin_dispatch(const bound_region bindings[MAX_BINDINGS]);
void memory_begin_group(void);
/* `simdgroup` is -1 for all of them. */
void memory_fence(int simdgroup, int fences);
