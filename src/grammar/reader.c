#include "grammar/reader.h"

#include "base/memory.h"

#include <string.h>

enum { KEPT_ROWS = 4096, MAX_ROWS = 65536, ANY_BYTE = -1 };

void reader_free(grammar_reader *self) {
    free(self->rows.items);
    free(self->pending.items);
    free(self->ways.items);
    free(self->chosen.items);
}

/* ---- Opening a state ------------------------------------------------------------------------- */

static void push(grammar_reader *self, term head, term rest) {
    if (rest != TERM_NEVER && head != TERM_NEVER)
        (void)LIST_ADD(&self->rules->memory, self->pending, (reader_way){head, rest});
}

/* Whether this opening has yet to come to the term: as what is left, or at the rule that begins it.
 */
static bool is_new(grammar_reader *self, term whole, bool at_rule) {
    uint32_t *opened = &self->rules->terms.items[whole].opened[at_rule];
    bool was_new = *opened != self->openings;
    *opened = self->openings;
    return was_new;
}

static int32_t one_less(int32_t count) {
    return count == UNBOUNDED ? count : MAX(count - 1, 0);
}

static void open_text(grammar_reader *self, term_entry text, term rest, bool with_characters) {
    grammar *rules = self->rules;
    const automaton_state *state = &rules->texts.items[text.a].machine->states[text.b];
    if (text.min == 0 && state->shortest == 0)
        push(self, TERM_EMPTY, rest);
    for (int32_t i = 0; with_characters && text.max > 0 && i < state->edge_count; i++) {
        const automaton_edge *edge = &state->edges[i];
        if (edge->repeats)
            continue;
        term later =
            term_text_from(rules, text.a, edge->to, one_less(text.min), one_less(text.max));
        push(self, term_character(rules, text.a, text.b, i), term_then(rules, later, rest));
    }
}

static bool excludes(const term_entry *entry, int byte) {
    return entry->kind == KIND_BYTE && byte != ANY_BYTE && (byte < entry->a || byte > entry->b);
}

static void open_way(grammar_reader *self, reader_way way, int byte, bool keeps_texts) {
    grammar *rules = self->rules;
    term_entry entry = rules->terms.items[way.head];
    switch (entry.kind) {
    case KIND_EMPTY:
        self->marks |= way.rest == TERM_EMPTY ? MARK_END : 0;
        if (way.rest != TERM_EMPTY && is_new(self, way.rest, false))
            push(self, way.rest, TERM_EMPTY);
        break;
    case KIND_MARK:
        self->marks |= (unsigned)entry.a;
        if (!(self->bars_guards && entry.a & MARK_GUARD))
            push(self, TERM_EMPTY, way.rest);
        break;
    case KIND_BYTE:
        if (!excludes(&entry, byte))
            (void)LIST_ADD(&rules->memory, self->ways, way);
        break;
    case KIND_SEQUENCE:
        if (!excludes(&rules->terms.items[entry.a], byte))
            push(self, entry.a, term_then(rules, entry.b, way.rest));
        break;
    case KIND_CHOICE:
        push(self, entry.a, way.rest);
        push(self, entry.b, way.rest);
        break;
    case KIND_REPEAT:
        if (entry.min == 0)
            push(self, TERM_EMPTY, way.rest);
        term later = term_repeat(rules, entry.a, one_less(entry.min), one_less(entry.max));
        push(self, entry.a, term_then(rules, later, way.rest));
        break;
    case KIND_TEXT:
        open_text(self, entry, way.rest, !keeps_texts);
        if (keeps_texts && entry.max > 0 &&
            rules->texts.items[entry.a].machine->states[entry.b].edge_count > 0)
            (void)LIST_ADD(&rules->memory, self->ways, way);
        break;
    case KIND_BORROWED: /* a rule may lead back to itself */
        if (!entry.b || is_new(self, term_then(rules, way.head, way.rest), true))
            push(self, term_body(rules, way.head), way.rest);
        break;
    default:
        push(self, term_body(rules, way.head), way.rest);
    }
}

/* Lists the ways in which the state can go on, each of which begins with a range of bytes, or if
 * asked, with a text. */
static void open_state(grammar_reader *self, term state, int byte, bool keeps_texts) {
    self->openings++;
    self->pending.count = self->ways.count = 0;
    self->marks = MARK_KNOWN;
    push(self, state, TERM_EMPTY);
    while (self->pending.count && grammar_arena_spend(&self->rules->memory, 2))
        open_way(self, self->pending.items[--self->pending.count], byte, keeps_texts);
    if (!self->bars_guards)
        self->rules->terms.items[state].marks = (uint8_t)self->marks;
}

/* ---- Stepping -------------------------------------------------------------------------------- */

static int compare_ways(const void *left, const void *right) {
    const reader_way *a = left, *b = right;
    return a->head != b->head ? a->head - b->head : a->rest - b->rest;
}

/* One term for the chosen ways. Those that begin alike share their beginning; or else nested
 * choices between similar objects would double the ways at each level. */
static term unite(grammar_reader *self) {
    grammar *rules = self->rules;
    reader_way *ways = self->chosen.items;
    size_t count = self->chosen.count;
    if (count > 1)
        qsort(ways, count, sizeof *ways, compare_ways);
    term all = TERM_NEVER, rests = TERM_NEVER;
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || compare_ways(&ways[i - 1], &ways[i]) != 0)
            rests = term_or(rules, ways[i].rest, rests);
        if (i + 1 == count || ways[i + 1].head != ways[i].head) {
            all = term_or(rules, term_then(rules, ways[i].head, rests), all);
            rests = TERM_NEVER;
        }
    }
    self->chosen.count = 0;
    return all;
}

