#include "chat/literal.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <string.h>

#define DIGITS "0123456789"

/* What is expected next. The FIRST states also take the end of an empty array or object. */
enum { VALUE, FIRST_VALUE, KEY, FIRST_KEY, COLON, COMMA, IN_VALUE, IN_KEY };
/* In `nest`. Parentheses make a tuple only once they hold a comma. */
enum { OBJECT = '}', ARRAY = ']', PARENTHESES = '(', TUPLE = ')', KEYWORDS = '=' };

/* ---- Strings --------------------------------------------------------------------------------- */

static const char escaped[] = "\"\\\b\f\n\r\t/", escape_letters[] = "\"\\bfnrt/";

void literal_escape(buffer *json, const char *text, size_t size) {
    for (size_t at = 0; at < size; at++) {
        const char *found = text[at] && text[at] != '/' ? strchr(escaped, text[at]) : NULL;
        if (found)
            buffer_add(json, (char[]){'\\', escape_letters[found - escaped]}, 2);
        else if ((uint8_t)text[at] < ' ')
            buffer_add_format(json, "\\u%04x", text[at]);
        else
            buffer_add_byte(json, text[at]);
    }
}

void literal_quote(buffer *json, const char *text, size_t size) {
    buffer_add_byte(json, '"');
    literal_escape(json, text, size);
    buffer_add_byte(json, '"');
}

/* Reads up to `most` digits, and returns how many there were. */
static size_t read_digits(const char *text, size_t most, uint32_t base, uint32_t *code) {
    static const char digits[] = DIGITS "abcdef";
    size_t count = 0;
    for (*code = 0; count < most; count++) {
        char byte = text[count];
        const char *found = memchr(digits, byte >= 'A' ? byte | 0x20 : byte, base);
        if (!found)
            break;
        *code = *code * base + (uint32_t)(found - digits);
    }
    return count;
}

static bool is_surrogate(uint32_t code) {
    return code >> 11 == 0xD800 >> 11;
}

void literal_unquote(buffer *text, const char *json, size_t size) {
    for (size_t at = 1; at + 1 < size; at++) {
        if (json[at] != '\\') {
            buffer_add_byte(text, json[at]);
        } else if (json[++at] != 'u') {
            buffer_add_byte(text, escaped[strchr(escape_letters, json[at]) - escape_letters]);
        } else {
            uint32_t code, low;
            at += read_digits(json + at + 1, 4, 16, &code);
            if (code >> 10 == 0xD800 >> 10 && json[at + 1] == '\\' && json[at + 2] == 'u' &&
                read_digits(json + at + 3, 4, 16, &low) && low >> 10 == 0xDC00 >> 10) {
                code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
                at += 6;
            }
            char bytes[4];
            buffer_add(text, bytes, (size_t)utf8_encode(is_surrogate(code) ? 0xFFFD : code, bytes));
        }
    }
}

/* \uHHHH, and Python's \xHH, \UHHHHHHHH and octal. */
static match_result read_code(buffer *json, matcher *in, char letter) {
    bool is_octal = letter <= '7';
    size_t start = in->at + (is_octal ? 1 : 2);
    size_t most = is_octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
    uint32_t code;
    size_t count = read_digits(in->text + start, most, is_octal ? 8 : 16, &code);
    if (count < most && start + count == in->size)
        return match_short(in);
    if ((count < most && !is_octal) || code > 0x10FFFF || (letter == 'U' && is_surrogate(code)))
        return MATCH_NO;
    char bytes[4];
    if (letter == 'u')
        buffer_add(json, in->text + in->at, 6);
    else
        literal_escape(json, bytes, (size_t)utf8_encode(code, bytes));
    in->at = start + count;
    return MATCH_YES;
}

static match_result read_escape(literal_reader *reader, matcher *in) {
    if (in->at + 1 == in->size)
        return match_short(in);
    bool is_python = reader->dialect != LITERAL_JSON;
    char letter = in->text[in->at + 1];
    if (letter && strchr(is_python ? "uUx01234567" : "u", letter))
        return read_code(&reader->json, in, letter);
    if (letter && strchr(escape_letters, letter) && !(is_python && letter == '/')) {
        buffer_add(&reader->json, in->text + in->at, 2);
    } else if (!is_python || letter == 'N') {
        return MATCH_NO;
    } else if (letter == '\'' || letter == 'a' || letter == 'v') {
        literal_escape(&reader->json, letter == 'a' ? "\a" : letter == 'v' ? "\v" : "'", 1);
    } else if (letter != '\n') { /* Python keeps a backslash that escapes nothing */
        literal_escape(&reader->json, in->text + in->at++, 1);
        return MATCH_YES;
    }
    in->at += 2;
    return MATCH_YES;
}

