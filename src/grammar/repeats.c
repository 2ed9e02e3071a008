#include "grammar/repeats.h"

#include "base/hash.h"
#include "base/memory.h"

#include <ctype.h>
#include <string.h>

enum { VISITED = 4096 };

void repeats_free(repeat_finder *self) {
    ledger_free(&self->book);
    free(self->path.items);
    free(self->visited);
}

/* `next` is the reader's step. Returns whether the byte may come, going by what is before it. */
static bool advance(repeat_finder *self, text_state *state, uint8_t byte, term next) {
    if (next == TERM_NEVER)
        return false;
    if (ledger_take(&self->book, &state->place, byte))
        next = reader_step_barred(self->reader, state->rest, byte);
    if (state->place.frame.number || byte == '[' || byte == '{' || byte == '(' ||
        self->reader->rules->source->marks & MARK_TAGS)
        ledger_mark(&self->book, &state->place, byte, reader_marks(self->reader, next));
    return (state->rest = next) != TERM_NEVER;
}

static term step_by_row(grammar_reader *reader, term state, uint8_t byte) {
    int32_t row = reader_row_of(reader, state);
    return row < 0 ? TERM_NEVER : reader->rows.items[row].next[byte];
}

/* ---- Searching for a way out of a risk ------------------------------------------------------- */

/* What ends a value is tried first, and what begins a nested one last. */
static const char FIRST_BYTES[] = "]})\":=,", LAST_BYTES[] = "[{";
enum { FIRST_COUNT = sizeof FIRST_BYTES - 1, TRIES = FIRST_COUNT + 256 + sizeof LAST_BYTES - 1 };

/* The next byte to try from this step, or -1. */
static int next_byte(repeat_finder *self, struct search_step *step) {
    int32_t row = reader_row_of(self->reader, step->state.rest);
    while (row >= 0 && step->tried < TRIES) {
        unsigned tried = step->tried++;
        const char *listed = tried < FIRST_COUNT          ? FIRST_BYTES + tried
                             : tried >= FIRST_COUNT + 256 ? LAST_BYTES + (tried - FIRST_COUNT - 256)
                                                          : NULL;
        uint8_t byte = (uint8_t)(listed ? (uint8_t)*listed : tried - FIRST_COUNT + '!');
        if (self->reader->rows.items[row].next[byte] == TERM_NEVER ||
            (!listed && byte && (strchr(FIRST_BYTES, byte) || strchr(LAST_BYTES, byte))) ||
            (isdigit(byte) && step->has_tried_digit && ledger_is_saturated(&step->state.place)))
            continue;
        step->has_tried_digit |= isdigit(byte) != 0;
        return byte;
    }
    return -1;
}

/* Different spellings come to the same state. */
static bool is_new(repeat_finder *self, const text_state *state) {
    uint64_t hash =
        hash_add(ledger_signature(&state->place), self->searches << 32 | (uint32_t)state->rest);
    bool was_new = self->visited[hash % VISITED] != hash;
    self->visited[hash % VISITED] = hash;
    return was_new;
}

/* Past its risks a text can be finished, as no schema asks for more distinct values than it has. */
static bool can_finish(repeat_finder *self, const text_state *start) {
    grammar_arena *memory = self->book.memory;
    if (!start->place.risks)
        return true;
    if (!self->visited && !(self->visited = mem_array(VISITED, sizeof *self->visited)))
        return grammar_arena_fail(memory, INGLE_ERROR_MEMORY, "out of memory");
    self->searches++;
    self->path.count = 0;
    (void)LIST_ADD(memory, self->path, (struct search_step){*start});
    while (self->path.count && grammar_arena_spend(memory, 16)) {
        struct search_step *step = &self->path.items[self->path.count - 1];
        int byte = next_byte(self, step);
        if (byte < 0) {
            self->path.count--;
            continue;
        }
        text_state next = step->state;
        if (!advance(self, &next, (uint8_t)byte,
                     step_by_row(self->reader, next.rest, (uint8_t)byte)))
            continue;
        if (next.place.was_safe)
            return true;
        if (is_new(self, &next))
            (void)LIST_ADD(memory, self->path, (struct search_step){next});
    }
    return false;
}

