#include "base/hash.h" /* first, as it names a parameter `value` */

#include "template/value.h"

#include <math.h>

enum { SMALL_DICT = 8 };

value value_undefined(value name, const char *complaint) {
    return (value){
        .kind = VALUE_UNDEFINED, .size = name.size, .text = name.text, .complaint = complaint};
}

const char *value_type_name(value item) {
    static const char *const names[] = {"nothing",     "Undefined", "NoneType",  "bool",
                                        "int",         "float",     "str",       "list",
                                        "tuple",       "range",     "dict_keys", "dict_values",
                                        "dict_items",  "generator", "dict",      "Namespace",
                                        "LoopContext", "Macro",     "function"};
    _Static_assert(COUNT_OF(names) == VALUE_FUNCTION + 1, "a name for each kind");
    return names[item.kind];
}

void value_need_defined(runtime *run, value item) {
    if (item.kind == VALUE_UNDEFINED)
        runtime_fail(run, "'%.*s' %s", TEXT_QUOTE(item), item.complaint);
}

void value_reject(runtime *run, value item, const char *wanted) {
    value_need_defined(run, item);
    runtime_fail(run, "expected %s, not %s", wanted, value_type_name(item));
}

int64_t value_need_integer(runtime *run, value item) {
    if (!value_is_integer(item))
        value_reject(run, item, "an integer");
    return item.integer;
}

double value_need_real(runtime *run, value item) {
    if (!value_is_number(item))
        value_reject(run, item, "a number");
    return item.kind == VALUE_FLOAT ? item.real : (double)item.integer;
}

value value_need_string(runtime *run, value item) {
    if (item.kind != VALUE_STRING)
        value_reject(run, item, "a string");
    return item;
}

dict *value_need_dict(runtime *run, value item) {
    if (item.kind != VALUE_DICT)
        value_reject(run, item, "a mapping");
    return item.dict;
}

bool value_truth(value item) {
    if (value_is_integer(item))
        return item.integer != 0;
    if (item.kind == VALUE_FLOAT)
        return item.real != 0;
    if (item.kind == VALUE_STRING || value_is_list(item))
        return item.size > 0;
    return item.kind == VALUE_DICT ? item.dict->count > 0 : item.kind > VALUE_NONE;
}

/* ---- Comparison ------------------------------------------------------------------------------ */

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_numbers(runtime *run, value left, value right) {
    if (value_is_integer(left) && value_is_integer(right))
        return ORDER(left.integer, right.integer);
    double a = value_need_real(run, left), b = value_need_real(run, right);
    return isnan(a) || isnan(b) ? VALUE_UNORDERED : ORDER(a, b);
}

/* The number of items at the start of two lists that are equal. */
static size_t equal_items(runtime *run, value left, value right) {
    size_t count = 0;
    runtime_enter(run);
    while (count < MIN(left.size, right.size) &&
           value_equal(run, list_at(left, count), list_at(right, count)))
        count++;
    runtime_leave(run);
    runtime_spend(run, count);
    return count;
}

static bool dicts_equal(runtime *run, const dict *left, const dict *right) {
    bool equal = left->count == right->count;
    runtime_enter(run);
    for (size_t i = 0; equal && left != right && i < left->count; i++) {
        const value *other = dict_find(run, right, left->keys[i]);
        equal = other && value_equal(run, left->values[i], *other);
    }
    runtime_leave(run);
    return equal;
}

bool value_equal(runtime *run, value left, value right) {
    if (value_is_number(left) && value_is_number(right))
        return compare_numbers(run, left, right) == 0;
    if (left.kind != right.kind)
        return false;
    if (left.kind == VALUE_STRING) {
        if (left.size != right.size)
            return false;
        runtime_spend(run, left.size / 64);
        return memcmp(left.text, right.text, left.size) == 0;
    }
    if (value_is_list(left))
        return left.size == right.size && equal_items(run, left, right) == left.size;
    if (left.kind == VALUE_DICT)
        return dicts_equal(run, left.dict, right.dict);
    return left.kind <= VALUE_NONE || left.items == right.items; /* the same object */
}

int value_compare(runtime *run, value left, value right) {
    if (value_is_number(left) && value_is_number(right))
        return compare_numbers(run, left, right);
    size_t shorter = MIN(left.size, right.size);
    if (left.kind == VALUE_STRING && right.kind == VALUE_STRING) {
        runtime_scan(run, shorter);
        int order = memcmp(left.text, right.text, shorter);
        return order ? ORDER(order, 0) : ORDER(left.size, right.size);
    }
    if (left.kind == right.kind && (left.kind == VALUE_LIST || left.kind == VALUE_TUPLE)) {
        size_t same = equal_items(run, left, right);
        if (same == shorter)
            return ORDER(left.size, right.size);
        runtime_enter(run);
        int order = value_compare(run, left.items[same], right.items[same]);
        runtime_leave(run);
        return order;
    }
    value_need_defined(run, left);
    value_need_defined(run, right);
    runtime_fail(run, "cannot compare %s with %s", value_type_name(left), value_type_name(right));
}

/* ---- Lists ----------------------------------------------------------------------------------- */

size_t value_length(runtime *run, value item) {
    if (item.kind == VALUE_STRING)
        return text_length(run, item);
    if (item.kind == VALUE_DICT)
        return item.dict->count;
    if (item.kind == VALUE_UNDEFINED)
        return 0;
    if (!value_is_list(item))
        value_reject(run, item, "something with a length");
    return item.size;
}

