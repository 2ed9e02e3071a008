#include "grammar/lexicon.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "grammar/grammar.h"

#include <string.h>

typedef struct spelt_token {
    const uint8_t *bytes;
    int32_t size;
    int32_t token;
} spelt_token;

bool lexicon_is_end(const lexicon *self, int32_t token) {
    size_t at = 0;
    while (at < self->ends->count && self->ends->ids[at] != token)
        at++;
    return at < self->ends->count;
}

size_t lexicon_spell(const lexicon *self, int32_t token, uint8_t bytes[LEXICON_MAX_TOKEN_BYTES]) {
    size_t size;
    const char *text = tokenizer_bytes(self->vocabulary, token, &size);
    size_t marks = size && tokenizer_is_special(self->vocabulary, token);
    if (!size || marks + size > LEXICON_MAX_TOKEN_BYTES || memchr(text, GRAMMAR_CONTROL, size) ||
        lexicon_is_end(self, token))
        return 0;
    bytes[0] = GRAMMAR_CONTROL;
    memcpy(bytes + marks, text, size);
    return marks + size;
}

/* 0 unless they are all plain. Any beginning of a character can be finished as a plain one. */
static int32_t count_plain_characters(const uint8_t *bytes, size_t size) {
    int32_t count = 0;
    for (size_t at = 0; at < size; count++) {
        uint32_t code;
        int length = utf8_decode((const char *)bytes + at, size - at, &code);
        if (length < 0 || (length > 0 && !automaton_is_plain(code)))
            return 0;
        at = length ? at + (size_t)length : size;
    }
    return count;
}

/* ---- Tries ----------------------------------------------------------------------------------- */

static int compare_tokens(const void *left, const void *right) {
    const spelt_token *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, (size_t)MIN(a->size, b->size));
    return order ? order : a->size - b->size;
}

/* The end of the tokens that go under the same child as the first. */
static const spelt_token *end_of_child(const spelt_token *first, const spelt_token *end,
                                       int32_t depth) {
    const spelt_token *next = first + 1;
    while (next < end && next->bytes[depth] == first->bytes[depth] && next->size > depth + 1)
        next++;
    return next;
}

static unsigned ahead_with(uint8_t byte, unsigned later) {
    bool is_opener = byte == '[' || byte == '{' || byte == '(';
    if (later & AHEAD_COMMA)
        later |= byte == '"' ? AHEAD_QUOTE_AND_COMMA : is_opener ? AHEAD_OPENER_AND_COMMA : 0;
    return later | (byte == ',' ? AHEAD_COMMA : byte == '>' ? AHEAD_END_OF_TAG : 0);
}

/* Gives a node its children, from the tokens that are longer than `depth`. Returns the first node
 * that is still free. */
static int32_t branch(lexicon_node *nodes, lexicon_node *parent, int32_t free_node,
                      const spelt_token *first, const spelt_token *end, int32_t depth) {
    parent->first_child = free_node;
    for (const spelt_token *at = first; at < end; at = end_of_child(at, end, depth))
        free_node++;
    parent->child_count = (uint32_t)(free_node - parent->first_child);
    lexicon_node *child = nodes + parent->first_child;
    for (const spelt_token *at = first, *next; at < end; at = next, child++) {
        bool ends_here = at->size == depth + 1;
        next = end_of_child(at, end, depth);
        *child = (lexicon_node){ends_here ? at->token : -1, .byte = at->bytes[depth]};
        free_node = branch(nodes, child, free_node, at + ends_here, next, depth + 1);
        child->ahead = ahead_with(child->byte, child->ahead);
        parent->ahead |= child->ahead;
    }
    return free_node;
}

static lexicon_node *make_trie(spelt_token *tokens, size_t count) {
    size_t most = 1;
    for (size_t i = 0; i < count; i++)
        most += (size_t)tokens[i].size;
    lexicon_node *nodes = most <= INT32_MAX ? mem_array(most, sizeof *nodes) : NULL;
    if (!nodes)
        return NULL;
    qsort(tokens, count, sizeof *tokens, compare_tokens);
    branch(nodes, nodes, 1, tokens, tokens + count, 0);
    return nodes;
}

/* ---- The lexicon ----------------------------------------------------------------------------- */

/* Plain tokens fill `tokens` from its start, and the others from its end. */
static bool arrange(lexicon *self, spelt_token *tokens, arena *memory) {
    spelt_token *plain_end = tokens, *end = tokens + self->token_count, *others = end;
    for (int32_t token = 0; token < self->token_count; token++) {
        uint8_t bytes[LEXICON_MAX_TOKEN_BYTES];
        size_t size = lexicon_spell(self, token, bytes);
        if (!size)
            continue;
        spelt_token *entry = count_plain_characters(bytes, size) ? plain_end++ : --others;
        *entry = (spelt_token){(const uint8_t *)arena_string(memory, (const char *)bytes, size),
                               (int32_t)size, token};
        self->longest = MAX(self->longest, entry->size);
        if (!entry->bytes)
            return false;
    }
    size_t mask_words = ((size_t)self->longest + 1) * self->words;
    if (!(self->plain_masks = mem_array(mask_words, sizeof *self->plain_masks)))
        return false;
    for (const spelt_token *entry = tokens; entry < plain_end; entry++) {
        size_t length = (size_t)count_plain_characters(entry->bytes, (size_t)entry->size);
        self->plain_masks[length * self->words + (size_t)entry->token / 32] |= 1u
                                                                               << entry->token % 32;
    }
    for (size_t at = self->words; at < mask_words; at++)
        self->plain_masks[at] |= self->plain_masks[at - self->words];
    return (self->plain = make_trie(tokens, (size_t)(plain_end - tokens))) &&
           (self->others = make_trie(others, (size_t)(end - others)));
}

lexicon *lexicon_new(const tokenizer *vocabulary, const token_list *ends, int32_t token_count) {
    lexicon *self = mem_array(1, sizeof *self);
    spelt_token *tokens = mem_array((size_t)token_count, sizeof *tokens);
    arena memory = {0};
    if (self)
        *self = (lexicon){vocabulary, ends, token_count, DIV_UP((size_t)token_count, 32)};
    bool ok = self && tokens && arrange(self, tokens, &memory);
    arena_free(&memory);
    free(tokens);
    if (ok)
        return self;
    lexicon_free(self);
    return NULL;
}

void lexicon_free(lexicon *self) {
    if (!self)
        return;
    free(self->plain);
    free(self->others);
    free(self->plain_masks);
    free(self);
}
