/* Builds a nondeterministic automaton from its end backwards, then takes sets of its nodes as
 * states. What follows a look ahead is thus complete when that is reached, and the two can be
 * intersected. */
#include "grammar/regex.h"

#include "base/memory.h"

typedef enum node_kind { FAIL, MATCHED, SET, FORK, AT_START, PAST_START, AT_END } node_kind;

enum { NO_WAY, ANY_REST }; /* the first two nodes, which are FAIL and MATCHED */

typedef struct node {
    node_kind kind;
    int32_t next, other;
    const regex_range *ranges;
    size_t range_count;
    int32_t visits[2]; /* the latest closure to reach it: before the text's end, and at it */
} node;

typedef struct compiler {
    workshop *shop;
    LIST_OF(node) nodes;
    int open_loops;
    bool has_met_start;

    int32_t closure;
    LIST_OF(int32_t) pending; /* twice a node, and one more if the text must end there */
    LIST_OF(int32_t) key;     /* whether it accepts, and then its SET nodes in order */
    LIST_OF(int32_t) cuts;
} compiler;

static const regex_range every_character = {0, LAST_CHARACTER};

/* ---- Sets of nodes --------------------------------------------------------------------------- */

static int compare_numbers(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

static void reach(compiler *self, int32_t index, bool at_end) {
    int32_t *visit = &self->nodes.items[index].visits[at_end];
    if (*visit != self->closure)
        (void)LIST_ADD(self->shop, self->pending, 2 * index + at_end);
    *visit = self->closure;
}

/* Makes the key of all that the pending nodes lead to without a character. */
static void close_over(compiler *self, bool at_start) {
    bool accepts = false, has_matched = false;
    self->key.count = 0;
    if (!LIST_ADD(self->shop, self->key, 0))
        return;
    while (self->pending.count && workshop_spend(self->shop, 1)) {
        int32_t index = self->pending.items[--self->pending.count];
        const node *here = &self->nodes.items[index / 2];
        bool at_end = index % 2;
        accepts |= here->kind == MATCHED;
        has_matched |= here->kind == MATCHED && !at_end;
        self->has_met_start |= here->kind == AT_START;
        if (here->kind == SET && !at_end)
            (void)LIST_ADD(self->shop, self->key, index / 2);
        if (here->kind == FORK)
            reach(self, here->other, at_end);
        if (here->kind == FORK || here->kind == AT_END ||
            here->kind == (at_start ? AT_START : PAST_START))
            reach(self, here->next, at_end || here->kind == AT_END);
    }
    self->closure++;
    self->key.items[0] = accepts;
    if (has_matched) {
        self->key.count = 1;
        (void)LIST_ADD(self->shop, self->key, ANY_REST);
    }
    qsort(self->key.items + 1, self->key.count - 1, sizeof(int32_t), compare_numbers);
}

static bool holds(const node *set, uint32_t code) {
    size_t low = 0, high = set->range_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set->ranges[middle].high < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set->range_count && set->ranges[low].low <= code;
}

static bool subset_rule(automaton_builder *builder, void *user, const int32_t *key, size_t count) {
    compiler *self = user;
    const node *nodes = self->nodes.items;
    self->cuts.count = 0;
    for (size_t i = 1;
         i < count && workshop_spend(self->shop, 8 * (int64_t)nodes[key[i]].range_count); i++)
        for (size_t at = 0; at < nodes[key[i]].range_count; at++) {
            (void)LIST_ADD(self->shop, self->cuts, (int32_t)nodes[key[i]].ranges[at].low);
            (void)LIST_ADD(self->shop, self->cuts, (int32_t)nodes[key[i]].ranges[at].high + 1);
        }
    if (self->cuts.count)
        qsort(self->cuts.items, self->cuts.count, sizeof(int32_t), compare_numbers);
    for (size_t at = 1; at < self->cuts.count; at++) {
        uint32_t low = (uint32_t)self->cuts.items[at - 1], end = (uint32_t)self->cuts.items[at];
        if (low == end || !workshop_spend(self->shop, (int64_t)count))
            continue;
        for (size_t i = 1; i < count; i++)
            if (holds(&nodes[key[i]], low))
                reach(self, nodes[key[i]].next, false);
        if (!self->pending.count)
            continue;
        close_over(self, false);
        automaton_add_edge(builder, low, end - 1, self->key.items, self->key.count);
    }
    return key[0];
}

static const automaton *determinize(compiler *self, int32_t start, bool at_start) {
    if (!workshop_is_sound(self->shop))
        return NULL;
    reach(self, start, false);
    close_over(self, at_start);
    return automaton_build(self->shop, subset_rule, self, self->key.items, self->key.count);
}

/* ---- Nodes ----------------------------------------------------------------------------------- */

static int32_t add(compiler *self, node made) {
    if (self->nodes.count >= REGEX_MAX_NODES)
        return workshop_fail(self->shop, INGLE_ERROR_LIMIT,
                             "it has more than %d parts once its counts are written out",
                             REGEX_MAX_NODES);
    return LIST_ADD(self->shop, self->nodes, made) ? (int32_t)self->nodes.count - 1 : NO_WAY;
}

static int32_t either(compiler *self, int32_t first, int32_t second) {
    return second == NO_WAY ? first : add(self, (node){FORK, first, second});
}

static void set_next(compiler *self, int32_t fork, int32_t next) {
    if (workshop_is_sound(self->shop))
        self->nodes.items[fork].next = next;
}

static int32_t embed(compiler *self, const automaton *machine) {
    int32_t first = (int32_t)self->nodes.count, end = NO_WAY;
    if (!machine)
        return NO_WAY;
    for (int32_t i = 0; i < machine->count; i++)
        add(self, (node){FORK});
    end = add(self, (node){AT_END, ANY_REST});
    for (int32_t i = 0; i < machine->count && workshop_is_sound(self->shop); i++) {
        const automaton_state *state = &machine->states[i];
        regex_range *ranges = workshop_array(self->shop, (size_t)state->edge_count, sizeof *ranges);
        int32_t ways = state->shortest == 0 ? end : NO_WAY;
        for (int32_t at = 0; ranges && at < state->edge_count; at++) {
            const automaton_edge *edge = &state->edges[at];
            ranges[at] = (regex_range){edge->low, edge->high};
            ways = either(self, add(self, (node){SET, first + edge->to, 0, &ranges[at], 1}), ways);
        }
        set_next(self, first + i, ways);
    }
    return workshop_is_sound(self->shop) ? first : NO_WAY;
}

static int32_t build(compiler *self, const regex_part *part, int32_t next);

static int32_t build_ahead(compiler *self, const regex_part *part, int32_t next) {
    if (self->open_loops)
        return workshop_fail(self->shop, INGLE_ERROR_UNSUPPORTED,
                             "a look ahead inside an endless repeat cannot be enforced");
    int32_t condition = build(self, part->last, ANY_REST), ways[2];
    self->has_met_start = false;
    for (int at_start = 0; at_start < 2; at_start++) {
        const automaton *rest = determinize(self, next, at_start);
        const automaton *seen = determinize(self, condition, at_start);
        ways[at_start] =
            embed(self, part->kind == REGEX_AHEAD ? automaton_both(self->shop, rest, seen)
                                                  : automaton_without(self->shop, rest, seen));
        if (!self->has_met_start)
            return ways[at_start];
    }
    int32_t later = add(self, (node){PAST_START, ways[0]});
    return either(self, add(self, (node){AT_START, ways[1]}), later);
}

static int32_t build_repeat(compiler *self, const regex_part *part, int32_t next) {
    int32_t start = next;
    if (part->max == UNBOUNDED) {
        start = add(self, (node){FORK, NO_WAY, next});
        self->open_loops++;
        set_next(self, start, build(self, part->last, start));
        self->open_loops--;
    } else {
        for (int32_t i = part->min; i < part->max && workshop_is_sound(self->shop); i++)
            start = either(self, build(self, part->last, start), next);
    }
    for (int32_t i = 0; i < part->min && workshop_is_sound(self->shop); i++)
        start = build(self, part->last, start);
    return start;
}

/* Returns the node from which `part` matches and then goes on to `next`. */
static int32_t build(compiler *self, const regex_part *part, int32_t next) {
    if (!workshop_spend(self->shop, 4))
        return NO_WAY;
    int32_t start = part->kind == REGEX_CHOICE ? NO_WAY : next;
    switch (part->kind) {
    case REGEX_SET:
        return add(self, (node){SET, next, 0, part->ranges, part->range_count});
    case REGEX_START:
    case REGEX_END:
        return add(self, (node){part->kind == REGEX_START ? AT_START : AT_END, next});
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

static const automaton *compile(workshop *shop, const char *text, size_t size, bool is_whole) {
    static const regex_part any = {REGEX_SET, .ranges = &every_character, 1};
    static const regex_part skipped = {REGEX_REPEAT, &any, .max = UNBOUNDED};
    const regex_part *whole = regex_parse(shop, text, size);
    if (!whole)
        return NULL;
    compiler self = {shop, .closure = 1};
    add(&self, (node){FAIL});
    add(&self, (node){MATCHED, ANY_REST, 0, &every_character, 1});
    int32_t start = build(&self, whole, is_whole ? add(&self, (node){AT_END, ANY_REST}) : ANY_REST);
    const automaton *made =
        determinize(&self, is_whole ? start : build(&self, &skipped, start), true);
    free(self.nodes.items);
    free(self.pending.items);
    free(self.key.items);
    free(self.cuts.items);
    return made;
}

const automaton *regex_compile(workshop *shop, const char *text, size_t size) {
    return compile(shop, text, size, false);
}

const automaton *regex_compile_whole(workshop *shop, const char *text, size_t size) {
    return compile(shop, text, size, true);
}
