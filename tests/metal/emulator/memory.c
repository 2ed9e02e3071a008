/* Sees every load and store of a kernel, which is built with ThreadSanitizer's calls but not with
 * its library. Each must lie in a binding or a threadgroup array, and be ordered by a barrier after
 * any conflicting one. So a race is found whether or not it changed the result. */
#include "machine.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { GUARD_BYTES = 1 << 20, WORD = 4, ARRAY_SPACING = 4 * THREADGROUP_MEMORY };
enum { DEVICE, THREADGROUP, SPACES };

typedef struct use {
    uint32_t time;
    uint16_t thread;
    uint16_t bytes; /* a bit for each of the word's */
} use;

typedef struct history {
    use write, read;
} history;

typedef struct window {
    const char *name;
    region *whole;
    const char *start, *end;
    bool writable;
    bool contested; /* this dispatch can write to the region, perhaps through another binding */
} window;

/* Time advances at each dispatch, threadgroup and barrier. */
static struct {
    uint32_t now, dispatch, group;
    uint32_t group_fence[SPACES], simd_fence[SPACES][MAX_THREADS / SIMD_LANES];
} times;
static window windows[MAX_BINDINGS];
static int window_count;
static region arrays;
static const char *image_start, *image_end;

void *pages_reserve(size_t bytes) {
    char *pages = mmap(NULL, bytes + 2 * (size_t)GUARD_BYTES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE) != 0)
        emulator_fault("cannot reserve %zu bytes", bytes);
    return pages + GUARD_BYTES;
}

void pages_release(void *pages, size_t bytes) {
    munmap((char *)pages - GUARD_BYTES, bytes + 2 * (size_t)GUARD_BYTES);
}

static size_t histories_size(const region *memory) {
    return (memory->size / WORD + 1) * sizeof(history);
}

static void remember(region *memory) {
    if (!memory->histories)
        memory->histories = pages_reserve(histories_size(memory));
}

void region_forget(region *memory) {
    if (memory->histories)
        pages_release(memory->histories, histories_size(memory));
}

/* The kernels' own tables and constants lie in their shared object. */
static int find_image(struct dl_phdr_info *object, size_t size, void *inside) {
    const char *start = (const char *)object->dlpi_addr, *end = start;
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_LOAD)
            end = start + object->dlpi_phdr[i].p_vaddr + object->dlpi_phdr[i].p_memsz;
    image_start = start, image_end = end;
    return (const char *)inside >= start && (const char *)inside < end;
}

void memory_begin_dispatch(const bound_region bindings[MAX_BINDINGS]) {
    if (!arrays.bytes) {
        arrays.size = (size_t)MAX_ARRAYS * ARRAY_SPACING;
        arrays.bytes = pages_reserve(arrays.size);
        remember(&arrays);
    }
    dl_iterate_phdr(find_image, (void *)machine.kernel);
    times.dispatch = ++times.now;
    window_count = 0;
    for (const emulated_binding *wanted = machine.kernel->bindings; wanted->name; wanted++) {
        bound_region bound = bindings[wanted->index];
        windows[window_count++] =
            (window){wanted->name, bound.whole, bound.whole->bytes + bound.offset,
                     bound.whole->bytes + bound.whole->size, wanted->writable};
    }
    for (int i = 0; i < window_count; i++)
        for (int j = 0; j < window_count; j++)
            if (windows[j].writable && windows[j].whole == windows[i].whole) {
                windows[i].contested = true;
                remember(windows[i].whole);
            }
}

void memory_begin_group(void) {
    times.group = ++times.now;
}

void memory_fence(int simdgroup, int fences) {
    times.now++;
    for (int space = 0; space < SPACES; space++)
        if (fences & (space == DEVICE ? FENCE_DEVICE : FENCE_THREADGROUP))
            *(simdgroup < 0 ? &times.group_fence[space] : &times.simd_fence[space][simdgroup]) =
                times.now;
}

void *emulator_array(int index) {
    return arrays.bytes + (size_t)index * ARRAY_SPACING;
}

static unsigned simdgroup_of(unsigned thread) {
    return thread < SOME_LANES ? thread / SIMD_LANES : thread - SOME_LANES;
}

/* Whether an earlier use is certain to be over before the running thread goes on. */
static bool is_over(use earlier, int space) {
    if (earlier.time < times.group)
        return space == THREADGROUP || earlier.time < times.dispatch;
    unsigned simdgroup = simdgroup_of(machine.thread);
    return earlier.time < times.group_fence[space] ||
           (earlier.thread == machine.thread && earlier.thread < SOME_LANES) ||
           (simdgroup_of(earlier.thread) == simdgroup &&
            earlier.time < times.simd_fence[space][simdgroup]);
}

static _Noreturn void refuse(const char *what, const char *name, const void *caller) {
    Dl_info image = {0};
    dladdr(machine.kernel, &image);
    emulator_fault("%s %s; for the line, run addr2line -ie %s %#tx", what, name, image.dli_fname,
                   (const char *)caller - 1 - image_start);
}

