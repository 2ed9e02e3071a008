/* A fiber for each thread of a threadgroup. A simdgroup's lanes run one after another, each as far
 * as the next collective operation or barrier, which must be the same one for all. */
#include "machine.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xmmintrin.h>

/* Not a power of two, which would put every stack's top in the same cache sets. */
enum { STACK_BYTES = 65536 + 448, FLUSH_DENORMALS = 0x8040, FAULT_STATUS = 70 };

typedef enum stop_kind { AT_COLLECTIVE, AT_SIMD_BARRIER, AT_GROUP_BARRIER, AT_END } stop_kind;

typedef struct stop {
    stop_kind kind;
    int line, fences;
    emulated_collective *collective;
} stop;

machine_state machine;

static struct {
    void *scheduler, *fibers[MAX_THREADS]; /* their stack pointers */
    stop first;                            /* where lane 0 of the running simdgroup waits */
    void *offers[SIMD_LANES];
    void *buffers[MAX_BINDINGS];
    emulated_thread common;
} run;

void emulator_fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("Metal stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (machine.kernel)
        fprintf(stderr, " (kernel %s, group %u,%u,%u, thread %u)", machine.kernel->name,
                machine.group[0], machine.group[1], machine.group[2], machine.thread);
    fputc('\n', stderr);
    _exit(FAULT_STATUS);
}

/* Saves the registers that the x86-64 ABI preserves, and goes on from another stack. */
void fiber_switch(void **from, void *to);
__asm__(".pushsection .text\n"
        "fiber_switch:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret\n"
        ".popsection");

static inline void expect_same(const stop *first, stop other, const char *who) {
    if (first->kind != other.kind || first->line != other.line ||
        first->collective != other.collective)
        emulator_fault("%s diverge: one waits at line %d and another at line %d, 0 being the end",
                       who, first->line, other.line);
}

/* Inlined, or passing `where` would take a fifth of the emulator's time. */
__attribute__((always_inline)) static inline void pause_at(stop where) {
    if (machine.thread % SIMD_LANES)
        expect_same(&run.first, where, "lanes");
    else
        run.first = where;
    unsigned self = machine.thread++;
    fiber_switch(&run.fibers[self],
                 machine.thread % SIMD_LANES ? run.fibers[machine.thread] : run.scheduler);
}

void emulator_meet(emulated_collective *collective, void *mine, int line) {
    run.offers[machine.thread % SIMD_LANES] = mine;
    pause_at((stop){AT_COLLECTIVE, line, 0, collective});
}

void emulator_barrier(int whole_group, int fences, int line) {
    pause_at((stop){whole_group ? AT_GROUP_BARRIER : AT_SIMD_BARRIER, line, fences});
}

static void fiber_main(void) {
    for (;;) {
        emulated_thread self = run.common;
        self.index = machine.thread;
        machine.kernel->entry(run.buffers, &self);
        pause_at((stop){AT_END});
    }
}

/* Once only: a fiber that has ended waits for the next threadgroup. */
static void make_fibers(void) {
    machine.stacks_size = (size_t)MAX_THREADS * STACK_BYTES;
    char *stacks = pages_reserve(machine.stacks_size);
    machine.stacks = stacks;
    for (size_t i = 0; i < MAX_THREADS; i++) {
        uintptr_t *top = (uintptr_t *)(stacks + (i + 1) * STACK_BYTES);
        top[-2] = (uintptr_t)fiber_main;
        run.fibers[i] = top - 8;
    }
}

/* Runs until the end or a threadgroup barrier. */
static stop run_simdgroup(unsigned simdgroup) {
    for (;;) {
        machine.thread = simdgroup * SIMD_LANES;
        fiber_switch(&run.scheduler, run.fibers[machine.thread]);
        machine.thread = SOME_LANES + simdgroup;
        stop where = run.first;
        if (where.kind == AT_COLLECTIVE)
            where.collective(run.offers);
        else if (where.kind == AT_SIMD_BARRIER)
            memory_fence((int)simdgroup, where.fences);
        else
            return where;
    }
}

static void run_group(void) {
    memcpy(run.common.group, machine.group, sizeof machine.group);
    memory_begin_group();
    for (;;) {
        stop where = run_simdgroup(0);
        for (unsigned simdgroup = 1; simdgroup < run.common.threads / SIMD_LANES; simdgroup++)
            expect_same(&where, run_simdgroup(simdgroup), "simdgroups");
        if (where.kind == AT_END)
            return;
        memory_fence(-1, where.fences);
    }
}

void machine_run(const emulated_kernel *kernel, const bound_region bindings[MAX_BINDINGS],
                 const uint64_t groups[3], unsigned threads, size_t room_bytes) {
    if (!machine.stacks)
        make_fibers();
    machine.kernel = kernel;
    memcpy(machine.array_bytes, kernel->array_bytes, sizeof machine.array_bytes);
    machine.array_bytes[ROOM] = room_bytes;
    run.common = (emulated_thread){.threads = threads};
    for (int i = 0; i < MAX_BINDINGS; i++)
        run.buffers[i] = bindings[i].whole ? bindings[i].whole->bytes + bindings[i].offset : NULL;
    memory_begin_dispatch(bindings);
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | FLUSH_DENORMALS); /* as Apple's GPUs may, in float */
    unsigned *group = machine.group;
    for (group[2] = 0; group[2] < groups[2]; group[2]++)
        for (group[1] = 0; group[1] < groups[1]; group[1]++)
            for (group[0] = 0; group[0] < groups[0]; group[0]++)
                run_group();
    _mm_setcsr(modes);
    machine.kernel = NULL;
}
