#include "tokenizer/merges.h"

#include "base/hash.h"
#include "base/memory.h"
#include "tokenizer/unicode.h"

#include <math.h>

enum { PREFETCH_DISTANCE = 16 };

static uint64_t hash_pair(const merge_table *merges, uint32_t left, uint32_t right) {
    return hash_mix(merges->seed ^ ((uint64_t)left << 32 | right));
}

static uint64_t hash_merge(const merge_table *merges, merge pair) {
    return hash_pair(merges, (uint32_t)pair.left, (uint32_t)pair.right);
}

/* The slot that has the pair, or else the empty one where it belongs. */
static uint32_t *find_slot(const merge_table *merges, merge pair, uint32_t *tag) {
    uint64_t hash = hash_merge(merges, pair);
    *tag = (uint32_t)(hash >> 32) & ~(uint32_t)MERGES_MAX_COUNT;
    for (;; hash++) {
        uint32_t *slot = &merges->slots[hash & merges->slot_mask];
        if (!*slot)
            return slot;
        if ((*slot ^ *tag) > MERGES_MAX_COUNT)
            continue;
        const merge *held = &merges->by_rank[(*slot & MERGES_MAX_COUNT) - 1];
        if (held->left == pair.left && held->right == pair.right)
            return slot;
    }
}

static int32_t find_joined(const token_table *tokens, slice left, slice right) {
    char text[2 * VOCABULARY_MAX_SPELLING_BYTES];
    memcpy(text, left.data, left.size);
    memcpy(text + left.size, right.data, right.size);
    return vocabulary_find(tokens, (slice){text, left.size + right.size});
}

uint32_t merges_find(const merge_table *merges, const token_table *tokens, int32_t left,
                     int32_t right, int32_t *result) {
    if (merges->token_ranks) {
        *result = find_joined(tokens, vocabulary_spelling(tokens, left),
                              vocabulary_spelling(tokens, right));
        return *result < 0 ? MERGES_NO_RANK : merges->token_ranks[*result];
    }
    uint32_t tag, number = *find_slot(merges, (merge){left, right}, &tag) & MERGES_MAX_COUNT;
    if (!number)
        return MERGES_NO_RANK;
    *result = merges->by_rank[number - 1].result;
    return number - 1;
}

bool merges_may_join(const merge_table *merges, uint32_t left, uint32_t right) {
    size_t bit = hash_pair(merges, left, right) % MERGES_SEAM_BITS;
    return merges->seams[bit / 8] >> bit % 8 & 1;
}

static void add_seam(merge_table *merges, uint32_t left, uint32_t right) {
    size_t bit = hash_pair(merges, left, right) % MERGES_SEAM_BITS;
    merges->seams[bit / 8] |= (uint8_t)(1 << bit % 8);
}

/* Merges that have been read, but not yet looked up. */
typedef struct merge_reader {
    merge_table *merges;
    const token_table *tokens;
    size_t prefix_size;
    ingle_error *error;
    buffer spares[2];
    slice spellings[VOCABULARY_BATCH]; /* left, right and result, for each merge */
    int count;
    char text[8 * VOCABULARY_MAX_SPELLING_BYTES]; /* of the spellings */
    size_t text_size;
} merge_reader;

static size_t number_of_next(const merge_reader *reader) {
    return reader->merges->count + (size_t)reader->count / 3 + 1;
}

static bool look_up(merge_reader *reader) {
    merge_table *merges = reader->merges;
    ingle_error *error = reader->error;
    size_t total = merges->count + (size_t)reader->count / 3;
    if (total > MERGES_MAX_COUNT)
        return error_set(error, INGLE_ERROR_LIMIT, "more than the limit of %d merges",
                         MERGES_MAX_COUNT);
    if (!MEM_GROW(merges->by_rank, merges->capacity, total))
        return error_memory(error);
    int32_t ids[VOCABULARY_BATCH];
    vocabulary_find_batch(reader->tokens, reader->spellings, reader->count, ids);
    for (int i = 0; i < reader->count; i++) {
        slice spelling = reader->spellings[i];
        if (ids[i] < 0 && utf8_valid_size(spelling.data, spelling.size) < spelling.size)
            return error_set(error, INGLE_ERROR_FORMAT, "merge %zu is not valid UTF-8",
                             merges->count + 1);
        if (ids[i] < 0)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "merge %zu needs \"%.*s\", which is not in the vocabulary",
                             merges->count + 1, (int)spelling.size, spelling.data);
        if (i % 3 < 2)
            continue;
        merges->by_rank[merges->count++] = (merge){ids[i - 2], ids[i - 1], ids[i]};
        slice left = reader->spellings[i - 2], right = reader->spellings[i - 1];
        if (left.size && right.size)
            add_seam(merges, unicode_previous(left.data, &left.size),
                     unicode_next(right.data, &(size_t){0}));
    }
    reader->count = 0;
    reader->text_size = 0;
    return true;
}

