#include "tokenizer/bpe.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

#include <stdio.h>

/* A file may name an unknown token that it lacks. That is a fault only once it is needed. */
enum { NO_UNKNOWN = -1, MISSING_UNKNOWN = -2 };

/* A token in the word that is being merged. */
typedef struct bpe_symbol {
    int32_t id;
    uint32_t rank;          /* of the merge with the next symbol */
    int32_t result;         /* of that merge */
    int32_t previous, next; /* -1 at the ends */
} bpe_symbol;

bool bpe_read(bpe *model, const json_object *settings, const token_table *tokens,
              const merge_table *merges, ingle_error *error) {
    *model = (bpe){tokens, merges};
    slice unknown = {0};
    bool byte_fallback = false;
    if (!settings_text(settings, "continuing_subword_prefix", &model->prefix, error) ||
        !settings_text(settings, "end_of_word_suffix", &model->suffix, error) ||
        !settings_text(settings, "unk_token", &unknown, error) ||
        !settings_flag(settings, "fuse_unk", &model->fuse_unknown, error) ||
        !settings_flag(settings, "byte_fallback", &byte_fallback, error) ||
        !settings_flag(settings, "ignore_merges", &model->ignore_merges, error))
        return false;
    if (json_object_get_double(json_get(settings, "dropout")) != 0)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "dropout is not supported; set it to null");
    model->unknown = unknown.data ? vocabulary_find(model->tokens, unknown) : NO_UNKNOWN;
    if (unknown.data && model->unknown < 0)
        model->unknown = MISSING_UNKNOWN;
    char text[8];
    for (int byte = 0; byte < 256; byte++) {
        slice spelling = {text, (size_t)snprintf(text, sizeof text, "<0x%02X>", byte)};
        model->byte_ids[byte] = byte_fallback ? vocabulary_find(model->tokens, spelling) : -1;
    }
    for (uint32_t code = 0; code < BPE_DIRECT_CODES; code++)
        model->character_ids[code] =
            vocabulary_find(model->tokens, (slice){text, (size_t)utf8_encode(code, text)});
    return true;
}

typedef struct bpe_job {
    const bpe *model;
    uint8_t marks;
    bpe_scratch *scratch;
    token_list *ids;
    ingle_error *error;
} bpe_job;

static bool add_symbol(const bpe_job *job, int32_t id) {
    bpe_scratch *scratch = job->scratch;
    int32_t at = (int32_t)scratch->symbol_count;
    if (at == INT32_MAX || (scratch->symbol_count == scratch->symbol_capacity &&
                            !MEM_GROW(scratch->symbols, scratch->symbol_capacity, (size_t)at + 1)))
        return error_memory(job->error);
    scratch->symbols[scratch->symbol_count++] =
        (bpe_symbol){id, MERGES_NO_RANK, -1, at - 1, at + 1};
    return true;
}

