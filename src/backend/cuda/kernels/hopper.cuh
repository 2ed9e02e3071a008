/* Hopper's own instructions: bulk copies, their barriers, and matmuls by groups of four warps. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

/* A barrier in shared memory that counts arrivals and bytes, in phases of alternating parity. */
struct barrier {
    uint64_t state;

    DEVICE void start(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    DEVICE void arrive_expecting(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    DEVICE void await(int parity) {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

DEVICE void copy_bulk(void *target, const void *source, int bytes, barrier &landed) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(target)),
        "l"(source), "r"(bytes), "r"(shared_address(&landed))
        : "memory");
}

/* Lets bulk copies and warp-group matmuls see what this thread wrote to shared memory. */
DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Names swizzled rows of 128 bytes as a right operand. Adding n moves on by n pieces of 16. */
DEVICE uint64_t describe_operand(const void *rows) {
    constexpr uint64_t EIGHT_ROWS = 8 * PACKED_ROW_BYTES / 16, SWIZZLED_128 = 1;
    return shared_address(rows) % (1 << 18) / 16 | EIGHT_ROWS << 16 | EIGHT_ROWS << 32 |
           SWIZZLED_128 << 62;
}

DEVICE void begin_matmuls() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_matmuls() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void await_matmuls() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving other work on these registers across this point. */
template <int COUNT> DEVICE void pin(float *values) {
    UNROLLED
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT> DEVICE void pin(uint32_t *values) {
    UNROLLED
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(values[i])::"memory");
}

#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                                 \
    NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"   \
             ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"   \
             ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, " \
             "%110, %111"                                                                         \
             ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, "   \
             "%125, %126, %127"
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 4)
#define SUMS_16(at) SUMS_8(at), SUMS_8(at + 8)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)
#define GROUP_MATMUL(columns, count, operands)                                                    \
    if constexpr (COLUMNS == columns)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##count   \
                 "}, " operands ";"                                                               \
                 : SUMS_##count(0)                                                                \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(+ADD), \
                   "n"(+TRANSPOSED))

/* Starts what multiply_add does, for each of four warps and COLUMNS / 8 sets of sums. The rows of
 * `right` run along the sum, or across it if TRANSPOSED. */
template <int COLUMNS, bool ADD = true, bool TRANSPOSED = false>
DEVICE void group_multiply(float *sums, const uint32_t *left, uint64_t right) {
    GROUP_MATMUL(16, 8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14");
    GROUP_MATMUL(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22");
    GROUP_MATMUL(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38");
    GROUP_MATMUL(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70");
    GROUP_MATMUL(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134");
}