/* One record stands for all the uses of a word that are not over. */
static void note(use *last, unsigned bytes, int space) {
    if (is_over(*last, space)) {
        unsigned kept = last->time >= times.group ? last->bytes : 0;
        bool mine = last->thread == machine.thread && last->time == times.now;
        *last = (use){times.now, machine.thread, bytes | (mine ? kept : 0)};
    } else if (last->time >= times.group) {
        unsigned simdgroup = simdgroup_of(machine.thread);
        bool near = simdgroup_of(last->thread) == simdgroup;
        *last = (use){times.now, near ? SOME_LANES + simdgroup : SOME_THREADS, last->bytes | bytes};
    }
}

static void order(region *memory, const char *at, size_t size, bool writes, const char *name,
                  const void *caller) {
    int space = memory == &arrays ? THREADGROUP : DEVICE;
    size_t first = (size_t)(at - memory->bytes), end = first + size;
    for (size_t word = first / WORD; word * WORD < end; word++) {
        history *past = &memory->histories[word];
        unsigned bytes = 15;
        if (word * WORD < first)
            bytes &= 15 << first % WORD;
        if (word * WORD + WORD > end)
            bytes &= 15 >> (WORD - end % WORD);
        if (((past->write.bytes & bytes) && !is_over(past->write, space)) ||
            (writes && (past->read.bytes & bytes) && !is_over(past->read, space)))
            refuse("a barrier is missing: threads race for", name, caller);
        if (space == THREADGROUP && !writes && past->write.time < times.group)
            refuse("nothing has been written to what is read from", name, caller);
        note(writes ? &past->write : &past->read, bytes, space);
    }
}

typedef enum access_kind { READ, WRITE, ATOMIC } access_kind;

static void check(const char *at, size_t size, access_kind kind, const void *caller) {
    if ((size_t)(at - machine.stacks) < machine.stacks_size)
        return;
    size_t offset = (size_t)(at - arrays.bytes);
    if (offset < arrays.size) {
        if (offset % ARRAY_SPACING + size > machine.array_bytes[offset / ARRAY_SPACING])
            refuse("an overrun of", "threadgroup memory", caller);
        if (kind != ATOMIC)
            order(&arrays, at, size, kind == WRITE, "threadgroup memory", caller);
        return;
    }
    /* The search begins with the binding that this instruction last used. */
    static uint8_t guesses[1 << 12];
    uint8_t *guess = &guesses[(uintptr_t)caller % sizeof guesses];
    for (int tries = 0; tries <= window_count; *guess = (uint8_t)tries++) {
        const window *open = &windows[*guess];
        if (*guess < window_count && at >= open->start && at + size <= open->end &&
            (kind == READ || open->writable)) {
            if (open->contested && kind != ATOMIC)
                order(open->whole, at, size, kind == WRITE, open->name, caller);
            return;
        }
    }
    if (kind != READ || at < image_start || at >= image_end)
        refuse("an overrun:", kind == READ ? "a read of no binding" : "a write to no binding",
               caller);
}

#define CALLER __builtin_return_address(0)

void emulator_touch(const void *address, unsigned long bytes, int writes) {
    check(address, bytes, writes ? WRITE : READ, CALLER);
}

void emulator_touch_atomically(const void *address) {
    check(address, WORD, ATOMIC, CALLER);
}

#define HOOK(name, size, kind)               \
    EMULATOR_API void name(const void *at) { \
        check(at, size, kind, CALLER);       \
    }
#define HOOKS(size)                               \
    HOOK(__tsan_read##size, size, READ)           \
    HOOK(__tsan_write##size, size, WRITE)         \
    HOOK(__tsan_unaligned_read##size, size, READ) \
    HOOK(__tsan_unaligned_write##size, size, WRITE)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

EMULATOR_API void __tsan_init(void) {
}

EMULATOR_API void *__tsan_memset(void *to, int byte, size_t size) {
    check(to, size, WRITE, CALLER);
    return memset(to, byte, size);
}

EMULATOR_API void *__tsan_memcpy(void *to, const void *from, size_t size) {
    check(from, size, READ, CALLER);
    check(to, size, WRITE, CALLER);
    return memcpy(to, from, size);
}

/* What UndefinedBehaviorSanitizer's calls begin with. */
typedef struct location {
    const char *file;
    uint32_t line;
} location;

#define UNDEFINED(name, what)                                             \
    EMULATOR_API void __ubsan_handle_##name##_abort(const location *at) { \
        emulator_fault(what " at %s:%u", at->file, at->line);             \
    }
UNDEFINED(type_mismatch_v1, "a misaligned access")
UNDEFINED(out_of_bounds, "an overrun of an array")
UNDEFINED(shift_out_of_bounds, "a shift that is too long")
UNDEFINED(divrem_overflow, "a division by zero")