static match_result read_in_string(literal_reader *reader, matcher *in) {
    match_result ends = match_take(in, reader->quote);
    if (ends == MATCH_YES) {
        buffer_add_byte(&reader->json, '"');
        reader->key_end =
            reader->depth == 1 && reader->state == IN_KEY ? reader->json.size : reader->key_end;
        reader->state = reader->state == IN_KEY ? COLON : COMMA;
    }
    if (ends != MATCH_NO)
        return ends;
    if (in->text[in->at] == '\\' && reader->dialect != LITERAL_GEMMA)
        return read_escape(reader, in);
    literal_escape(&reader->json, in->text + in->at++, 1);
    return MATCH_YES;
}

static match_result open_string(literal_reader *reader, matcher *in, int state) {
    static const char *const quotes[] = {LITERAL_GEMMA_QUOTE, "\"\"\"", "'''", "'", "\""};
    size_t first = reader->dialect == LITERAL_GEMMA ? 0 : reader->dialect == LITERAL_JSON ? 4 : 1;
    size_t end = reader->dialect == LITERAL_GEMMA ? 1 : COUNT_OF(quotes);
    match_result found = MATCH_NO;
    for (size_t i = first; i < end && found == MATCH_NO; i++)
        found = match_take(in, reader->quote = quotes[i]);
    if (found == MATCH_YES) {
        buffer_add_byte(&reader->json, '"');
        reader->state = state;
    }
    return found;
}

/* ---- Numbers and words ----------------------------------------------------------------------- */

static bool is_number(const char *text, const char *end) {
    text += *text == '-';
    size_t digits = *text == '0' ? 1 : strspn(text, DIGITS);
    text += digits;
    if (digits && *text == '.')
        text += 1 + (digits = strspn(text + 1, DIGITS));
    if (digits && (*text == 'e' || *text == 'E')) {
        text += 1 + (text[1] == '+' || text[1] == '-');
        text += digits = strspn(text, DIGITS);
    }
    return digits && text == end;
}

static match_result read_word(literal_reader *reader, matcher *in) {
    static const char *const words[] = {"true", "false", "null", "True", "False", "None"};
    const char *word = in->text + in->at;
    size_t size = 0;
    while (size <= MATCH_MAX_RUN_BYTES && word[size] &&
           strchr(DIGITS "+-.EFNTaeflnorstu", word[size]))
        size++;
    if (size > MATCH_MAX_RUN_BYTES)
        return MATCH_NO;
    if (in->at + size == in->size && !in->is_end)
        return MATCH_MORE;
    const char *json = is_number(word, word + size) ? word : NULL;
    for (size_t i = 0; i < (reader->dialect == LITERAL_JSON ? 3 : COUNT_OF(words)); i++)
        if (strlen(words[i]) == size && memcmp(words[i], word, size) == 0)
            json = words[i % 3];
    if (!json)
        return MATCH_NO;
    buffer_add(&reader->json, json, size);
    in->at += size;
    reader->state = COMMA;
    return MATCH_YES;
}

/* ---- Structure ------------------------------------------------------------------------------- */

static bool has_keys(char nest) {
    return nest == OBJECT || nest == KEYWORDS;
}

static char closer_of(char nest) {
    return nest == OBJECT || nest == ARRAY ? nest : ')';
}

static match_result read_value(literal_reader *reader, matcher *in) {
    char byte = in->text[in->at], nest = byte == '{' ? OBJECT : byte == '[' ? ARRAY : 0;
    if (byte == '(' && reader->dialect != LITERAL_JSON)
        nest = reader->dialect == LITERAL_KEYWORDS && !reader->depth ? KEYWORDS : PARENTHESES;
    if (reader->depth == 1)
        reader->value_at = reader->json.size;
    if (!nest) {
        match_result found = open_string(reader, in, IN_VALUE);
        return found == MATCH_NO ? read_word(reader, in) : found;
    }
    if (reader->depth == LITERAL_MAX_DEPTH)
        return MATCH_NO;
    in->at++;
    reader->nest[reader->depth++] = nest;
    reader->state = has_keys(nest) ? FIRST_KEY : FIRST_VALUE;
    buffer_add_byte(&reader->json, has_keys(nest) ? '{' : '[');
    return MATCH_YES;
}

