/* Values as text: Python's str(), repr() and json.dumps(). */
#include "template/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

typedef struct printer {
    runtime *run;
    const print_style *json; /* NULL for repr */
    int level;
    value text;
} printer;

static void print(printer *out, value item);

static void put(printer *out, const char *string, text_origin origin) {
    text_add_string(out->run, &out->text, string, origin);
}

/* The shortest digits that read back as the same number. */
static void print_float(printer *out, double real, text_origin origin) {
    if (!isfinite(real)) {
        put(out, real < 0 ? "-" : "", origin);
        put(out, isnan(real) ? (out->json ? "NaN" : "nan") : (out->json ? "Infinity" : "inf"),
            origin);
        return;
    }
    char text[40];
    int decimals = -1;
    do {
        runtime_spend(out->run, 50);
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (strtod(text, NULL) != real);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", MAX(decimals - exponent, 1), real);
    put(out, text, origin);
}

/* Writes the escape sequence for a character, if it needs one. */
static bool escape(const printer *out, uint32_t code, char quote, char text[24]) {
    const char *named = out->json ? "\n\r\t\b\f" : "\n\r\t";
    const char *found = code && code < ' ' ? strchr(named, (int)code) : NULL;
    unsigned number = code;
    if (found)
        snprintf(text, 24, "\\%c", "nrtbf"[found - named]);
    else if (code == '\\' || code == (uint32_t)quote)
        snprintf(text, 24, "\\%c", (char)code);
    else if (code >= ' ' &&
             (code < 0x7F || (out->json ? !out->json->ensure_ascii : text_is_printable(code))))
        return false;
    else if (code > 0xFFFF && out->json)
        snprintf(text, 24, "\\u%04x\\u%04x", 0xD7C0 + (number >> 10), 0xDC00 + (number & 0x3FF));
    else if (code > 0xFFFF)
        snprintf(text, 24, "\\U%08x", number);
    else
        snprintf(text, 24, code > 0xFF || out->json ? "\\u%04x" : "\\x%02x", number);
    return true;
}

static void print_quoted(printer *out, value string) {
    bool double_quotes = out->json || (memchr(string.text, '\'', string.size) &&
                                       !memchr(string.text, '"', string.size));
    const char *quote = double_quotes ? "\"" : "'";
    text_origin origin = text_worst_origin(string);
    size_t copied = 0;
    runtime_spend(out->run, string.size / 2);
    put(out, quote, origin);
    for (size_t at = 0; at < string.size;) {
        size_t start = at;
        char sequence[24];
        if (!escape(out, text_next(string, &at), *quote, sequence))
            continue;
        runtime_spend(out->run, 4);
        text_add(out->run, &out->text, text_part(string, copied, start));
        put(out, sequence, text_origin_at(string, start));
        copied = at;
    }
    text_add(out->run, &out->text, text_part(string, copied, string.size));
    put(out, quote, origin);
}

static void start_line(printer *out, text_origin origin) {
    if (out->json && out->json->indent.kind == VALUE_STRING) {
        put(out, "\n", origin);
        text_add_repeated(out->run, &out->text, out->json->indent, out->level);
    }
}

static void print_key(printer *out, value key) {
    if (!out->json || key.kind == VALUE_STRING)
        print(out, key);
    else if (key.kind == VALUE_NONE || value_is_number(key))
        print_quoted(out, print_json(out->run, key, out->json));
    else
        value_reject(out->run, key, "a key that JSON can hold");
    text_add(out->run, &out->text, out->json ? out->json->key_separator : text_of(": "));
}

/* A list, or a dict if there are `keys`. */
static void print_members(printer *out, const char *open, const value *keys, value items,
                          const char *close, text_origin origin) {
    put(out, open, origin);
    out->level++;
    for (size_t i = 0; i < items.size; i++) {
        if (i)
            text_add(out->run, &out->text, out->json ? out->json->item_separator : text_of(", "));
        start_line(out, origin);
        if (keys)
            print_key(out, keys[i]);
        print(out, items.items[i]);
    }
    out->level--;
    if (items.size)
        start_line(out, origin);
    put(out, close, origin);
}

static void print_dict(printer *out, value item) {
    value keys = dict_view(out->run, item.dict, VALUE_KEYS);
    value values = dict_view(out->run, item.dict, VALUE_VALUES);
    if (out->json && out->json->sort_keys) {
        values = operator_sort(out->run, values, keys, false);
        keys = operator_sort(out->run, keys, keys, false);
    }
    print_members(out, "{", keys.items, values, "}", item.origin);
}

/* What JSON has no form for. */
static void print_python_object(printer *out, value item) {
    char text[96];
    if (item.kind == VALUE_UNDEFINED) {
        put(out, "Undefined", item.origin);
    } else if (item.kind == VALUE_TUPLE) {
        print_members(out, "(", NULL, item, item.size == 1 ? ",)" : ")", item.origin);
    } else if (item.kind == VALUE_RANGE) {
        snprintf(text, sizeof text,
                 item.step == 1 ? "range(%" PRId64 ", %" PRId64 ")"
                                : "range(%" PRId64 ", %" PRId64 ", %" PRId64 ")",
                 item.integer, list_at(item, item.size).integer, item.step);
        put(out, text, item.origin);
    } else if (value_is_list(item)) {
        put(out, value_type_name(item), item.origin);
        print_members(out, "([", NULL, item, "])", item.origin);
    } else if (item.kind == VALUE_NAMESPACE) {
        put(out, "<Namespace ", item.origin);
        print_dict(out, item);
        put(out, ">", item.origin);
    } else { /* Python would give an address */
        snprintf(text, sizeof text, "<%s>", value_type_name(item));
        put(out, text, TEXT_USER);
    }
}

static void print(printer *out, value item) {
    static const char *const constants[][3] = {{"False", "True", "None"},
                                               {"false", "true", "null"}};
    char text[24];
    runtime_enter(out->run);
    if (item.kind == VALUE_NONE || item.kind == VALUE_BOOLEAN) {
        put(out, constants[out->json != NULL][item.kind == VALUE_NONE ? 2 : item.integer],
            item.origin);
    } else if (item.kind == VALUE_INTEGER) {
        runtime_spend(out->run, 4);
        snprintf(text, sizeof text, "%" PRId64, item.integer);
        put(out, text, item.origin);
    } else if (item.kind == VALUE_FLOAT && item.digits) {
        put(out, item.digits, item.origin);
    } else if (item.kind == VALUE_FLOAT) {
        print_float(out, item.real, item.origin);
    } else if (item.kind == VALUE_STRING) {
        bool is_named = item.markup && !out->json;
        put(out, is_named ? "Markup(" : "", item.origin);
        print_quoted(out, item);
        put(out, is_named ? ")" : "", item.origin);
    } else if (item.kind == VALUE_LIST || (item.kind == VALUE_TUPLE && out->json)) {
        print_members(out, "[", NULL, item, "]", item.origin);
    } else if (item.kind == VALUE_DICT) {
        print_dict(out, item);
    } else if (out->json) {
        value_reject(out->run, item, "something that JSON can hold");
    } else {
        print_python_object(out, item);
    }
    runtime_leave(out->run);
}

value print_json(runtime *run, value item, const print_style *style) {
    printer out = {.run = run, .json = style, .text = text_of("")};
    print(&out, item);
    return out.text;
}

value print_repr(runtime *run, value item) {
    return print_json(run, item, NULL);
}

value print_string(runtime *run, value item) {
    if (item.kind == VALUE_STRING)
        return item;
    return item.kind <= VALUE_UNDEFINED ? text_of("") : print_repr(run, item);
}
