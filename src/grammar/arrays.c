#include "grammar/compiler.h"

#include "base/memory.h"

enum { MAX_CONTAINS = 4, MAX_COUNTED_ITEMS = 256 };

typedef struct array_writer {
    schema_compiler *compiler;
    const clause *all;
    int32_t min, max, named;
    bool is_distinct;
    term comma, close;
    struct demand {
        json_object *schema;
        int32_t min, max;
    } demands[MAX_CONTAINS];
    int demand_count;
} array_writer;

/* ---- Items ----------------------------------------------------------------------------------- */

static json_object *tuple_of(const clause_part *part) {
    json_object *items = part_get(part, "items");
    return json_object_is_type(items, json_type_array) ? items : part_get(part, "prefixItems");
}

size_t part_tuple_length(const clause_part *part) {
    return json_length(tuple_of(part));
}

json_object *part_item(const clause_part *part, size_t index) {
    json_object *items = part_get(part, "items");
    if (index < part_tuple_length(part))
        return json_object_array_get_idx(tuple_of(part), index);
    return json_object_is_type(items, json_type_array) ? part_get(part, "additionalItems") : items;
}

/* A draft that lacks prefixItems has `items` apply from the first item on. */
clause clause_item(schema_compiler *self, const clause *array, int32_t index) {
    clause item = clause_inside(array);
    unsigned evaluated = 0;
    FOR_PARTS (part, array) {
        json_object *schema = part_item(part, (size_t)index);
        clause_add(self, &item, schema);
        if (self->draft < DRAFT_2020 && part_get(part, "prefixItems") &&
            !schema_is_derived(part->schema))
            schema = part_item(&(clause_part){part->schema, ROLE_OWN, (uint16_t)self->draft},
                               (size_t)index);
        clause_add(self, &item, schema);
        evaluated |= schema ? part->watchers : 0;
    }
    clause_add_unevaluated(self, &item, array, "unevaluatedItems", evaluated);
    return item;
}

static term write_item(const array_writer *self, const clause *item, int32_t index) {
    schema_compiler *compiler = self->compiler;
    return term_then(compiler->rules, index ? self->comma : compiler->space,
                     clause_rule(compiler, item));
}

static term write_item_at(const array_writer *self, int32_t index) {
    clause item = clause_item(self->compiler, self->all, index);
    return write_item(self, &item, index);
}

static term write_items(const array_writer *self) {
    grammar *rules = self->compiler->rules;
    int32_t min = self->min, max = self->max, first = MIN(MAX(self->named, 1), max);
    term rest = term_repeat(rules, first < max ? write_item_at(self, first) : TERM_NEVER,
                            MAX(min - first, 0), max == UNBOUNDED ? max : max - first);
    for (int32_t i = first - 1; i >= 0 && grammar_arena_is_sound(&rules->memory); i--) {
        rest =
            TERM_JOIN(rules, write_item_at(self, i), rest, i ? TERM_EMPTY : self->compiler->space);
        rest = i < min ? rest : term_maybe(rules, rest);
    }
    return term_then(rules, rest, self->close);
}

/* ---- contains -------------------------------------------------------------------------------- */

/* How many items have come, and how many of them meet each demand; each only as far as it matters.
 */
typedef struct tally {
    int32_t index, counts[MAX_CONTAINS];
} tally;

static term tally_rule(const array_writer *self, numbering *tallies, const tally *so_far) {
    int32_t number = numbering_add(self->compiler->memory, tallies, so_far, sizeof *so_far);
    if (number >= 0 && !tallies->keys.items[number].value)
        tallies->keys.items[number].value = term_rule(self->compiler->rules);
    return number < 0 ? TERM_NEVER : tallies->keys.items[number].value;
}

/* An item that counts for the demands whose bits are in `met`, and what follows. */
static term write_counted(const array_writer *self, numbering *tallies, tally next, unsigned met) {
    schema_compiler *compiler = self->compiler;
    clause item = clause_item(compiler, self->all, next.index);
    int32_t index = next.index;
    for (int i = 0; i < self->demand_count; i++) {
        const struct demand *demand = &self->demands[i];
        if (met >> i & 1 &&
            next.counts[i]++ == (demand->max == UNBOUNDED ? demand->min : demand->max))
            return TERM_NEVER;
        if (met >> i & 1)
            clause_add(compiler, &item, demand->schema);
        else if (demand->max != UNBOUNDED)
            clause_add_opposite(compiler, &item, demand->schema, ROLE_NOT);
    }
    next.index += self->max != UNBOUNDED || index < MAX(MAX(self->named, self->min), 1);
    return term_then(compiler->rules, write_item(self, &item, index),
                     tally_rule(self, tallies, &next));
}

