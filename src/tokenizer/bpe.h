/* Byte-pair encoding: a word starts as characters, and neighbours merge in the order of rank. */
#pragma once

#include "tokenizer/vocabulary.h"

enum { BPE_DIRECT_CODES = 0x800 };

typedef struct bpe_merge {
    int32_t left, right, result;
} bpe_merge;

typedef struct bpe {
    const token_table *tokens;
    bpe_merge *merges; /* [merge_count], by rank */
    size_t merge_count, merge_capacity;
    uint32_t *slots; /* the index by pair: 0, or rank + 1 below the high bits of the hash */
    size_t slot_mask;
    slice prefix;    /* of each character but the first of a word */
    slice suffix;    /* of the last */
    int32_t unknown; /* negative if there is none */
    bool fuse_unknown;
    bool ignore_merges;                      /* a word that is a token needs no merging */
    int32_t byte_ids[256];                   /* of <0x00> and so on, with byte fallback; or -1 */
    int32_t character_ids[BPE_DIRECT_CODES]; /* or -1 */
} bpe;

/* Loading takes two steps, as the settings may follow the merges in the file. `tokens` and
 * `settings` must outlive the model. */
bool bpe_read_merges(bpe *model, const token_table *tokens, scanner *scan);
bool bpe_finish(bpe *model, const json_object *settings, ingle_error *error);
void bpe_free(bpe *model);

/* Memory that one thread uses from word to word. Starts zeroed. */
typedef struct bpe_scratch {
    struct bpe_symbol *symbols;
    size_t symbol_count, symbol_capacity;
    uint64_t *heap;
    size_t heap_count, heap_capacity;
} bpe_scratch;

void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the ids of a word of less than 2 GB, using no token that `marks` bars. */
bool bpe_encode(const bpe *model, slice word, uint8_t marks, bpe_scratch *scratch, token_list *ids,
                ingle_error *error);
