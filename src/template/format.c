/* Python's two ways to format: `%` and str.format. */
#include "template/value.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>

enum { MAX_PRECISION = 100 };

typedef struct field {
    value fill;
    char align; /* one of "<>^=", or 0 */
    char sign;  /* one of "+ ", or 0 */
    char group; /* one of ",_", or 0 */
    char type;
    bool alternate;
    int64_t width;
    int64_t precision; /* -1 for none */
} field;

/* Takes the first byte of `rest` if it is one of `choices`, and returns it; or else 0. */
static char take(value *rest, const char *choices) {
    if (!rest->size || !*rest->text || !strchr(choices, *rest->text))
        return 0;
    *rest = text_part(*rest, 1, rest->size);
    return rest->text[-1];
}

/* Takes all before the first of `stops`. */
static value take_until(value *rest, const char *stops) {
    size_t size = 0;
    while (size < rest->size && (!rest->text[size] || !strchr(stops, rest->text[size])))
        size++;
    value taken = text_part(*rest, 0, size);
    *rest = text_part(*rest, size, rest->size);
    return taken;
}

static int64_t take_number(value *rest) {
    int64_t number = 0;
    for (char digit; (digit = take(rest, "0123456789"));)
        number = MIN(number * 10 + (digit - '0'), INT32_MAX);
    return number;
}

/* ---- One field ------------------------------------------------------------------------------- */

static value integer_digits(runtime *run, value number, const field *how) {
    unsigned base = how->type == 'b' ? 2 : how->type == 'o' ? 8 : how->type == 'd' ? 10 : 16;
    int64_t integer = value_need_integer(run, number);
    uint64_t rest = integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
    char digits[MAX_PRECISION];
    size_t start = sizeof digits;
    do {
        digits[--start] = (how->type == 'X' ? "0123456789ABCDEF" : "0123456789abcdef")[rest % base];
        rest /= base;
    } while (rest || (int64_t)(sizeof digits - start) < how->precision);
    value text = text_of("");
    text_add_bytes(run, &text, digits + start, sizeof digits - start, number.origin);
    return text;
}

/* With no type, Python turns to an exponent one digit sooner than "%g", to leave room for ".0". */
static void use_exponent(char *digits, size_t size, int precision, double real) {
    if (strpbrk(digits, ".e"))
        return;
    snprintf(digits, size, "%.*e", MAX(precision - 1, 0), real);
    char *exponent = strchr(digits, 'e'), *end = exponent;
    while (end > digits + 1 && (end[-1] == '0' || end[-1] == '.'))
        end--;
    memmove(end, exponent, strlen(exponent) + 1);
}

static value real_digits(runtime *run, value number, const field *how) {
    double real = fabs(value_need_real(run, number));
    int precision = how->precision < 0 ? 6 : (int)how->precision;
    char digits[MAX_PRECISION + 320];
    runtime_spend(run, 100);
    if (how->type == '%')
        snprintf(digits, sizeof digits, "%.*f%%", precision, real * 100);
    else if (tolower(how->type) == 'f')
        snprintf(digits, sizeof digits, "%.*f", precision, real);
    else if (tolower(how->type) == 'e')
        snprintf(digits, sizeof digits, "%.*e", precision, real);
    else
        snprintf(digits, sizeof digits, how->alternate ? "%#.*g" : "%.*g", precision, real);
    if (!how->type && strspn(digits, "0123456789") >= (size_t)MAX(precision, 1))
        use_exponent(digits, sizeof digits, precision, real);
    value text = text_of("");
    if (!how->type && how->precision < 0)
        return print_repr(run, (value){.kind = VALUE_FLOAT, .origin = number.origin, .real = real});
    text_add_string(run, &text, digits, number.origin);
    if (!how->type && !digits[strspn(digits, "0123456789")])
        text_add_string(run, &text, ".0", number.origin);
    return isupper(how->type) ? text_change_case(run, text, TEXT_UPPER) : text;
}

static value group_digits(runtime *run, value digits, char separator, text_origin origin) {
    value whole = take_until(&digits, ".e%"), text = text_of("");
    for (size_t i = 0; i < whole.size; i++) {
        if (i && (whole.size - i) % 3 == 0)
            text_add_bytes(run, &text, &separator, 1, origin);
        text_add(run, &text, text_part(whole, i, i + 1));
    }
    text_add(run, &text, digits);
    return text;
}

