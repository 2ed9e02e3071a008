/* Strings. Every byte keeps its origin when it is copied, and passes it on to whatever replaces it
 * when it is escaped or changes case. */
#include "base/utf8.h"
#include "template/value.h"

#include <utf8proc.h>

text_origin text_worst_origin(value string) {
    text_origin worst = TEXT_TRUSTED;
    for (size_t at = 0; at < string.size; at++)
        worst = MAX(worst, text_origin_at(string, at));
    return worst;
}

char *text_terminated(runtime *run, value string) {
    return memcpy(runtime_allocate(run, (size_t)string.size + 1, 1), string.text, string.size);
}

/* ---- Building -------------------------------------------------------------------------------- */

static void store_add(value_store *store, value string) {
    char *text = store->data + store->used;
    memcpy(text, string.text, string.size);
    if (string.store)
        memcpy(text + store->capacity, text_origins(string), string.size);
    else
        memset(text + store->capacity, string.origin, string.size);
    store->used += string.size;
}

static void append(runtime *run, value *string, value more) {
    size_t size = (size_t)string->size + more.size;
    if (size > TEMPLATE_MAX_TEXT_BYTES)
        runtime_exceed(run, TEMPLATE_MAX_TEXT_BYTES, "bytes of text");
    runtime_spend(run, 1);
    value_store *store = string->store;
    if (!store || string->text + string->size != store->data + store->used ||
        store->capacity - store->used < more.size) {
        size_t capacity = size + string->size + 32;
        store = runtime_allocate(run, 1, sizeof *store + 2 * capacity);
        store->capacity = capacity;
        store_add(store, *string);
        string->text = store->data;
        string->store = store;
    }
    store_add(store, more);
    string->size = (uint32_t)size;
}

void text_add(runtime *run, value *string, value more) {
    if (!string->size && more.size <= TEMPLATE_MAX_TEXT_BYTES) {
        more.markup = string->markup;
        *string = more;
    } else if (more.size) {
        append(run, string, more);
    }
}

void text_add_bytes(runtime *run, value *string, const char *bytes, size_t size,
                    text_origin origin) {
    append(run, string, text_view(bytes, size, origin));
}

void text_add_string(runtime *run, value *string, const char *more, text_origin origin) {
    text_add_bytes(run, string, more, strlen(more), origin);
}

void text_add_code(runtime *run, value *string, uint32_t code, text_origin origin) {
    if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
        runtime_fail(run, "U+%04X is not a character", (unsigned)code);
    char bytes[4];
    text_add_bytes(run, string, bytes, (size_t)utf8_encode(code, bytes), origin);
}

void text_add_repeated(runtime *run, value *string, value more, int64_t count) {
    if (more.size && count > TEMPLATE_MAX_TEXT_BYTES / more.size)
        runtime_exceed(run, TEMPLATE_MAX_TEXT_BYTES, "bytes of text");
    for (int64_t i = 0; more.size && i < count; i++)
        text_add(run, string, more);
}

/* ---- Characters ------------------------------------------------------------------------------ */

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

uint32_t text_next(value string, size_t *offset) {
    uint32_t code = (uint8_t)string.text[*offset];
    int size = code < 0x80 ? 1 : utf8_decode(string.text + *offset, string.size - *offset, &code);
    *offset += (size_t)MAX(size, 1);
    return code;
}

uint32_t text_previous(value string, size_t *offset) {
    do
        --*offset;
    while (*offset && is_continuation(string.text[*offset]));
    size_t at = *offset;
    return text_next(string, &at);
}

size_t text_length(runtime *run, value string) {
    size_t length = 0;
    runtime_scan(run, string.size);
    for (size_t at = 0; at < string.size; at++)
        length += !is_continuation(string.text[at]);
    return length;
}

size_t text_offset(runtime *run, value string, int64_t index) {
    size_t start = index < 0 ? string.size : 0, at = start;
    for (; index > 0 && at < string.size; index--)
        text_next(string, &at);
    for (; index < 0 && at > 0; index++)
        text_previous(string, &at);
    runtime_spend(run, (start ? start - at : at) / 4);
    return at;
}

size_t text_find(runtime *run, value string, value part, size_t start) {
    if (!part.size)
        return start;
    const char *found = memmem(string.text + start, string.size - start, part.text, part.size);
    size_t at = found ? (size_t)(found - string.text) : string.size;
    runtime_scan(run, at - start + part.size);
    return found ? at : TEXT_NOT_FOUND;
}

size_t text_find_last(runtime *run, value string, value part) {
    for (size_t end = string.size + (size_t)1; end-- > part.size;) {
        runtime_spend(run, 1 + part.size / 64);
        if (memcmp(string.text + end - part.size, part.text, part.size) == 0)
            return end - part.size;
    }
    return TEXT_NOT_FOUND;
}

int text_number_base(value string) {
    int letter = string.size > 2 && *string.text == '0' ? string.text[1] | 0x20 : 0;
    return letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
}

static utf8proc_category_t category(uint32_t code) {
    return utf8proc_category((utf8proc_int32_t)code);
}

