#include "grammar/mask.h"

#include "base/memory.h"

#include <string.h>

enum { WORTH_KEEPING = 2000 }; /* nodes visited */

bool masker_start(masker *self, const lexicon *tokens, const grammar *source) {
    self->tokens = tokens;
    self->reader.rules = &self->rules;
    self->repeats = (repeat_finder){&self->reader, {&self->rules.memory}};
    return grammar_start_from(&self->rules, source);
}

text_state masker_enter(masker *self, term original) {
    return (text_state){term_borrow(&self->rules, original)};
}

void masker_free(masker *self) {
    grammar_free(&self->rules);
    reader_free(&self->reader);
    repeats_free(&self->repeats);
    for (size_t i = 0; i < MASKER_KEPT; i++)
        free(self->kept[i].bits);
}

/* Each call has the whole allowance. */
static reader_outlook begin(masker *self, term state) {
    self->rules.memory.spent = 0;
    return reader_look(&self->reader, state, self->tokens->longest);
}

static void allow(uint32_t *mask, int32_t token) {
    mask[(uint32_t)token / 32] |= 1u << (uint32_t)token % 32;
}

/* Returns the count of nodes that it visited. */
static size_t walk(grammar_reader *reader, const lexicon_node *trie, const lexicon_node *parent,
                   term state, uint32_t *mask) {
    int32_t row = reader_row_of(reader, state);
    size_t visited = parent->child_count;
    const lexicon_node *node = trie + parent->first_child, *end = node + parent->child_count;
    for (; row >= 0 && node < end; node++) {
        term next = reader->rows.items[row].next[node->byte];
        if (next == TERM_NEVER)
            continue;
        if (node->token >= 0)
            allow(mask, node->token);
        if (!node->child_count)
            continue;
        if (node + 1 < end) {
            visited += walk(reader, trie, node, next, mask);
            continue;
        }
        /* Most nodes are last children, and those need no call. */
        row = reader_row_of(reader, next);
        visited += node->child_count;
        end = trie + node->first_child + node->child_count;
        node = trie + node->first_child - 1;
    }
    return visited;
}

static size_t compute(masker *self, const reader_outlook *outlook, uint32_t *mask) {
    const lexicon *tokens = self->tokens;
    size_t room = (size_t)MIN(outlook->plain_room, tokens->longest);
    memcpy(mask, tokens->plain_masks + room * tokens->words, tokens->words * sizeof *mask);
    reader_trim(&self->reader);
    size_t visited = walk(&self->reader, tokens->others, tokens->others, outlook->whole, mask);
    if (outlook->plain_room < tokens->longest)
        visited += walk(&self->reader, tokens->plain, tokens->plain, outlook->remainder, mask);
    return visited;
}

/* The state's own, or else the one that has been idle longest. */
static struct kept_mask *find_kept(masker *self, term state) {
    struct kept_mask *oldest = self->kept;
    for (struct kept_mask *kept = self->kept; kept < self->kept + MASKER_KEPT; kept++) {
        if (kept->bits && kept->state == state)
            return kept;
        oldest = kept->used_at < oldest->used_at ? kept : oldest;
    }
    return oldest;
}

static bool has_guards(const masker *self) {
    return self->rules.source->marks & MARK_GUARD;
}

static void fill(masker *self, const reader_outlook *outlook, uint32_t *mask) {
    size_t bytes = self->tokens->words * sizeof *mask;
    struct kept_mask *kept = find_kept(self, outlook->whole);
    if (kept->bits && kept->state == outlook->whole) {
        memcpy(mask, kept->bits, bytes);
        kept->used_at = ++self->clock;
    } else if (compute(self, outlook, mask) >= WORTH_KEEPING &&
               (kept->bits || (kept->bits = mem_array(bytes, 1)))) {
        *kept = (struct kept_mask){outlook->whole, ++self->clock, memcpy(kept->bits, mask, bytes)};
    }
}

static void fill_loop(masker *self, const reader_outlook *outlook, uint32_t *mask) {
    const lexicon *tokens = self->tokens;
    const uint32_t *short_enough =
        tokens->plain_masks + (size_t)MIN(outlook->loop_room, tokens->longest) * tokens->words;
    fill(self, &(reader_outlook){.whole = outlook->loop, .remainder = outlook->loop}, mask);
    for (size_t i = 0; i < tokens->words; i++)
        mask[i] &= short_enough[i];
    reader_trim(&self->reader);
    walk(&self->reader, tokens->others, tokens->others, outlook->whole, mask);
}

void masker_fill(masker *self, const text_state *state, uint32_t *mask) {
    const lexicon *tokens = self->tokens;
    reader_outlook outlook = begin(self, state->rest);
    (outlook.loop ? fill_loop : fill)(self, &outlook, mask);
    if (has_guards(self))
        repeats_strike(&self->repeats, tokens, state, &outlook, mask);
    for (size_t i = 0; outlook.accepts && i < tokens->ends->count; i++)
        if (tokens->ends->ids[i] >= 0 && tokens->ends->ids[i] < tokens->token_count)
            allow(mask, tokens->ends->ids[i]);
    for (size_t i = 0; self->stops && i < self->stops->count; i++) {
        uint32_t token = (uint32_t)self->stops->ids[i];
        mask[token / 32] = (mask[token / 32] & ~(1u << token % 32)) | (uint32_t)outlook.accepts
                                                                          << token % 32;
    }
}

static bool is_end(const masker *self, int32_t token) {
    for (size_t i = 0; self->stops && i < self->stops->count; i++)
        if (self->stops->ids[i] == token)
            return true;
    return lexicon_is_end(self->tokens, token);
}

bool masker_step(masker *self, text_state *state, int32_t token) {
    if (is_end(self, token))
        return (state->rest = begin(self, state->rest).accepts ? TERM_EMPTY : TERM_NEVER);
    uint8_t bytes[LEXICON_MAX_TOKEN_BYTES];
    size_t size = lexicon_spell(self->tokens, token, bytes);
    self->rules.memory.spent = 0;
    if (has_guards(self))
        return size && repeats_step(&self->repeats, state, bytes, size);
    for (size_t at = 0; at < size; at++)
        state->rest = reader_step(&self->reader, state->rest, bytes[at]);
    return size && state->rest != TERM_NEVER;
}

void masker_tidy(masker *self, text_state *state, size_t spare_terms) {
    grammar *rules = &self->rules;
    if (rules->terms.count <= self->kept_terms + spare_terms)
        return;
    self->reader.rows.count = 0;
    self->repeats.harmless = self->repeats.surveyed = 0;
    for (size_t i = 0; i < MASKER_KEPT; i++)
        self->kept[i].state = -1;
    state->rest = grammar_collect(rules, state->rest);
    self->kept_terms = rules->terms.count;
}

bool masker_is_done(masker *self, const text_state *state) {
    reader_outlook outlook = begin(self, state->rest);
    return outlook.accepts && outlook.whole == TERM_NEVER;
}
