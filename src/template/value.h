/* Python's values, as a template sees them. They are passed by copy, and point into the runtime's
 * arena, the template or the caller's JSON. */
#pragma once

#include "template/runtime.h"

#include <string.h>

typedef enum value_kind {
    VALUE_MISSING, /* an argument that was not given; templates never see it */
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_KEYS, /* these three are the views of a dict */
    VALUE_VALUES,
    VALUE_ITEMS,
    VALUE_GENERATOR, /* always true, has no length, and gives each item once */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION,
} value_kind;

/* The memory behind strings or lists that are views of it. A view that ends where `used` does may
 * grow in place without any other noticing, so `ns.text = ns.text + more` takes linear time.
 * For strings, `capacity` bytes of text are followed by as many origins. */
typedef struct value_store {
    size_t used;
    size_t capacity;
    char data[];
} value_store;

typedef struct value {
    uint8_t kind;   /* a value_kind */
    uint8_t origin; /* a text_origin: of a string that has no store, a number, or brackets */
    bool markup;    /* a string that `safe` or `escape` returned */
    bool is_group;  /* a pair from `groupby`, whose items are also `grouper` and `list` */
    uint32_t size;  /* in bytes or items */
    union {
        int64_t integer; /* also a boolean, and the start of a range */
        double real;
        const char *text; /* valid UTF-8, not terminated. For undefined: what was asked for */
        const struct value *items;
        struct dict *dict;
        struct loop *loop;
        const struct node *macro;
        const struct builtin *builtin;
    };
    union {
        value_store *store;       /* of a string or list; may be NULL */
        size_t *taken;            /* of a generator: the items that it has given */
        int64_t step;             /* of a range */
        const char *digits;       /* of a float that stands for an integer beyond 64 bits */
        const char *complaint;    /* of undefined: what follows its name in an error */
        struct scope *scope;      /* in which a macro was defined */
        const struct value *self; /* of a method */
    };
} value;

/* Keeps the order of insertion. */
typedef struct dict {
    value *keys;
    value *values;
    uint32_t *slots; /* 2 * capacity of index + 1, by hash; NULL while the dict is small */
    uint32_t count;
    uint32_t capacity;
} dict;

/* ---- value.c --------------------------------------------------------------------------------- */

static inline value value_of(value_kind kind) {
    return (value){.kind = kind};
}

