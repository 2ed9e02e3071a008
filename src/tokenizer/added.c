#include "tokenizer/added.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

enum { MAX_TRIE_NODES = 1 << 22 };

typedef struct added_node {
    int32_t child, sibling;
    int32_t token; /* the index of the token that ends here, or -1 */
    char byte;
} added_node;

/* The node that `byte` leads to from `node`, or from the root if that is 0. */
static int32_t trie_step(const added_trie *trie, int32_t node, char byte) {
    int32_t next = node ? trie->nodes[node].child : trie->roots[(uint8_t)byte];
    while (next && trie->nodes[next].byte != byte)
        next = trie->nodes[next].sibling;
    return next;
}

/* Returns the place for the token of a spelling that is not empty, or NULL. */
static int32_t *trie_add(added_trie *trie, slice spelling, ingle_error *error) {
    trie->count = MAX(trie->count, 1);
    if (trie->count + spelling.size > MAX_TRIE_NODES) {
        error_write(error, INGLE_ERROR_LIMIT, "their text is longer than the limit of %s",
                    string_bytes(MAX_TRIE_NODES).text);
        return NULL;
    }
    if (!MEM_GROW(trie->nodes, trie->capacity, trie->count + spelling.size)) {
        (void)error_memory(error);
        return NULL;
    }
    int32_t node = 0;
    for (size_t i = 0; i < spelling.size; i++) {
        char byte = spelling.data[i];
        int32_t next = trie_step(trie, node, byte);
        if (!next) {
            int32_t *link = node ? &trie->nodes[node].child : &trie->roots[(uint8_t)byte];
            next = (int32_t)trie->count++;
            trie->nodes[next] = (added_node){.sibling = *link, .token = -1, .byte = byte};
            *link = next;
        }
        node = next;
    }
    return &trie->nodes[node].token;
}

static bool add_normalized(added_tokens *added, int32_t index, slice content,
                           const normalizer *rules, ingle_error *error) {
    static const uint8_t no_marks[SETTINGS_MAX_TEXT_BYTES];
    normalizer_scratch scratch = {0};
    marked_text text = {content.data, no_marks, content.size};
    bool ok = normalizer_apply(rules, &text, &scratch, error);
    if (ok && text.size) {
        slice spelling = {text.data, text.size};
        int32_t *place = trie_add(&added->normalized, spelling, error);
        if (place && *place < 0)
            *place = index;
        buffer *kept = &added->tokens[index].normal_spelling;
        buffer_add(kept, text.data, text.size);
        ok = place && (!kept->failed || error_memory(error)) &&
             (text.size <= VOCABULARY_MAX_SPELLING_BYTES ||
              error_set(error, INGLE_ERROR_LIMIT,
                        "a normalized token is longer than the limit of %d bytes",
                        VOCABULARY_MAX_SPELLING_BYTES));
    }
    normalizer_scratch_free(&scratch);
    return ok;
}

/* As in `tokenizers`, the id in the file does not count: a token has its id in the vocabulary, or
 * else the next one. */
bool added_add(added_tokens *added, slice content, added_token token, bool special,
               const normalizer *rules, ingle_error *error) {
    if (!content.size)
        return true;
    int32_t *index = trie_add(&added->written, content, error);
    if (!index)
        return false;
    if (!MEM_GROW(added->tokens, added->capacity, added->count + 1))
        return error_memory(error);
    token.id = *index >= 0 ? added->tokens[*index].id : vocabulary_find(added->entries, content);
    if (token.id < 0) {
        token.id = added->next_id++;
        if (vocabulary_has(added->entries, token.id))
            return error_set(error, INGLE_ERROR_FORMAT,
                             "\"%s\" would take the id %d from another token, as the ids of the "
                             "vocabulary have gaps",
                             content.data, token.id);
        if (!vocabulary_set(added->entries, token.id, content, error))
            return false;
    }
    added->next_id = MAX(added->next_id, token.id + 1);
    if (*index < 0)
        *index = (int32_t)added->count++;
    else
        buffer_free(&added->tokens[*index].normal_spelling);
    added->tokens[*index] = token;
    if (special) {
        added->entries->entries[token.id].is_special = true;
        added->entries->entries[token.id].barred_marks = MARK_ASSISTANT | MARK_USER;
    }
    return !token.normalized || add_normalized(added, *index, content, rules, error);
}

bool added_read_flags(added_token *token, const json_object *settings, ingle_error *error) {
    return settings_flag(settings, "single_word", &token->single_word, error) &&
           settings_flag(settings, "lstrip", &token->strips_left, error) &&
           settings_flag(settings, "rstrip", &token->strips_right, error) &&
           settings_flag(settings, "normalized", &token->normalized, error);
}