bool repeats_step(repeat_finder *self, text_state *state, const uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < size; at++)
        if (!advance(self, state, bytes[at], reader_step(self->reader, state->rest, bytes[at])))
            return false;
    return can_finish(self, state);
}

/* ---- Masks ----------------------------------------------------------------------------------- */

static void strike_all(repeat_finder *self, const lexicon_node *trie, const lexicon_node *node,
                       uint32_t *mask) {
    self->has_struck = true;
    if (node->token >= 0)
        mask[(uint32_t)node->token / 32] &= ~(1u << (uint32_t)node->token % 32);
    for (uint32_t i = 0; i < node->child_count; i++)
        strike_all(self, trie, trie + node->first_child + i, mask);
}

/* Whether the reader lets a token come, through this node, to a byte at which a risk may begin. */
static bool nears_risk(grammar_reader *reader, const lexicon_node *trie, const lexicon_node *node,
                       term state, unsigned ahead) {
    if (!(node->ahead & ahead) || !(state = step_by_row(reader, state, node->byte)))
        return false;
    if (node->byte == '"' && ahead & AHEAD_QUOTE_AND_COMMA)
        ahead = AHEAD_COMMA;
    bool is_near = ahead != AHEAD_QUOTE_AND_COMMA && (node->byte == ',' || node->byte == '>');
    for (uint32_t i = 0; !is_near && i < node->child_count; i++)
        is_near = nears_risk(reader, trie, trie + node->first_child + i, state, ahead);
    return is_near;
}

/* This needs no ledger, so it holds for a whole key. */
static void survey(repeat_finder *self, const lexicon_node *trie, term state, unsigned dangers) {
    uint64_t wanted = (uint64_t)dangers << 32 | (uint32_t)state;
    if (self->surveyed == wanted)
        return;
    self->surveyed = wanted;
    unsigned ahead = dangers == AHEAD_QUOTE_AND_COMMA ? dangers : dangers | AHEAD_COMMA;
    memset(self->is_risky, 0, sizeof self->is_risky);
    const lexicon_node *node = trie + trie->first_child, *end = node + trie->child_count;
    for (; node < end; node++)
        if (node->ahead & dangers)
            self->is_risky[node->byte] |= nears_risk(self->reader, trie, node, state, ahead);
}

/* `bytes` says which children to try; NULL means all. */
static void strike(repeat_finder *self, const lexicon_node *trie, const lexicon_node *parent,
                   const bool *bytes, const text_state *state, uint32_t *mask) {
    bool is_at_risk = state->place.risks;
    unsigned dangers = ledger_dangers(&state->place);
    const lexicon_node *node = trie + parent->first_child, *end = node + parent->child_count;
    if (!is_at_risk && !(parent->ahead & dangers))
        return;
    for (; node < end; node++) {
        term rest = (is_at_risk || node->ahead & dangers) && (!bytes || bytes[node->byte])
                        ? step_by_row(self->reader, state->rest, node->byte)
                        : TERM_NEVER;
        if (rest == TERM_NEVER)
            continue;
        text_state next = *state;
        if (!advance(self, &next, node->byte, rest) ||
            (node->token >= 0 && !can_finish(self, &next)))
            strike_all(self, trie, node, mask);
        else if (node->child_count)
            strike(self, trie, node, NULL, &next, mask);
    }
}

void repeats_strike(repeat_finder *self, const lexicon *tokens, const text_state *state,
                    const reader_outlook *outlook, uint32_t *mask) {
    uint64_t idle = ledger_idle_signature(&state->place),
             hash = hash_add(idle, (uint64_t)state->rest);
    if (idle && hash == self->harmless)
        return;
    self->has_struck = false;
    reader_trim(self->reader);
    if (!state->place.risks)
        survey(self, tokens->others, outlook->whole, ledger_dangers(&state->place));
    strike(self, tokens->others, tokens->others, state->place.risks ? NULL : self->is_risky, state,
           mask);
    if (outlook->plain_room != UNBOUNDED) /* or else more plain text makes any new */
        strike(self, tokens->plain, tokens->plain, NULL, state, mask);
    self->harmless = self->has_struck ? 0 : hash;
}