static void heap_push(bpe_scratch *scratch, uint64_t key) {
    uint64_t *heap = scratch->heap;
    size_t at = scratch->heap_count++;
    for (; at && heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static uint64_t heap_pop(bpe_scratch *scratch) {
    uint64_t *heap = scratch->heap;
    size_t count = --scratch->heap_count, at = 0;
    uint64_t least = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += heap[child + 1] < heap[child];
        if (last <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return least;
}

/* Ranks the pair that starts at a symbol. The heap gives the lowest rank first, leftmost first. */
static void offer_pair(const bpe_job *job, int32_t at) {
    const bpe *model = job->model;
    bpe_symbol *symbols = job->scratch->symbols, *symbol = &symbols[at];
    symbol->rank = MERGES_NO_RANK;
    if (symbol->next < 0)
        return;
    uint32_t rank = merges_find(model->merges, model->tokens, symbol->id, symbols[symbol->next].id,
                                &symbol->result);
    if (rank == MERGES_NO_RANK || !vocabulary_allows(model->tokens, symbol->result, job->marks))
        return;
    symbol->rank = rank;
    heap_push(job->scratch, (uint64_t)rank << 32 | (uint32_t)at);
}

static bool merge_symbols(const bpe_job *job) {
    bpe_scratch *scratch = job->scratch;
    bpe_symbol *symbols = scratch->symbols;
    /* Each merge takes one entry from the heap and adds at most two. */
    if (!MEM_GROW(scratch->heap, scratch->heap_capacity, 2 * scratch->symbol_count))
        return error_memory(job->error);
    symbols[scratch->symbol_count - 1].next = -1;
    for (int32_t at = 0; at >= 0; at = symbols[at].next)
        offer_pair(job, at);
    while (scratch->heap_count) {
        uint64_t key = heap_pop(scratch);
        int32_t at = (int32_t)(key & INT32_MAX);
        bpe_symbol *symbol = &symbols[at];
        if (symbol->rank != key >> 32) /* one of the two has merged since */
            continue;
        symbols[symbol->next].rank = MERGES_NO_RANK;
        symbol->id = symbol->result;
        symbol->next = symbols[symbol->next].next;
        if (symbol->next >= 0)
            symbols[symbol->next].previous = at;
        if (symbol->previous >= 0)
            offer_pair(job, symbol->previous);
        offer_pair(job, at);
    }
    return true;
}

/* Merges the symbols so far, and gives out the result. */
static bool flush_symbols(const bpe_job *job) {
    bpe_scratch *scratch = job->scratch;
    if (!scratch->symbol_count)
        return true;
    bool ok = merge_symbols(job);
    for (int32_t at = 0; ok && at >= 0; at = scratch->symbols[at].next)
        ok = token_list_add(job->ids, scratch->symbols[at].id, job->error);
    scratch->symbol_count = 0;
    return ok;
}

static slice join_affixes(slice prefix, slice character, slice suffix, char *room) {
    size_t size = 0;
    const slice parts[] = {prefix, character, suffix};
    for (size_t i = 0; i < COUNT_OF(parts); size += parts[i++].size)
        if (parts[i].size)
            memcpy(room + size, parts[i].data, parts[i].size);
    return (slice){room, size};
}

static bool has_bytes(const bpe *model, slice spelling) {
    for (size_t i = 0; i < spelling.size; i++)
        if (model->byte_ids[(uint8_t)spelling.data[i]] < 0)
            return false;
    return true;
}

/* A character that has no token of its own becomes bytes, or the unknown token, or nothing. The
 * unknown token is held back until the next known character. */
static bool add_stranger(const bpe_job *job, slice spelling, bool is_barred, bool *holds_unknown) {
    const bpe *model = job->model;
    if (has_bytes(model, spelling)) {
        for (size_t i = 0; i < spelling.size; i++)
            if (!add_symbol(job, model->byte_ids[(uint8_t)spelling.data[i]]))
                return false;
        return true;
    }
    if (model->unknown == MISSING_UNKNOWN || (model->unknown == NO_UNKNOWN && is_barred))
        return error_set(job->error, INGLE_ERROR_ARGUMENT,
                         "the tokenizer has no ordinary token for \"%.*s\", nor an unknown token",
                         (int)spelling.size, spelling.data);
    bool releases = *holds_unknown && !model->fuse_unknown;
    *holds_unknown = model->unknown >= 0;
    return !releases || add_symbol(job, model->unknown);
}

/* A SentencePiece "word" is a whole text. It is merged a few characters at a time, up to each place
 * that no merge can cross, which keeps the heap small. */
static bool encode_characters(const bpe_job *job, slice word) {
    const bpe *model = job->model;
    uint32_t previous = 0; /* the last character, if it is a symbol by itself */
    bool holds_unknown = false, has_affixes = model->prefix.size || model->suffix.size;
    for (size_t start = 0, end = 0; start < word.size; start = end) {
        uint32_t code = unicode_next(word.data, &end);
        slice spelling = {word.data + start, end - start}, none = {0};
        char room[2 * SETTINGS_MAX_TEXT_BYTES + 4];
        if (has_affixes)
            spelling = join_affixes(start ? model->prefix : none, spelling,
                                    end == word.size ? model->suffix : none, room);
        int32_t id = code < BPE_DIRECT_CODES && !has_affixes
                         ? model->character_ids[code]
                         : vocabulary_find(model->tokens, spelling);
        if (id < 0 || !vocabulary_allows(model->tokens, id, job->marks)) {
            if (!add_stranger(job, spelling, id >= 0, &holds_unknown))
                return false;
            previous = 0;
            continue;
        }
        if (previous && !merges_may_join(model->merges, previous, code) && !flush_symbols(job))
            return false;
        previous = has_affixes ? 0 : code;
        if ((holds_unknown && !add_symbol(job, model->unknown)) || !add_symbol(job, id))
            return false;
        holds_unknown = false;
    }
    return (!holds_unknown || add_symbol(job, model->unknown)) && flush_symbols(job);
}

bool bpe_encode(const bpe *model, slice word, uint8_t marks, bpe_scratch *scratch, token_list *ids,
                ingle_error *error) {
    int32_t whole = model->ignore_merges ? vocabulary_find(model->tokens, word) : -1;
    if (whole >= 0 && vocabulary_allows(model->tokens, whole, marks))
        return token_list_add(ids, whole, error);
    return encode_characters(&(bpe_job){model, marks, scratch, ids, error}, word);
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
}
