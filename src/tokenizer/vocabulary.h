/* The tokens: how each is spelt, and who may write it. */
#pragma once

#include "tokenizer/scan.h"
#include "tokenizer/tokenizer.h"

enum { VOCABULARY_MAX_IDS = 1 << 22, VOCABULARY_MAX_SPELLING_BYTES = 4096, VOCABULARY_BATCH = 96 };

/* Each byte of a text that is being encoded has a set of marks. What is made from several bytes
 * gets the marks of them all. */
enum {
    MARK_ASSISTANT = TEXT_ASSISTANT,
    MARK_USER = TEXT_USER,
    MARK_FIRST = 4, /* comes from the first character of the whole text */
};

typedef struct token_entry {
    uint32_t offset; /* into `spellings` */
    uint16_t size;
    uint8_t barred_marks; /* text with any of these marks must not become this token */
    bool exists : 1;      /* ids may have gaps */
    bool is_special : 1;
} token_entry;

typedef struct token_table {
    token_entry *entries; /* [count], by id */
    size_t count, capacity;
    buffer spellings;
    /* The index by spelling has the model's tokens, and no added ones. A slot is 0, or id + 1 below
     * the high bits of the hash. */
    uint32_t *slots;
    size_t slot_mask;
    size_t indexed_count;
    uint64_t seed;
} token_table;

/* Reads "vocab", an object from spellings to ids, into a zeroed vocabulary. */
bool vocabulary_read(token_table *tokens, scanner *scan);
/* Gives an id its spelling, but does not index it. */
bool vocabulary_set(token_table *tokens, int32_t id, slice spelling, ingle_error *error);
/* Indexes the `indexed_count` tokens that have been set. */
bool vocabulary_index(token_table *tokens, ingle_error *error);
/* The id among the model's tokens, or -1. */
int32_t vocabulary_find(const token_table *tokens, slice spelling);
/* The same for up to VOCABULARY_BATCH spellings, faster, as their waits for memory overlap. */
void vocabulary_find_batch(const token_table *tokens, const slice *spellings, int count,
                           int32_t *ids);
/* The most bytes that a token has. */
size_t vocabulary_longest(const token_table *tokens);
void vocabulary_free(token_table *tokens);

static inline bool vocabulary_has(const token_table *tokens, int32_t id) {
    return id >= 0 && (size_t)id < tokens->count && tokens->entries[id].exists;
}

static inline slice vocabulary_spelling(const token_table *tokens, int32_t id) {
    return (slice){tokens->spellings.data + tokens->entries[id].offset, tokens->entries[id].size};
}

static inline bool vocabulary_allows(const token_table *tokens, int32_t id, uint8_t marks) {
    return !marks || !(tokens->entries[id].barred_marks & marks);
}

bool token_list_add(token_list *list, int32_t id, ingle_error *error);
/* Of the ids from `first` on. */
void token_list_reverse(token_list *list, size_t first);
