#include "grammar/automaton.h"

#include "base/memory.h"
#include "base/utf8.h"

enum { FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

static const struct {
    uint32_t low, high;
} plain_ranges[] = {{' ', '!'},     {'#', ';'},       {'=', 'Z'},       {']', 0x84},
                    {0x86, 0x2027}, {0x202A, 0xD7FF}, {0xE000, 0xFEFE}, {0xFF00, LAST_CHARACTER}};

bool automaton_is_plain(uint32_t character) {
    size_t at = 0;
    while (at + 1 < COUNT_OF(plain_ranges) && character > plain_ranges[at].high)
        at++;
    return character >= plain_ranges[at].low;
}

static uint32_t count_plain(uint32_t low, uint32_t high) {
    uint32_t count = 0;
    for (size_t i = 0; i < COUNT_OF(plain_ranges); i++)
        if (low <= plain_ranges[i].high && high >= plain_ranges[i].low)
            count += MIN(high, plain_ranges[i].high) - MAX(low, plain_ranges[i].low) + 1;
    return count;
}

/* ---- Building -------------------------------------------------------------------------------- */

typedef struct found_edge {
    automaton_edge edge;
    int32_t from;
    int32_t next_in; /* another edge to the same state, or -1 */
} found_edge;

typedef struct found_state {
    automaton_state state;
    int32_t first_in;
    int32_t number; /* among those that are kept */
    uint32_t plain; /* characters that lead on from it */
    const automaton_state *last_from;
} found_state;

struct automaton_builder {
    grammar_arena *memory;
    numbering keys;
    LIST_OF(found_state) states;
    LIST_OF(found_edge) edges; /* in order of `from` */
    int32_t *queue;            /* room for each state */
};

static void add_range(automaton_builder *builder, automaton_edge edge) {
    int32_t from = (int32_t)builder->states.count;
    if (edge.low > edge.high)
        return;
    if (builder->edges.count) {
        found_edge *last = &builder->edges.items[builder->edges.count - 1];
        if (last->from == from && last->edge.to == edge.to && last->edge.high + 1 == edge.low) {
            last->edge.high = edge.high;
            return;
        }
    }
    if (grammar_arena_spend(builder->memory, 8))
        (void)LIST_ADD(builder->memory, builder->edges, (found_edge){edge, from});
}

void automaton_add_edge(automaton_builder *builder, uint32_t low, uint32_t high, const int32_t *key,
                        size_t count) {
    int32_t to = numbering_add(builder->memory, &builder->keys, key, count * sizeof *key);
    add_range(builder, (automaton_edge){low, MIN(high, FIRST_SURROGATE - 1), to});
    add_range(builder, (automaton_edge){MAX(low, LAST_SURROGATE + 1), high, to});
}

/* Searches backwards from the accepting states, breadth first. */
static void find_shortest(automaton_builder *builder) {
    found_state *states = builder->states.items;
    found_edge *edges = builder->edges.items;
    for (int32_t i = 0; i < (int32_t)builder->edges.count; i++) {
        edges[i].next_in = states[edges[i].edge.to].first_in;
        states[edges[i].edge.to].first_in = i;
    }
    int32_t end = 0;
    for (int32_t i = 0; i < (int32_t)builder->states.count; i++)
        if (states[i].state.shortest == 0)
            builder->queue[end++] = i;
    for (int32_t at = 0; at < end; at++) {
        const found_state *reached = &states[builder->queue[at]];
        for (int32_t in = reached->first_in; in >= 0; in = edges[in].next_in)
            if (states[edges[in].from].state.shortest == UNBOUNDED) {
                states[edges[in].from].state.shortest = reached->state.shortest + 1;
                builder->queue[end++] = edges[in].from;
            }
    }
}

static bool *plain_flag(found_state *found, bool must_end) {
    return must_end ? &found->state.ends_plain : &found->state.takes_plain;
}

/* A state lacks the flag by a fault of its own, or if a plain character leads to one that does. */
static void flag_plain(automaton_builder *builder, bool must_end) {
    found_state *states = builder->states.items;
    const found_edge *edges = builder->edges.items;
    uint32_t all = count_plain(0, LAST_CHARACTER);
    int32_t end = 0;
    for (int32_t i = 0; i < (int32_t)builder->states.count; i++)
        if (!(*plain_flag(&states[i], must_end) =
                  states[i].plain == all && states[i].state.shortest < (must_end ? 1 : UNBOUNDED)))
            builder->queue[end++] = i;
    for (int32_t at = 0; at < end; at++)
        for (int32_t in = states[builder->queue[at]].first_in; in >= 0; in = edges[in].next_in) {
            bool *flag = plain_flag(&states[edges[in].from], must_end);
            if (*flag && count_plain(edges[in].edge.low, edges[in].edge.high)) {
                *flag = false;
                builder->queue[end++] = edges[in].from;
            }
        }
}

static const automaton *keep_living(automaton_builder *builder) {
    found_state *states = builder->states.items;
    automaton *made = grammar_arena_array(builder->memory, 1, sizeof *made);
    automaton_edge *edges =
        grammar_arena_array(builder->memory, builder->edges.count, sizeof *edges);
    if (!made || !edges || states[0].state.shortest == UNBOUNDED ||
        !(made->states =
              grammar_arena_array(builder->memory, builder->states.count, sizeof *made->states)))
        return NULL;
    for (size_t i = 0; i < builder->states.count; i++)
        if (states[i].state.shortest < UNBOUNDED)
            made->states[states[i].number = made->count++] = states[i].state;
    for (size_t i = 0; i < builder->edges.count; i++) {
        const found_edge *found = &builder->edges.items[i];
        found_state *to = &states[found->edge.to];
        if (to->state.shortest == UNBOUNDED)
            continue;
        automaton_state *from = &made->states[states[found->from].number];
        if (from->edge_count++ == 0) {
            from->edges = edges;
            from->is_loop = from->shortest == 0;
        }
        from->is_loop &= found->edge.to == found->from;
        *edges++ =
            (automaton_edge){found->edge.low, found->edge.high, to->number, to->last_from == from};
        to->last_from = from;
    }
    return made;
}

static bool explore(automaton_builder *builder, automaton_rule *rule, void *user) {
    grammar_arena *memory = builder->memory;
    while (builder->states.count < builder->keys.keys.count && grammar_arena_is_sound(memory)) {
        if (builder->keys.keys.count > AUTOMATON_MAX_STATES)
            return grammar_arena_fail(memory, INGLE_ERROR_LIMIT, "it needs more than %d states",
                                      AUTOMATON_MAX_STATES);
        numbered_key key = builder->keys.keys.items[builder->states.count];
        size_t first = builder->edges.count;
        found_state found = {.first_in = -1};
        found.state.shortest =
            rule(builder, user, key.bytes, key.size / sizeof(int32_t)) ? 0 : UNBOUNDED;
        for (size_t i = first; i < builder->edges.count; i++)
            found.plain +=
                count_plain(builder->edges.items[i].edge.low, builder->edges.items[i].edge.high);
        (void)LIST_ADD(memory, builder->states, found);
    }
    return grammar_arena_is_sound(memory) && builder->states.count;
}

const automaton *automaton_build(grammar_arena *memory, automaton_rule *rule, void *user,
                                 const int32_t *key, size_t count) {
    automaton_builder builder = {memory};
    const automaton *made = NULL;
    numbering_add(memory, &builder.keys, key, count * sizeof *key);
    if (explore(&builder, rule, user) &&
        (builder.queue =
             grammar_arena_array(memory, builder.states.count, sizeof *builder.queue))) {
        find_shortest(&builder);
        flag_plain(&builder, false);
        flag_plain(&builder, true);
        made = keep_living(&builder);
    }
    numbering_free(&builder.keys);
    free(builder.states.items);
    free(builder.edges.items);
    return made;
}

/* ---- Combining ------------------------------------------------------------------------------- */

const automaton *automaton_anything(grammar_arena *memory) {
    static const automaton_edge edges[] = {{0, FIRST_SURROGATE - 1},
                                           {LAST_SURROGATE + 1, LAST_CHARACTER, .repeats = true}};
    static automaton_state state = {edges, COUNT_OF(edges), 0, true, true};
    static const automaton anything = {&state, 1};
    return grammar_arena_is_sound(memory) ? &anything : NULL;
}

typedef struct product {
    const automaton *first, *second;
    bool subtracts;
} product;

/* A key is a state of each. The second's is -1 once that has failed. */
static bool product_rule(automaton_builder *builder, void *user, const int32_t *key, size_t count) {
    const product *pair = user;
    const automaton_state *first = &pair->first->states[key[0]];
    automaton_state second =
        key[1] < 0 ? (automaton_state){.shortest = UNBOUNDED} : pair->second->states[key[1]];
    int32_t at = 0;
    for (int32_t i = 0; i < first->edge_count; i++) {
        const automaton_edge *edge = &first->edges[i];
        for (uint32_t low = edge->low, high; low <= edge->high; low = high + 1) {
            while (at < second.edge_count && second.edges[at].high < low)
                at++;
            automaton_edge other =
                at < second.edge_count ? second.edges[at] : (automaton_edge){LAST_CHARACTER + 1};
            bool is_shared = other.low <= low;
            high = MIN(edge->high, is_shared ? other.high : other.low - 1);
            if (is_shared || pair->subtracts)
                automaton_add_edge(builder, low, high,
                                   (int32_t[]){edge->to, is_shared ? other.to : -1}, count);
        }
    }
    return first->shortest == 0 && (second.shortest == 0) != pair->subtracts;
}

const automaton *automaton_both(grammar_arena *memory, const automaton *first,
                                const automaton *second) {
    const automaton *anything = automaton_anything(memory);
    if (!first || !second)
        return NULL;
    if (first == anything || second == anything)
        return first == anything ? second : first;
    return automaton_build(memory, product_rule, &(product){first, second}, (int32_t[2]){0}, 2);
}

const automaton *automaton_without(grammar_arena *memory, const automaton *kept,
                                   const automaton *lost) {
    if (!kept || !lost)
        return kept;
    return automaton_build(memory, product_rule, &(product){kept, lost, true}, (int32_t[2]){0}, 2);
}

int32_t automaton_step(const automaton_state *state, uint32_t code) {
    int32_t low = 0, high = state->edge_count;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (state->edges[middle].high < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < state->edge_count && state->edges[low].low <= code ? state->edges[low].to : -1;
}

/* `ways` has, for each state, how many texts of the length so far lead there. */
int32_t automaton_count(grammar_arena *memory, const automaton *machine, int32_t min, int32_t max,
                        int32_t most) {
    size_t count = machine ? (size_t)machine->count : 0;
    int64_t *ways = mem_array(2 * count + 1, sizeof *ways), total = 0;
    if (!ways)
        return grammar_arena_fail(memory, INGLE_ERROR_MEMORY, "out of memory");
    bool goes_on = count > 0;
    if (goes_on)
        ways[0] = 1;
    for (int64_t length = 0; goes_on && length <= max && total < most; length++) {
        int64_t *now = ways + length % 2 * count, *next = ways + (length + 1) % 2 * count;
        goes_on = false;
        for (size_t i = 0; i < count; now[i++] = 0) {
            const automaton_state *state = &machine->states[i];
            total += length >= min && state->shortest == 0 ? now[i] : 0;
            for (int32_t at = 0; now[i] && at < state->edge_count; at++) {
                const automaton_edge *edge = &state->edges[at];
                next[edge->to] = MIN(next[edge->to] + now[i] * (edge->high - edge->low + 1), most);
                goes_on = grammar_arena_spend(memory, 1);
            }
        }
        goes_on &= grammar_arena_spend(memory, (int64_t)count);
    }
    free(ways);
    return (int32_t)MIN(total, most);
}

bool automaton_accepts(const automaton *machine, const char *text, size_t size) {
    const automaton_state *state = machine ? machine->states : NULL;
    for (size_t at = 0; state && at < size;) {
        uint32_t code;
        int length = utf8_decode(text + at, size - at, &code);
        if (length <= 0)
            return false;
        at += (size_t)length;
        int32_t next = automaton_step(state, code);
        state = next < 0 ? NULL : &machine->states[next];
    }
    return state && state->shortest == 0;
}
