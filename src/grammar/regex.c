/* Builds a nondeterministic automaton from its end backwards, then takes sets of its threads as
 * states. A thread is a node, with the looks ahead that it has passed and that are still open. */
#include "grammar/regex.h"

#include "base/memory.h"

#include <string.h>

typedef enum node_kind { FAIL, MATCHED, SET, FORK, AT_START, AT_END, BEHIND, AHEAD } node_kind;

enum { NO_WAY, ANY_REST }; /* the first two nodes, which are FAIL and MATCHED */
enum { MAX_BEHIND = 6, MAX_OPEN_LOOKS = 32, LARGE_COUNT = 16 };
/* A context has a bit for each set behind that holds the last character; or it is this. */
enum { NOTHING_BEHIND = 1 << MAX_BEHIND, CONTEXTS };

typedef struct node {
    node_kind kind;
    int32_t next;
    int32_t other; /* FORK: a node. BEHIND: a context's bit. AHEAD: its look's number */
    const regex_range *ranges;
    size_t range_count;
    int32_t visit; /* the latest closure to reach it */
} node;

typedef struct look_ahead {
    const regex_part *part;
    const automaton *rests[CONTEXTS]; /* what the rest of the text must be */
    bool varies;                      /* with the context */
} look_ahead;

typedef struct open_look {
    int32_t look, context, state;
} open_look;

/* Its bytes, up to the last look in use, are a key. */
typedef struct thread {
    int32_t node, count;
    open_look looks[MAX_OPEN_LOOKS];
} thread;

typedef struct compiler {
    grammar_arena *memory;
    LIST_OF(node) nodes;
    LIST_OF(look_ahead) looks;
    const regex_part *behind[MAX_BEHIND];
    int behind_count;
    bool has_met_context;

    numbering threads; /* with open looks, numbered on from REGEX_MAX_NODES; values are visits */
    int32_t closure;
    LIST_OF(int32_t) pending; /* twice a thread, and one more if the text must end there */
    LIST_OF(int32_t) key;     /* whether it accepts, and then its threads at a set, in order */
    LIST_OF(int32_t) cuts;
} compiler;

static const regex_range every_character = {0, LAST_CHARACTER};

/* ---- Threads --------------------------------------------------------------------------------- */

static size_t size_of(const thread *one) {
    return offsetof(thread, looks) + (size_t)one->count * sizeof *one->looks;
}

static const node *load(const compiler *self, int32_t number, thread *one) {
    one->node = number;
    one->count = 0;
    if (number >= REGEX_MAX_NODES) {
        const numbered_key *key = &self->threads.keys.items[number - REGEX_MAX_NODES];
        memcpy(one, key->bytes, key->size);
    }
    return &self->nodes.items[one->node];
}

static const automaton_state *state_of(const compiler *self, open_look look) {
    return &self->looks.items[look.look].rests[look.context]->states[look.state];
}

static int compare_looks(const void *left, const void *right) {
    return memcmp(left, right, sizeof(open_look));
}

/* Leaves out a look that nothing can fail any more. */
static void add_look(compiler *self, thread *one, open_look look) {
    const automaton_state *state = state_of(self, look);
    uint32_t staying = 0;
    for (int32_t i = 0; state->shortest == 0 && i < MIN(state->edge_count, 2); i++)
        if (state->edges[i].to == look.state)
            staying += state->edges[i].high + 1 - state->edges[i].low;
    if (staying == CHARACTER_COUNT ||
        bsearch(&look, one->looks, (size_t)one->count, sizeof look, compare_looks))
        return;
    if (one->count == MAX_OPEN_LOOKS) {
        (void)grammar_arena_fail(self->memory, INGLE_ERROR_LIMIT,
                                 "more than %d looks ahead are open at once", MAX_OPEN_LOOKS);
        return;
    }
    one->looks[one->count++] = look;
    qsort(one->looks, (size_t)one->count, sizeof look, compare_looks);
}

/* Moves the thread to a node. A visit is four times the closure, plus a bit for each `at_end`. */
static void reach(compiler *self, thread *one, int32_t index, bool at_end) {
    int32_t *visit = &self->nodes.items[one->node = index].visit;
    if (one->count) {
        if ((index = numbering_add(self->memory, &self->threads, one, size_of(one))) < 0)
            return;
        visit = &self->threads.keys.items[index].value;
        index += REGEX_MAX_NODES;
    }
    *visit = MAX(*visit, 4 * self->closure);
    if (!(*visit >> at_end & 1))
        (void)LIST_ADD(self->memory, self->pending, 2 * index + at_end);
    *visit |= 1 << at_end;
}