static term write_containing(array_writer *self) {
    grammar *rules = self->compiler->rules;
    numbering tallies = {0};
    if (self->max != UNBOUNDED)
        self->max = MIN(self->max, MAX(self->min, MAX_COUNTED_ITEMS));
    term whole = tally_rule(self, &tallies, &(tally){0});
    for (size_t at = 0; at < tallies.keys.count && grammar_arena_is_sound(&rules->memory); at++) {
        tally so_far = *(const tally *)tallies.keys.items[at].bytes;
        bool may_end = so_far.index >= self->min;
        for (int i = 0; i < self->demand_count; i++)
            may_end &= so_far.counts[i] >= self->demands[i].min;
        term ways = may_end ? term_then(rules, so_far.index ? self->compiler->space : TERM_EMPTY,
                                        self->close)
                            : TERM_NEVER;
        for (unsigned met = 0; so_far.index < self->max && met < 1u << self->demand_count; met++)
            ways = term_or(rules, ways, write_counted(self, &tallies, so_far, met));
        term_define(rules, tallies.keys.items[at].value, ways);
    }
    numbering_free(&tallies);
    return whole;
}

static void add_demand(array_writer *self, const clause_part *part) {
    schema_compiler *compiler = self->compiler;
    clause own = {.count = 1, .parts = {*part}};
    struct demand demand = {part_get(part, "contains"), clause_count(&own, "minContains"),
                            clause_count(&own, "maxContains")};
    if (!part_get(part, "minContains") || compiler->draft < DRAFT_2019)
        demand.min = MAX(demand.min, 1);
    if (self->demand_count < MAX_CONTAINS)
        self->demands[self->demand_count++] = demand;
    else if (!compiler->is_lenient)
        schema_fail(compiler, part->schema, "contains", INGLE_ERROR_LIMIT,
                    "it is limited to %d for one array", MAX_CONTAINS);
}

/* ---- uniqueItems ----------------------------------------------------------------------------- */

/* Whether each item that must come has a value left, whichever the earlier items took. */
static bool has_enough_values(const array_writer *self) {
    schema_compiler *compiler = self->compiler;
    int32_t demanded = 0;
    for (int i = 0; i < self->demand_count; i++)
        demanded = (int32_t)MIN((int64_t)demanded + self->demands[i].min, UNBOUNDED);
    for (int32_t index = 0; index <= self->named && index < MAX(self->min, demanded); index++) {
        clause item = clause_item(compiler, self->all, index);
        int32_t needed = index < self->named ? index + 1 : MAX(self->min, demanded);
        for (int32_t at = 0; at < index && grammar_arena_is_sound(compiler->memory); at++) {
            clause earlier = clause_item(compiler, self->all, at);
            needed -= clauses_are_apart(compiler, &earlier, &item);
        }
        if (needed > 1 && clause_variety(compiler, &item, needed) < needed)
            return false;
    }
    for (int i = 0; i < self->demand_count; i++) {
        clause item = clause_item(compiler, self->all, 0);
        clause_add(compiler, &item, self->demands[i].schema);
        if (clause_variety(compiler, &item, self->demands[i].min) < self->demands[i].min)
            return false;
    }
    return true;
}

/* Otherwise an item could use up the value that a demand needs, without counting for it. */
static bool check_demands(const array_writer *self) {
    schema_compiler *compiler = self->compiler;
    bool is_plain = !self->named;
    for (int i = 0; i < self->demand_count; i++)
        is_plain &= self->demands[i].max == UNBOUNDED;
    if (is_plain || !self->demand_count)
        return true;
    return !compiler->is_lenient &&
           schema_fail(
               compiler, clause_find(self->all, "uniqueItems"), "uniqueItems",
               INGLE_ERROR_UNSUPPORTED,
               "it cannot be enforced together with maxContains, or with contains and a tuple");
}

/* ---- The array ------------------------------------------------------------------------------- */

term schema_write_array(schema_compiler *self, const clause *all) {
    grammar *rules = self->rules;
    array_writer writer = {self, all, clause_count(all, "minItems"), clause_count(all, "maxItems")};
    bool is_tuple = false, has_rest = false;
    FOR_PARTS (part, all) {
        writer.named = MAX(writer.named, (int32_t)part_tuple_length(part));
        is_tuple |= part_tuple_length(part) && !schema_is_derived(part->schema);
        has_rest |= part_item(part, SIZE_MAX) || part_get(part, "contains") ||
                    part_get(part, "unevaluatedItems");
        writer.is_distinct |= json_object_get_boolean(part_get(part, "uniqueItems"));
        if (part_get(part, "contains"))
            add_demand(&writer, part);
    }
    if (is_tuple && !has_rest) /* it is given no more items than it must have */
        writer.max = MIN(writer.max, MAX(writer.named, writer.min));
    writer.is_distinct = writer.is_distinct && writer.max > 1 && check_demands(&writer);
    if (writer.min > writer.max || (writer.is_distinct && !has_enough_values(&writer)))
        return TERM_NEVER;
    term guard = writer.is_distinct ? term_mark(rules, MARK_GUARD) : TERM_EMPTY;
    writer.comma = term_then(rules, guard, self->comma);
    writer.close = term_then(rules, guard, term_string(rules, "]"));
    term items = writer.demand_count ? write_containing(&writer) : write_items(&writer);
    return TERM_JOIN(rules, term_string(rules, "["),
                     writer.is_distinct ? term_mark(rules, MARK_DISTINCT) : TERM_EMPTY, items);
}
