/* What passes between the emulator and the kernels that compiler.py has built for it. Both C and
 * C++ read this, the latter with no system header. */
#pragma once

#define EMULATOR_API __attribute__((visibility("default")))

enum { SIMD_LANES = 32, MAX_THREADS = 1024, MAX_BINDINGS = 31, MAX_ARRAYS = 16 };
enum { ROOM = MAX_ARRAYS - 1 };

/* The values of Metal's mem_flags. */
enum { FENCE_DEVICE = 1, FENCE_THREADGROUP = 2 };

typedef struct emulated_thread {
    unsigned group[3];
    unsigned index, threads; /* in the group */
} emulated_thread;

typedef struct emulated_binding {
    const char *name; /* NULL: the kernel has none at this index */
    unsigned index;
    unsigned long bytes, alignment; /* of one element */
    int writable;
} emulated_binding;

typedef struct emulated_kernel {
    const char *name; /* NULL ends the list */
    void (*entry)(void *const *buffers, const emulated_thread *self);
    emulated_binding bindings[MAX_BINDINGS + 1];
    unsigned long array_bytes[MAX_ARRAYS]; /* of its threadgroup variables; 0 ends them */
    int takes_room;                        /* as [[threadgroup(0)]], which is array ROOM */
} emulated_kernel;

/* Function constants are variables here, so that the kernels are compiled once. */
typedef struct emulated_constant {
    const char *name; /* NULL ends the list */
    unsigned index;
    const char *type;
    void *value;
} emulated_constant;

/* Runs once every lane of a simdgroup has arrived with a pointer of its own. */
typedef void emulated_collective(void *const lanes[SIMD_LANES]);

EMULATOR_API void emulator_meet(emulated_collective *collective, void *mine, int line);
EMULATOR_API void emulator_barrier(int whole_group, int fences, int line);
EMULATOR_API void *emulator_array(int index);
/* Checks an access that the compiler has not instrumented. */
EMULATOR_API void emulator_touch(const void *address, unsigned long bytes, int writes);
EMULATOR_API void emulator_touch_atomically(const void *address);
/* Says what was wrong, and ends the process with status 70. */
EMULATOR_API __attribute__((noreturn, format(printf, 1, 2))) void emulator_fault(const char *format,
                                                                                 ...);