/* ---- Sets of threads ------------------------------------------------------------------------- */

static int compare_numbers(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static bool passes(compiler *self, const node *here, thread *one, int context) {
    self->has_met_context |= here->kind == AT_START || here->kind == BEHIND;
    if (here->kind != AHEAD)
        return here->kind == FORK || here->kind == AT_END ||
               (here->kind == AT_START && context == NOTHING_BEHIND) ||
               (here->kind == BEHIND && context & here->other);
    const automaton *const *rests = self->looks.items[here->other].rests;
    self->has_met_context |= self->looks.items[here->other].varies;
    if (rests[context])
        add_look(self, one, (open_look){here->other, rests[context] == rests[0] ? 0 : context});
    return rests[context] != NULL;
}

/* Makes the key of all that the pending threads lead to without a character. */
static void close_over(compiler *self, int context) {
    bool accepts = false, has_matched = false;
    self->key.count = 0;
    if (!LIST_ADD(self->memory, self->key, 0))
        return;
    while (self->pending.count && grammar_arena_spend(self->memory, 1)) {
        int32_t index = self->pending.items[--self->pending.count];
        thread one;
        const node *here = load(self, index / 2, &one);
        bool at_end = index % 2, may_end = here->kind == MATCHED;
        for (int32_t i = 0; i < one.count; i++)
            may_end &= state_of(self, one.looks[i])->shortest == 0;
        accepts |= may_end;
        has_matched |= may_end && !at_end && !one.count;
        if (here->range_count && !at_end)
            (void)LIST_ADD(self->memory, self->key, index / 2);
        if (here->kind == FORK)
            reach(self, &one, here->other, at_end);
        if (passes(self, here, &one, context))
            reach(self, &one, here->next, at_end || here->kind == AT_END);
    }
    self->closure++;
    self->key.items[0] = accepts;
    if (has_matched) {
        self->key.count = 1;
        (void)LIST_ADD(self->memory, self->key, ANY_REST);
    }
    if (self->key.count > 2)
        qsort(self->key.items + 1, self->key.count - 1, sizeof(int32_t), compare_numbers);
}

static bool holds(const regex_range *ranges, size_t count, uint32_t code) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].high < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && ranges[low].low <= code;
}

static void add_cuts(compiler *self, const regex_range *ranges, size_t count) {
    for (size_t at = 0; at < count && grammar_arena_spend(self->memory, 8); at++) {
        (void)LIST_ADD(self->memory, self->cuts, (int32_t)ranges[at].low);
        (void)LIST_ADD(self->memory, self->cuts, (int32_t)ranges[at].high + 1);
    }
}

/* Lists the characters at which something changes for these threads. */
static void find_cuts(compiler *self, const int32_t *threads, size_t count) {
    self->cuts.count = 0;
    for (int i = 0; i < self->behind_count; i++)
        add_cuts(self, self->behind[i]->ranges, self->behind[i]->range_count);
    for (size_t i = 0; i < count; i++) {
        thread one;
        const node *set = load(self, threads[i], &one);
        add_cuts(self, set->ranges, set->range_count);
        for (int32_t look = 0; look < one.count; look++) {
            const automaton_state *state = state_of(self, one.looks[look]);
            for (int32_t at = 0; at < state->edge_count; at++)
                add_cuts(self, &(regex_range){state->edges[at].low, state->edges[at].high}, 1);
        }
    }
    if (self->cuts.count)
        qsort(self->cuts.items, self->cuts.count, sizeof(int32_t), compare_numbers);
}

static void advance(compiler *self, int32_t number, uint32_t code) {
    thread one, next;
    const node *set = load(self, number, &one);
    if (!holds(set->ranges, set->range_count, code))
        return;
    next.count = 0;
    for (int32_t i = 0; i < one.count; i++) {
        open_look look = one.looks[i];
        if ((look.state = automaton_step(state_of(self, look), code)) < 0)
            return;
        add_look(self, &next, look);
    }
    reach(self, &next, set->next, false);
}

