/* The merges of a BPE model: which pairs of tokens join, and in what order. */
#pragma once

#include "tokenizer/vocabulary.h"

enum { MERGES_MAX_COUNT = (1 << 24) - 1, MERGES_SEAM_BITS = 1 << 20 };

typedef struct merge {
    int32_t left, right, result;
} merge;

typedef struct merge_table {
    merge *by_rank; /* [count] */
    size_t count, capacity;
    uint32_t *slots; /* the index by pair: 0, or rank + 1 below the high bits of the hash */
    size_t slot_mask;
    uint64_t seed;
    /* A bit for each pair of characters, by its hash, that meet where some merge joins. */
    uint8_t seams[MERGES_SEAM_BITS / 8];
} merge_table;

/* Reads the array "merges" into a zeroed table. A right part loses `prefix_size` bytes. */
bool merges_read(merge_table *merges, const token_table *tokens, size_t prefix_size, scanner *scan);
void merges_free(merge_table *merges);

/* The rank of the pair, or -1. */
int32_t merges_find(const merge_table *merges, int32_t left, int32_t right);
/* If false, no merge joins a token that ends in `left` to one that begins with `right`. */
bool merges_may_join(const merge_table *merges, uint32_t left, uint32_t right);