static term follow(grammar_reader *self, int byte) {
    const term_entry *terms = self->rules->terms.items;
    for (size_t i = 0; i < self->ways.count; i++) {
        reader_way way = self->ways.items[i];
        if (excludes(&terms[way.head], byte))
            continue;
        const term_entry *rest = &terms[way.rest];
        way = rest->kind == KIND_SEQUENCE ? (reader_way){rest->a, rest->b}
                                          : (reader_way){way.rest, TERM_EMPTY};
        (void)LIST_ADD(&self->rules->memory, self->chosen, way);
    }
    grammar_arena_spend(&self->rules->memory, (int64_t)self->ways.count / 2);
    return unite(self);
}

term reader_step(grammar_reader *self, term state, uint8_t byte) {
    int32_t row = self->rules->terms.items[state].row;
    if (row)
        return self->rows.items[row - 1].next[byte];
    open_state(self, state, byte, false);
    return follow(self, byte);
}

term reader_step_barred(grammar_reader *self, term state, uint8_t byte) {
    self->bars_guards = true;
    open_state(self, state, byte, false);
    self->bars_guards = false;
    return follow(self, byte);
}

unsigned reader_marks(grammar_reader *self, term state) {
    if (!self->rules->terms.items[state].marks)
        open_state(self, state, 0, true);
    return self->rules->terms.items[state].marks;
}

int32_t reader_make_row(grammar_reader *self, term state) {
    grammar_arena *memory = &self->rules->memory;
    if (self->rows.count == MAX_ROWS)
        grammar_arena_spend(memory, GRAMMAR_ARENA_ALLOWANCE);
    if (!grammar_arena_spend(memory, 32) ||
        !grammar_arena_grow(memory, &self->rows.items, &self->rows.capacity, self->rows.count + 1,
                            sizeof(reader_row)))
        return -1;
    open_state(self, state, ANY_BYTE, false);
    uint64_t cuts[5] = {[4] = 1}; /* a bit for each byte at which the ways change */
    for (size_t i = 0; i < self->ways.count; i++) {
        const term_entry *range = &self->rules->terms.items[self->ways.items[i].head];
        cuts[range->a / 64] |= 1ull << range->a % 64;
        cuts[(range->b + 1) / 64] |= 1ull << (range->b + 1) % 64;
    }
    reader_row *row = &self->rows.items[self->rows.count++];
    *row = (reader_row){state};
    for (int word = 0, byte = -1; word < (int)COUNT_OF(cuts); word++)
        for (; cuts[word]; cuts[word] &= cuts[word] - 1) {
            int end = 64 * word + __builtin_ctzll(cuts[word]);
            for (term next = byte < 0 ? TERM_NEVER : follow(self, byte); next && byte < end; byte++)
                row->next[byte] = next;
            byte = end;
        }
    self->rules->terms.items[state].row = (int32_t)self->rows.count;
    return (int32_t)self->rows.count - 1;
}

void reader_trim(grammar_reader *self) {
    if (self->rows.count <= KEPT_ROWS)
        return;
    while (self->rows.count)
        self->rules->terms.items[self->rows.items[--self->rows.count].state].row = 0;
}

/* ---- Looking ahead --------------------------------------------------------------------------- */

/* Takes the bound off a text if no token can come near it. Returns how many plain characters the
 * text takes whichever they are, or 0 if that depends on them. */
static int32_t simplify_text(grammar *rules, term *text, int32_t horizon) {
    term_entry entry = rules->terms.items[*text];
    if (entry.kind != KIND_TEXT)
        return 0;
    const automaton *machine = rules->texts.items[entry.a].machine;
    if (entry.max - entry.min > horizon + machine->count)
        *text = term_text_from(rules, entry.a, entry.b, entry.min, entry.max = UNBOUNDED);
    const automaton_state *state = &machine->states[entry.b];
    return (entry.max == UNBOUNDED ? state->takes_plain : state->ends_plain) ? entry.max : 0;
}

/* The ways are a bounded run of one set's characters, and at most a quote that ends it. */
static void find_loop(const grammar_reader *self, reader_outlook *outlook) {
    grammar *rules = self->rules;
    const reader_way *found = NULL;
    for (size_t i = 0; i < self->ways.count; i++) {
        const reader_way *way = &self->ways.items[i];
        const term_entry *head = &rules->terms.items[way->head];
        if (head->kind == KIND_TEXT ? found != NULL : head->a != '"' || head->b != '"')
            return;
        found = head->kind == KIND_TEXT ? way : found;
    }
    term_entry text = rules->terms.items[found ? found->head : TERM_NEVER];
    if (!found || text.min || text.max == UNBOUNDED ||
        !rules->texts.items[text.a].machine->states[text.b].is_loop)
        return;
    outlook->loop = term_text_from(rules, text.a, text.b, 0, UNBOUNDED);
    outlook->loop_room = text.max;
}

reader_outlook reader_look(grammar_reader *self, term state, int32_t horizon) {
    grammar_arena *memory = &self->rules->memory;
    open_state(self, state, ANY_BYTE, true);
    reader_outlook outlook = {self->marks & MARK_END};
    for (size_t i = 0; i < self->ways.count; i++) {
        int32_t room = simplify_text(self->rules, &self->ways.items[i].head, horizon);
        outlook.plain_room = MAX(outlook.plain_room, room);
        if (room == 0)
            (void)LIST_ADD(memory, self->chosen, self->ways.items[i]);
    }
    outlook.whole = outlook.remainder = unite(self);
    if (outlook.plain_room == 0) {
        find_loop(self, &outlook);
        return outlook;
    }
    for (size_t i = 0; i < self->ways.count; i++)
        (void)LIST_ADD(memory, self->chosen, self->ways.items[i]);
    outlook.whole = unite(self);
    return outlook;
}