value value_items(runtime *run, value iterable) {
    if (value_is_list(iterable))
        return iterable;
    if (iterable.kind == VALUE_DICT)
        return dict_view(run, iterable.dict, VALUE_KEYS);
    value list = value_of(VALUE_LIST);
    if (iterable.kind == VALUE_STRING) {
        iterable.markup = false;
        for (size_t at = 0; at < iterable.size;) {
            size_t start = at;
            text_next(iterable, &at);
            list_add(run, &list, text_part(iterable, start, at));
        }
    } else if (iterable.kind == VALUE_GENERATOR) {
        list.size = iterable.size - (uint32_t)*iterable.taken;
        list.items = list.size ? iterable.items + *iterable.taken : NULL;
        *iterable.taken = iterable.size;
    } else if (iterable.kind != VALUE_UNDEFINED) {
        value_reject(run, iterable, "something to iterate over");
    }
    return list;
}

void list_add(runtime *run, value *list, value item) {
    value_store *store = list->store;
    runtime_spend(run, 1);
    if (!store || store->used == store->capacity ||
        list->items + list->size != (value *)store->data + store->used) {
        size_t capacity = MAX(2 * (size_t)list->size, 2);
        store = runtime_allocate(run, 1, sizeof *store + capacity * sizeof item);
        *store = (value_store){.used = list->size, .capacity = capacity};
        if (list->size)
            memcpy(store->data, list->items, list->size * sizeof item);
        list->items = (value *)store->data;
        list->store = store;
    }
    ((value *)store->data)[store->used++] = item;
    list->size++;
}

void list_extend(runtime *run, value *list, value iterable) {
    value more = value_items(run, iterable);
    for (size_t i = 0; i < more.size; i++)
        list_add(run, list, list_at(more, i));
}

value list_pair(runtime *run, value first, value second) {
    value pair = value_of(VALUE_TUPLE);
    list_add(run, &pair, first);
    list_add(run, &pair, second);
    return pair;
}

value list_generator(runtime *run, value list) {
    list.taken = runtime_allocate(run, 1, sizeof *list.taken);
    return value_as(list, VALUE_GENERATOR);
}

/* ---- Dicts ----------------------------------------------------------------------------------- */

dict *dict_new(runtime *run) {
    return runtime_allocate(run, 1, sizeof(dict));
}

/* Equal keys hash alike, as 1, 1.0 and true do. */
static uint64_t hash_key(runtime *run, value key) {
    uint64_t hash = 0;
    if (key.kind == VALUE_STRING) {
        runtime_spend(run, key.size / 2);
        for (size_t i = 0; i < key.size; i++)
            hash = hash * 0x100000001B3u + (uint8_t)key.text[i];
    } else if (value_is_number(key)) {
        double real = value_need_real(run, key) + 0.0; /* no negative zero */
        memcpy(&hash, &real, sizeof hash);
    }
    return hash_mix(hash);
}

/* The slot that holds the key, or else the empty one where it belongs. */
static uint32_t *find_slot(runtime *run, const dict *entries, value key) {
    for (uint64_t probe = hash_key(run, key);; probe++) {
        uint32_t *slot = &entries->slots[probe & (2 * entries->capacity - 1)];
        runtime_spend(run, 1);
        if (!*slot || value_equal(run, entries->keys[*slot - 1], key))
            return slot;
    }
}

value *dict_find(runtime *run, const dict *entries, value key) {
    if (!entries->values)
        return NULL;
    if (entries->slots) {
        uint32_t slot = *find_slot(run, entries, key);
        return slot ? &entries->values[slot - 1] : NULL;
    }
    runtime_spend(run, 1);
    for (size_t i = 0; i < entries->count; i++)
        if (value_equal(run, entries->keys[i], key))
            return &entries->values[i];
    return NULL;
}

static void dict_grow(runtime *run, dict *entries) {
    uint32_t capacity = MAX(2 * entries->capacity, 4);
    value *keys = runtime_allocate(run, capacity, 2 * sizeof *keys);
    for (size_t i = 0; i < entries->count; i++) {
        keys[i] = entries->keys[i];
        keys[capacity + i] = entries->values[i];
    }
    *entries = (dict){keys, keys + capacity, NULL, entries->count, capacity};
    if (capacity <= SMALL_DICT)
        return;
    entries->slots = runtime_allocate(run, capacity, 2 * sizeof *entries->slots);
    for (uint32_t i = 0; i < entries->count; i++)
        *find_slot(run, entries, keys[i]) = i + 1;
}

value dict_need_key(runtime *run, value key) {
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        value_reject(run, key, "something that can be a key");
    return key;
}

void dict_set(runtime *run, dict *entries, value key, value item) {
    value *place = dict_find(run, entries, dict_need_key(run, key));
    if (!place) {
        if (!entries->values || entries->count == entries->capacity)
            dict_grow(run, entries);
        if (entries->slots)
            *find_slot(run, entries, key) = entries->count + 1;
        entries->keys[entries->count] = key;
        place = &entries->values[entries->count++];
    }
    *place = item;
}

value dict_view(runtime *run, const dict *entries, value_kind view) {
    value list = value_of(view);
    if (view == VALUE_ITEMS) {
        for (size_t i = 0; i < entries->count; i++)
            list_add(run, &list, list_pair(run, entries->keys[i], entries->values[i]));
    } else {
        list.items = view == VALUE_KEYS ? entries->keys : entries->values;
        list.size = entries->count;
    }
    return list;
}
