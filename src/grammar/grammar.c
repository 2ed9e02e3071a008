#include "grammar/grammar.h"

#include "base/hash.h"
#include "base/memory.h"

#include <string.h>

/* ---- The store ------------------------------------------------------------------------------- */

static term *find_slot(const grammar *self, const term_entry *wanted) {
    uint64_t pair = (uint64_t)wanted->a << 32 | (uint32_t)wanted->b;
    uint64_t counts = ((uint64_t)wanted->min << 32 | (uint32_t)wanted->max) + wanted->kind;
    for (size_t at = hash_add(pair, counts);; at++) {
        term *slot = &self->slots[at & (self->slot_count - 1)];
        const term_entry *entry = &self->terms.items[*slot];
        if (!*slot ||
            (entry->a == wanted->a && entry->b == wanted->b && entry->kind == wanted->kind &&
             entry->min == wanted->min && entry->max == wanted->max))
            return slot;
    }
}

static bool index_terms(grammar *self, size_t count) {
    term *slots = mem_array(count, sizeof *slots);
    if (!slots)
        return grammar_arena_fail(&self->memory, INGLE_ERROR_MEMORY, "out of memory");
    free(self->slots);
    self->slots = slots;
    self->slot_count = count;
    for (term i = TERM_EMPTY + 1; i < (term)self->terms.count; i++)
        *find_slot(self, &self->terms.items[i]) = i;
    return true;
}

static bool looks_live(const grammar *self, const term_entry *entry) {
    const term_entry *terms = self->terms.items;
    switch (entry->kind) {
    case KIND_SEQUENCE:
        return terms[entry->a].is_live && terms[entry->b].is_live;
    case KIND_CHOICE:
        return terms[entry->a].is_live || terms[entry->b].is_live;
    case KIND_REPEAT:
        return entry->min == 0 || terms[entry->a].is_live;
    case KIND_RULE:
        return terms[entry->body].is_live;
    default:
        return entry->kind != KIND_NEVER;
    }
}

static term make(grammar *self, term_kind kind, int32_t a, int32_t b, int32_t min, int32_t max) {
    grammar_arena *memory = &self->memory;
    if (!grammar_arena_spend(memory, 8) || (2 * self->terms.count >= self->slot_count &&
                                            !index_terms(self, MAX(4096, 4 * self->slot_count))))
        return TERM_NEVER;
    term_entry entry = {(uint8_t)kind, false, 0, a, b, min, max};
    term *slot = find_slot(self, &entry);
    if (*slot)
        return *slot;
    if (self->terms.count == GRAMMAR_MAX_TERMS)
        return grammar_arena_fail(memory, INGLE_ERROR_LIMIT, "it needs more than %d terms",
                                  GRAMMAR_MAX_TERMS);
    entry.is_live = looks_live(self, &entry);
    return *slot = LIST_ADD(memory, self->terms, entry) ? (term)self->terms.count - 1 : TERM_NEVER;
}

bool grammar_start(grammar *self) {
    return LIST_ADD(&self->memory, self->terms, (term_entry){KIND_NEVER}) &&
           LIST_ADD(&self->memory, self->terms, (term_entry){KIND_EMPTY, true});
}

bool grammar_start_from(grammar *self, const grammar *source) {
    self->source = source;
    self->texts = source->texts;
    return grammar_start(self);
}

size_t grammar_bytes(const grammar *self) {
    return self->memory.blocks.total_bytes + self->terms.capacity * sizeof(term_entry) +
           self->slot_count * sizeof(term) + self->texts.capacity * sizeof(grammar_text) +
           numbering_bytes(&self->prefixes) + numbering_bytes(&self->expressions) +
           numbering_bytes(&self->recipes);
}

void grammar_free(grammar *self) {
    arena_free(&self->memory.blocks);
    free(self->terms.items);
    free(self->slots);
    if (!self->source)
        free(self->texts.items);
    numbering_free(&self->prefixes);
    numbering_free(&self->expressions);
    numbering_free(&self->recipes);
    free(self->sets.items);
}

static bool has_parts(const term_entry *entry) {
    return entry->kind == KIND_SEQUENCE || entry->kind == KIND_CHOICE || entry->kind == KIND_REPEAT;
}

void grammar_settle(grammar *self, term first) {
    bool has_changed = true;
    while (has_changed &&
           grammar_arena_spend(&self->memory, ((int64_t)self->terms.count - first) / 4)) {
        has_changed = false;
        for (term_entry *entry = self->terms.items + first;
             entry < self->terms.items + self->terms.count; entry++)
            if (!entry->is_live && looks_live(self, entry))
                entry->is_live = has_changed = true;
    }
}

void grammar_truncate(grammar *self, term first) {
    for (; self->terms.count > (size_t)first; self->terms.count--)
        *find_slot(self, &self->terms.items[self->terms.count - 1]) = TERM_NEVER;
}

/* A term's parts come before it. `moved` marks the terms to keep, and then has their new numbers.
 */
