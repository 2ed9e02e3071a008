/* The methods of Python's strings, lists and dicts. Those that would change their object are
 * listed with no function, since the sandbox refuses them. */
#include "template/builtin.h"

#include <utf8proc.h>

static int64_t limit_of(runtime *run, value argument) {
    return value_need_integer(run, value_or(argument, value_integer(-1)));
}

/* ---- Strings --------------------------------------------------------------------------------- */

static value string_strip(runtime *run, const call *given) {
    return text_strip(run, given->self, given->named[0], given->variant);
}

static value string_case(runtime *run, const call *given) {
    return text_change_case(run, given->self, given->variant);
}

static value string_split(runtime *run, const call *given) {
    return text_split(run, given->self, given->named[0], limit_of(run, given->named[1]),
                      given->variant == TEXT_RIGHT);
}

static value string_lines(runtime *run, const call *given) {
    return text_lines(run, given->self, value_truth(given->named[0]));
}

static value string_partition(runtime *run, const call *given) {
    value self = given->self, separator = value_need_string(run, given->named[0]);
    bool from_right = given->variant == TEXT_RIGHT;
    if (!separator.size)
        runtime_fail(run, "cannot split at an empty separator");
    size_t start =
        from_right ? text_find_last(run, self, separator) : text_find(run, self, separator, 0);
    size_t end = start + separator.size;
    if (start == TEXT_NOT_FOUND)
        start = end = from_right ? 0 : self.size;
    value parts = list_pair(run, text_part(self, 0, start), text_part(self, start, end));
    list_add(run, &parts, text_part(self, end, self.size));
    return parts;
}

static value string_replace(runtime *run, const call *given) {
    value replacement = text_escape_for(run, given->self, value_need_string(run, given->named[1]));
    value result = text_replace(run, given->self, value_need_string(run, given->named[0]),
                                replacement, limit_of(run, given->named[2]));
    result.markup = given->self.markup;
    return result;
}

/* Finds the part of the string that a method's optional `start` and `end` choose. Fails if the
 * start lies past the end, where not even the empty string is found. */
static bool searched_part(runtime *run, const call *given, value *part) {
    value start = given->named[1], end = given->named[2];
    *part = operator_slice(run, given->self, start, end, (value){0});
    if (part->size || !value_is_given(start))
        return true;
    int64_t length = (int64_t)text_length(run, given->self);
    int64_t last = value_is_given(end) ? MIN(end.integer, length) : length;
    return MAX(start.integer + (start.integer < 0 ? length : 0), 0) <=
           MAX(last + (last < 0 ? length : 0), 0);
}

static bool has_affix(runtime *run, value string, value affix, text_side side) {
    if (value_need_string(run, affix).size > string.size)
        return false;
    size_t start = side == TEXT_LEFT ? 0 : string.size - affix.size;
    return value_equal(run, text_part(string, start, start + affix.size), affix);
}

static value string_has_affix(runtime *run, const call *given) {
    value part, affixes = given->named[0];
    if (!searched_part(run, given, &part))
        return value_boolean(false);
    if (affixes.kind != VALUE_TUPLE)
        return value_boolean(has_affix(run, part, affixes, given->variant));
    runtime_spend(run, affixes.size);
    for (size_t i = 0; i < affixes.size; i++)
        if (has_affix(run, part, affixes.items[i], given->variant))
            return value_boolean(true);
    return value_boolean(false);
}

static value string_remove_affix(runtime *run, const call *given) {
    value self = given->self, affix = given->named[0];
    if (!has_affix(run, self, affix, given->variant))
        return self;
    return given->variant == TEXT_LEFT ? text_part(self, affix.size, self.size)
                                       : text_part(self, 0, self.size - affix.size);
}

static value string_find(runtime *run, const call *given) {
    value part, wanted = value_need_string(run, given->named[0]);
    if (!searched_part(run, given, &part))
        return value_integer(-1);
    size_t at = given->variant == TEXT_RIGHT ? text_find_last(run, part, wanted)
                                             : text_find(run, part, wanted, 0);
    if (at == TEXT_NOT_FOUND)
        return value_integer(-1);
    at += (size_t)(part.text - given->self.text);
    return value_integer((int64_t)text_length(run, text_part(given->self, 0, at)));
}

static value string_index(runtime *run, const call *given) {
    value index = string_find(run, given);
    if (index.integer < 0)
        runtime_fail(run, "the substring was not found");
    return index;
}

static value string_count(runtime *run, const call *given) {
    value part, wanted = value_need_string(run, given->named[0]);
    if (!searched_part(run, given, &part))
        return value_integer(0);
    if (!wanted.size)
        return value_integer((int64_t)text_length(run, part) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = text_find(run, part, wanted, at)) != TEXT_NOT_FOUND; count++)
        at += wanted.size;
    return value_integer(count);
}

