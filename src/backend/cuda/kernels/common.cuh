/* The instructions and reductions that every kernel uses. */
#pragma once

#include "backend/cuda/kernels/arguments.h"

#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLLED _Pragma("unroll")

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

extern __shared__ __align__(128) uint8_t shared_bytes[];

DEVICE int lane_id() {
    return threadIdx.x % 32;
}

/* Tells the compiler that the whole warp has this value, which then needs no register of a lane's.
 */
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_id() {
    return uniform(threadIdx.x / 32);
}

DEVICE int div_up(int value, int unit) {
    return (value + unit - 1) / unit;
}

/* Integers in the order of the floats. */
DEVICE uint32_t rank_of(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float value_of(uint32_t rank) {
    return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFF : ~rank);
}

DEVICE float sigmoid(float value) {
    return __fdividef(1, 1 + __expf(-value));
}

template <class T> DEVICE const T *step_array(const cuda_step *step, int offset) {
    return (const T *)((const uint8_t *)step + offset);
}

/* ---- Overlapping launches ---------------------------------------------------------------------
 *
 * From sm_90 on, a kernel starts while earlier ones still run. Until it has called await_earlier it
 * may read only weights, the step and what earlier steps wrote, and may write nothing. Its blocks
 * must call that, so that its own end implies theirs. */

DEVICE void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* For kernels that have nothing to do meanwhile. */
DEVICE void start_in_turn() {
    release_next();
    await_earlier();
}

/* ---- Memory ---------------------------------------------------------------------------------- */

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

DEVICE uint8_t *shared_aligned() {
    return shared_bytes + (-shared_address(shared_bytes) & (SWIZZLE_BYTES - 1));
}

DEVICE void prefetch(const void *source) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

/* Starts to copy 16 bytes to shared memory. */
DEVICE void copy_async(void *target, const void *source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
                 "l"(source)
                 : "memory");
}

DEVICE void copy_async_or_zero(void *target, const void *source, bool copy) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(copy ? 16 : 0)
                 : "memory");
}

/* Some threads start to copy a multiple of 16 bytes to shared memory. */
DEVICE void copy_together(uint8_t *target, const void *source, int bytes, int threads) {
#pragma unroll 1
    for (int at = threadIdx.x * 16; at < bytes; at += threads * 16)
        copy_async(target + at, (const uint8_t *)source + at);
}

DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Where a 16-byte piece of a row lies among rows of 128 bytes. */
DEVICE int swizzled(int row, int piece) {
    return row * PACKED_ROW_BYTES + (piece ^ (row & 7)) * 16;
}

/* Counts one of `expected` arrivals, and says whether it was the last, which then sees all that the
 * others wrote. The counter returns to zero. */
DEVICE bool arrives_last(uint32_t *counter, int expected) {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
    return before == expected - 1;
}

/* ---- Tensor cores ---------------------------------------------------------------------------- */

DEVICE uint32_t bits_of(half2 pair) {
    return *(uint32_t *)&pair;
}

DEVICE half2 pair_of(uint32_t bits) {
    return *(half2 *)&bits;
}

DEVICE uint32_t round_pair(float first, float second) {
    return bits_of(__floats2half2_rn(first, second));
}

/* Loads 8-by-8 matrices. Lane 8m + r names row r of matrix m. */
DEVICE void load_matrices(uint32_t (&parts)[2], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(parts[0]), "=r"(parts[1])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices(uint32_t (&parts)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_transposed(uint32_t (&parts)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* sums (16 by 8) += left (16 by 16) times right (16 by 8). Lane 4g + q holds columns 2q and 2q + 1
 * of row g, and then of row g + 8. */
DEVICE void multiply_add(float *sums, const uint32_t *left, const uint32_t *right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

/* ---- Reductions, whose result every thread gets ---------------------------------------------- */

struct sum_of {
    template <class T> DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct highest_of {
    template <class T> DEVICE T operator()(T a, T b) const {
        return max(a, b);
    }
};

/* Over each run of LANES lanes. */
template <int LANES = 32, class T, class Combine> DEVICE T reduce_lanes(T value, Combine combine) {
    UNROLLED
    for (int distance = 1; distance < LANES; distance *= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* A block with fewer than 32 warps counts zero for each that it lacks. */
template <class T, class Combine> DEVICE T reduce_block(T value, Combine combine) {
    __shared__ T of_warps[32];
    value = reduce_lanes(value, combine);
    __syncthreads();
    if (lane_id() == 0)
        of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return reduce_lanes(lane_id() < blockDim.x / 32 ? of_warps[lane_id()] : T{}, combine);
}
