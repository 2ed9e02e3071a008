#include "tokenizer/unigram.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

#include <math.h>
#include <stdio.h>

enum { UNKNOWN_PENALTY = 10 }; /* below the lowest score */

/* The best way to reach a place in the word. */
typedef struct unigram_path {
    double score;
    uint32_t size; /* of its last token, in bytes; 0 until there is a way */
    int32_t id;    /* -1 for a character that has no token */
} unigram_path;

static bool read_token(unigram *model, token_table *tokens, scanner *scan, buffer *spare) {
    slice spelling;
    if (!MEM_GROW(model->scores, model->capacity, model->count + 1))
        return error_memory(scan->error);
    if (scan_open(scan, '[') && scan_item(scan) && scan_string(scan, spare, &spelling) &&
        scan_item(scan) && scan_number(scan, &model->scores[model->count]) && !scan_item(scan) &&
        !scan->failed)
        return vocabulary_set(tokens, (int32_t)model->count++, spelling, scan->error);
    return !scan->failed && error_set(scan->error, INGLE_ERROR_FORMAT,
                                      "token %zu is not a spelling and a score", model->count);
}

bool unigram_read_vocabulary(unigram *model, token_table *tokens, scanner *scan) {
    buffer spare = {0};
    bool ok = scan_open(scan, '[');
    while (ok && scan_item(scan))
        ok = read_token(model, tokens, scan, &spare);
    buffer_free(&spare);
    tokens->indexed_count = model->count;
    return ok && !scan->failed && vocabulary_index(tokens, scan->error);
}

bool unigram_read(unigram *model, const json_object *settings, const token_table *tokens,
                  ingle_error *error) {
    model->tokens = tokens;
    model->unknown = -1;
    model->longest = vocabulary_longest(tokens);
    double lowest = INFINITY;
    for (size_t id = 0; id < model->count; id++)
        if (vocabulary_has(tokens, (int32_t)id))
            lowest = fmin(lowest, model->scores[id]);
    model->unknown_score = lowest - UNKNOWN_PENALTY;
    return settings_flag(settings, "byte_fallback", &model->byte_fallback, error) &&
           settings_count(settings, "unk_id", &model->unknown, error) &&
           (model->unknown < 0 || vocabulary_has(tokens, model->unknown) ||
            error_set(error, INGLE_ERROR_FORMAT, "\"unk_id\" is not in the vocabulary"));
}

static void offer(unigram_path *paths, size_t start, size_t end, int32_t id, double score) {
    score += paths[start].score;
    if (!paths[end].size || score > paths[end].score)
        paths[end] = (unigram_path){score, (uint32_t)(end - start), id};
}

static void find_paths(const unigram *model, slice word, uint8_t marks, unigram_path *paths) {
    memset(paths, 0, (word.size + 1) * sizeof *paths);
    for (size_t start = 0, next = 0; start < word.size; start = next) {
        unicode_next(word.data, &next);
        for (size_t end = next;; unicode_next(word.data, &end)) {
            int32_t id = vocabulary_find(model->tokens, (slice){word.data + start, end - start});
            if (id >= 0 && vocabulary_allows(model->tokens, id, marks))
                offer(paths, start, end, id, model->scores[id]);
            else if (end == next)
                offer(paths, start, end, -1, model->unknown_score);
            if (end == word.size || end - start >= model->longest)
                break;
        }
    }
}

static int32_t find_byte(const unigram *model, char byte) {
    char name[8];
    int size = snprintf(name, sizeof name, "<0x%02X>", (uint8_t)byte);
    return vocabulary_find(model->tokens, (slice){name, (size_t)size});
}

/* Last first: its bytes, if they all have tokens, or else one unknown token. */
static bool add_unknown(const unigram *model, slice run, token_list *ids, ingle_error *error) {
    bool has_bytes = model->byte_fallback;
    for (size_t at = 0; has_bytes && at < run.size; at++)
        has_bytes = find_byte(model, run.data[at]) >= 0;
    for (size_t at = run.size; has_bytes && at-- > 0;)
        if (!token_list_add(ids, find_byte(model, run.data[at]), error))
            return false;
    return has_bytes ||
           (model->unknown >= 0
                ? token_list_add(ids, model->unknown, error)
                : error_set(error, INGLE_ERROR_ARGUMENT,
                            "the text has a character for which the tokenizer has no token"));
}

bool unigram_encode(const unigram *model, slice word, uint8_t marks, unigram_scratch *scratch,
                    token_list *ids, ingle_error *error) {
    if (!MEM_GROW(scratch->paths, scratch->capacity, word.size + 1))
        return error_memory(error);
    const unigram_path *paths = scratch->paths;
    find_paths(model, word, marks, scratch->paths);
    size_t first = ids->count;
    bool ok = true;
    for (size_t end = word.size, start; ok && end > 0; end = start) {
        for (start = end; start > 0 && (paths[start].id < 0 || paths[start].id == model->unknown);)
            start -= paths[start].size;
        if (start < end) {
            ok = add_unknown(model, (slice){word.data + start, end - start}, ids, error);
        } else {
            ok = token_list_add(ids, paths[end].id, error);
            start -= paths[end].size;
        }
    }
    token_list_reverse(ids, first);
    return ok;
}