static value string_join(runtime *run, const call *given) {
    value items = value_items(run, given->named[0]), text = text_part(given->self, 0, 0);
    runtime_spend(run, items.size);
    for (size_t i = 0; i < items.size; i++) {
        if (i)
            text_add(run, &text, given->self);
        value item = value_need_string(run, list_at(items, i));
        text_add(run, &text, text_escape_for(run, given->self, item));
    }
    return text;
}

static value string_pad(runtime *run, const call *given) {
    int64_t width = value_need_integer(run, given->named[0]);
    value self = given->self;
    value fill = value_need_string(run, value_or(given->named[1], text_of(" ")));
    int64_t length = (int64_t)text_length(run, self);
    if (given->variant == TEXT_BOTH && width % 2 && length % 2 == 0 && width > length)
        self = text_pad(run, self, length + 1, fill, TEXT_LEFT); /* Python's choice of side */
    return text_pad(run, self, width, fill, given->variant);
}

static value string_zero_fill(runtime *run, const call *given) {
    value self = given->self;
    bool is_signed = self.size && (*self.text == '-' || *self.text == '+');
    int64_t width = MAX(value_need_integer(run, given->named[0]), 0) - is_signed;
    value text = text_part(self, 0, is_signed), digits = text_part(self, is_signed, self.size);
    text_add(run, &text, text_pad(run, digits, width, text_of("0"), TEXT_LEFT));
    return text;
}

static value string_format_braces(runtime *run, const call *given) {
    return format_braces(run, given->self, given->positional, given->keywords);
}

static value string_format_map(runtime *run, const call *given) {
    return format_braces(run, given->self, value_of(VALUE_TUPLE),
                         value_need_dict(run, given->named[0]));
}

enum { IS_LETTER = 1, IS_DIGIT = 2, IS_NUMERAL = 4, IS_SPACE = 8, IS_ASCII = 16 };

/* Whether every character is in one of the variant's classes. */
static value string_is_class(runtime *run, const call *given) {
    runtime_spend(run, given->self.size);
    for (size_t at = 0; at < given->self.size;) {
        uint32_t code = text_next(given->self, &at);
        utf8proc_category_t category = utf8proc_category((utf8proc_int32_t)code);
        int classes =
            text_is_letter(code) * IS_LETTER | text_is_space(code) * IS_SPACE |
            (category == UTF8PROC_CATEGORY_ND) * (IS_DIGIT | IS_NUMERAL) |
            (category == UTF8PROC_CATEGORY_NL || category == UTF8PROC_CATEGORY_NO) * IS_NUMERAL |
            (code < 0x80) * IS_ASCII;
        if (!(classes & given->variant))
            return value_boolean(false);
    }
    return value_boolean(given->self.size || given->variant == IS_ASCII);
}

/* Whether the string has letters with case, and all have the case that the variant would give. */
static value string_is_case(runtime *run, const call *given) {
    bool has_case = false, in_word = false;
    runtime_spend(run, given->self.size);
    for (size_t at = 0; at < given->self.size;) {
        uint32_t code = text_next(given->self, &at);
        bool fits = given->variant == TEXT_UPPER              ? text_is_upper(code)
                    : given->variant == TEXT_LOWER || in_word ? text_is_lower(code)
                                                              : !text_is_lower(code);
        in_word = text_is_cased(code);
        if (in_word && !fits)
            return value_boolean(false);
        has_case |= in_word;
    }
    return value_boolean(has_case);
}

