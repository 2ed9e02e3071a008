/* The merges of a BPE model: which pairs of tokens join, and in what order. */
#pragma once

#include "tokenizer/vocabulary.h"

enum { MERGES_MAX_COUNT = (1 << 24) - 1, MERGES_SEAM_BITS = 1 << 20 };
#define MERGES_NO_RANK UINT32_MAX

typedef struct merge {
    int32_t left, right, result;
} merge;

typedef struct merge_table {
    merge *by_rank; /* [count] */
    size_t count, capacity;
    uint32_t *slots; /* the index by pair: 0, or rank + 1 below the high bits of the hash */
    size_t slot_mask;
    /* Or else, by id: any two tokens join if together they spell one that has a rank. */
    uint32_t *token_ranks;
    uint64_t seed;
    /* A bit for each pair of characters, by its hash, that meet where some merge joins. */
    uint8_t seams[MERGES_SEAM_BITS / 8];
} merge_table;

/* Reads the array "merges" into a zeroed table. A right part loses `prefix_size` bytes. */
bool merges_read(merge_table *merges, const token_table *tokens, size_t prefix_size, scanner *scan);
/* The same from strings such as "left right". */
bool merges_from_list(merge_table *merges, const token_table *tokens, const gguf_string *pairs,
                      size_t count, ingle_error *error);
/* SentencePiece's way: the token with the highest score is made first, and one with NaN never. */
bool merges_from_scores(merge_table *merges, const token_table *tokens, const double *scores,
                        ingle_error *error);
void merges_free(merge_table *merges);

/* The rank of the pair, with the token that it makes; or MERGES_NO_RANK. */
uint32_t merges_find(const merge_table *merges, const token_table *tokens, int32_t left,
                     int32_t right, int32_t *result);
/* If false, no merge joins a token that ends in `left` to one that begins with `right`. */
bool merges_may_join(const merge_table *merges, uint32_t left, uint32_t right);