static inline value value_boolean(bool truth) {
    return (value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline value value_integer(int64_t integer) {
    return (value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline value value_float(double real) {
    return (value){.kind = VALUE_FLOAT, .real = real};
}

static inline value value_dict(dict *entries) {
    return (value){.kind = VALUE_DICT, .dict = entries};
}

static inline value value_as(value original, value_kind kind) {
    original.kind = kind;
    return original;
}

static inline bool value_is_integer(value item) {
    return item.kind == VALUE_BOOLEAN || item.kind == VALUE_INTEGER;
}

static inline bool value_is_number(value item) {
    return value_is_integer(item) || item.kind == VALUE_FLOAT;
}

/* Whether list_at applies. */
static inline bool value_is_list(value item) {
    return item.kind >= VALUE_LIST && item.kind <= VALUE_ITEMS;
}

/* Whether an optional argument was given, and is not none. */
static inline bool value_is_given(value item) {
    return item.kind != VALUE_MISSING && item.kind != VALUE_NONE;
}

static inline value value_or(value argument, value fallback) {
    return argument.kind == VALUE_MISSING ? fallback : argument;
}

value value_undefined(value name, const char *complaint);
const char *value_type_name(value item);
/* Fails with "expected <wanted>, not <type>", or with the complaint of an undefined value. */
_Noreturn void value_reject(runtime *run, value item, const char *wanted);
void value_need_defined(runtime *run, value item);
int64_t value_need_integer(runtime *run, value item);
double value_need_real(runtime *run, value item);
value value_need_string(runtime *run, value item);
dict *value_need_dict(runtime *run, value item);

bool value_truth(value item);
bool value_equal(runtime *run, value left, value right);
/* -1, 0 or 1; or VALUE_UNORDERED, when one is NaN. */
int value_compare(runtime *run, value left, value right);
enum { VALUE_UNORDERED = 2 };
size_t value_length(runtime *run, value item);
/* What iterating gives, as something that list_at applies to. Uses up a generator. */
value value_items(runtime *run, value iterable);

static inline value list_at(value list, size_t index) {
    if (list.kind != VALUE_RANGE)
        return list.items[index];
    return value_integer((int64_t)((uint64_t)list.integer + (uint64_t)list.step * index));
}

void list_add(runtime *run, value *list, value item);
void list_extend(runtime *run, value *list, value iterable);
value list_pair(runtime *run, value first, value second);
value list_generator(runtime *run, value list);

dict *dict_new(runtime *run);
/* Refuses what Python cannot hash. */
value dict_need_key(runtime *run, value key);
/* NULL if the key is absent. */
value *dict_find(runtime *run, const dict *entries, value key);
void dict_set(runtime *run, dict *entries, value key, value item);
/* `view` is VALUE_KEYS, VALUE_VALUES or VALUE_ITEMS. */
value dict_view(runtime *run, const dict *entries, value_kind view);

/* ---- text.c: offsets are in bytes ------------------------------------------------------------ */

#define TEXT_NOT_FOUND SIZE_MAX
/* The arguments of a "%.*s" in an error. */
#define TEXT_QUOTE(string) (int)MIN((string).size, 800), (string).text

/* Borrows the bytes. */
static inline value text_view(const char *bytes, size_t size, text_origin origin) {
    return (value){.kind = VALUE_STRING, .origin = origin, .size = (uint32_t)size, .text = bytes};
}

static inline value text_of(const char *string) {
    return text_view(string, strlen(string), TEXT_TRUSTED);
}

static inline bool text_is(value item, const char *string) {
    return item.kind == VALUE_STRING && item.size == strlen(string) &&
           memcmp(item.text, string, item.size) == 0;
}

static inline value text_part(value string, size_t start, size_t end) {
    string.text += start;
    string.size = (uint32_t)(end - start);
    return string;
}

static inline const char *text_origins(value string) {
    return string.store ? string.text + string.store->capacity : NULL;
}

static inline text_origin text_origin_at(value string, size_t offset) {
    return (text_origin)(string.store ? text_origins(string)[offset] : string.origin);
}

/* The least trusted origin of any byte. */
text_origin text_worst_origin(value string);
/* A NUL-terminated copy. */
char *text_terminated(runtime *run, value string);

void text_add(runtime *run, value *string, value more);
/* Copies the bytes. */
void text_add_bytes(runtime *run, value *string, const char *bytes, size_t size,
                    text_origin origin);
void text_add_string(runtime *run, value *string, const char *more, text_origin origin);
void text_add_code(runtime *run, value *string, uint32_t code, text_origin origin);
void text_add_repeated(runtime *run, value *string, value more, int64_t count);

/* Reads the character at *offset, and moves past it. */
uint32_t text_next(value string, size_t *offset);
/* Reads the character before *offset, and moves to its start. */
uint32_t text_previous(value string, size_t *offset);
size_t text_length(runtime *run, value string);
/* The offset of a character, counted from the end if negative; clamped to the string. */
size_t text_offset(runtime *run, value string, int64_t index);
size_t text_find(runtime *run, value string, value part, size_t start);
size_t text_find_last(runtime *run, value string, value part);

/* 16, 8 or 2 if the text begins as "0x", "0o" or "0b" does, and else 10. */
int text_number_base(value string);

bool text_is_space(uint32_t code);
bool text_is_letter(uint32_t code);
bool text_is_lower(uint32_t code);
bool text_is_upper(uint32_t code);
bool text_is_cased(uint32_t code);
bool text_is_printable(uint32_t code);

typedef enum text_side { TEXT_LEFT = 1, TEXT_RIGHT = 2, TEXT_BOTH = 3 } text_side;
/* Strips whitespace unless `characters` is given. */
value text_strip(runtime *run, value string, value characters, text_side sides);
/* Pads to `width` characters; of an odd number of fills on both sides, the extra one goes right. */
value text_pad(runtime *run, value string, int64_t width, value fill, text_side sides);

typedef enum text_case {
    TEXT_LOWER,
    TEXT_UPPER,
    TEXT_SWAP,
    TEXT_FOLD,
    TEXT_CAPITALIZE,
    TEXT_TITLE,       /* as Python's method: a word is a run of letters */
    TEXT_TITLE_WORDS, /* as Jinja's filter: a word follows a space, a hyphen or a bracket */
} text_case;
value text_change_case(runtime *run, value string, text_case change);

/* Splits at whitespace unless `separator` is given. A negative limit is none. */
value text_split(runtime *run, value string, value separator, int64_t limit, bool from_right);
value text_lines(runtime *run, value string, bool keep_ends);
value text_replace(runtime *run, value string, value old, value replacement, int64_t limit);
/* For HTML, unless the string is markup already. */
value text_escape(runtime *run, value string);

/* Markup escapes whatever is put into it. */
static inline value text_escape_for(runtime *run, value host, value string) {
    return host.markup ? text_escape(run, string) : string;
}

/* ---- print.c --------------------------------------------------------------------------------- */

/* Python's str() and repr(). */
value print_string(runtime *run, value item);
value print_repr(runtime *run, value item);

typedef struct print_style {
    bool ensure_ascii;
    bool sort_keys;
    value indent; /* a string, or missing for a single line */
    value item_separator;
    value key_separator;
} print_style;

/* Python's json.dumps(). */
value print_json(runtime *run, value item, const print_style *style);

/* ---- format.c -------------------------------------------------------------------------------- */

/* `pattern % arguments` */
value format_percent(runtime *run, value pattern, value arguments);
/* `pattern.format(*positional, **keywords)`; `keywords` may be NULL. */
value format_braces(runtime *run, value pattern, value positional, const dict *keywords);

/* ---- operators.c ----------------------------------------------------------------------------- */

typedef enum operator_kind {
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_JOIN,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
} operator_kind;

value operator_apply(runtime *run, operator_kind operation, value left, value right);
/* `object.name` prefers a method to an item, and `object[key]` an item to a method. */
value operator_attribute(runtime *run, value object, value name);
value operator_item(runtime *run, value object, value key);
value operator_slice(runtime *run, value object, value start, value stop, value step);
/* A stable sort of a list's items by the matching items of `keys`. */
value operator_sort(runtime *run, value list, value keys, bool reverse);
