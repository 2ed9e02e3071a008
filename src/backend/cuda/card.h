/* One NVIDIA card: its context, its one stream, our kernels on it, and what we have taken of it.
 *
 * The first failure is kept, and from then on nothing more is asked of the card. So callers make a
 * series of calls, and check once. */
#pragma once

#include "backend/cuda/driver.h"
#include "base/memory.h"

typedef struct card_kernel {
    const char *name;
    void *function;
} card_kernel;

typedef struct card_holding {
    void *handle;
    int (*release)(void *handle);
} card_holding;

/* Which card, and a lesser one to act as, so that its launches can be tested. 0 keeps the card's
 * own figure. */
typedef struct card_disguise {
    int32_t major; /* of the compute capability; also leaves out Hopper's own kernels */
    int32_t multiprocessors;
    int32_t shared_kib;
    int32_t ordinal;
    uint64_t memory_cap; /* as in backend_options */
} card_disguise;

/* What the driver takes for our kernels and one back end's graphs, and in rounding up. */
enum { CARD_INSTANCE_BYTES = 64 << 20 };

typedef struct card {
    driver driver;
    int device;
    void *context;
    void *stream;
    char name[48];
    int32_t major, minor; /* the compute capability */
    int driver_version;
    bool integrated; /* its memory is the host's */
    int32_t multiprocessors;
    int32_t shared_bytes;   /* of a multiprocessor */
    uint64_t free_bytes;    /* when it was opened, or the cap if that is less */
    uint64_t context_bytes; /* that the driver takes for a process */
    bool hopper;            /* use the kernels that only Hopper has */
    bool overlapping;       /* let each kernel start before the last has ended */
    bool ordered;           /* but for the next */
    bool even;              /* the last kernel leaves room for one block on each multiprocessor */
    card_kernel *kernels;   /* in order of name */
    size_t kernel_count, kernel_capacity;
    card_holding *holdings;
    size_t holding_count, holding_capacity;
    ingle_error failure;
} card;

/* Call card_close even after a failure. */
bool card_open(card *self, card_disguise disguise, ingle_error *error);
void card_close(card *self);

/* Brackets the calls that one thread makes. Leaving reports any failure. */
void card_enter(card *self);
bool card_leave(card *self, ingle_error *error);

static inline bool card_ok(const card *self) {
    return self->failure.status == INGLE_OK;
}

static inline bool card_is_hopper(const card *self) {
    return self->major == 9 && self->minor == 0;
}

bool card_check(card *self, const char *call, int code);
#define CARD_CALL(self, name, ...) \
    (void)(card_ok(self) && card_check(self, #name, (self)->driver.name(__VA_ARGS__)))

/* Has card_close release the handle, unless it is NULL or card_release comes first. */
void *card_hold(card *self, void *handle, int (*release)(void *handle));
void card_release(card *self, void *handle);

/* These return NULL on failure. Only card_zeros clears the memory. */
void *card_memory(card *self, size_t bytes, const char *purpose);
void *card_zeros(card *self, size_t bytes, const char *purpose);
void *card_pinned(card *self, size_t bytes);
void *card_event(card *self);

enum { CARD_ALIGNMENT = 256 };

/* Hands out parts of one allocation, or only counts them while there is none. */
typedef struct carver {
    uint8_t *memory;
    size_t bytes;
} carver;

static inline void *carve(carver *self, size_t bytes) {
    void *part = self->memory ? self->memory + self->bytes : NULL;
    self->bytes += ROUND_UP(bytes, CARD_ALIGNMENT);
    return part;
}

/* The most dynamic shared memory that each of `blocks` blocks can have on one multiprocessor. */
int32_t card_shared_bytes(const card *self, int32_t blocks);

/* NULL if there is no such kernel. */
void *card_find(const card *self, const char *format, ...) PRINTF_LIKE(2);

typedef struct card_grid {
    int32_t blocks;
    int32_t threads;
    int32_t shared_bytes;
    int32_t rows; /* of blocks, if more than one */
} card_grid;

/* Does nothing for a grid of no blocks. */
void card_launch(card *self, void *kernel, card_grid grid, const void *argument);

/* The next kernel starts only once all earlier work has ended. */
static inline void card_order_next(card *self) {
    self->ordered = true;
}
