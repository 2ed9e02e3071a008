/* The filters of single values: strings, numbers, JSON. */
#include "template/builtin.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>

static int64_t integer_or(runtime *run, value argument, int64_t fallback) {
    return value_is_given(argument) ? value_need_integer(run, argument) : fallback;
}

static value filter_default(runtime *run, const call *given) {
    (void)run;
    bool replace = given->self.kind == VALUE_UNDEFINED ||
                   (value_truth(given->named[1]) && !value_truth(given->self));
    return replace ? value_or(given->named[0], text_of("")) : given->self;
}

static value filter_attribute(runtime *run, const call *given) {
    value name = value_need_string(run, given->named[0]);
    if (given->self.kind == VALUE_DICT && !builtin_method(given->self, name))
        return value_undefined(name, "is not an attribute of a dict");
    return operator_attribute(run, given->self, name);
}

/* ---- Strings --------------------------------------------------------------------------------- */

static value filter_string(runtime *run, const call *given) {
    return print_string(run, given->self);
}

static value filter_safe(runtime *run, const call *given) {
    value text = print_string(run, given->self);
    text.markup = true;
    return text;
}

/* The variant says whether to escape markup too. */
static value filter_escape(runtime *run, const call *given) {
    value text = print_string(run, given->self);
    text.markup &= !given->variant;
    return text_escape(run, text);
}

static value filter_trim(runtime *run, const call *given) {
    return text_strip(run, print_string(run, given->self), given->named[0], TEXT_BOTH);
}

static value filter_case(runtime *run, const call *given) {
    return text_change_case(run, print_string(run, given->self), given->variant);
}

static value filter_replace(runtime *run, const call *given) {
    return text_replace(run, print_string(run, given->self), print_string(run, given->named[0]),
                        print_string(run, given->named[1]), integer_or(run, given->named[2], -1));
}

static value filter_format(runtime *run, const call *given) {
    return format_percent(run, print_string(run, given->self),
                          given->keywords ? value_dict(given->keywords) : given->positional);
}

static value filter_center(runtime *run, const call *given) {
    value width = value_or(given->named[0], value_integer(80));
    call inner = {.self = print_string(run, given->self),
                  .positional = {.kind = VALUE_TUPLE, .size = 1, .items = &width}};
    return builtin_call(run, builtin_method(inner.self, text_of("center")), &inner);
}

/* An indent is given as a string or as a number of spaces. */
static value indentation(runtime *run, value width) {
    if (width.kind == VALUE_STRING)
        return width;
    return text_pad(run, text_of(""), value_need_integer(run, width), text_of(" "), TEXT_LEFT);
}

static value filter_indent(runtime *run, const call *given) {
    value indent = indentation(run, value_or(given->named[0], value_integer(4)));
    value source = value_need_string(run, given->self), text = text_part(source, 0, 0);
    text_add(run, &source, text_of("\n"));
    value lines = text_lines(run, source, false);
    for (size_t i = 0; i < lines.size; i++) {
        value line = lines.items[i];
        if (i)
            text_add_string(run, &text, "\n",
                            text_origin_at(source, (size_t)(line.text - source.text) - 1));
        if (i ? line.size || value_truth(given->named[2]) : value_truth(given->named[1]))
            text_add(run, &text, indent);
        text_add(run, &text, line);
    }
    return text;
}

static value filter_truncate(runtime *run, const call *given) {
    value text = print_string(run, given->self);
    value end = value_need_string(run, value_or(given->named[2], text_of("...")));
    int64_t length = integer_or(run, given->named[0], 255);
    int64_t end_length = (int64_t)text_length(run, end);
    if (length < end_length)
        runtime_fail(run, "cannot truncate to less than the length of the ending");
    if ((int64_t)text_length(run, text) - length <= integer_or(run, given->named[3], 5))
        return text;
    text = text_part(text, 0, text_offset(run, text, length - end_length));
    if (!value_truth(given->named[1]))
        text = text_split(run, text, text_of(" "), 1, true).items[0];
    text_add(run, &text, end);
    return text;
}

static value filter_word_count(runtime *run, const call *given) {
    value text = print_string(run, given->self);
    int64_t count = 0;
    bool in_word = false;
    runtime_spend(run, text.size);
    for (size_t at = 0; at < text.size;) {
        uint32_t code = text_next(text, &at);
        bool is_word = code == '_' || (code >= '0' && code <= '9') || text_is_letter(code);
        count += is_word && !in_word;
        in_word = is_word;
    }
    return value_integer(count);
}

static value filter_json(runtime *run, const call *given) {
    value indent = given->named[1], separators = given->named[2];
    print_style style = {.ensure_ascii = value_truth(given->named[0]),
                         .sort_keys = value_truth(given->named[3]),
                         .item_separator = text_of(value_is_given(indent) ? "," : ", "),
                         .key_separator = text_of(": ")};
    if (value_is_given(indent))
        style.indent = indentation(run, indent);
    if (value_is_given(separators)) {
        separators = value_items(run, separators);
        if (separators.size != 2)
            runtime_fail(run, "'separators' must be a pair");
        style.item_separator = value_need_string(run, list_at(separators, 0));
        style.key_separator = value_need_string(run, list_at(separators, 1));
    }
    return print_json(run, given->self, &style);
}

/* ---- Numbers --------------------------------------------------------------------------------- */

