/* Calling builtins; the global functions; the tests. */
#include "template/builtin.h"

#include <stdio.h>
#include <time.h>

const builtin *builtin_find(const builtin *table, value name) {
    if (name.kind != VALUE_STRING || !name.size)
        return NULL;
    for (; table->name; table++)
        if (*table->name == *name.text && text_is(name, table->name))
            return table;
    return NULL;
}

const builtin *builtin_filter(value name) {
    const builtin *filter = builtin_find(builtin_value_filters, name);
    return filter ? filter : builtin_find(builtin_sequence_filters, name);
}

value builtin_bind(runtime *run, const builtin *callee, value self) {
    value *copy = runtime_allocate(run, 1, sizeof *copy);
    *copy = self;
    return (value){.kind = VALUE_FUNCTION, .builtin = callee, .self = copy};
}

value builtin_call(runtime *run, const builtin *callee, call *given) {
    given->variant = callee->variant;
    if (*callee->parameters == '*')
        return callee->function(run, given);
    size_t count = 0, keywords_taken = 0;
    for (const char *name = callee->parameters; *name; count++) {
        size_t size = strcspn(name, " !");
        value key = text_view(name, size, TEXT_TRUSTED);
        const value *keyword = given->keywords ? dict_find(run, given->keywords, key) : NULL;
        if (count < given->positional.size) {
            given->named[count] = given->positional.items[count];
        } else if (keyword) {
            given->named[count] = *keyword;
            keywords_taken++;
        } else if (name[size] == '!') {
            runtime_fail(run, "'%s' needs the argument '%.*s'", callee->name, TEXT_QUOTE(key));
        }
        name += size + (name[size] != '\0');
    }
    if (given->positional.size > count)
        runtime_fail(run, "'%s' takes at most %zu arguments", callee->name, count);
    if (given->keywords && keywords_taken < given->keywords->count)
        runtime_fail(run, "'%s' was given an unknown or repeated argument", callee->name);
    return callee->function(run, given);
}

/* ---- Global functions ------------------------------------------------------------------------ */

static value function_range(runtime *run, const call *given) {
    bool has_start = given->named[1].kind != VALUE_MISSING;
    int64_t start = has_start ? value_need_integer(run, given->named[0]) : 0;
    int64_t stop = value_need_integer(run, given->named[has_start]);
    int64_t step = value_need_integer(run, value_or(given->named[2], value_integer(1)));
    if (step == 0)
        runtime_fail(run, "the step of a range must not be zero");
    uint64_t count = 0;
    if (step > 0 && start < stop)
        count = ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1;
    else if (step < 0 && start > stop)
        count = ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1;
    if (count > TEMPLATE_MAX_RANGE)
        runtime_exceed(run, TEMPLATE_MAX_RANGE, "items in a range");
    return (value){.kind = VALUE_RANGE, .size = (uint32_t)count, .integer = start, .step = step};
}

/* The variant is the kind to make. */
static value function_dict(runtime *run, const call *given) {
    value pairs = value_of(VALUE_LIST);
    for (size_t i = 0; i < given->positional.size; i++) {
        value source = given->positional.items[i];
        value_need_defined(run, source);
        list_extend(run, &pairs,
                    source.kind == VALUE_DICT ? dict_view(run, source.dict, VALUE_ITEMS) : source);
    }
    if (given->keywords)
        list_extend(run, &pairs, dict_view(run, given->keywords, VALUE_ITEMS));
    dict *entries = dict_new(run);
    for (size_t i = 0; i < pairs.size; i++) {
        value pair = value_items(run, pairs.items[i]);
        if (pair.size != 2)
            runtime_fail(run, "a dict is made of pairs");
        dict_set(run, entries, list_at(pair, 0), list_at(pair, 1));
    }
    return value_as(value_dict(entries), given->variant);
}

/* Self is a generator of the one empty string that comes first, paired with the separator. */
static value joiner_next(runtime *run, const call *given) {
    value first = value_items(run, given->self.items[0]);
    return first.size ? first.items[0] : given->self.items[1];
}

static value function_joiner(runtime *run, const call *given) {
    static const builtin next = {"joiner", joiner_next, ""};
    value first = value_of(VALUE_LIST);
    list_add(run, &first, text_of(""));
    value separator = value_or(given->named[0], text_of(", "));
    return builtin_bind(run, &next, list_pair(run, list_generator(run, first), separator));
}