term grammar_collect(grammar *self, term state) {
    term_entry *terms = self->terms.items;
    term first = TERM_EMPTY + 1, end = (term)self->terms.count, kept = first;
    term *moved = mem_array((size_t)end, sizeof *moved);
    if (!moved)
        return grammar_arena_fail(&self->memory, INGLE_ERROR_MEMORY, "out of memory");
    moved[state] = true;
    for (term i = end - 1; i >= first; i--)
        if (moved[i] && has_parts(&terms[i]))
            moved[terms[i].a] = moved[terms[i].b] = true;
    for (term i = 0; i < end; i++) {
        if (i >= first && !moved[i])
            continue;
        term_entry entry = terms[i];
        entry.row = 0;
        entry.body = TERM_NEVER;
        if (has_parts(&entry)) {
            entry.a = moved[entry.a];
            entry.b = moved[entry.b];
        }
        terms[moved[i] = i < first ? i : kept++] = entry;
    }
    state = moved[state];
    free(moved);
    self->terms.count = (size_t)kept;
    return index_terms(self, self->slot_count) ? state : TERM_NEVER;
}

/* ---- Sets of texts --------------------------------------------------------------------------- */

enum { RECIPE_BOTH = REGEX_MODES, RECIPE_WITHOUT, RECIPE_TEXT };

/* Where the result of a recipe is noted, until the next call; NULL on a fault. */
static int32_t *find_recipe(grammar *self, const uintptr_t *words, size_t count) {
    int32_t number = numbering_add(&self->memory, &self->recipes, words, count * sizeof *words);
    return number < 0 ? NULL : &self->recipes.keys.items[number].value;
}

static text_set keep_set(grammar *self, int32_t *noted, text_set made) {
    if (!grammar_arena_is_sound(&self->memory) || !LIST_ADD(&self->memory, self->sets, made))
        return (text_set){0};
    *noted = (int32_t)self->sets.count;
    return made;
}

text_set grammar_regex(grammar *self, const char *text, size_t size, unsigned mode) {
    int32_t number = numbering_add(&self->memory, &self->expressions, text, size);
    int32_t *noted = find_recipe(self, (uintptr_t[]){mode, (uintptr_t)number}, 2);
    if (!noted || *noted)
        return noted ? self->sets.items[*noted - 1] : (text_set){0};
    return keep_set(self, noted, regex_compile(&self->memory, text, size, mode));
}

static const automaton *combine(grammar *self, uintptr_t recipe, const automaton *first,
                                const automaton *second) {
    int32_t *noted =
        find_recipe(self, (uintptr_t[]){recipe, (uintptr_t)first, (uintptr_t)second}, 3);
    if (!noted || *noted)
        return noted ? self->sets.items[*noted - 1].machine : NULL;
    const automaton *made =
        (recipe == RECIPE_BOTH ? automaton_both : automaton_without)(&self->memory, first, second);
    return keep_set(self, noted, (text_set){made}).machine;
}

const automaton *grammar_both(grammar *self, const automaton *first, const automaton *second) {
    return combine(self, RECIPE_BOTH, first, second);
}

const automaton *grammar_without(grammar *self, const automaton *kept, const automaton *lost) {
    return combine(self, RECIPE_WITHOUT, kept, lost);
}

/* ---- Terms ----------------------------------------------------------------------------------- */

term term_byte(grammar *self, int low, int high) {
    return low > high ? TERM_NEVER : make(self, KIND_BYTE, low, high, 0, 0);
}

term term_bytes(grammar *self, const char *bytes, size_t size) {
    term rest = TERM_EMPTY;
    while (size-- > 0 && rest)
        rest = term_then(self, term_byte(self, (uint8_t)bytes[size], (uint8_t)bytes[size]), rest);
    return rest;
}

term term_string(grammar *self, const char *text) {
    return term_bytes(self, text, strlen(text));
}

term term_then(grammar *self, term first, term second) {
    if (first == TERM_NEVER || second == TERM_NEVER)
        return TERM_NEVER;
    if (first == TERM_EMPTY || second == TERM_EMPTY)
        return first == TERM_EMPTY ? second : first;
    return make(self, KIND_SEQUENCE, first, second, 0, 0);
}

term term_join(grammar *self, const term *parts, size_t count) {
    term rest = TERM_EMPTY;
    while (count-- > 0)
        rest = term_then(self, parts[count], rest);
    return rest;
}

term term_or(grammar *self, term first, term second) {
    if (first == TERM_NEVER || second == TERM_NEVER || first == second)
        return MAX(first, second);
    return make(self, KIND_CHOICE, first, second, 0, 0);
}

term term_maybe(grammar *self, term part) {
    return term_or(self, TERM_EMPTY, part);
}

term term_repeat(grammar *self, term part, int32_t min, int32_t max) {
    if (min > max || max == 0 || part == TERM_NEVER)
        return min == 0 && max >= 0 ? TERM_EMPTY : TERM_NEVER;
    return make(self, KIND_REPEAT, part, 0, min, max);
}

term term_mark(grammar *self, unsigned marks) {
    self->marks |= marks;
    return make(self, KIND_MARK, (int32_t)marks, 0, 0, 0);
}

term term_rule(grammar *self) {
    return make(self, KIND_RULE, (int32_t)self->terms.count, 0, 0, 0);
}

