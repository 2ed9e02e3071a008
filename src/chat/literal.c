#include "chat/literal.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "chat/pattern.h"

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

static const char gemma_quote[] = LITERAL_GEMMA_QUOTE, double_quote[] = "\"";

/* JSON has no lone backslash. One that escapes nothing is meant as it stands, but then so may be
 * that of a \n in the same string, as in a Windows path. */
static match_result read_escape(literal_reader *reader, matcher *in) {
    if (in->at + 1 == in->size)
        return match_short(in);
    bool is_python = reader->quote != double_quote || reader->dialect == LITERAL_PYTHON ||
                     reader->dialect == LITERAL_KEYWORDS;
    char letter = in->text[in->at + 1];
    if (!is_python && letter) {
        reader->has_letter_escape |= strchr("bfnrt", letter) != NULL;
        reader->has_lone_backslash |= !strchr("bfnrtu\"'\\/", letter);
        if (reader->has_letter_escape && reader->has_lone_backslash)
            return MATCH_NO;
    }
    if (letter && strchr(is_python ? "uUx01234567" : "u", letter))
        return read_code(&reader->json, in, letter);
    if (letter && strchr(escape_letters, letter) && !(is_python && letter == '/')) {
        buffer_add(&reader->json, in->text + in->at, 2);
    } else if (is_python ? letter == 'N' : !reader->is_lenient || strchr("x\n", letter)) {
        return MATCH_NO;
    } else if (letter == '\'' || (is_python && (letter == 'a' || letter == 'v'))) {
        literal_escape(&reader->json, letter == 'a' ? "\a" : letter == 'v' ? "\v" : "'", 1);
    } else if (letter != '\n') { /* Python keeps a backslash that escapes nothing */
        literal_escape(&reader->json, in->text + in->at++, 1);
        return MATCH_YES;
    }
    in->at += 2;
    return MATCH_YES;
}

/* What cannot be in a string of Gemma's that is closed as it should be. */
#define GEMMA_NEXT_KEY \
    ", " WORD ":" MAYBE("[") LITERAL_GEMMA_QUOTE NOT(" " ONE("," OR "}" OR "]" OR ":"))
#define GEMMA_CALL_END SOME("]" OR "}") "<tool_call|> " ONE(TURN_END OR "<|tool_call>call:")

static match_result take_string_end(literal_reader *reader, matcher *in) {
    if (reader->dialect != LITERAL_GEMMA || !reader->is_lenient)
        return match_take(in, reader->quote);
    if (!strchr("<\"',]}", in->text[in->at]))
        return MATCH_NO;
    match_result found = match_take(in, SOME(LITERAL_GEMMA_QUOTE));
    if (found != MATCH_NO)
        return found;
    if (!reader->quote)
        return match_peek(in, ONE(", " KNOWN ":" OR "} " ONE("<tool_call|>" OR TURN_END)));
    if (reader->quote != gemma_quote)
        return match_take(in, reader->quote);
    if (reader->may_hold_key)
        return MATCH_NO;
    found = match_take(in, MAYBE("\"") "@" ANY("," KNOWN ":" WORD)
                               ONE(GEMMA_NEXT_KEY OR GEMMA_CALL_END));
    if (found != MATCH_NO || (found = match_peek(in, "," KNOWN ":")) == MATCH_MORE)
        return found;
    reader->may_hold_key = found == MATCH_YES;
    return MATCH_NO;
}

static match_result read_in_string(literal_reader *reader, matcher *in) {
    match_result ends = take_string_end(reader, in);
    if (ends == MATCH_YES) {
        buffer_add_byte(&reader->json, '"');
        reader->key_end =
            reader->depth == 1 && reader->state == IN_KEY ? reader->json.size : reader->key_end;
        reader->state = reader->state == IN_KEY ? COLON : COMMA;
    }
    if (ends != MATCH_NO)
        return ends;
    if (in->text[in->at] == '\\' && reader->quote && reader->quote != gemma_quote)
        return read_escape(reader, in);
    literal_escape(&reader->json, in->text + in->at++, 1);
    return MATCH_YES;
}

static match_result begin_string(literal_reader *reader, const char *quote, int state) {
    buffer_add_byte(&reader->json, '"');
    reader->quote = quote;
    reader->state = state;
    reader->has_letter_escape = reader->has_lone_backslash = reader->may_hold_key = false;
    return MATCH_YES;
}

static match_result open_string(literal_reader *reader, matcher *in, int state) {
    static const char *const quotes[] = {gemma_quote, "\"\"\"", "'''", "'", double_quote};
    bool is_gemma = reader->dialect == LITERAL_GEMMA, is_json = reader->dialect == LITERAL_JSON;
    size_t first = is_gemma ? 0 : is_json && !reader->is_lenient ? 4 : 1;
    size_t end = is_gemma && !reader->is_lenient ? 1 : COUNT_OF(quotes);
    const char *doubled =
        LITERAL_GEMMA_QUOTE LITERAL_GEMMA_QUOTE NOT(" " ONE("," OR "}" OR "]" OR ":" OR ")"));
    match_result found = is_gemma && reader->is_lenient ? match_take(in, doubled) : MATCH_NO;
    const char *quote = gemma_quote;
    for (size_t i = first; i < end && found == MATCH_NO; i++)
        found = match_take(in, quote = quotes[i]);
    reader->is_mended |= found == MATCH_YES && is_json && quote != double_quote;
    return found == MATCH_YES ? begin_string(reader, quote, state) : found;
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
    bool is_json = reader->dialect == LITERAL_JSON && !reader->is_lenient;
    for (size_t i = 0; i < (is_json ? 3 : COUNT_OF(words)); i++)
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
        nest = reader->dialect != LITERAL_PYTHON && !reader->depth ? KEYWORDS : PARENTHESES;
    if (reader->depth == 1)
        reader->value_at = reader->json.size;
    if (!nest) {
        match_result found = open_string(reader, in, IN_VALUE);
        if (found == MATCH_NO)
            found = read_word(reader, in);
        bool is_bare = found == MATCH_NO && reader->dialect == LITERAL_GEMMA &&
                       reader->is_lenient && reader->takes_bare_text && reader->depth == 1 &&
                       !strchr(",}<", byte);
        return is_bare ? begin_string(reader, NULL, IN_VALUE) : found;
    }
    if (reader->depth == LITERAL_MAX_DEPTH)
        return MATCH_NO;
    in->at++;
    reader->nest[reader->depth++] = nest;
    reader->state = has_keys(nest) ? FIRST_KEY : FIRST_VALUE;
    buffer_add_byte(&reader->json, has_keys(nest) ? '{' : '[');
    return MATCH_YES;
}