static match_result read_key(literal_reader *reader, matcher *in, char nest) {
    if (reader->depth == 1)
        reader->key_at = reader->json.size;
    match_result found = open_string(reader, in, IN_KEY);
    if (found != MATCH_NO || (nest != KEYWORDS && reader->dialect != LITERAL_GEMMA))
        return found;
    if ((found = match_take(in, nest == KEYWORDS ? "$" : "%:")) != MATCH_YES)
        return found;
    in->at -= nest != KEYWORDS;
    literal_quote(&reader->json, in->kept, in->kept_size);
    reader->key_end = reader->depth == 1 ? reader->json.size : reader->key_end;
    reader->state = COLON;
    return MATCH_YES;
}

static match_result read_comma(literal_reader *reader, matcher *in, char *nest) {
    bool is_json = reader->dialect == LITERAL_JSON;
    match_result is_last =
        is_json ? MATCH_NO : match_peek(in, (char[]){',', ' ', closer_of(*nest), 0});
    if (is_last == MATCH_MORE)
        return MATCH_MORE;
    in->at++;
    *nest = *nest == PARENTHESES ? TUPLE : *nest;
    if (is_last == MATCH_NO)
        buffer_add_string(&reader->json, is_json ? "," : ", ");
    reader->state = has_keys(*nest) ? (is_last ? FIRST_KEY : KEY) : (is_last ? FIRST_VALUE : VALUE);
    return MATCH_YES;
}

static match_result read_token(literal_reader *reader, matcher *in) {
    char byte = in->text[in->at], *nest = &reader->nest[MAX(reader->depth - 1, 0)];
    int state = reader->state;
    if (state == IN_VALUE || state == IN_KEY)
        return read_in_string(reader, in);
    if (match_is_space(byte)) { /* JSON keeps its bytes, so that a replay finds them in the cache */
        buffer_add(&reader->json, &byte, reader->dialect == LITERAL_JSON && reader->depth);
        in->at++;
        return MATCH_YES;
    }
    if (byte == closer_of(*nest) &&
        (state == FIRST_KEY || state == FIRST_VALUE || (state == COMMA && *nest != PARENTHESES))) {
        in->at++;
        reader->depth--;
        reader->state = COMMA;
        buffer_add_byte(&reader->json, has_keys(*nest) ? '}' : ']');
        return MATCH_YES;
    }
    if (state == COMMA)
        return byte == ',' ? read_comma(reader, in, nest) : MATCH_NO;
    if (state == KEY || state == FIRST_KEY)
        return read_key(reader, in, *nest);
    if (state != COLON)
        return read_value(reader, in);
    if (byte != (*nest == KEYWORDS ? '=' : ':'))
        return MATCH_NO;
    in->at++;
    reader->state = VALUE;
    buffer_add_string(&reader->json, reader->dialect == LITERAL_JSON ? ":" : ": ");
    return MATCH_YES;
}

literal_event literal_read(literal_reader *reader, matcher *in) {
    if (reader->state == COMMA && reader->depth == 1)
        reader->value_at = 0;
    for (;;) {
        int state = reader->state, depth = reader->depth;
        match_result found = in->at < in->size ? read_token(reader, in) : match_short(in);
        if (found != MATCH_YES || reader->json.failed)
            return found == MATCH_MORE ? LITERAL_MORE : LITERAL_BAD;
        if (reader->state == COMMA && reader->depth == 0)
            return LITERAL_DONE;
        if (reader->depth != 1 || !has_keys(reader->nest[0]))
            continue;
        if (state == COLON && reader->state == VALUE)
            return LITERAL_KEY;
        if (reader->state == COMMA && (state != COMMA || depth > 1))
            return LITERAL_MEMBER;
    }
}

void literal_skip_value(literal_reader *reader) {
    reader->state = COMMA;
}

bool literal_read_all(literal_reader *reader, const buffer *text) {
    matcher in = {buffer_string(text), text->size, .is_end = true};
    literal_event event;
    do
        event = literal_read(reader, &in);
    while (event == LITERAL_KEY || event == LITERAL_MEMBER);
    return event == LITERAL_DONE && in.at + strspn(in.text + in.at, " \t\r\n") == in.size;
}
