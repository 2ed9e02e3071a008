/* Finds the instruction sets that this processor and its operating system support. */
#include "backend/cpu/kernels.h"

#include "base/memory.h"

extern const cpu_kernels cpu_kernels_plain;

typedef struct candidate {
    const cpu_kernels *kernels;
    bool usable;
} candidate;

#if defined(__x86_64__)
#include <cpuid.h>

extern const cpu_kernels cpu_kernels_avx2, cpu_kernels_avx_vnni, cpu_kernels_avx512_vnni;

/* Compilers' own checks do not all know these two. */
static bool has_f16c(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
}

static bool has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

#elif defined(__aarch64__)
extern const cpu_kernels cpu_kernels_neon_dotprod, cpu_kernels_neon_i8mm;

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_dotprod(void) {
    return true;
}

static bool has_i8mm(void) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, NULL, 0) == 0 && present;
}
#else
#include <sys/auxv.h>

/* HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name. */
static bool has_dotprod(void) {
    return getauxval(AT_HWCAP) >> 20 & 1;
}

static bool has_i8mm(void) {
    return getauxval(AT_HWCAP2) >> 13 & 1;
}
#endif

#elif defined(__wasm_simd128__)
extern const cpu_kernels cpu_kernels_simd128;
#endif

const cpu_kernels *cpu_kernels_available(int32_t index) {
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    bool avx_vnni = has_avx_vnni();
#endif
#if defined(INGLE_SIMDE)
    avx512 = avx_vnni = true;
#endif
    const candidate candidates[] = {
#if defined(__x86_64__)
        {&cpu_kernels_avx512_vnni, avx2 && avx512},
        {&cpu_kernels_avx_vnni, avx2 && avx_vnni},
        {&cpu_kernels_avx2, avx2},
#elif defined(__aarch64__)
        {&cpu_kernels_neon_i8mm, has_dotprod() && has_i8mm()},
        {&cpu_kernels_neon_dotprod, has_dotprod()},
#endif
#if defined(__wasm_simd128__) /* a browser that lacks it refuses the whole module */
        {&cpu_kernels_simd128, true},
#else
        {&cpu_kernels_plain, true},
#endif
    };
    for (size_t i = 0; i < COUNT_OF(candidates); i++)
        if (candidates[i].usable && index-- == 0)
            return candidates[i].kernels;
    return NULL;
}