static const builtin string_methods[] = {
    {"strip", string_strip, "chars", TEXT_BOTH},
    {"lstrip", string_strip, "chars", TEXT_LEFT},
    {"rstrip", string_strip, "chars", TEXT_RIGHT},
    {"split", string_split, "sep maxsplit", TEXT_LEFT},
    {"rsplit", string_split, "sep maxsplit", TEXT_RIGHT},
    {"splitlines", string_lines, "keepends"},
    {"partition", string_partition, "sep!", TEXT_LEFT},
    {"rpartition", string_partition, "sep!", TEXT_RIGHT},
    {"startswith", string_has_affix, "prefix!start end", TEXT_LEFT},
    {"endswith", string_has_affix, "suffix!start end", TEXT_RIGHT},
    {"removeprefix", string_remove_affix, "prefix!", TEXT_LEFT},
    {"removesuffix", string_remove_affix, "suffix!", TEXT_RIGHT},
    {"replace", string_replace, "old!new!count"},
    {"find", string_find, "sub!start end", TEXT_LEFT},
    {"rfind", string_find, "sub!start end", TEXT_RIGHT},
    {"index", string_index, "sub!start end", TEXT_LEFT},
    {"rindex", string_index, "sub!start end", TEXT_RIGHT},
    {"count", string_count, "sub!start end"},
    {"join", string_join, "iterable!"},
    {"lower", string_case, "", TEXT_LOWER},
    {"upper", string_case, "", TEXT_UPPER},
    {"casefold", string_case, "", TEXT_FOLD},
    {"swapcase", string_case, "", TEXT_SWAP},
    {"capitalize", string_case, "", TEXT_CAPITALIZE},
    {"title", string_case, "", TEXT_TITLE},
    {"center", string_pad, "width!fillchar", TEXT_BOTH},
    {"ljust", string_pad, "width!fillchar", TEXT_RIGHT},
    {"rjust", string_pad, "width!fillchar", TEXT_LEFT},
    {"zfill", string_zero_fill, "width!"},
    {"format", string_format_braces, "*"},
    {"format_map", string_format_map, "mapping!"},
    {"isalpha", string_is_class, "", IS_LETTER},
    {"isalnum", string_is_class, "", IS_LETTER | IS_NUMERAL},
    {"isdecimal", string_is_class, "", IS_DIGIT},
    {"isdigit", string_is_class, "", IS_DIGIT},
    {"isnumeric", string_is_class, "", IS_NUMERAL},
    {"isspace", string_is_class, "", IS_SPACE},
    {"isascii", string_is_class, "", IS_ASCII},
    {"islower", string_is_case, "", TEXT_LOWER},
    {"isupper", string_is_case, "", TEXT_UPPER},
    {"istitle", string_is_case, "", TEXT_TITLE},
    {NULL},
};

/* ---- Lists and dicts ------------------------------------------------------------------------- */

static value list_count(runtime *run, const call *given) {
    int64_t count = 0;
    runtime_spend(run, given->self.size);
    for (size_t i = 0; i < given->self.size; i++)
        count += value_equal(run, list_at(given->self, i), given->named[0]);
    return value_integer(count);
}

static value list_index(runtime *run, const call *given) {
    for (size_t i = 0; i < given->self.size; i++) {
        runtime_spend(run, 1);
        if (value_equal(run, list_at(given->self, i), given->named[0]))
            return value_integer((int64_t)i);
    }
    runtime_fail(run, "the item is not in the list");
}

/* Nothing can change a list or a dict, so it is its own copy. */
static value copy(runtime *run, const call *given) {
    (void)run;
    return given->self;
}

static value dict_get(runtime *run, const call *given) {
    const value *found = dict_find(run, given->self.dict, dict_need_key(run, given->named[0]));
    return found ? *found : value_or(given->named[1], value_of(VALUE_NONE));
}

static value dict_members(runtime *run, const call *given) {
    return dict_view(run, given->self.dict, given->variant);
}

static value dict_from_keys(runtime *run, const call *given) {
    value keys = value_items(run, given->named[0]);
    dict *entries = dict_new(run);
    for (size_t i = 0; i < keys.size; i++)
        dict_set(run, entries, list_at(keys, i), value_or(given->named[1], value_of(VALUE_NONE)));
    return value_dict(entries);
}

static const builtin list_methods[] = {
    {"count", list_count, "value!"},
    {"index", list_index, "value!"},
    {"copy", copy, ""},
    {"append"},
    {"clear"},
    {"extend"},
    {"insert"},
    {"pop"},
    {"remove"},
    {"reverse"},
    {"sort"},
    {NULL},
};

static const builtin dict_methods[] = {
    {"get", dict_get, "key!default"},
    {"items", dict_members, "", VALUE_ITEMS},
    {"keys", dict_members, "", VALUE_KEYS},
    {"values", dict_members, "", VALUE_VALUES},
    {"copy", copy, ""},
    {"fromkeys", dict_from_keys, "iterable!value"},
    {"clear"},
    {"pop"},
    {"popitem"},
    {"setdefault"},
    {"update"},
    {NULL},
};

const builtin *builtin_method(value object, value name) {
    if (object.kind == VALUE_STRING)
        return builtin_find(string_methods, name);
    bool is_dict_class = object.kind == VALUE_FUNCTION && strcmp(object.builtin->name, "dict") == 0;
    if (object.kind == VALUE_DICT || (is_dict_class && text_is(name, "fromkeys")))
        return builtin_find(dict_methods, name);
    bool is_list = object.kind >= VALUE_LIST && object.kind <= VALUE_RANGE;
    return is_list ? builtin_find(list_methods, name) : NULL;
}