static value align(runtime *run, value text, const field *how, char usual) {
    int side = how->align ? how->align : usual;
    text_side padded = side == '^' ? TEXT_BOTH : side == '<' ? TEXT_RIGHT : TEXT_LEFT;
    return text_pad(run, text, how->width, how->fill, padded);
}

static value format_number(runtime *run, value number, field how) {
    if (how.precision > MAX_PRECISION)
        runtime_exceed(run, MAX_PRECISION, "digits of precision");
    if (!how.type && value_is_integer(number))
        how.type = 'd';
    bool integral = how.type && strchr("bodxX", how.type);
    value digits = (integral ? integer_digits : real_digits)(run, number, &how);
    if (how.group)
        digits = group_digits(run, digits, how.group, number.origin);
    double real = value_need_real(run, number);
    value text = text_of("");
    if (signbit(real) && !isnan(real))
        how.sign = '-';
    text_add_bytes(run, &text, &how.sign, how.sign != 0, number.origin);
    if (how.alternate && integral && how.type != 'd')
        text_add_bytes(run, &text, (char[]){'0', how.type}, 2, number.origin);
    if (how.align == '=')
        digits = text_pad(run, digits, how.width - text.size, how.fill, TEXT_LEFT);
    text_add(run, &text, digits);
    return align(run, text, &how, '>');
}

static value format_field(runtime *run, value item, const field *how) {
    value text = text_of("");
    if (how->type == 'c' && item.kind != VALUE_STRING) {
        uint64_t code = (uint64_t)value_need_integer(run, item);
        /* The number may have been computed from a message. */
        text_add_code(run, &text, (uint32_t)MIN(code, UINT32_MAX), TEXT_USER);
    } else if (how->type ? !strchr("src", how->type) : value_is_number(item)) {
        return format_number(run, item, *how);
    } else {
        text = how->type == 'r' ? print_repr(run, item) : print_string(run, item);
    }
    if (how->precision >= 0)
        text = text_part(text, 0, text_offset(run, text, how->precision));
    return align(run, text, how, '<');
}

/* ---- The % operator -------------------------------------------------------------------------- */

static value next_argument(runtime *run, value arguments, size_t *used) {
    if (*used >= arguments.size)
        runtime_fail(run, "not enough arguments for the format string");
    return arguments.items[(*used)++];
}

static field take_percent_field(runtime *run, value *rest, value arguments, size_t *used) {
    field how = {.fill = text_of(" "), .align = '>', .precision = -1};
    for (char flag; (flag = take(rest, "-+ #0"));) {
        how.alternate |= flag == '#';
        if (flag == '+' || (flag == ' ' && !how.sign))
            how.sign = flag;
        if (flag == '-' || (flag == '0' && how.align != '<'))
            how.align = flag == '-' ? '<' : '=';
    }
    how.width = take(rest, "*") ? value_need_integer(run, next_argument(run, arguments, used))
                                : take_number(rest);
    how.width = MAX(how.width, 0);
    if (take(rest, "."))
        how.precision = take(rest, "*")
                            ? value_need_integer(run, next_argument(run, arguments, used))
                            : take_number(rest);
    how.type = take(rest, "srcdiuoxXeEfFgG");
    if (!how.type)
        runtime_fail(run, "unsupported conversion in a format string");
    if (how.type == 'i' || how.type == 'u')
        how.type = 'd';
    if (how.align == '=' && !strchr("src", how.type))
        how.fill = text_of("0");
    return how;
}

value format_percent(runtime *run, value pattern, value arguments) {
    value list = arguments, text = text_part(pattern, 0, 0);
    if (arguments.kind != VALUE_TUPLE)
        list = (value){.kind = VALUE_TUPLE, .size = 1, .items = &arguments};
    size_t used = 0;
    runtime_spend(run, pattern.size);
    for (value rest = pattern; rest.size;) {
        text_add(run, &text, take_until(&rest, "%"));
        if (!take(&rest, "%"))
            break;
        value literal = text_part(rest, 0, 1), item = {0};
        if (take(&rest, "%")) {
            text_add(run, &text, literal);
            continue;
        }
        if (take(&rest, "(")) {
            value key = take_until(&rest, ")");
            const value *found = dict_find(run, value_need_dict(run, arguments), key);
            if (!found || !take(&rest, ")"))
                runtime_fail(run, "no value for '%.*s' in a format string", TEXT_QUOTE(key));
            item = *found;
        }
        field how = take_percent_field(run, &rest, list, &used);
        if (item.kind == VALUE_MISSING)
            item = next_argument(run, list, &used);
        if (how.type == 'd' && item.kind == VALUE_FLOAT && fabs(item.real) < 0x1p63)
            item = (value){VALUE_INTEGER, item.origin, .integer = (int64_t)item.real};
        text_add(run, &text, text_escape_for(run, pattern, format_field(run, item, &how)));
    }
    if (used < list.size && arguments.kind != VALUE_DICT && arguments.kind != VALUE_LIST)
        runtime_fail(run, "too many arguments for the format string");
    return text;
}