static bool subset_rule(automaton_builder *builder, void *user, const int32_t *key, size_t count) {
    compiler *self = user;
    find_cuts(self, key + 1, count - 1);
    for (size_t at = 1; at < self->cuts.count; at++) {
        uint32_t low = (uint32_t)self->cuts.items[at - 1], end = (uint32_t)self->cuts.items[at];
        if (low == end || !grammar_arena_spend(self->memory, (int64_t)count))
            continue;
        for (size_t i = 1; i < count; i++)
            advance(self, key[i], low);
        if (!self->pending.count)
            continue;
        int context = 0;
        for (int i = 0; i < self->behind_count; i++)
            context |= holds(self->behind[i]->ranges, self->behind[i]->range_count, low) << i;
        close_over(self, context);
        automaton_add_edge(builder, low, end - 1, self->key.items, self->key.count);
    }
    return key[0];
}

/* Afterwards, `has_met_context` says whether another context could give another result. */
static const automaton *determinize(compiler *self, int32_t start, int context) {
    if (!grammar_arena_is_sound(self->memory))
        return NULL;
    self->has_met_context = false;
    reach(self, &(thread){0}, start, false);
    close_over(self, context);
    bool has_met_context = self->has_met_context;
    const automaton *made =
        automaton_build(self->memory, subset_rule, self, self->key.items, self->key.count);
    self->has_met_context = has_met_context;
    return made;
}

/* ---- Nodes ----------------------------------------------------------------------------------- */

static int32_t add(compiler *self, node made) {
    if (self->nodes.count >= REGEX_MAX_NODES)
        return grammar_arena_fail(self->memory, INGLE_ERROR_LIMIT,
                                  "it has more than %d parts once its counts are written out",
                                  REGEX_MAX_NODES);
    return LIST_ADD(self->memory, self->nodes, made) ? (int32_t)self->nodes.count - 1 : NO_WAY;
}

static int32_t either(compiler *self, int32_t first, int32_t second) {
    return second == NO_WAY ? first : add(self, (node){FORK, first, second});
}

static void set_next(compiler *self, int32_t fork, int32_t next) {
    if (grammar_arena_is_sound(self->memory))
        self->nodes.items[fork].next = next;
}

static int32_t build(compiler *self, const regex_part *part, int32_t next);

/* The context's bit for the part's set. */
static int32_t bit_behind(compiler *self, const regex_part *part) {
    int at = 0;
    while (at < self->behind_count && (self->behind[at]->range_count != part->range_count ||
                                       memcmp(self->behind[at]->ranges, part->ranges,
                                              part->range_count * sizeof *part->ranges) != 0))
        at++;
    if (at == MAX_BEHIND)
        return grammar_arena_fail(self->memory, INGLE_ERROR_LIMIT,
                                  "it looks behind at more than %d sets", MAX_BEHIND);
    self->behind[at] = part;
    self->behind_count = MAX(self->behind_count, at + 1);
    return 1 << at;
}

/* Sets behind that are found later mean nothing to this look, so their bits are ignored. */
static int32_t build_ahead(compiler *self, const regex_part *part, int32_t next) {
    for (size_t i = 0; i < self->looks.count && grammar_arena_spend(self->memory, 1); i++)
        if (self->looks.items[i].part == part)
            return add(self, (node){AHEAD, next, (int32_t)i});
    grammar_arena *memory = self->memory;
    look_ahead look = {part};
    int32_t start = build(self, part->last, ANY_REST), known = (1 << self->behind_count) - 1;
    for (int context = 0; context < CONTEXTS; context++) {
        if (context && (!look.varies || (context > known && context != NOTHING_BEHIND))) {
            look.rests[context] = look.rests[look.varies ? context & known : 0];
            continue;
        }
        const automaton *seen = determinize(self, start, context);
        look.varies |= self->has_met_context;
        look.rests[context] = part->kind == REGEX_AHEAD
                                  ? seen
                                  : automaton_without(memory, automaton_anything(memory), seen);
    }
    return LIST_ADD(memory, self->looks, look)
               ? add(self, (node){AHEAD, next, (int32_t)self->looks.count - 1})
               : NO_WAY;
}

static int32_t build_repeat(compiler *self, const regex_part *part, int32_t next) {
    int32_t start = next;
    if (part->max == UNBOUNDED) {
        start = add(self, (node){FORK, NO_WAY, next});
        set_next(self, start, build(self, part->last, start));
    } else {
        for (int32_t i = part->min; i < part->max && grammar_arena_is_sound(self->memory); i++)
            start = either(self, build(self, part->last, start), next);
    }
    for (int32_t i = 0; i < part->min && grammar_arena_is_sound(self->memory); i++)
        start = build(self, part->last, start);
    return start;
}