static bool read_token(added_tokens *added, const json_object *settings, const normalizer *rules,
                       ingle_error *error) {
    slice content = {0};
    added_token token = {0};
    bool special = false, control = false;
    if (!settings_text(settings, "content", &content, error) ||
        !settings_flag(settings, "special", &special, error) ||
        !settings_flag(settings, "control", &control, error) ||
        !added_read_flags(&token, settings, error))
        return false;
    if (!content.data)
        return error_set(error, INGLE_ERROR_FORMAT, "a token lacks its \"content\"");
    if (!added_add(added, content, token, special, rules, error))
        return false;
    if (control && content.size)
        added->entries->entries[added_find(added, content)->id].barred_marks |= MARK_USER;
    return true;
}

void added_start(added_tokens *added, token_table *entries) {
    *added = (added_tokens){entries, .next_id = (int32_t)entries->indexed_count};
}

bool added_read(added_tokens *added, const normalizer *rules, scanner *scan) {
    bool ok = scan_open(scan, '[');
    for (json_object *settings; ok && scan_item(scan) && scan_value(scan, &settings);) {
        ok = read_token(added, settings, rules, scan->error);
        json_object_put(settings);
    }
    return ok && !scan->failed;
}

void added_free(added_tokens *added) {
    for (size_t i = 0; i < added->count; i++)
        buffer_free(&added->tokens[i].normal_spelling);
    free(added->tokens);
    free(added->written.nodes);
    free(added->normalized.nodes);
}

const added_token *added_find(const added_tokens *added, slice spelling) {
    int32_t node = 0;
    for (size_t i = 0; i < spelling.size; i++)
        if (!(node = trie_step(&added->written, node, spelling.data[i])))
            return NULL;
    int32_t index = node ? added->written.nodes[node].token : -1;
    return index < 0 ? NULL : &added->tokens[index];
}

void added_bar_markers(added_tokens *added, slice source) {
    for (size_t start = 0; start < source.size; start++) {
        int32_t node = 0;
        for (size_t end = start + 1; end <= source.size; end++) {
            if (!(node = trie_step(&added->written, node, source.data[end - 1])))
                break;
            int32_t index = added->written.nodes[node].token;
            if (index >= 0 && unicode_skip_spaces(source.data, start, end) < end)
                added->entries->entries[added->tokens[index].id].barred_marks |= MARK_USER;
        }
    }
}

/* The longest token that the text may have at `start`, or NULL. */
static const added_token *match_at(const added_search *search, const added_trie *trie, size_t start,
                                   size_t *end) {
    const added_token *longest = NULL;
    uint8_t marks = 0;
    int32_t node = 0;
    for (size_t at = start; at < search->text.size; at++) {
        if (!(node = trie_step(trie, node, search->text.data[at])))
            break;
        marks |= search->text.marks[at];
        if (trie->nodes[node].token < 0)
            continue;
        const added_token *token = &search->added->tokens[trie->nodes[node].token];
        if (token->normalized == search->is_normalized &&
            vocabulary_allows(search->added->entries, token->id, marks)) {
            longest = token;
            *end = at + 1;
        }
    }
    return longest;
}

static bool touches_word(marked_text text, size_t start, size_t end) {
    return (start && unicode_is_word(unicode_previous(text.data, &start))) ||
           (end < text.size && unicode_is_word(unicode_next(text.data, &end)));
}

int32_t added_next(added_search *search, marked_text *before) {
    const added_tokens *added = search->added;
    const added_trie *trie = search->is_normalized ? &added->normalized : &added->written;
    marked_text text = search->text;
    while (trie->count && search->at < text.size) {
        size_t start = search->at++, end = 0;
        const added_token *token =
            trie->roots[(uint8_t)text.data[start]] ? match_at(search, trie, start, &end) : NULL;
        if (!token)
            continue;
        search->at = end;
        if (token->single_word && touches_word(text, start, end))
            continue;
        if (token->strips_left)
            start = MAX(unicode_skip_spaces_back(text.data, start, search->done), search->done);
        if (token->strips_right) /* the search goes on inside the whitespace */
            end = search->spaces_end =
                unicode_skip_spaces(text.data, MAX(end, search->spaces_end), text.size);
        if (start >= end)
            continue;
        *before = marked_text_part(text, search->done, MAX(start, search->done));
        search->done = end;
        return token->id;
    }
    *before = marked_text_part(text, search->done, text.size);
    return -1;
}
