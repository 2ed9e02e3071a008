/* The filters of lists, dicts and whatever else can be iterated over. */
#include "template/builtin.h"

static value no_item(const char *filter) {
    return value_undefined(text_of(filter), "was applied to an empty sequence");
}

/* Follows an attribute such as "function.name" or "pair.0". With none, gives the item itself. */
static value follow(runtime *run, value item, value path, value fallback) {
    if (path.kind != VALUE_STRING)
        return value_is_given(path) ? operator_item(run, item, path) : item;
    for (size_t start = 0, end; start <= path.size; start = end + 1) {
        int64_t index = 0;
        for (end = start; end < path.size && path.text[end] != '.'; end++) {
            int digit = path.text[end] - '0';
            bool fits = index >= 0 && index < INT32_MAX && digit >= 0 && digit <= 9;
            index = fits ? index * 10 + digit : -1;
        }
        runtime_scan(run, end - start);
        value key = index >= 0 && end > start ? value_integer(index) : text_part(path, start, end);
        item = operator_item(run, item, key);
        if (item.kind == VALUE_UNDEFINED && value_is_given(fallback))
            item = fallback;
    }
    return item;
}

static value fold_case(runtime *run, value key, value case_sensitive) {
    bool folds = key.kind == VALUE_STRING && !value_truth(case_sensitive);
    return folds ? text_change_case(run, key, TEXT_LOWER) : key;
}

/* What each item is compared by. */
static value keys_of(runtime *run, value items, value path, value case_sensitive) {
    value keys = value_of(VALUE_LIST);
    for (size_t i = 0; i < items.size; i++) {
        value key = follow(run, list_at(items, i), path, (value){0});
        list_add(run, &keys, fold_case(run, key, case_sensitive));
    }
    return keys;
}

static value filter_length(runtime *run, const call *given) {
    return value_integer((int64_t)value_length(run, given->self));
}

static value filter_list(runtime *run, const call *given) {
    value list = value_of(VALUE_LIST);
    if (given->self.kind == VALUE_LIST)
        return given->self;
    list_extend(run, &list, given->self);
    return list;
}

/* The variant is the index: 0 or -1. */
static value filter_end(runtime *run, const call *given) {
    value self = given->self;
    if (self.kind == VALUE_STRING)
        return operator_item(run, self, value_integer(given->variant));
    value items = value_items(run, self);
    if (!items.size)
        return no_item(given->variant ? "last" : "first");
    if (self.kind == VALUE_GENERATOR && given->variant == 0) /* it gives up only one */
        *self.taken -= items.size - 1;
    return list_at(items, given->variant ? items.size - 1 : 0);
}

static value filter_reverse(runtime *run, const call *given) {
    value self = given->self, backward = value_integer(-1), missing = {0};
    if (self.kind == VALUE_STRING)
        return operator_slice(run, self, missing, missing, backward);
    value reversed = operator_slice(run, filter_list(run, given), missing, missing, backward);
    return self.kind == VALUE_GENERATOR ? reversed : list_generator(run, reversed);
}

static value filter_join(runtime *run, const call *given) {
    value items = value_items(run, given->self), text = text_of("");
    value separator = print_string(run, given->named[0]);
    runtime_spend(run, items.size);
    for (size_t i = 0; i < items.size; i++) {
        if (i)
            text_add(run, &text, separator);
        value item = follow(run, list_at(items, i), given->named[1], (value){0});
        text_add(run, &text, print_string(run, item));
    }
    return text;
}

static value filter_items(runtime *run, const call *given) {
    if (given->self.kind == VALUE_UNDEFINED)
        return list_generator(run, value_of(VALUE_LIST));
    return list_generator(run, dict_view(run, value_need_dict(run, given->self), VALUE_ITEMS));
}

static value filter_sum(runtime *run, const call *given) {
    value terms = keys_of(run, value_items(run, given->self), given->named[0], value_boolean(true));
    value sum = value_or(given->named[1], value_integer(0));
    for (size_t i = 0; i < terms.size; i++)
        sum = operator_apply(run, OPERATOR_ADD, sum, terms.items[i]);
    return sum;
}

/* ---- Order ----------------------------------------------------------------------------------- */