/* Self is the cycler, paired with its items. The variant says whether to go back to the first. */
static value cycler_move(runtime *run, const call *given) {
    dict *cycler = given->self.items[0].dict;
    value items = given->self.items[1], *position = dict_find(run, cycler, value_integer(0));
    value current = items.items[position->integer];
    position->integer = given->variant ? 0 : (position->integer + 1) % items.size;
    dict_set(run, cycler, text_of("current"), items.items[position->integer]);
    return given->variant ? value_of(VALUE_NONE) : current;
}

/* A namespace that keeps its position under a key which no template can assign to. */
static value function_cycler(runtime *run, const call *given) {
    static const builtin methods[] = {{"next", cycler_move, "", 0}, {"reset", cycler_move, "", 1}};
    value cycler = value_as(value_dict(dict_new(run)), VALUE_NAMESPACE);
    value items = value_of(VALUE_LIST);
    list_extend(run, &items, given->positional);
    if (!items.size)
        runtime_fail(run, "a cycler needs something to cycle through");
    dict_set(run, cycler.dict, value_integer(0), value_integer(0));
    dict_set(run, cycler.dict, text_of("current"), items.items[0]);
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        dict_set(run, cycler.dict, text_of(methods[i].name),
                 builtin_bind(run, &methods[i], list_pair(run, cycler, items)));
    return cycler;
}

static value function_raise(runtime *run, const call *given) {
    value message = print_string(run, given->named[0]);
    runtime_fail(run, "%.*s", TEXT_QUOTE(message));
}

/* One conversion, such as "%-d". Python's clock has microseconds, and no time zone. */
static void add_time(runtime *run, value *text, value conversion, const struct tm *local,
                     long microseconds) {
    char field[128] = "";
    runtime_spend(run, 50);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* strftime takes no further arguments */
    if (text_is(conversion, "%f"))
        snprintf(field, sizeof field, "%06ld", microseconds);
    else if (!text_is(conversion, "%z") && !text_is(conversion, "%Z"))
        field[strftime(field, sizeof field, text_terminated(run, conversion), local)] = '\0';
#pragma GCC diagnostic pop
    text_add_string(run, text, field, text_worst_origin(conversion));
}

static value function_strftime_now(runtime *run, const call *given) {
    value pattern = value_need_string(run, given->named[0]), text = text_of("");
    struct timespec now;
    struct tm local;
    runtime_spend(run, 200 + pattern.size);
    if (clock_gettime(CLOCK_REALTIME, &now) != 0 || !localtime_r(&now.tv_sec, &local))
        runtime_fail(run, "cannot read the clock");
    for (size_t at = 0, end; at < pattern.size; at = end) {
        end = at + 1;
        if (pattern.text[at] != '%') {
            text_add(run, &text, text_part(pattern, at, end));
            continue;
        }
        while (end < pattern.size && strchr("-_^#EO0123456789", pattern.text[end]))
            end++;
        end += end < pattern.size && (uint8_t)pattern.text[end] < 0x80;
        add_time(run, &text, text_part(pattern, at, end), &local, now.tv_nsec / 1000);
    }
    return text;
}

const builtin builtin_functions[] = {
    {"cycler", function_cycler, "*"},
    {"dict", function_dict, "*", VALUE_DICT},
    {"joiner", function_joiner, "sep"},
    {"namespace", function_dict, "*", VALUE_NAMESPACE},
    {"raise_exception", function_raise, "message!"},
    {"range", function_range, "start!stop step"},
    {"strftime_now", function_strftime_now, "format!"},
    {NULL},
};

/* ---- Tests ----------------------------------------------------------------------------------- */

#define KIND(name) (1 << VALUE_##name)
#define KINDS(first, last) (2 * KIND(last) - KIND(first))

/* The variant has a bit for each kind that passes. */
static value test_kind(runtime *run, const call *given) {
    (void)run;
    bool is_huge = given->self.kind == VALUE_FLOAT && given->self.digits;
    return value_boolean(given->variant >> (is_huge ? VALUE_INTEGER : given->self.kind) & 1);
}

