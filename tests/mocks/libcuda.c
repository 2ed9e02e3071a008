/* A stand-in for NVIDIA's driver, so that the host's side of the CUDA back end runs without a card.
 * Memory is the host's. Launches are checked against a card's limits and then do nothing, so every
 * token comes out as 0.
 *
 *   FAKE_CUDA_CARD    "MAJOR MINOR SHARED_KIB FREE_MIB [HOST_MIB]"; by default a small Hopper card.
 *                     With the last it shares that much memory with the host
 *   FAKE_CUDA_OTHERS  "FREE_MIB ...": further cards of that kind
 *   FAKE_CUDA_PEAKS   if set, the most bytes that each card has held go to standard error at exit
 *   FAKE_CUDA_FAULT   "FUNCTION CALLS CODE": that function fails once it has had so many calls
 *   FAKE_CUDA_TRACE   if set, each function that could fail writes its name to standard error
 *   FAKE_CUDA_KERNELS if set, each launch writes its kernel and its grid there
 */
#include "backend/cuda/driver.h"
#include "backend/cuda/kernels/arguments.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default"))) int

enum { MOST_GRID_ROWS = 65535, MOST_CARDS = 8 };
enum { INVALID_VALUE = 1, MOST_KERNELS = 256, MOST_THREADS = 1024, SIZE_BYTES = 16 };

typedef struct kernel {
    char name[64];
    int shared_bytes;
} kernel;

static kernel kernels[MOST_KERNELS];
static unsigned kernel_count;

/* A context is the address of its card's. */
typedef struct usage {
    _Atomic size_t bytes, peak_bytes;
} usage;

static usage usages[MOST_CARDS];
static _Thread_local usage *current;

static long number_in(const char *text, int index) {
    char *rest = (char *)text;
    long number = 0;
    for (int i = 0; i <= index; i++)
        number = strtol(rest, &rest, 10);
    return number;
}

static long card_number(int index) {
    const char *card = getenv("FAKE_CUDA_CARD");
    return number_in(card ? card : "9 0 228 2000", index);
}

static long free_mib(int device) {
    const char *others = getenv("FAKE_CUDA_OTHERS");
    return device ? number_in(others ? others : "", device - 1) : card_number(3);
}

__attribute__((destructor)) static void tell_peaks(void) {
    for (int i = 0; getenv("FAKE_CUDA_PEAKS") && i < MOST_CARDS && free_mib(i); i++)
        fprintf(stderr, "card %d held %zu\n", i, usages[i].peak_bytes);
}

static int fault(const char *function) {
    static long calls;
    if (getenv("FAKE_CUDA_TRACE"))
        fprintf(stderr, "%s\n", function);
    const char *wanted = getenv("FAKE_CUDA_FAULT");
    size_t length = wanted ? strcspn(wanted, " ") : 0;
    if (!length || strncmp(wanted, function, length) != 0)
        return 0;
    return calls++ < number_in(wanted + length, 0) ? 0 : (int)number_in(wanted + length, 1);
}

/* ---- Handles, which LeakSanitizer sees ------------------------------------------------------- */

static int take(const char *function, void **handle, size_t bytes) {
    int code = fault(function);
    if (!code && !(*handle = calloc(bytes, 1)))
        return DRIVER_OUT_OF_MEMORY;
    return code;
}

