/* Fast hashing and seeded random numbers. Nothing here is cryptographic. */
#pragma once

#include <stdint.h>

/* GPU kernels define this for themselves. */
#ifndef HASH_FUNCTION
#define HASH_FUNCTION static inline
#endif

/* SplitMix64's finalizer: a bijection in which every input bit reaches every output bit. */
HASH_FUNCTION uint64_t hash_mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

HASH_FUNCTION uint64_t hash_add(uint64_t hash, uint64_t value) {
    return hash_mix(hash + 0x9E3779B97F4A7C15u * (value + 1));
}

HASH_FUNCTION uint64_t random_next(uint64_t *state) {
    return hash_mix(*state += 0x9E3779B97F4A7C15u);
}

/* In [0, bound). */
HASH_FUNCTION int32_t random_below(uint64_t *state, int32_t bound) {
    return (int32_t)((random_next(state) >> 32) * (uint64_t)bound >> 32);
}

/* In [-1, 1). */
HASH_FUNCTION float random_signed(uint64_t *state) {
    return (float)(random_next(state) >> 40) * 0x1p-23f - 1.0f;
}