/* ---- str.format ------------------------------------------------------------------------------ */

typedef struct brace_arguments {
    value positional;
    const dict *keywords;
    size_t used;
} brace_arguments;

static value expand_braces(runtime *run, value *rest, brace_arguments *given, bool nested);

static field parse_brace_field(runtime *run, value rest, value item) {
    field how = {.fill = text_of(" "), .precision = -1};
    size_t first = text_offset(run, rest, 1);
    value after_fill = text_part(rest, first, rest.size);
    how.align = take(&after_fill, "<>^=");
    bool has_fill = how.align;
    if (has_fill) {
        how.fill = text_part(rest, 0, first);
        rest = after_fill;
    } else {
        how.align = take(&rest, "<>^=");
    }
    if (!take(&rest, "-"))
        how.sign = take(&rest, "+ ");
    how.alternate = take(&rest, "#");
    if (!has_fill && take(&rest, "0")) {
        how.fill = text_of("0");
        if (!how.align && value_is_number(item))
            how.align = '=';
    }
    how.width = take_number(&rest);
    how.group = take(&rest, ",_");
    if (take(&rest, "."))
        how.precision = take_number(&rest);
    how.type = take(&rest, "sbcdoxXeEfFgG%");
    bool is_whole = value_is_integer(item) && (!how.type || strchr("bcdoxX", how.type));
    if (rest.size || (is_whole && how.precision >= 0))
        runtime_fail(run, "unsupported conversion in a format string");
    return how;
}

/* A number if the name is all digits. */
static value name_or_number(value name) {
    value rest = name;
    int64_t number = take_number(&rest);
    return name.size && !rest.size ? value_integer(number) : name;
}

static value take_brace_value(runtime *run, value *rest, brace_arguments *given) {
    value name = name_or_number(take_until(rest, ".[!:}")), item;
    if (name.kind == VALUE_INTEGER) {
        item = next_argument(run, given->positional, &(size_t){(size_t)name.integer});
    } else if (!name.size) {
        item = next_argument(run, given->positional, &given->used);
    } else {
        const value *found = given->keywords ? dict_find(run, given->keywords, name) : NULL;
        if (!found)
            runtime_fail(run, "no value for '%.*s' in a format string", TEXT_QUOTE(name));
        item = *found;
    }
    for (char access; (access = take(rest, ".["));) {
        item = access == '.' ? operator_attribute(run, item, take_until(rest, ".[!:}"))
                             : operator_item(run, item, name_or_number(take_until(rest, "]")));
        take(rest, "]");
    }
    if (take(rest, "!"))
        item = take(rest, "rs") == 'r' ? print_repr(run, item) : print_string(run, item);
    return item;
}

/* Expands up to the end or, if `nested`, up to the brace that closes a field. */
static value expand_braces(runtime *run, value *rest, brace_arguments *given, bool nested) {
    value text = text_part(*rest, 0, 0);
    runtime_enter(run);
    for (;;) {
        text_add(run, &text, take_until(rest, "{}"));
        if (!rest->size || (nested && *rest->text == '}'))
            break;
        value brace = text_part(*rest, 0, 1);
        bool opens = take(rest, "{}") == '{';
        if (take(rest, opens ? "{" : "}")) {
            text_add(run, &text, brace);
            continue;
        }
        if (!opens)
            runtime_fail(run, "a single '}' in a format string");
        value item = take_brace_value(run, rest, given);
        value options = take(rest, ":") ? expand_braces(run, rest, given, true) : text_of("");
        if (!take(rest, "}"))
            runtime_fail(run, "a '{' is not closed in a format string");
        if (options.size && item.kind != VALUE_STRING)
            value_need_real(run, item);
        field how = parse_brace_field(run, options, item);
        item = options.size ? format_field(run, item, &how) : print_string(run, item);
        text_add(run, &text, nested ? item : text_escape_for(run, text, item));
    }
    runtime_leave(run);
    return text;
}

value format_braces(runtime *run, value pattern, value positional, const dict *keywords) {
    runtime_spend(run, pattern.size);
    return expand_braces(run, &pattern, &(brace_arguments){positional, keywords, 0}, false);
}