#define TAKES(name)                    \
    EXPORTED name(void **handle) {     \
        return take(#name, handle, 1); \
    }
#define FREES(name)               \
    EXPORTED name(void *handle) { \
        free(handle);             \
        return 0;                 \
    }
#define DOES_NOTHING(name)   \
    EXPORTED name(void) {    \
        return fault(#name); \
    }

// clang-format off
TAKES(cuStreamCreate) TAKES(cuStreamCreateWithPriority) FREES(cuStreamDestroy_v2)
TAKES(cuEventCreate) FREES(cuEventDestroy_v2)
TAKES(cuGraphInstantiateWithFlags) FREES(cuGraphExecDestroy)
TAKES(cuModuleLoadData) FREES(cuModuleUnload)
FREES(cuMemFreeHost) FREES(cuGraphDestroy)
DOES_NOTHING(cuInit) DOES_NOTHING(cuDevicePrimaryCtxRelease_v2)
DOES_NOTHING(cuCtxPopCurrent_v2) DOES_NOTHING(cuFuncLoad)
DOES_NOTHING(cuFuncGetAttribute) DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuStreamBeginCapture_v2) DOES_NOTHING(cuGraphLaunch) DOES_NOTHING(cuEventRecord)
DOES_NOTHING(cuEventSynchronize) DOES_NOTHING(cuEventElapsedTime)
DOES_NOTHING(cuMemHostRegister_v2) DOES_NOTHING(cuMemHostUnregister)
    // clang-format on

    /* A block's size is kept in front of it. */
    EXPORTED cuMemAlloc_v2(void **memory, size_t bytes) {
    int code = take(__func__, memory, SIZE_BYTES + bytes);
    if (code)
        return code;
    *(size_t *)*memory = bytes;
    *memory = (char *)*memory + SIZE_BYTES;
    size_t held = atomic_fetch_add(&current->bytes, bytes) + bytes;
    current->peak_bytes = held > current->peak_bytes ? held : current->peak_bytes;
    return 0;
}

EXPORTED cuMemFree_v2(void *memory) {
    size_t *size = memory ? (void *)((char *)memory - SIZE_BYTES) : NULL;
    current->bytes -= size ? *size : 0;
    free(size);
    return 0;
}

EXPORTED cuMemAllocHost_v2(void **memory, size_t bytes) {
    return take(__func__, memory, bytes);
}

EXPORTED cuMemHostGetDevicePointer_v2(void **pointer, void *memory) {
    *pointer = memory;
    return fault(__func__);
}

EXPORTED cuStreamEndCapture(void *stream, void **graph) {
    return take(__func__, graph, 1);
}

EXPORTED cuMemsetD8Async(void *memory, uint8_t value, size_t bytes) {
    memset(memory, value, bytes);
    return fault(__func__);
}

EXPORTED cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return fault(__func__);
}

EXPORTED cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return fault(__func__);
}

/* ---- The card -------------------------------------------------------------------------------- */

EXPORTED cuGetErrorString(int code, const char **text) {
    *text = code == DRIVER_OUT_OF_MEMORY ? "out of memory" : "a planted fault";
    return 0;
}

EXPORTED cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

EXPORTED cuDeviceGetCount(int *count) {
    for (*count = 1; *count < MOST_CARDS && free_mib(*count);)
        ++*count;
    return 0;
}

EXPORTED cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return fault(__func__);
}

EXPORTED cuCtxPushCurrent_v2(usage *context) {
    current = context;
    return fault(__func__);
}

EXPORTED cuDeviceGetName(char *name, int size) {
    snprintf(name, (size_t)size, "Fake Card");
    return 0;
}

EXPORTED cuDeviceGetAttribute(int *value, int attribute) {
    *value = (int)(attribute == DRIVER_DEVICE_MAJOR          ? card_number(0)
                   : attribute == DRIVER_DEVICE_MINOR        ? card_number(1)
                   : attribute == DRIVER_DEVICE_SHARED_BYTES ? card_number(2) << 10
                   : attribute == DRIVER_DEVICE_INTEGRATED   ? card_number(4) > 0
                                                             : 24);
    return 0;
}

EXPORTED cuDevicePrimaryCtxRetain(void **context, int device) {
    int code = fault(__func__);
    *context = code ? NULL : &usages[device];
    return code;
}

EXPORTED cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    size_t used = current->bytes, room = (size_t)free_mib((int)(current - usages)) << 20;
    *total_bytes = card_number(4) ? (size_t)card_number(4) << 20 : room;
    *free_bytes = used < room ? room - used : 0;
    return 0;
}

/* ---- Kernels --------------------------------------------------------------------------------- */

#define ADD_KERNEL(...) snprintf(kernels[kernel_count++].name, sizeof kernels->name, __VA_ARGS__);