static value filter_sort(runtime *run, const call *given) {
    value items = value_items(run, given->self), keys = value_of(VALUE_LIST);
    value paths = value_of(VALUE_LIST);
    if (given->named[2].kind == VALUE_STRING)
        paths = text_split(run, given->named[2], text_of(","), -1, false);
    else
        list_add(run, &paths, given->named[2]);
    for (size_t i = 0; i < items.size; i++) {
        value key = value_of(VALUE_LIST);
        for (size_t j = 0; j < paths.size; j++) {
            value part = follow(run, list_at(items, i), paths.items[j], (value){0});
            list_add(run, &key, fold_case(run, part, given->named[1]));
        }
        list_add(run, &keys, key);
    }
    return operator_sort(run, items, keys, value_truth(given->named[0]));
}

static value filter_dict_sort(runtime *run, const call *given) {
    value pairs = dict_view(run, value_need_dict(run, given->self), VALUE_ITEMS);
    value by = value_or(given->named[1], text_of("key"));
    if (!text_is(by, "key") && !text_is(by, "value"))
        runtime_fail(run, "a dict is sorted by 'key' or by 'value'");
    value keys = keys_of(run, pairs, value_integer(text_is(by, "value")), given->named[0]);
    return operator_sort(run, pairs, keys, value_truth(given->named[2]));
}

/* The variant is the order in which a better item stands to the best so far. */
static value filter_extreme(runtime *run, const call *given) {
    value items = value_items(run, given->self);
    value keys = keys_of(run, items, given->named[1], given->named[0]);
    size_t best = 0;
    for (size_t i = 1; i < keys.size; i++)
        if (value_compare(run, keys.items[i], keys.items[best]) == given->variant)
            best = i;
    return items.size ? list_at(items, best) : no_item(given->variant < 0 ? "min" : "max");
}

static value filter_unique(runtime *run, const call *given) {
    value items = value_items(run, given->self);
    value keys = keys_of(run, items, given->named[1], given->named[0]);
    dict *firsts = dict_new(run);
    for (size_t i = 0; i < keys.size; i++)
        if (!dict_find(run, firsts, keys.items[i]))
            dict_set(run, firsts, keys.items[i], list_at(items, i));
    return list_generator(run, dict_view(run, firsts, VALUE_VALUES));
}

/* ---- Grouping -------------------------------------------------------------------------------- */

static value filter_group(runtime *run, const call *given) {
    value items = value_items(run, given->self), keys = value_of(VALUE_LIST);
    value path = given->named[0], fallback = given->named[1], groups = value_of(VALUE_LIST);
    for (size_t i = 0; i < items.size; i++)
        list_add(run, &keys,
                 fold_case(run, follow(run, list_at(items, i), path, fallback), given->named[2]));
    items = operator_sort(run, items, keys, false);
    keys = operator_sort(run, keys, keys, false);
    for (size_t i = 0; i < items.size;) {
        value members = value_of(VALUE_LIST);
        do
            list_add(run, &members, items.items[i++]);
        while (i < items.size && value_equal(run, keys.items[i - 1], keys.items[i]));
        value group = list_pair(run, follow(run, members.items[0], path, fallback), members);
        group.is_group = true;
        list_add(run, &groups, group);
    }
    return groups;
}

static int64_t need_positive(runtime *run, value count) {
    if (value_need_integer(run, count) < 1)
        runtime_fail(run, "the count must be at least 1");
    return count.integer;
}

/* Rows of a given length. */
static value filter_batch(runtime *run, const call *given) {
    value items = value_items(run, given->self), rows = value_of(VALUE_LIST);
    int64_t length = need_positive(run, given->named[0]);
    for (size_t i = 0; i < items.size;) {
        value row = value_of(VALUE_LIST);
        while (row.size < length && (i < items.size || value_is_given(given->named[1])))
            list_add(run, &row, i < items.size ? list_at(items, i++) : given->named[1]);
        list_add(run, &rows, row);
    }
    return list_generator(run, rows);
}

/* A given number of columns. */
static value filter_slice(runtime *run, const call *given) {
    value items = value_items(run, given->self), columns = value_of(VALUE_LIST);
    int64_t count = need_positive(run, given->named[0]);
    for (size_t i = 0; columns.size < count;) {
        value column = value_of(VALUE_LIST);
        bool is_long = columns.size < items.size % count;
        while (column.size < items.size / count + is_long)
            list_add(run, &column, list_at(items, i++));
        if (!is_long && value_is_given(given->named[1]))
            list_add(run, &column, given->named[1]);
        list_add(run, &columns, column);
    }
    return list_generator(run, columns);
}

