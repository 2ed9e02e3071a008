/* Measures the limits of this machine, and prints them as JSON.
 *
 *     probe THREADS
 *
 * Each figure is the best of several tries, so that an engine's share of it is not flattered. */
#include "backend/cpu/kernels.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/thread_pool.h"

#include <stdio.h>

enum { TRIES = 3, SPINS = 1 << 21, TASKS_A_THREAD = 4, LINE_WORDS = 8 };
static const size_t BUFFER_BYTES = (size_t)1 << 30;

static double best_seconds(thread_pool *workers, thread_pool_task_fn *run, void *context) {
    double best = 1e9;
    for (int32_t i = 0; i < TRIES; i++) {
        double start = system_seconds();
        thread_pool_for(workers, TASKS_A_THREAD * thread_pool_size(workers), run, context);
        double seconds = system_seconds() - start;
        best = MIN(best, seconds);
    }
    return best;
}

/* ---- Memory ---------------------------------------------------------------------------------- */

typedef struct reading {
    uint64_t *words;
    size_t task_words;
    size_t streams;     /* that each thread reads side by side */
    size_t ahead_words; /* of software prefetch, or 0 */
} reading;

static void fill(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const reading *job = context;
    for (size_t i = task * job->task_words; i < (task + 1) * job->task_words; i++)
        job->words[i] = hash_mix(i);
}

/* One load brings in a whole cache line. */
static void read_lines(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const reading job = *(const reading *)context;
    const uint64_t *words = job.words + task * job.task_words;
    size_t length = job.task_words / job.streams - LINE_WORDS * 17;
    for (size_t i = 0; i < length; i += LINE_WORDS)
        for (size_t at = i; at < job.streams * length; at += length) {
            if (job.ahead_words)
                __builtin_prefetch(words + at + job.ahead_words);
            (void)*(const volatile uint64_t *)(words + at);
        }
}

static double read_bandwidth(thread_pool *workers) {
    size_t tasks = TASKS_A_THREAD * (size_t)thread_pool_size(workers);
    reading job = {mem_reserve(BUFFER_BYTES, true), BUFFER_BYTES / tasks / 4096 * 512};
    if (!job.words)
        return 0;
    thread_pool_for(workers, (int32_t)tasks, fill, &job);
    double best = 1e9;
    for (job.streams = 1; job.streams <= 4; job.streams *= 2)
        for (job.ahead_words = 0; job.ahead_words <= 128; job.ahead_words += 128) {
            double seconds = best_seconds(workers, read_lines, &job);
            best = MIN(best, seconds);
        }
    mem_release(job.words, BUFFER_BYTES);
    return (double)(tasks * job.task_words * sizeof(uint64_t)) / best;
}

/* ---- Arithmetic ------------------------------------------------------------------------------ */

/* Runs some instructions on each of REGISTERS, whose number is \r. */
#define DEFINE_SPIN(name, prepare, instructions)                                                  \
    static void name(__attribute__((unused)) void *context, __attribute__((unused)) int32_t task, \
                     __attribute__((unused)) int32_t thread) {                                    \
        __asm__ volatile(".irp r," REGISTERS "," SOURCES "\n" prepare "\n.endr" ::: CLOBBERS);    \
        for (int32_t i = 0; i < SPINS; i++)                                                       \
            __asm__ volatile(".irp r," REGISTERS "\n" instructions "\n.endr" ::: CLOBBERS);       \
    }

typedef struct spinner {
    const char *kernels; /* part of the name of a table of kernels */
    thread_pool_task_fn *int8, *floats;
    int32_t int8_products, float_products; /* for each register */
} spinner;

#if defined(__x86_64__)
#define REGISTERS "0,1,2,3,4,5,6,7,8,9,10,11"
#define SOURCES "12,13"
#define CLOBBERS                                                                             \
    "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
        "xmm11", "xmm12", "xmm13", "xmm14"
#define CLEAR "vpxor %%xmm\\r, %%xmm\\r, %%xmm\\r"
/* AVX2 needs an addition for each product. These do not wait, which no real kernel can arrange. */
DEFINE_SPIN(spin_avx2, CLEAR,
            ".rept 2\n vpmaddubsw %%ymm12, %%ymm13, %%ymm14\n .endr\n"
            ".rept 2\n vpaddw %%ymm12, %%ymm13, %%ymm\\r\n .endr")
DEFINE_SPIN(spin_vnni, CLEAR, "%{vex%} vpdpbusd %%ymm12, %%ymm13, %%ymm\\r")
DEFINE_SPIN(spin_vnni_512, CLEAR, "vpdpbusd %%zmm12, %%zmm13, %%zmm\\r")
DEFINE_SPIN(spin_fma, CLEAR, "vfmadd231ps %%ymm12, %%ymm13, %%ymm\\r")
DEFINE_SPIN(spin_fma_512, CLEAR, "vfmadd231ps %%zmm12, %%zmm13, %%zmm\\r")
static const spinner spinners[] = {
    {"avx512-vnni", spin_vnni_512, spin_fma_512, 64, 16},
    {"avx-vnni", spin_vnni, spin_fma, 32, 8},
    {"avx2", spin_avx2, spin_fma, 64, 8},
    {0},
};
#elif defined(__aarch64__)
#define REGISTERS "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define SOURCES "0,1"
#define CLOBBERS                                                                             \
    "v0", "v1", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", \
        "v27", "v28", "v29", "v30", "v31"
#define CLEAR "movi v\\r\\().16b, 0"
/* sdot and smmla, as numbers, which any assembler takes. */
DEFINE_SPIN(spin_sdot, CLEAR, ".inst 0x4e819400 + \\r")
DEFINE_SPIN(spin_smmla, CLEAR, ".inst 0x4e81a400 + \\r")
DEFINE_SPIN(spin_fma, CLEAR, "fmla v\\r\\().4s, v0.4s, v1.4s")
static const spinner spinners[] = {
    {"i8mm", spin_smmla, spin_fma, 32, 4},
    {"dotprod", spin_sdot, spin_fma, 16, 4},
    {0},
};
#else
#define REGISTERS ""
static const spinner spinners[] = {{0}};
#endif

static double peak(thread_pool *workers, thread_pool_task_fn *spin, int32_t products) {
    int32_t registers = 1;
    for (const char *at = REGISTERS; *at; at++)
        registers += *at == ',';
    double operations =
        2.0 * products * registers * SPINS * TASKS_A_THREAD * thread_pool_size(workers);
    return spin ? operations / best_seconds(workers, spin, NULL) : 0;
}

int main(int count, char **words) {
    ingle_error error = {.message = "usage: probe THREADS, or 0 for all"};
    int32_t threads = count == 2 ? (int32_t)strtol(words[1], NULL, 10) : 0;
    thread_pool *workers =
        count == 2 ? thread_pool_new(threads ? threads : system_core_count(), &error) : NULL;
    if (!workers) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    const char *kernels = cpu_kernels_available(0)->name;
    const spinner *best = spinners;
    while (best->kernels && !strstr(kernels, best->kernels))
        best++;
    printf("{\"kernels\": \"%s\", \"threads\": %d, ", kernels, thread_pool_size(workers));
    printf("\"read\": %.4g, ", read_bandwidth(workers));
    printf("\"int8\": %.4g, ", peak(workers, best->int8, best->int8_products));
    printf("\"float\": %.4g}\n", peak(workers, best->floats, best->float_products));
    thread_pool_free(workers);
    return 0;
}