/* Returns the node from which `part` matches and then goes on to `next`. */
static int32_t build(compiler *self, const regex_part *part, int32_t next) {
    if (!grammar_arena_spend(self->memory, 4))
        return NO_WAY;
    int32_t start = part->kind == REGEX_CHOICE ? NO_WAY : next;
    switch (part->kind) {
    case REGEX_SET:
        return add(self, (node){SET, next, 0, part->ranges, part->range_count});
    case REGEX_START:
    case REGEX_END:
        return add(self, (node){part->kind == REGEX_START ? AT_START : AT_END, next});
    case REGEX_BEHIND:
        return add(self, (node){BEHIND, next, bit_behind(self, part)});
    case REGEX_REPEAT:
        return build_repeat(self, part, next);
    case REGEX_AHEAD:
    case REGEX_NOT_AHEAD:
        return build_ahead(self, part, next);
    default:
        for (const regex_part *child = part->last; child; child = child->previous)
            start = part->kind == REGEX_CHOICE ? either(self, build(self, child, next), start)
                                               : build(self, child, start);
        return start;
    }
}

/* ---- Counts ---------------------------------------------------------------------------------- */

/* How many characters the part matches, or -1 if that varies. If `counted` is given, one large
 * count whose part has a fixed length is put there, and adds nothing. */
static int64_t measure(regex_part *part, regex_part **counted) {
    int64_t length = part->kind == REGEX_SET;
    if (part->kind == REGEX_REPEAT) {
        int64_t each = measure(part->last, NULL);
        bool is_large = (part->max == UNBOUNDED ? part->min : part->max) >= LARGE_COUNT;
        if (counted && !*counted && each > 0 && is_large) {
            *counted = part;
            return 0;
        }
        return part->min == part->max && each >= 0 ? MIN(each * part->min, UNBOUNDED) : -1;
    }
    if (part->kind != REGEX_SEQUENCE && part->kind != REGEX_CHOICE)
        return length;
    bool is_choice = part->kind == REGEX_CHOICE && part->last->previous;
    for (regex_part *child = part->last; child; child = child->previous) {
        int64_t own = measure(child, is_choice ? NULL : counted);
        if (own < 0 || (is_choice && child != part->last && own != length))
            return -1;
        length = is_choice ? own : MIN(length + own, UNBOUNDED);
    }
    return length;
}

static bool is_anchored(const regex_part *whole) {
    const regex_part *last = whole->last->previous ? NULL : whole->last->last, *first = last;
    while (first && first->previous)
        first = first->previous;
    return last && first->kind == REGEX_START && last->kind == REGEX_END;
}

/* Where the text's length gives the count of a repeat, that becomes endless. */
static text_set lift_count(regex_part *whole) {
    regex_part *counted = NULL;
    int64_t fixed = measure(whole, &counted);
    if (fixed < 0 || !counted)
        return (text_set){.max = UNBOUNDED};
    int64_t each = measure(counted->last, NULL);
    text_set texts = {NULL, (int32_t)MIN(fixed + each * counted->min, UNBOUNDED - 1),
                      (int32_t)MIN(fixed + each * counted->max, UNBOUNDED)};
    counted->min = 0;
    counted->max = UNBOUNDED;
    return texts;
}

text_set regex_compile(grammar_arena *memory, const char *text, size_t size, unsigned mode) {
    regex_part any = {REGEX_SET, .ranges = &every_character, 1};
    regex_part skipped = {REGEX_REPEAT, &any, .max = UNBOUNDED};
    regex_part *whole = regex_parse(memory, text, size, mode & REGEX_POSSIBLE);
    text_set texts = {.max = UNBOUNDED};
    if (!whole)
        return texts;
    if (mode & REGEX_COUNTED && (mode & REGEX_WHOLE || is_anchored(whole)))
        texts = lift_count(whole);
    compiler self = {memory, .closure = 1};
    add(&self, (node){FAIL});
    add(&self, (node){MATCHED, ANY_REST, 0, &every_character, 1});
    int32_t start = mode & REGEX_WHOLE ? build(&self, whole, add(&self, (node){AT_END, ANY_REST}))
                                       : build(&self, &skipped, build(&self, whole, ANY_REST));
    texts.machine = determinize(&self, start, NOTHING_BEHIND);
    numbering_free(&self.threads);
    free(self.nodes.items);
    free(self.looks.items);
    free(self.pending.items);
    free(self.key.items);
    free(self.cuts.items);
    return texts;
}