/* ---- Filters that call a filter or a test ---------------------------------------------------- */

/* Calls the builtin that argument number `at` names, with the arguments after it. */
static value delegate(runtime *run, const call *given, size_t at, bool is_test, value item) {
    value name = value_need_string(run, given->positional.items[at]);
    const builtin *callee = is_test ? builtin_find(builtin_tests, name) : builtin_filter(name);
    if (!callee)
        runtime_fail(run, "there is no %s named '%.*s'", is_test ? "test" : "filter",
                     TEXT_QUOTE(name));
    call inner = {.self = item, .positional = given->positional, .keywords = given->keywords};
    inner.positional.items += at + 1;
    inner.positional.size -= (uint32_t)at + 1;
    runtime_enter(run);
    value result = builtin_call(run, callee, &inner);
    runtime_leave(run);
    return result;
}

static value keyword(runtime *run, const call *given, const char *name) {
    const value *found = given->keywords ? dict_find(run, given->keywords, text_of(name)) : NULL;
    return found ? *found : (value){0};
}

/* These filters take anything false, such as none, for an empty list. */
static value items_if_any(runtime *run, value iterable) {
    return value_truth(iterable) ? value_items(run, iterable) : value_of(VALUE_LIST);
}

static value filter_map(runtime *run, const call *given) {
    value items = items_if_any(run, given->self), results = value_of(VALUE_LIST);
    value path = keyword(run, given, "attribute"), fallback = keyword(run, given, "default");
    if (!given->positional.size && path.kind == VALUE_MISSING)
        runtime_fail(run, "'map' needs a filter or an attribute");
    for (size_t i = 0; i < items.size; i++)
        list_add(run, &results,
                 given->positional.size ? delegate(run, given, 0, false, list_at(items, i))
                                        : follow(run, list_at(items, i), path, fallback));
    return list_generator(run, results);
}

enum { SELECT = 0, REJECT = 1, BY_ATTRIBUTE = 2 };

static value filter_select(runtime *run, const call *given) {
    value items = items_if_any(run, given->self), kept = value_of(VALUE_LIST);
    size_t test_at = given->variant & BY_ATTRIBUTE ? 1 : 0;
    if (given->positional.size < test_at)
        runtime_fail(run, "the name of the attribute is missing");
    runtime_spend(run, items.size);
    for (size_t i = 0; i < items.size; i++) {
        value verdict = list_at(items, i);
        if (test_at)
            verdict = follow(run, verdict, given->positional.items[0], (value){0});
        if (given->positional.size > test_at)
            verdict = delegate(run, given, test_at, true, verdict);
        if (value_truth(verdict) != (given->variant & REJECT))
            list_add(run, &kept, list_at(items, i));
    }
    return list_generator(run, kept);
}

const builtin builtin_sequence_filters[] = {
    {"batch", filter_batch, "linecount!fill_with"},
    {"count", filter_length, ""},
    {"dictsort", filter_dict_sort, "case_sensitive by reverse"},
    {"first", filter_end, "", 0},
    {"groupby", filter_group, "attribute!default case_sensitive"},
    {"items", filter_items, ""},
    {"join", filter_join, "d attribute"},
    {"last", filter_end, "", -1},
    {"length", filter_length, ""},
    {"list", filter_list, ""},
    {"map", filter_map, "*"},
    {"max", filter_extreme, "case_sensitive attribute", 1},
    {"min", filter_extreme, "case_sensitive attribute", -1},
    {"reject", filter_select, "*", REJECT},
    {"rejectattr", filter_select, "*", REJECT | BY_ATTRIBUTE},
    {"reverse", filter_reverse, ""},
    {"select", filter_select, "*", SELECT},
    {"selectattr", filter_select, "*", SELECT | BY_ATTRIBUTE},
    {"slice", filter_slice, "slices!fill_with"},
    {"sort", filter_sort, "reverse case_sensitive attribute"},
    {"sum", filter_sum, "attribute start"},
    {"unique", filter_unique, "case_sensitive attribute"},
    {NULL},
};
