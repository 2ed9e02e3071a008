/* Arithmetic, membership, subscripts and order, by Python's rules. */
#include "template/builtin.h"

#include <math.h>

static _Noreturn void overflow(runtime *run) {
    runtime_exceed(run, 64, "bits in an integer");
}

static int64_t integer_power(runtime *run, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(result, base, &result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            overflow(run);
    return result;
}

static int64_t integer_arithmetic(runtime *run, operator_kind operation, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflowed = false;
    if (operation == OPERATOR_ADD) {
        overflowed = __builtin_add_overflow(a, b, &result);
    } else if (operation == OPERATOR_SUBTRACT) {
        overflowed = __builtin_sub_overflow(a, b, &result);
    } else if (operation == OPERATOR_MULTIPLY) {
        overflowed = __builtin_mul_overflow(a, b, &result);
    } else if (operation == OPERATOR_POWER) {
        result = integer_power(run, a, b);
    } else if (b == 0) {
        runtime_fail(run, "division by zero");
    } else if (b == -1) { /* C traps on the most negative number */
        overflowed = operation != OPERATOR_MODULO && __builtin_mul_overflow(a, b, &result);
    } else {
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = operation == OPERATOR_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflowed)
        overflow(run);
    return result;
}

static double real_arithmetic(runtime *run, operator_kind operation, double a, double b) {
    if (operation == OPERATOR_ADD || operation == OPERATOR_SUBTRACT)
        return operation == OPERATOR_ADD ? a + b : a - b;
    if (operation == OPERATOR_MULTIPLY)
        return a * b;
    if (operation == OPERATOR_POWER ? a == 0 && b < 0 : b == 0)
        runtime_fail(run, "division by zero");
    if (operation == OPERATOR_POWER || operation == OPERATOR_DIVIDE)
        return operation == OPERATOR_POWER ? pow(a, b) : a / b;
    double remainder = fmod(a, b);
    bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    if (operation == OPERATOR_MODULO)
        return copysign(remainder + (rounded_up ? b : 0), b);
    double quotient = (a - remainder) / b - rounded_up, whole = floor(quotient);
    return copysign(whole + (quotient - whole > 0.5), a / b);
}

static value arithmetic(runtime *run, operator_kind operation, value left, value right) {
    value result;
    if (value_is_integer(left) && value_is_integer(right) && operation != OPERATOR_DIVIDE &&
        (operation != OPERATOR_POWER || right.integer >= 0))
        result = value_integer(integer_arithmetic(run, operation, left.integer, right.integer));
    else
        result = value_float(real_arithmetic(run, operation, value_need_real(run, left),
                                             value_need_real(run, right)));
    result.origin = MAX(left.origin, right.origin);
    return result;
}

static bool contains(runtime *run, value container, value item) {
    if (container.kind == VALUE_STRING)
        return text_find(run, container, value_need_string(run, item), 0) != TEXT_NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return dict_find(run, container.dict, dict_need_key(run, item)) != NULL;
    value items = value_items(run, container);
    for (size_t i = 0; i < items.size; i++) {
        runtime_spend(run, 1);
        if (!value_equal(run, list_at(items, i), item))
            continue;
        if (container.kind == VALUE_GENERATOR) /* it stops at the match */
            *container.taken -= items.size - i - 1;
        return true;
    }
    return false;
}

static bool holds(runtime *run, operator_kind relation, value left, value right) {
    if (relation == OPERATOR_EQUAL || relation == OPERATOR_NOT_EQUAL)
        return value_equal(run, left, right) == (relation == OPERATOR_EQUAL);
    if (relation == OPERATOR_IN || relation == OPERATOR_NOT_IN)
        return contains(run, right, left) == (relation == OPERATOR_IN);
    int order = value_compare(run, left, right);
    if (order == 0)
        return relation == OPERATOR_LESS_EQUAL || relation == OPERATOR_GREATER_EQUAL;
    return order == (relation == OPERATOR_LESS || relation == OPERATOR_LESS_EQUAL ? -1 : 1);
}

static bool is_sequence(value item) {
    return item.kind == VALUE_STRING || item.kind == VALUE_LIST || item.kind == VALUE_TUPLE;
}

static value concatenate(runtime *run, value left, value right) {
    if (left.kind != VALUE_STRING)
        list_extend(run, &left, right);
    else if (left.markup || right.markup) { /* markup escapes whatever is added to it */
        left = text_escape(run, left);
        text_add(run, &left, text_escape(run, right));
    } else
        text_add(run, &left, right);
    return left;
}

static value repeat(runtime *run, value sequence, int64_t count) {
    value result = sequence;
    result.size = 0;
    if (sequence.kind == VALUE_STRING)
        text_add_repeated(run, &result, sequence, count);
    else
        for (int64_t i = 0; sequence.size && i < count; i++)
            list_extend(run, &result, sequence);
    return result;
}

value operator_apply(runtime *run, operator_kind operation, value left, value right) {
    static const char *const symbols[] = {"+", "-", "~", "*", "/", "//", "%", "**"};
    if (operation <= OPERATOR_NOT_IN)
        return value_boolean(holds(run, operation, left, right));
    if (operation == OPERATOR_JOIN) {
        value text = print_string(run, left);
        text.markup = false;
        text_add(run, &text, print_string(run, right));
        return text;
    }
    if (value_is_number(left) && value_is_number(right))
        return arithmetic(run, operation, left, right);
    if (operation == OPERATOR_ADD && left.kind == right.kind && is_sequence(left))
        return concatenate(run, left, right);
    if (operation == OPERATOR_MULTIPLY && is_sequence(left) && value_is_integer(right))
        return repeat(run, left, right.integer);
    if (operation == OPERATOR_MULTIPLY && is_sequence(right) && value_is_integer(left))
        return repeat(run, right, left.integer);
    if (operation == OPERATOR_MODULO && left.kind == VALUE_STRING)
        return format_percent(run, left, right);
    value_need_defined(run, left);
    value_need_defined(run, right);
    runtime_fail(run, "cannot apply '%s' to %s and %s", symbols[operation - OPERATOR_ADD],
                 value_type_name(left), value_type_name(right));
}

/* ---- Subscripts ------------------------------------------------------------------------------ */

static value find_item(runtime *run, value object, value key) {
    const value *found = NULL;
    if (object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE) {
        found = dict_find(run, object.dict, key);
    } else if (object.kind == VALUE_LOOP) {
        return loop_attribute(run, object.loop, key);
    } else if (object.is_group && object.size == 2 &&
               (text_is(key, "grouper") || text_is(key, "list"))) {
        found = &object.items[text_is(key, "list")];
    } else if (value_is_integer(key) && object.kind == VALUE_STRING) {
        bool backward = key.integer < 0;
        size_t near =
            key.integer == -1 ? object.size : text_offset(run, object, key.integer + backward);
        size_t far = near;
        if (near != (backward ? 0 : object.size)) {
            (backward ? text_previous : text_next)(object, &far);
            return text_part(object, MIN(near, far), MAX(near, far));
        }
    } else if (value_is_integer(key) && object.kind >= VALUE_LIST && object.kind <= VALUE_RANGE) {
        int64_t index = key.integer < 0 ? key.integer + object.size : key.integer;
        if (index >= 0 && index < object.size)
            return list_at(object, (size_t)index);
    }
    return found ? *found : value_of(VALUE_MISSING);
}

static value find_method(runtime *run, value object, value name) {
    const builtin *method = builtin_method(object, name);
    if (method && !method->function)
        return value_undefined(name, "would change its object, which templates may not do");
    return method ? builtin_bind(run, method, object) : value_of(VALUE_MISSING);
}

static value absent(value key) {
    return value_undefined(key.kind == VALUE_STRING ? key : text_of("[]"),
                           "asks for an item or attribute that the object does not have");
}

value operator_attribute(runtime *run, value object, value name) {
    value_need_defined(run, object);
    value found = find_method(run, object, name);
    if (found.kind == VALUE_MISSING)
        found = find_item(run, object, name);
    return found.kind == VALUE_MISSING ? absent(name) : found;
}

value operator_item(runtime *run, value object, value key) {
    value_need_defined(run, object);
    value found = find_item(run, object, key);
    if (found.kind == VALUE_MISSING && key.kind == VALUE_STRING)
        found = find_method(run, object, key);
    return found.kind == VALUE_MISSING ? absent(key) : found;
}

static int64_t slice_bound(runtime *run, value bound, int64_t size, bool backward,
                           int64_t fallback) {
    if (!value_is_given(bound))
        return fallback;
    int64_t index = value_need_integer(run, bound);
    index += index < 0 ? size : 0;
    return MIN(MAX(index, -backward), size - backward);
}

static value slice_list(runtime *run, value list, value start, value stop, int64_t stride) {
    bool backward = stride < 0;
    int64_t size = list.size;
    int64_t first = slice_bound(run, start, size, backward, backward ? size - 1 : 0);
    int64_t end = slice_bound(run, stop, size, backward, backward ? -1 : size);
    if (stride == 1 && list.kind != VALUE_RANGE && first < end) {
        list.items += first;
        list.size = (uint32_t)(end - first);
        return list;
    }
    value result = value_of(list.kind == VALUE_TUPLE ? VALUE_TUPLE : VALUE_LIST);
    for (int64_t i = first; backward ? i > end : i < end; i += stride)
        list_add(run, &result, list_at(list, (size_t)i));
    return result;
}

value operator_slice(runtime *run, value object, value start, value stop, value step) {
    int64_t stride = value_is_given(step) ? value_need_integer(run, step) : 1;
    stride = MIN(MAX(stride, INT32_MIN), INT32_MAX);
    if (stride == 0)
        runtime_fail(run, "the step of a slice must not be zero");
    if (object.kind >= VALUE_LIST && object.kind <= VALUE_RANGE)
        return slice_list(run, object, start, stop, stride);
    if (object.kind != VALUE_STRING)
        value_reject(run, object, "a string or a list to slice");
    if (stride == 1) {
        size_t first =
            value_is_given(start) ? text_offset(run, object, value_need_integer(run, start)) : 0;
        size_t end = value_is_given(stop) ? text_offset(run, object, value_need_integer(run, stop))
                                          : object.size;
        return text_part(object, first, MAX(first, end));
    }
    value characters = slice_list(run, value_items(run, object), start, stop, stride);
    value text = text_part(object, 0, 0);
    for (size_t i = 0; i < characters.size; i++)
        text_add(run, &text, characters.items[i]);
    return text;
}

/* ---- Order ----------------------------------------------------------------------------------- */

value operator_sort(runtime *run, value list, value keys, bool reverse) {
    size_t count = list.size;
    uint32_t *order = runtime_allocate(run, count, 2 * sizeof *order), *merged = order + count;
    for (uint32_t i = 0; i < count; i++)
        order[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        runtime_spend(run, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count), end = MIN(middle + width, count);
            for (size_t left = start, right = middle, to = start; to < end; to++) {
                bool take_right = left == middle ||
                                  (right < end &&
                                   value_compare(run, list_at(keys, order[right]),
                                                 list_at(keys, order[left])) == (reverse ? 1 : -1));
                merged[to] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    value sorted = value_of(VALUE_LIST);
    for (size_t i = 0; i < count; i++)
        list_add(run, &sorted, list_at(list, order[i]));
    return sorted;
}
