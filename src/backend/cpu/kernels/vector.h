/* Vectors of LANES 32-bit items, and what the compiler can do with them on any processor.
 *
 * An instruction set's file defines LANES and the tile sizes, includes this, adds the primitives
 * that plain.c describes, and ends by including table.h. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/memory.h"

#include <math.h>

/* The primitives have the same parameters everywhere, and not every one needs them all. */
#pragma GCC diagnostic ignored "-Wunused-parameter"

#ifndef __has_feature
#define __has_feature(feature) 0
#endif

/* UNROLLED is for loops over registers, whose bounds are constants once their function is inlined.
 * With a sanitizer's checks or an emulation in every copy, that would take minutes to compile. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(INGLE_SIMDE) || \
    __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define INLINE static inline
#define UNROLLED
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* A matmul keeps at most this many sums in registers, by taking half a panel at a time. */
#ifndef TILE_SUMS
#define TILE_SUMS (PANEL_VECTORS * TILE_TOKENS)
#endif
/* 2 where one instruction multiplies two tokens. */
#ifndef DOT_TOKENS
#define DOT_TOKENS 1
#endif
/* 1 where codes of less than 8 bits may also be negative. */
#ifndef DOT_TAKES_SIGNED
#define DOT_TAKES_SIGNED 0
#endif
/* 1 where the dot product sums each lane in two halves of 16 bits, and so has avx2_inputs.h. */
#ifndef DOT_SUMS_HALVES
#define DOT_SUMS_HALVES 0
#endif
/* 1 where it has dot_add_shorts: sums[2] += the dot products of each lane's pairs of int16. */
#ifndef DOT_HAS_SHORTS
#define DOT_HAS_SHORTS 0
#endif
/* What a product of 1 adds to a sum. */
#ifndef DOT_ONE
#define DOT_ONE 1
#endif

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef float vf_unaligned __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

/* Adding this to a float below 2^22 rounds it to an integer, which the sum's low bits then hold. */
#define ROUNDER 0x1.8p23f
#define ROUNDER_BITS 0x4B400000
#define LOG2_E 1.44269504f
#define PREFETCH_LEVEL 3

INLINE const uint8_t *prefetch_lines(const uint8_t *ahead, size_t step, const int32_t lines) {
    UNROLLED
    for (int32_t line = 0; line < lines; line++, ahead += step)
        __builtin_prefetch(ahead, 0, PREFETCH_LEVEL);
    return ahead;
}

INLINE vf vf_splat(float value) {
    return value - (vf){0};
}

INLINE vf vf_load(const void *source) {
    return *(const vf_unaligned *)source;
}

INLINE void vf_store(float *target, vf values) {
    *(vf_unaligned *)target = values;
}

/* Reads no more than `count` floats, and fills any other lanes. */
INLINE vf vf_load_some(const float *source, int32_t count, float filler) {
    if (__builtin_expect(count >= LANES, 1))
        return vf_load(source);
    float some[LANES];
    for (int32_t lane = 0; lane < LANES; lane++)
        some[lane] = lane < count ? source[lane] : filler;
    return vf_load(some);
}

INLINE void vf_store_some(float *target, vf values, int32_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        vf_store(target, values);
        return;
    }
    float some[LANES];
    vf_store(some, values);
    memcpy(target, some, (size_t)count * sizeof(float));
}

INLINE vf vf_abs(vf values) {
    return (vf)((vi)values & 0x7FFFFFFF);
}

/* `mask` is a comparison's result. */
INLINE vf vf_select(vi mask, vf yes, vf no) {
    return (vf)(((vi)yes & mask) | ((vi)no & ~mask));
}

INLINE vu vu_load(const void *source) {
    return (vu)vf_load(source);
}

/* Shifts each byte right, or left if `shift` is negative, and keeps the bits of `mask`. None of
 * those may have been shifted in. */
INLINE vu vu_byte_fields(vu words, const int shift, const unsigned mask) {
#if defined(__aarch64__)
    typedef uint8_t bytes __attribute__((vector_size(LANES * 4)));
    if (shift > 0 && mask == 0xFFu >> shift)
        return (vu)((bytes)words >> (uint8_t)shift);
#endif
    return (shift >= 0 ? words >> shift : words << -shift) & mask * 0x01010101u;
}

/* Four bytes, in every lane. */
INLINE vi vi_broadcast(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return word + (vi){0};
}

INLINE vi vi_lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)vu_load(numbers);
}

typedef uint8_t bytes_16 __attribute__((vector_size(16)));
typedef uint16_t halves_8 __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

/* Takes items of one or two bytes from each in turn: those of their first halves, or the rest. */
INLINE bytes_16 bytes_zip(bytes_16 a, bytes_16 b, const size_t item, const bool rest) {
    if (item == 2)
        return (bytes_16)(rest ? SHUFFLE(halves_8, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                               : SHUFFLE(halves_8, a, b, 0, 8, 1, 9, 2, 10, 3, 11));
    if (rest)
        return SHUFFLE(bytes_16, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                       31);
    return SHUFFLE(bytes_16, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}