static bool add_merge(merge_reader *reader, slice left, slice right) {
    size_t dropped = MIN(reader->prefix_size, right.size), size = left.size + right.size - dropped;
    if (MAX(size, right.size) > VOCABULARY_MAX_SPELLING_BYTES)
        return error_set(reader->error, INGLE_ERROR_LIMIT,
                         "merge %zu is longer than the limit of %d bytes", number_of_next(reader),
                         VOCABULARY_MAX_SPELLING_BYTES);
    if ((reader->count == VOCABULARY_BATCH ||
         reader->text_size + size + right.size > sizeof reader->text) &&
        !look_up(reader))
        return false;
    char *text = reader->text + reader->text_size;
    memcpy(text, left.data, left.size);
    memcpy(text + left.size, right.data + dropped, right.size - dropped);
    memcpy(text + size, right.data, right.size);
    reader->text_size += size + right.size;
    reader->spellings[reader->count++] = (slice){text, left.size};
    reader->spellings[reader->count++] = (slice){text + size, right.size};
    reader->spellings[reader->count++] = (slice){text, size};
    return true;
}

/* Reads ["left", "right"] or "left right". */
static bool read_merge(merge_reader *reader, scanner *scan) {
    buffer *spares = reader->spares;
    slice left, right;
    if (scan_peek(scan) == '[') {
        if (scan_open(scan, '[') && scan_item(scan) && scan_string(scan, &spares[0], &left) &&
            scan_item(scan) && scan_string(scan, &spares[1], &right) && !scan_item(scan))
            return !scan->failed && add_merge(reader, left, right);
    } else if (scan_string(scan, &spares[0], &left)) {
        if (slice_starts_with(left, (slice){"#version", 8}))
            return true;
        const char *space = memchr(left.data, ' ', left.size);
        if (space) {
            size_t size = (size_t)(space - left.data);
            right = (slice){space + 1, left.size - size - 1};
            return add_merge(reader, (slice){left.data, size}, right);
        }
    }
    return !scan->failed && error_set(scan->error, INGLE_ERROR_FORMAT,
                                      "merge %zu is not a pair of tokens", number_of_next(reader));
}

/* A pair that is listed twice has its later rank. */
static bool build_index(merge_table *merges, ingle_error *error) {
    size_t slot_count = 2;
    while (slot_count < 2 * merges->count)
        slot_count *= 2;
    merges->slots = mem_array(slot_count, sizeof *merges->slots);
    if (!merges->slots)
        return error_memory(error);
    merges->slot_mask = slot_count - 1;
    for (size_t rank = 0; rank < merges->count; rank++) {
        merge ahead = merges->by_rank[MIN(rank + PREFETCH_DISTANCE, merges->count - 1)];
        __builtin_prefetch(&merges->slots[hash_merge(merges, ahead) & merges->slot_mask]);
        uint32_t tag, *slot = find_slot(merges, merges->by_rank[rank], &tag);
        *slot = tag | (uint32_t)(rank + 1);
    }
    return true;
}

bool merges_read(merge_table *merges, const token_table *tokens, size_t prefix_size,
                 scanner *scan) {
    merges->seed = tokens->seed;
    merge_reader reader = {merges, tokens, prefix_size, scan->error};
    bool ok = scan_open(scan, '[');
    while (ok && scan_item(scan))
        ok = read_merge(&reader, scan);
    buffer_free(&reader.spares[0]);
    buffer_free(&reader.spares[1]);
    return ok && !scan->failed && look_up(&reader) && build_index(merges, scan->error);
}

bool merges_from_list(merge_table *merges, const token_table *tokens, const gguf_string *pairs,
                      size_t count, ingle_error *error) {
    merges->seed = tokens->seed;
    merge_reader reader = {merges, tokens, 0, error};
    for (size_t i = 0; i < count; i++) {
        const char *text = pairs[i].text, *end = text + pairs[i].size;
        const char *space = text < end ? memchr(text + 1, ' ', pairs[i].size - 1) : NULL;
        if (!space)
            return error_set(error, INGLE_ERROR_FORMAT, "merge %zu is not a pair of tokens", i + 1);
        if (!add_merge(&reader, (slice){text, (size_t)(space - text)},
                       (slice){space + 1, (size_t)(end - space - 1)}))
            return false;
    }
    return look_up(&reader) && build_index(merges, error);
}

/* A float's bits, in an order that falls as it rises. */
static uint32_t rank_of_score(float score) {
    uint32_t bits = 0;
    if (score != 0)
        memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : INT32_MAX - bits;
}

bool merges_from_scores(merge_table *merges, const token_table *tokens, const double *scores,
                        ingle_error *error) {
    merges->seed = tokens->seed;
    if (!(merges->token_ranks = mem_array(tokens->count, sizeof *merges->token_ranks)))
        return error_memory(error);
    for (int32_t id = 0; (size_t)id < tokens->count; id++) {
        bool is_made = vocabulary_has(tokens, id) && !isnan(scores[id]);
        merges->token_ranks[id] = is_made ? rank_of_score((float)scores[id]) : MERGES_NO_RANK;
        if (!is_made)
            continue;
        slice spelling = vocabulary_spelling(tokens, id);
        size_t at = 0;
        for (uint32_t left = unicode_next(spelling.data, &at), right; at < spelling.size;
             left = right)
            add_seam(merges, left, right = unicode_next(spelling.data, &at));
    }
    return true;
}

void merges_free(merge_table *merges) {
    free(merges->token_ranks);
    free(merges->by_rank);
    free(merges->slots);
}