static value test_boolean(runtime *run, const call *given) {
    return value_boolean(given->self.kind == VALUE_BOOLEAN &&
                         value_need_integer(run, given->self) == given->variant);
}

static value test_relation(runtime *run, const call *given) {
    return operator_apply(run, given->variant, given->self, given->named[0]);
}

/* The variant is the remainder that passes. */
static value test_remainder(runtime *run, const call *given) {
    value divisor = value_or(given->named[0], value_integer(2));
    value remainder = operator_apply(run, OPERATOR_MODULO, given->self, divisor);
    return value_boolean(value_equal(run, remainder, value_integer(given->variant)));
}

static value test_same(runtime *run, const call *given) {
    value self = given->self, other = given->named[0];
    if (self.kind != other.kind || self.kind == VALUE_UNDEFINED)
        return value_boolean(false);
    if (self.kind <= VALUE_STRING)
        return value_boolean(value_equal(run, self, other));
    return value_boolean(self.items == other.items && self.size == other.size);
}

static value test_case(runtime *run, const call *given) {
    call inner = {.self = print_string(run, given->self)};
    value name = text_of(given->variant == TEXT_UPPER ? "isupper" : "islower");
    return builtin_call(run, builtin_method(inner.self, name), &inner);
}

static value test_escaped(runtime *run, const call *given) {
    (void)run;
    return value_boolean(given->self.markup);
}

static value test_builtin(runtime *run, const call *given) {
    (void)run;
    return value_boolean(given->variant ? builtin_find(builtin_tests, given->self)
                                        : builtin_filter(given->self));
}

const builtin builtin_tests[] = {
    {"defined", test_kind, "", KINDS(NONE, FUNCTION)},
    {"undefined", test_kind, "", KIND(UNDEFINED)},
    {"none", test_kind, "", KIND(NONE)},
    {"boolean", test_kind, "", KIND(BOOLEAN)},
    {"integer", test_kind, "", KIND(INTEGER)},
    {"float", test_kind, "", KIND(FLOAT)},
    {"number", test_kind, "", KINDS(BOOLEAN, FLOAT)},
    {"string", test_kind, "", KIND(STRING)},
    {"mapping", test_kind, "", KIND(DICT)},
    {"sequence", test_kind, "", KIND(UNDEFINED) | KINDS(STRING, RANGE) | KIND(DICT)},
    {"iterable", test_kind, "", KIND(UNDEFINED) | KINDS(STRING, DICT) | KIND(LOOP)},
    {"callable", test_kind, "", KIND(UNDEFINED) | KINDS(LOOP, FUNCTION)},
    {"true", test_boolean, "", true},
    {"false", test_boolean, "", false},
    {"==", test_relation, "other!", OPERATOR_EQUAL},
    {"eq", test_relation, "other!", OPERATOR_EQUAL},
    {"equalto", test_relation, "other!", OPERATOR_EQUAL},
    {"!=", test_relation, "other!", OPERATOR_NOT_EQUAL},
    {"ne", test_relation, "other!", OPERATOR_NOT_EQUAL},
    {"<", test_relation, "other!", OPERATOR_LESS},
    {"lt", test_relation, "other!", OPERATOR_LESS},
    {"lessthan", test_relation, "other!", OPERATOR_LESS},
    {"<=", test_relation, "other!", OPERATOR_LESS_EQUAL},
    {"le", test_relation, "other!", OPERATOR_LESS_EQUAL},
    {">", test_relation, "other!", OPERATOR_GREATER},
    {"gt", test_relation, "other!", OPERATOR_GREATER},
    {"greaterthan", test_relation, "other!", OPERATOR_GREATER},
    {">=", test_relation, "other!", OPERATOR_GREATER_EQUAL},
    {"ge", test_relation, "other!", OPERATOR_GREATER_EQUAL},
    {"in", test_relation, "seq!", OPERATOR_IN},
    {"divisibleby", test_remainder, "num!", 0},
    {"even", test_remainder, "", 0},
    {"odd", test_remainder, "", 1},
    {"sameas", test_same, "other!"},
    {"lower", test_case, "", TEXT_LOWER},
    {"upper", test_case, "", TEXT_UPPER},
    {"escaped", test_escaped, ""},
    {"filter", test_builtin, "", false},
    {"test", test_builtin, "", true},
    {NULL},
};