/* Any text, unless it looks like a garbled key with its value. */
static match_result take_gemma_key(const literal_reader *reader, matcher *in) {
    matcher ahead = *in;
    match_result found = match_take(&ahead, "%:");
    if (found != MATCH_YES)
        return found;
    if (reader->is_lenient && strcspn(ahead.kept, "\"<,{:") < ahead.kept_size &&
        !(in->names && match_has_name(in->names, ahead.kept, ahead.kept_size)))
        return MATCH_NO;
    *in = ahead;
    in->at--;
    return MATCH_YES;
}

static match_result read_key(literal_reader *reader, matcher *in, char nest) {
    if (reader->depth == 1)
        reader->key_at = reader->json.size;
    match_result found = open_string(reader, in, IN_KEY);
    if (found != MATCH_NO)
        return found;
    if (reader->is_lenient)
        found = match_take(in, WORD "@ " ONE(":" OR "=" OR LITERAL_GEMMA_QUOTE));
    if (found == MATCH_NO && nest == KEYWORDS)
        found = match_take(in, "$");
    else if (found == MATCH_NO && reader->dialect == LITERAL_GEMMA)
        found = take_gemma_key(reader, in);
    if (found != MATCH_YES)
        return found;
    reader->is_mended = true;
    literal_quote(&reader->json, in->kept, in->kept_size);
    reader->key_end = reader->depth == 1 ? reader->json.size : reader->key_end;
    reader->state = COLON;
    return MATCH_YES;
}

static match_result read_comma(literal_reader *reader, matcher *in, char *nest) {
    bool is_json = reader->dialect == LITERAL_JSON;
    match_result is_last = is_json && !reader->is_lenient
                               ? MATCH_NO
                               : match_peek(in, (char[]){',', ' ', closer_of(*nest), 0});
    if (is_last == MATCH_MORE)
        return MATCH_MORE;
    in->at++;
    *nest = *nest == PARENTHESES ? TUPLE : *nest;
    if (is_last == MATCH_NO)
        buffer_add_string(&reader->json, is_json ? "," : ", ");
    reader->state = has_keys(*nest) ? (is_last ? FIRST_KEY : KEY) : (is_last ? FIRST_VALUE : VALUE);
    return MATCH_YES;
}

/* After a value, where its comma or its array's bracket is missing. */
static match_result mend_gap(literal_reader *reader, matcher *in, char nest) {
    if (nest == ARRAY && in->text[in->at] == '}' && reader->depth > 1) {
        reader->depth--;
        buffer_add_byte(&reader->json, ']');
        return MATCH_YES;
    }
    match_result found = !has_keys(nest)                   ? MATCH_NO
                         : reader->dialect == LITERAL_JSON ? match_peek(in, "\"" WORD "\" :")
                                                           : match_peek(in, KNOWN ONE(":" OR "="));
    if (found == MATCH_YES) {
        buffer_add_byte(&reader->json, ',');
        reader->state = KEY;
        reader->is_mended = true;
    }
    return found;
}

static match_result read_colon(literal_reader *reader, matcher *in, char nest) {
    char byte = in->text[in->at], own = nest == KEYWORDS ? '=' : ':';
    bool is_there = byte == ':' || byte == '=';
    if (byte != own && !(reader->is_lenient && (is_there || byte == '<' || byte == '{')))
        return MATCH_NO;
    reader->is_mended |= byte != own;
    in->at += is_there;
    reader->state = VALUE;
    buffer_add_string(&reader->json, reader->dialect == LITERAL_JSON ? ":" : ": ");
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
    if (state == COMMA && byte == ',')
        return read_comma(reader, in, nest);
    if (state == COMMA)
        return reader->is_lenient ? mend_gap(reader, in, *nest) : MATCH_NO;
    if (state == KEY || state == FIRST_KEY)
        return read_key(reader, in, *nest);
    return state == COLON ? read_colon(reader, in, *nest) : read_value(reader, in);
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

/* After a string that ends in a brace, it may as well be the quote that is out of place. */
bool literal_lacks_only_end(const literal_reader *reader) {
    return reader->depth == 1 && !string_ends_with(buffer_string(&reader->json), "}\"") &&
           has_keys(reader->nest[0]) && reader->state == COMMA;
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

void literal_spoil(buffer *json, size_t size) {
    bool in_string = false, is_escaped = false;
    int depth = 0;
    buffer_truncate(json, size);
    for (size_t at = 0; at < json->size; at++) {
        char byte = json->data[at];
        if (!in_string)
            depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
        in_string ^= byte == '"' && !is_escaped;
        is_escaped = byte == '\\' && !is_escaped;
    }
    buffer_add_string(json, is_escaped ? "\\\"" : in_string ? "\"" : "");
    for (; depth > 0; depth--)
        buffer_add_byte(json, ']');
}
