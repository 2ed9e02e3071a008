/* Lower bounds on how many distinct values a clause has. Whether an array or object can be written
 * at all is known only once the grammar is settled, so those count only where something must be. */
#include "grammar/compiler.h"

#include "base/memory.h"

enum { MAX_VARIETY_DEPTH = 4, ITEMS_COUNTED = 32 };

typedef struct variety {
    int64_t sure;
    int64_t if_any; /* if the clause has a value */
} variety;

static variety measure(schema_compiler *self, const clause *all, int32_t most, int depth);

static int32_t count_listed(schema_compiler *self, const clause *all, int32_t most) {
    LIST_OF(json_object *) found = {0};
    for (int32_t i = 0; i < clause_listed_count(all) && found.count < (size_t)most; i++) {
        json_object *value = clause_listed_value(all, i);
        size_t at = 0;
        while (at < found.count && grammar_arena_spend(self->memory, 4) &&
               !values_are_equal(found.items[at], value))
            at++;
        if (at == found.count && !clause_looks_inside(self, all, value) &&
            schema_write_listed(self, all, i))
            (void)LIST_ADD(self->memory, found, value);
    }
    free(found.items);
    return (int32_t)found.count;
}

static int64_t count_objects(schema_compiler *self, const clause *all, int32_t most, int depth) {
    if (clause_find(all, "maxProperties") || clause_find(all, "propertyNames"))
        return 1;
    bool has_least = clause_find(all, "minProperties");
    if (clause_invites_others(all) && !clause_find(all, "patternProperties")) {
        clause other = clause_member(self, all, "\1");
        if (measure(self, &other, 1, depth).sure)
            return most;
    }
    numbering names = {0};
    int64_t count = 1;
    clause_list_names(self, all, &names);
    for (size_t i = 0; i < names.keys.count && count < most; i++) {
        clause member = clause_member(self, all, names.keys.items[i].bytes);
        variety own = measure(self, &member, most, depth);
        count *= names.keys.items[i].value ? own.if_any : MAX(own.sure + !has_least, 1);
    }
    numbering_free(&names);
    return count;
}

/* Those of the shortest length that is not 0, and one for each longer length. */
static int64_t count_arrays(schema_compiler *self, const clause *all, int32_t most, int depth) {
    int32_t min = clause_count(all, "minItems"), max = clause_count(all, "maxItems");
    bool is_distinct = clause_find(all, "uniqueItems"), has_tuple = false;
    int64_t count = 1;
    if (clause_find(all, "contains") || max == 0)
        return 1;
    FOR_PARTS (part, all)
        has_tuple |= part_tuple_length(part) > 0;
    for (int32_t i = 0; i < MIN(MAX(min, 1), is_distinct ? 1 : ITEMS_COUNTED) && count < most;
         i++) {
        clause item = clause_item(self, all, i);
        variety own = measure(self, &item, most, depth);
        count *= min ? own.if_any : own.sure + 1;
    }
    return count + (is_distinct || has_tuple || (count == 1 && !min) ? 0 : max - MAX(min, 1));
}

static variety measure_case(schema_compiler *self, const clause *all, int32_t most, int depth) {
    bool is_listed = clause_listed_count(all) >= 0;
    int64_t sure = is_listed ? count_listed(self, all, most) : clause_scalar_count(self, all, most);
    unsigned types = clause_meant_types(all);
    if (sure || is_listed || depth == MAX_VARIETY_DEPTH)
        return (variety){sure, MAX(sure, 1)};
    int64_t objects = types & VALUE_OBJECT ? count_objects(self, all, most, depth + 1) : most;
    int64_t arrays = types & VALUE_ARRAY ? count_arrays(self, all, most, depth + 1) : most;
    return (variety){0, MIN(MIN(objects, arrays), most)};
}

static variety measure(schema_compiler *self, const clause *all, int32_t most, int depth) {
    clause_list cases = {0};
    variety total = {0, most};
    if (!clause_expand(self, all, ROLE_ANY_OF, self->effort.max_cases, &cases))
        total.if_any = 1;
    int64_t apart = 0; /* of the cases that are apart from all before them */
    for (size_t i = 0; i < cases.count && total.sure < most; i++) {
        variety own = measure_case(self, &cases.items[i], most, depth);
        size_t at = 0;
        while (own.sure && at < i && clauses_are_apart(self, &cases.items[at], &cases.items[i]))
            at++;
        apart += at == i ? own.sure : 0;
        total = (variety){MIN(MAX(total.sure, MAX(apart, own.sure)), most),
                          MIN(total.if_any, own.if_any)};
    }
    free(cases.items);
    return (variety){total.sure, MAX(total.sure, total.if_any)};
}

int32_t clause_variety(schema_compiler *self, const clause *all, int32_t most) {
    return (int32_t)measure(self, all, most, 0).if_any;
}