static void name_kernels(void) {
    static const char *const plain[] = {
        "embed",          "find_turns",  "gather",       "normalize",    "pack",
        "repack",         "rotate",      "sample",       "look_up",      "gate",
        "soft_cap",       "clear",       "merge_long",   "route_tokens", "spread_tokens",
        "delta_convolve", "delta_recur", "delta_finish", "load_step",    "scout_winners",
        "scout_masses",   "delta_solve", "delta_scan"};
    for (size_t i = 0; i < sizeof plain / sizeof *plain; i++)
        ADD_KERNEL("%s", plain[i])
    static const char *const adapting[] = {"permute",     "add",        "shrink_few",
                                           "shrink_many", "expand_few", "expand_many"};
    for (size_t i = 0; i < sizeof adapting / sizeof *adapting; i++)
        ADD_KERNEL("%s", adapting[i])
    static const char *const encoding[] = {"supply",     "layer_norm",    "activate",
                                           "merge_rows", "attend_nearby", "filter_nearby",
                                           "recall"};
    for (size_t i = 0; i < sizeof encoding / sizeof *encoding; i++)
        ADD_KERNEL("%s", encoding[i])
    static const char *const offloading[] = {"post_request", "take_reply", "unpack_experts",
                                             "simulate_scores"};
    for (size_t i = 0; i < sizeof offloading / sizeof *offloading; i++)
        ADD_KERNEL("%s", offloading[i])
    static const char *const multiplying[] = {
        "gate_apart",    "stream_affine4",     "stream_moe_all",  "matmul_16_all",
        "matmul_64_all", "matmul_128_affine4", "matmul_128_wide", "matmul_128_k"};
    for (size_t i = 0; i < sizeof multiplying / sizeof *multiplying; i++)
        ADD_KERNEL("%s", multiplying[i])
    static const char *const streaming[] = {"usual",      "integers",  "moe_usual", "moe_integers",
                                            "wide_usual", "wide_wide", "wide_k"};
    for (size_t i = 0; i < sizeof streaming / sizeof *streaming; i++)
        ADD_KERNEL("stream_%s", streaming[i])
    for (int tokens = 16; tokens <= 256; tokens *= 2)
        ADD_KERNEL("hopper_matmul_%d_all", tokens)
    ADD_KERNEL("hopper_round_fp8")
    for (int tokens = 128; tokens <= 256; tokens *= 2)
        ADD_KERNEL("hopper_fp8_%d", tokens)
#define ADD_LONG(size) ADD_KERNEL("prepare_%d", size) ADD_KERNEL("attend_long_%d", size)
#define ADD_NARROW(size)                    \
    ADD_KERNEL("attend_short_f16_%d", size) \
    ADD_KERNEL("attend_short_few_%d", size) \
    ADD_KERNEL("attend_short_int8_%d", size) ADD_KERNEL("hopper_attend_long_%d", size)
    FOR_EACH_HEAD_SIZE(ADD_LONG)
    FOR_EACH_HEAD_SIZE(ADD_NARROW)
    FOR_EACH_WIDE_SIZE(ADD_LONG)
}

/* Every module seems to hold every kernel. */
EXPORTED cuModuleGetFunctionCount(unsigned *count) {
    if (!kernel_count)
        name_kernels();
    *count = kernel_count;
    return 0;
}

EXPORTED cuModuleEnumerateFunctions(void **all, unsigned count) {
    for (unsigned i = 0; i < count; i++)
        all[i] = &kernels[i];
    return 0;
}

EXPORTED cuFuncGetName(const char **name, const kernel *function) {
    *name = function->name;
    return 0;
}

EXPORTED cuFuncSetAttribute(kernel *function, int attribute, int value) {
    if (attribute == DRIVER_FUNCTION_MAX_SHARED_BYTES)
        function->shared_bytes = value;
    return 0;
}

EXPORTED cuLaunchKernelEx(const driver_launch *launch, const kernel *function) {
    bool hopper = card_number(0) == 9;
    if (!function || !launch->grid[0] || launch->grid[1] > MOST_GRID_ROWS ||
        launch->block[0] > MOST_THREADS ||
        launch->shared_bytes > (uint32_t)function->shared_bytes ||
        (!hopper && strncmp(function->name, "hopper_", 7) == 0) ||
        (card_number(0) < 9 && launch->attribute_count))
        return INVALID_VALUE;
    if (getenv("FAKE_CUDA_KERNELS"))
        fprintf(stderr, "%s %u %u\n", function->name, launch->grid[0], launch->grid[1]);
    return fault(__func__);
}
