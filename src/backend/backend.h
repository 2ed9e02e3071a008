/* A device that runs programs. Back ends never learn a family's name. */
#pragma once

#include "backend/features.h"
#include "program/step.h"

typedef struct backend_options {
    int32_t threads;     /* 0: the cores that this process may use */
    bool int8_cache;     /* keys and values in 8 bits; the reference ignores it */
    const char *variant; /* set by backend_open: what follows a colon in the name, or NULL */
    uint64_t memory_cap; /* 0, or the most that the process may take of a GPU, with its driver */
} backend_options;

/* The memory that a program needs on a device. */
typedef struct backend_needs {
    uint64_t scratch_bytes;
    uint64_t cache_bytes_per_token;
    uint64_t swa_bytes_per_token;    /* the part of that in layers with a sliding window */
    uint64_t state_bytes;            /* of one slot */
    int32_t most_tokens, most_slots; /* that a pool can have whatever the memory, or 0 */
    uint64_t host_bytes;             /* that a GPU takes of main memory, other than for weights */
    /* With offloads_experts: the least expert_cache_bytes that runs. No part of scratch_bytes. */
    uint64_t least_expert_cache_bytes;
} backend_needs;

/* Of two values of `most_tokens` or `most_slots`. INT32_MAX if neither is a ceiling. */
static inline int32_t backend_lower_ceiling(int32_t first, int32_t second) {
    return first && (!second || first < second) ? first : second ? second : INT32_MAX;
}

/* Of one page or state slot in a step_transfer. */
static inline uint64_t backend_transfer_bytes(const backend_needs *needs, const step_limits *limits,
                                              pool_kind pool) {
    uint64_t apart = limits->swa_pages ? needs->swa_bytes_per_token : 0;
    uint64_t token = pool == POOL_SWA_PAGES ? apart : needs->cache_bytes_per_token - apart;
    return pool == POOL_STATES ? needs->state_bytes : token * (uint64_t)limits->page_size;
}

/* What suits a device, for the settings that the user leaves open. */
typedef struct backend_advice {
    int32_t tokens;       /* in a step */
    int32_t sequences;    /* in a step */
    int32_t contexts;     /* whole contexts that are worth caching, even for one sequence */
    double cache_share;   /* of the memory that the weights leave; less than 1 if others need it */
    double flops;         /* a guess, which sizes prompt chunks until a step has been timed */
    uint64_t cache_bytes; /* 0, or stands for that share */
} backend_advice;

/* The start of each back end's own state. One thread at a time may use it. */
typedef struct backend {
    const struct backend_type *type;
    char description[64]; /* such as "cpu (avx2, 8 threads)" */
    char identity[256];   /* the device, its driver and the system's version; may be empty */
    bool software;        /* an adapter that runs on the CPU, which "auto" passes over */
    bool is_unproven;     /* this one needs the self-test, though its type does not */
    uint64_t memory_bytes;
    bool memory_is_free; /* that leaves out what other models have already taken */
    backend_advice advice;
    bool can_map_experts; /* read them from their files at every step, which is slower */
    bool maps_experts;    /* set before `measure`, if it can and they would not fit otherwise */
    bool needs_no_files;  /* set by `compile`, if it has copied every weight that a step reads */
    bool overlaps;        /* set by `compile`, as in step_runner */
    /* A GPU can keep the weights of EXPERTS in main memory, and the latest in a cache of its own.
     * With maps_experts as well, they stay in their files. */
    bool can_offload_experts;
    bool offloads_experts;       /* set before `measure` */
    uint64_t expert_cache_bytes; /* set before `compile`, which takes no more for them */
    /* A GPU's driver takes memory that `measure` leaves out: once, and for each open back end. */
    uint64_t context_bytes, instance_bytes;
    bool is_unified; /* a GPU whose memory is the host's */
    /* Set by backend_open and backend_hold. */
    int32_t adapter;     /* which of its type's devices it is */
    uint64_t memory_cap; /* as in its options */
    bool is_capped;      /* memory_bytes is what that leaves */
    uint64_t held_bytes;
} backend;

typedef struct backend_type {
    const char *name;
    backend *(*open)(const backend_options *options, ingle_error *error);
    /* Reads no weights and ignores the pools' sizes. Like `compile`, it begins with backend_check.
     */
    bool (*measure)(backend *device, const program *code, const step_limits *limits,
                    backend_needs *needs, ingle_error *error);
    /* Takes the weights and reserves all memory. Once only; `code` must outlive the back end. */
    bool (*compile)(backend *device, const program *code, const step_limits *limits,
                    ingle_error *error);
    /* A step_runner's, whose `self` is the back end. They allocate nothing, except that a GPU's
     * room for masks, biases, the histories of penalties and results grows now and then. */
    void (*submit)(void *device, step *batch);
    bool (*wait)(void *device, step *batch, ingle_error *error);
    void (*close)(backend *device);
    const backend_features *features;
    bool has_adapters; /* "NAME:1" and on are further devices, the best first and software last */
    /* Its driver, its compiler and its device may all be ones that we have never seen. */
    bool needs_self_test;
    /* With needs_self_test: whether its library is on this machine. Starts no driver. Where it is
     * not, `open` fails at once, and no process is started to try it. NULL means that it is. */
    bool (*is_installed)(void);
    void (*sample)(void *device, step *batch); /* a step_runner's, or NULL */
    bool (*transfer)(void *device, const step_transfer *copy, ingle_error *error); /* likewise */
} backend_type;

extern const backend_type backend_cuda, backend_metal, backend_webgpu, backend_cpu,
    backend_reference;

/* Whether a name is NULL, "auto" or a back end's. Opens nothing. */
bool backend_check_name(const char *name, ingle_error *error);

/* The back end that a name, with any variant, belongs to. */
const backend_type *backend_find(const char *name, ingle_error *error);

/* The back ends to try before the CPU, the best first; NULL after the last. */
const char *backend_gpu_name(size_t rank);

/* `name` is a back end's; "cpu:avx2" and the like choose a variant, and "webgpu:1" a second
 * adapter. Fails with INGLE_ERROR_NOT_FOUND if the machine has no such device at all. */
backend *backend_open(const char *name, const backend_options *options, ingle_error *error);
void backend_close(backend *device);

/* Counts bytes that a back end is about to take against its GPU's cap, until it is closed. */
bool backend_hold(backend *device, uint64_t bytes, ingle_error *error);

static inline bool backend_is_host(const backend_type *type) {
    return type == &backend_cpu || type == &backend_reference;
}

/* Refuses, by name, whatever a program uses and the back end does not list. */
static inline bool backend_check(const backend *device, const program *code, ingle_error *error) {
    return features_check(device->type->features, device->type->name, code, error);
}

static inline step_runner backend_runner(backend *device) {
    return (step_runner){device->type->submit, device->type->wait, device,
                         device->type->sample, device->overlaps,   device->type->transfer};
}

static inline bool backend_run(backend *device, step *batch, ingle_error *error) {
    return step_run(backend_runner(device), batch, error);
}

/* The start of a back end that runs in the host's memory, less its description and `memory_bytes`,
 * which backend_open adds. */
backend backend_on_host(const backend_type *type, double flops);
/* The `wait` of one that does all its work in `submit`. */
bool backend_wait_on_host(void *device, step *batch, ingle_error *error);