/* The digits without their underscores, or NULL if one of those does not stand between two. */
static char *plain_digits(runtime *run, value spelling) {
    runtime_spend(run, spelling.size);
    for (size_t at = 0; at < spelling.size; at++)
        if (spelling.text[at] == '_' &&
            (!at || at + 1 == spelling.size || !isalnum((uint8_t)spelling.text[at - 1]) ||
             !isalnum((uint8_t)spelling.text[at + 1])))
            return NULL;
    spelling = text_replace(run, spelling, text_of("_"), text_of(""), -1);
    return memchr(spelling.text, '\0', spelling.size) ? NULL : text_terminated(run, spelling);
}

/* The number that a string spells, in `base` or else as a decimal float; or missing. Base 0 goes
 * by the prefix. */
static value read_number(runtime *run, value string, int base) {
    value bare = text_strip(run, string, (value){0}, TEXT_BOTH);
    char *digits = plain_digits(run, bare), *end;
    if (!digits || !*digits)
        return (value){0};
    int named_base = text_number_base(bare);
    base = base ? base : named_base;
    errno = 0;
    value number =
        value_integer(strtoll(digits + (base != 10 && base == named_base ? 2 : 0), &end, base));
    if (*end || errno)
        number = value_float(strtod(digits, &end));
    bool is_c_only = number.kind == VALUE_FLOAT && strpbrk(digits, "xX(");
    number.origin = text_worst_origin(string);
    return !*end && !is_c_only ? number : (value){0};
}

static value filter_integer(runtime *run, const call *given) {
    value number = given->self;
    value_need_defined(run, number);
    int64_t base = integer_or(run, given->named[1], 10);
    if (number.kind == VALUE_STRING)
        number = read_number(run, number, base >= 0 && base != 1 && base <= 36 ? (int)base : 10);
    if (!value_is_number(number) || (number.kind == VALUE_FLOAT && isnan(number.real)))
        return value_or(given->named[0], value_integer(0));
    if (number.kind == VALUE_FLOAT) {
        if (fabs(number.real) >= 0x1p63)
            runtime_exceed(run, 64, "bits in an integer");
        number.integer = (int64_t)number.real;
    }
    return value_as(number, VALUE_INTEGER);
}

static value filter_float(runtime *run, const call *given) {
    value number = given->self;
    value_need_defined(run, number);
    if (number.kind == VALUE_STRING)
        number = read_number(run, number, 10);
    if (!value_is_number(number))
        return value_or(given->named[0], value_float(0));
    return operator_apply(run, OPERATOR_MULTIPLY, number, value_float(1));
}

static value filter_absolute(runtime *run, const call *given) {
    int sign = signbit(value_need_real(run, given->self)) ? -1 : 1;
    return operator_apply(run, OPERATOR_MULTIPLY, given->self, value_integer(sign));
}

static value filter_round(runtime *run, const call *given) {
    double real = value_need_real(run, given->self);
    int64_t places = integer_or(run, given->named[0], 0);
    places = MIN(MAX(places, -300), 300);
    double scale = pow(10, (double)places);
    value method = value_or(given->named[1], text_of("common"));
    if (text_is(method, "ceil") || text_is(method, "floor"))
        return value_float((text_is(method, "ceil") ? ceil : floor)(real * scale) / scale + 0.0);
    if (!text_is(method, "common"))
        runtime_fail(run, "the method of rounding must be common, ceil or floor");
    if (places < 0) {
        double unit = pow(10, (double)-places);
        real = nearbyint(real / unit) * unit;
    } else if (value_is_integer(given->self)) {
        return value_as(given->self, VALUE_INTEGER);
    } else { /* through decimal, as Python does: 2.675 is a little less than it looks */
        char digits[640];
        runtime_spend(run, 100 + (size_t)places);
        snprintf(digits, sizeof digits, "%.*f", (int)places, real);
        real = strtod(digits, NULL);
    }
    bool is_integer = value_is_integer(given->self) && fabs(real) < 0x1p63;
    return is_integer ? value_integer((int64_t)real) : value_float(real);
}

const builtin builtin_value_filters[] = {
    {"abs", filter_absolute, ""},
    {"attr", filter_attribute, "name!"},
    {"capitalize", filter_case, "", TEXT_CAPITALIZE},
    {"center", filter_center, "width"},
    {"d", filter_default, "default_value boolean"},
    {"default", filter_default, "default_value boolean"},
    {"e", filter_escape, "", false},
    {"escape", filter_escape, "", false},
    {"float", filter_float, "default"},
    {"forceescape", filter_escape, "", true},
    {"format", filter_format, "*"},
    {"indent", filter_indent, "width first blank"},
    {"int", filter_integer, "default base"},
    {"lower", filter_case, "", TEXT_LOWER},
    {"replace", filter_replace, "old!new!count"},
    {"round", filter_round, "precision method"},
    {"safe", filter_safe, ""},
    {"string", filter_string, ""},
    {"title", filter_case, "", TEXT_TITLE_WORDS},
    {"tojson", filter_json, "ensure_ascii indent separators sort_keys"},
    {"trim", filter_trim, "chars"},
    {"truncate", filter_truncate, "length killwords end leeway"},
    {"upper", filter_case, "", TEXT_UPPER},
    {"wordcount", filter_word_count, ""},
    {NULL},
};
