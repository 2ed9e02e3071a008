/* Byte-pair encoding: a word starts as characters, and neighbours merge in the order of rank. */
#pragma once

#include "tokenizer/merges.h"

enum { BPE_DIRECT_CODES = 0x800 };

typedef struct bpe {
    const token_table *tokens;
    const merge_table *merges;
    slice prefix;    /* of each character but the first of a word */
    slice suffix;    /* of the last */
    int32_t unknown; /* negative if there is none */
    bool fuse_unknown;
    bool ignore_merges;                      /* a word that is a token needs no merging */
    int32_t byte_ids[256];                   /* of <0x00> and so on, with byte fallback; or -1 */
    int32_t character_ids[BPE_DIRECT_CODES]; /* or -1 */
} bpe;

/* `settings` is the file's "model". All three must outlive the model, which holds no memory. */
bool bpe_read(bpe *model, const json_object *settings, const token_table *tokens,
              const merge_table *merges, ingle_error *error);

/* Memory that one thread uses from word to word. Starts zeroed. */
typedef struct bpe_scratch {
    struct bpe_symbol *symbols;
    size_t symbol_count, symbol_capacity;
    uint64_t *heap;
    size_t heap_count, heap_capacity;
} bpe_scratch;

void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the ids of a word, using no token that `marks` bars. */
bool bpe_encode(const bpe *model, slice word, uint8_t marks, bpe_scratch *scratch, token_list *ids,
                ingle_error *error);