void term_define(grammar *self, term rule, term body) {
    if (rule != TERM_NEVER)
        self->terms.items[rule].body = body;
}

/* ---- Texts and numbers ----------------------------------------------------------------------- */

static const int32_t *tabulate_lengths(grammar_arena *memory, const automaton *machine,
                                       int32_t min) {
    size_t count = (size_t)machine->count;
    int32_t *table = grammar_arena_array(memory, ((size_t)min + 1) * count, sizeof *table);
    for (size_t n = 0; table && n <= (size_t)min && grammar_arena_is_sound(memory); n++)
        for (size_t i = 0; i < count; i++) {
            const automaton_state *state = &machine->states[i];
            int32_t least = n == 0 ? state->shortest : UNBOUNDED;
            for (int32_t at = 0; n > 0 && at < state->edge_count; at++)
                least = MIN(least - 1, table[(n - 1) * count + (size_t)state->edges[at].to]) + 1;
            table[n * count + i] = least;
            grammar_arena_spend(memory, n > 0 ? state->edge_count : 1);
        }
    return table;
}

term term_text_from(grammar *self, int32_t text, int32_t state, int32_t min, int32_t max) {
    const grammar_text *rule = &self->texts.items[text];
    int32_t least = rule->shortest[(size_t)min * (size_t)rule->machine->count + (size_t)state];
    return least == UNBOUNDED || least > max ? TERM_NEVER
                                             : make(self, KIND_TEXT, text, state, min, max);
}

term term_text(grammar *self, const automaton *machine, text_style style, int32_t min,
               int32_t max) {
    int32_t *noted =
        find_recipe(self, (uintptr_t[]){RECIPE_TEXT, (uintptr_t)machine, style, (uintptr_t)min}, 4);
    if (!machine || min > max || !noted)
        return TERM_NEVER;
    if (!*noted) {
        grammar_text text = {machine, style, tabulate_lengths(&self->memory, machine, min)};
        if (!grammar_arena_is_sound(&self->memory) || !LIST_ADD(&self->memory, self->texts, text))
            return TERM_NEVER;
        *noted = (int32_t)self->texts.count;
    }
    return term_text_from(self, *noted - 1, 0, min, max);
}

term term_character(grammar *self, int32_t text, int32_t state, int32_t edge) {
    return make(self, KIND_CHARACTER, text, state, edge, 0);
}

static term after_prefix(grammar *self, const number_prefix *prefix) {
    int32_t number = numbering_add(&self->memory, &self->prefixes, prefix, sizeof *prefix);
    return make(self, KIND_NUMBER, number, 0, 0, 0);
}

term term_number(grammar *self, const number_range *range, bool is_integer) {
    number_prefix start = number_start(range, is_integer);
    return number_is_empty(range) ? TERM_NEVER : after_prefix(self, &start);
}

static term unfold_number(grammar *self, const number_prefix *prefix) {
    term ways = number_is_whole(prefix) ? TERM_EMPTY : TERM_NEVER;
    for (const char *byte = "-.0123456789"; *byte; byte++) {
        number_prefix longer = *prefix;
        if (!number_extend(&longer, *byte))
            continue;
        number_blur(&longer);
        ways = term_or(
            self, term_then(self, term_bytes(self, byte, 1), after_prefix(self, &longer)), ways);
    }
    return ways;
}

/* ---- Borrowing ------------------------------------------------------------------------------- */

term term_borrow(grammar *self, term original) {
    const term_entry *entry = &self->source->terms.items[original];
    if (!entry->is_live || original == TERM_EMPTY)
        return entry->is_live;
    if (entry->kind == KIND_NUMBER)
        return after_prefix(self, self->source->prefixes.keys.items[entry->a].bytes);
    if (entry->kind == KIND_BYTE || entry->kind == KIND_TEXT || entry->kind == KIND_MARK)
        return make(self, entry->kind, entry->a, entry->b, entry->min, entry->max);
    return make(self, KIND_BORROWED, original, entry->kind == KIND_RULE, 0, 0);
}

static term unfold_borrowed(grammar *self, const term_entry *original) {
    if (original->kind == KIND_RULE)
        return term_borrow(self, original->body);
    term first = term_borrow(self, original->a);
    if (original->kind == KIND_REPEAT)
        return term_repeat(self, first, original->min, original->max);
    term second = term_borrow(self, original->b);
    return (original->kind == KIND_SEQUENCE ? term_then : term_or)(self, first, second);
}

term term_body(grammar *self, term whole) {
    term_entry entry = self->terms.items[whole];
    if (entry.body)
        return entry.body;
    const grammar_text *text = entry.kind == KIND_CHARACTER ? &self->texts.items[entry.a] : NULL;
    term body = text ? term_spell(self, &text->machine->states[entry.b], entry.min, text->style)
                : entry.kind == KIND_NUMBER
                    ? unfold_number(self, self->prefixes.keys.items[entry.a].bytes)
                    : unfold_borrowed(self, &self->source->terms.items[entry.a]);
    return self->terms.items[whole].body = body;
}