static bool is_line_break(uint32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

bool text_is_space(uint32_t code) {
    return code == ' ' || code == '\t' || code == 0x1F || is_line_break(code) ||
           (code > 0x7F && category(code) == UTF8PROC_CATEGORY_ZS);
}

bool text_is_letter(uint32_t code) {
    return category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_LO;
}

bool text_is_lower(uint32_t code) {
    return category(code) == UTF8PROC_CATEGORY_LL ||
           (category(code) != UTF8PROC_CATEGORY_LT &&
            (uint32_t)utf8proc_toupper((utf8proc_int32_t)code) != code);
}

bool text_is_upper(uint32_t code) {
    return category(code) == UTF8PROC_CATEGORY_LU ||
           (category(code) != UTF8PROC_CATEGORY_LT &&
            (uint32_t)utf8proc_tolower((utf8proc_int32_t)code) != code);
}

bool text_is_printable(uint32_t code) {
    /* The separators and the "other" categories come last, but for the unassigned. */
    return code == ' ' ||
           (category(code) != UTF8PROC_CATEGORY_CN && category(code) < UTF8PROC_CATEGORY_ZS);
}

/* ---- Case ------------------------------------------------------------------------------------ */

bool text_is_cased(uint32_t code) {
    return text_is_lower(code) || text_is_upper(code) || category(code) == UTF8PROC_CATEGORY_LT;
}

/* Whether the nearest character in one direction has case, accents and apostrophes aside. */
static bool cased_neighbour(value string, size_t at, bool forward) {
    while (forward ? at < string.size : at > 0) {
        uint32_t code = forward ? text_next(string, &at) : text_previous(string, &at);
        if (category(code) != UTF8PROC_CATEGORY_MN && code != '\'' && code != '.' && code != ':')
            return text_is_cased(code);
    }
    return false;
}

static void add_lower(runtime *run, value *result, value string, size_t start) {
    enum { DOTTED_I = 0x130, SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };
    size_t end = start;
    uint32_t code = text_next(string, &end);
    uint32_t lower = (uint32_t)utf8proc_tolower((utf8proc_int32_t)code);
    if (code == SIGMA && cased_neighbour(string, start, false) &&
        !cased_neighbour(string, end, true))
        lower = FINAL_SIGMA;
    text_add_code(run, result, lower, text_origin_at(string, start));
    if (code == DOTTED_I)
        text_add_code(run, result, 0x307, text_origin_at(string, start));
}

static void add_upper(runtime *run, value *result, uint32_t code, bool title, text_origin origin) {
    /* The letters whose capital is several, such as the sharp s, also fold to several. */
    utf8proc_int32_t parts[4];
    utf8proc_ssize_t count = 1;
    if (code > 0x7F && category(code) != UTF8PROC_CATEGORY_LU)
        count = utf8proc_decompose_char((utf8proc_int32_t)code, parts, COUNT_OF(parts),
                                        UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || count > (utf8proc_ssize_t)COUNT_OF(parts)) {
        parts[0] = (utf8proc_int32_t)code;
        count = 1;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        utf8proc_int32_t part = parts[i];
        part = !title ? utf8proc_toupper(part) : i == 0 ? utf8proc_totitle(part) : part;
        text_add_code(run, result, (uint32_t)part, origin);
    }
}

static void add_folded(runtime *run, value *result, uint32_t code, text_origin origin) {
    utf8proc_int32_t parts[4];
    utf8proc_ssize_t count = utf8proc_decompose_char((utf8proc_int32_t)code, parts, COUNT_OF(parts),
                                                     UTF8PROC_CASEFOLD, NULL);
    for (utf8proc_ssize_t i = 0; i < MIN(count, (utf8proc_ssize_t)COUNT_OF(parts)); i++)
        text_add_code(run, result, (uint32_t)parts[i], origin);
}

value text_change_case(runtime *run, value string, text_case change) {
    value result = text_of("");
    result.markup = string.markup && change != TEXT_TITLE_WORDS;
    bool starts_word = true;
    for (size_t at = 0; at < string.size;) {
        size_t start = at;
        uint32_t code = text_next(string, &at);
        bool upper = change == TEXT_UPPER || (change == TEXT_SWAP && text_is_lower(code)) ||
                     (change >= TEXT_CAPITALIZE && starts_word);
        if (upper)
            add_upper(run, &result, code, change == TEXT_CAPITALIZE || change == TEXT_TITLE,
                      text_origin_at(string, start));
        else if (change == TEXT_FOLD)
            add_folded(run, &result, code, text_origin_at(string, start));
        else if (change == TEXT_SWAP && !text_is_upper(code))
            text_add(run, &result, text_part(string, start, at));
        else
            add_lower(run, &result, string, start);
        if (change == TEXT_TITLE_WORDS)
            starts_word = text_is_space(code) || (code < 0x80 && strchr("-({[<", (int)code));
        else
            starts_word = change == TEXT_TITLE && !text_is_cased(code);
    }
    return result;
}

/* ---- Cutting and replacing ------------------------------------------------------------------- */

/* How many bytes at one end of the string are in `characters` (or are whitespace), or are not. */
static size_t span(runtime *run, value string, value characters, bool from_right, bool inside) {
    size_t size = 0;
    while (size < string.size) {
        size_t near = from_right ? string.size - size : size, far = near;
        uint32_t code = from_right ? text_previous(string, &far) : text_next(string, &far);
        value character = text_part(string, MIN(near, far), MAX(near, far));
        bool found = value_is_given(characters)
                         ? text_find(run, characters, character, 0) != TEXT_NOT_FOUND
                         : text_is_space(code);
        if (found != inside)
            break;
        size += character.size;
    }
    runtime_spend(run, size);
    return size;
}

/* Takes `size` bytes off one end of the string, and returns them. */
static value cut(value *string, size_t size, bool from_right) {
    size_t border = from_right ? string->size - size : size;
    value left = text_part(*string, 0, border), right = text_part(*string, border, string->size);
    *string = from_right ? left : right;
    return from_right ? right : left;
}

value text_strip(runtime *run, value string, value characters, text_side sides) {
    if (value_is_given(characters))
        value_need_string(run, characters);
    if (sides & TEXT_LEFT)
        cut(&string, span(run, string, characters, false, true), false);
    if (sides & TEXT_RIGHT)
        cut(&string, span(run, string, characters, true, true), true);
    return string;
}

value text_pad(runtime *run, value string, int64_t width, value fill, text_side sides) {
    int64_t missing = MAX(width, 0) - (int64_t)text_length(run, string);
    int64_t before = sides == TEXT_BOTH ? missing / 2 : sides == TEXT_LEFT ? missing : 0;
    value result = text_part(string, 0, 0);
    text_add_repeated(run, &result, fill, before);
    text_add(run, &result, string);
    text_add_repeated(run, &result, fill, missing - before);
    return result;
}

/* The size of the field at one end of the string, or TEXT_NOT_FOUND if it is the only one. */
static size_t field_size(runtime *run, value string, value separator, bool from_right) {
    if (!value_is_given(separator))
        return span(run, string, separator, from_right, false);
    if (!from_right)
        return text_find(run, string, separator, 0);
    size_t at = text_find_last(run, string, separator);
    return at == TEXT_NOT_FOUND ? at : string.size - at - separator.size;
}

value text_split(runtime *run, value string, value separator, int64_t limit, bool from_right) {
    bool at_spaces = !value_is_given(separator);
    if (!at_spaces && !value_need_string(run, separator).size)
        runtime_fail(run, "cannot split at an empty separator");
    value fields = value_of(VALUE_LIST);
    for (bool last = false; !last;) {
        if (at_spaces) {
            string = text_strip(run, string, separator, from_right ? TEXT_RIGHT : TEXT_LEFT);
            if (!string.size)
                break;
        }
        size_t size =
            limit == fields.size ? TEXT_NOT_FOUND : field_size(run, string, separator, from_right);
        last = size == TEXT_NOT_FOUND;
        list_add(run, &fields, cut(&string, last ? string.size : size, from_right));
        if (!last && !at_spaces)
            cut(&string, separator.size, from_right);
    }
    value none = value_of(VALUE_NONE);
    return from_right ? operator_slice(run, fields, none, none, value_integer(-1)) : fields;
}

value text_lines(runtime *run, value string, bool keep_ends) {
    value lines = value_of(VALUE_LIST);
    size_t start = 0;
    runtime_spend(run, string.size / 2);
    for (size_t at = 0; at < string.size;) {
        size_t end = at;
        uint32_t code = text_next(string, &at);
        if (!is_line_break(code))
            continue;
        at += code == '\r' && at < string.size && string.text[at] == '\n';
        list_add(run, &lines, text_part(string, start, keep_ends ? at : end));
        start = at;
    }
    if (start < string.size)
        list_add(run, &lines, text_part(string, start, string.size));
    return lines;
}

value text_replace(runtime *run, value string, value old, value replacement, int64_t limit) {
    value result = text_of("");
    size_t copied = 0;
    for (size_t at = 0, count = 0; (int64_t)count != limit; count++) {
        at = text_find(run, string, old, at);
        if (at == TEXT_NOT_FOUND)
            break;
        text_add(run, &result, text_part(string, copied, at));
        text_add(run, &result, replacement);
        at += old.size;
        copied = at;
        if (at == string.size)
            break;
        if (!old.size) /* the empty string is found before every character */
            text_next(string, &at);
    }
    text_add(run, &result, text_part(string, copied, string.size));
    return result;
}

value text_escape(runtime *run, value string) {
    static const char specials[5] = {'&', '<', '>', '\'', '"'};
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (string.markup)
        return string;
    value result = text_of("");
    result.markup = true;
    for (size_t at = 0; at < string.size; at++) {
        const char *special = memchr(specials, string.text[at], sizeof specials);
        if (special)
            text_add_string(run, &result, entities[special - specials], text_origin_at(string, at));
        else
            append(run, &result, text_part(string, at, at + 1));
    }
    return result;
}
