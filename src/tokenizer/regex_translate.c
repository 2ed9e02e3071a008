#include "tokenizer/regex_translate.h"

#include "base/memory.h"
#include "tokenizer/unicode.h"

enum { MAX_DEPTH = 32 };

/* Oniguruma's \w has marks, and letters in circles and squares. Outside a class it also has the
 * superscripts and fractions of Latin-1. */
#define WORD_ITEMS                                         \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24B6}-\\x{24E9}" \
    "\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}"
#define BARE_WORD_ITEMS WORD_ITEMS "\\xB2\\xB3\\xB9\\xBC-\\xBE"
/* Rust's has the two joiners instead, in a class or not. */
#define RUST_WORD_ITEMS WORD_ITEMS "\\x{200C}\\x{200D}"

#define ESCAPES(bare, in_class)                                                \
    {                                                                          \
        {'w', "[" bare "]", in_class}, {'W', "[^" bare "]", NULL},             \
            {'b', "(?(?<=[" bare "])(?![" bare "])|(?=[" bare "]))", "\\x08"}, \
            {'B', "(?(?<=[" bare "])(?=[" bare "])|(?![" bare "]))", NULL},    \
            {'h', "[0-9A-Fa-f]", "0-9A-Fa-f"}, {'H', "[^0-9A-Fa-f]", NULL},    \
            {'v', "\\x0B", "\\x0B"},                                           \
    }

static const struct escape {
    char letter;
    const char *alone;
    const char *in_class; /* NULL if it has no such form */
} dialect_escapes[][7] = {
    [DIALECT_ONIGURUMA] = ESCAPES(BARE_WORD_ITEMS, WORD_ITEMS),
    [DIALECT_RUST] = ESCAPES(RUST_WORD_ITEMS, RUST_WORD_ITEMS),
};

typedef struct translator {
    slice source;
    regex_dialect syntax;
    size_t at;
    int depth;
    const char *refused; /* the first construct that we lack */
} translator;

static char peek(const translator *t, size_t ahead) {
    return t->at + ahead < t->source.size && !t->refused ? t->source.data[t->at + ahead] : '\0';
}

static bool is_done(const translator *t) {
    return t->at >= t->source.size || t->refused;
}

static bool take(translator *t, const char *text) {
    slice rest = {t->source.data + t->at, t->source.size - t->at};
    bool found = slice_starts_with(rest, (slice){text, strlen(text)});
    t->at += found ? strlen(text) : 0;
    return found;
}

static slice take_any(translator *t, const char *bytes, size_t most) {
    size_t size = 0;
    while (size < most && peek(t, size) && strchr(bytes, peek(t, size)))
        size++;
    t->at += size;
    return (slice){t->source.data + t->at - size, size};
}

static void refuse(translator *t, const char *construct) {
    if (!t->refused)
        t->refused = construct;
}

static void copy_character(translator *t, buffer *out) {
    size_t start = t->at;
    unicode_next(t->source.data, &t->at);
    buffer_add(out, t->source.data + start, t->at - start);
}

static void insert(buffer *out, size_t at, const char *text) {
    size_t size = strlen(text), moved = out->size - at;
    if (buffer_extend(out, size)) {
        memmove(out->data + at + size, out->data + at, moved);
        memcpy(out->data + at, text, size);
    }
}

static void append(buffer *out, buffer *part) {
    buffer_add(out, part->data, part->size);
    out->failed |= part->failed;
    buffer_free(part);
}

static pcre2_code *compile(const buffer *source, regex_dialect syntax, int *status) {
    pcre2_compile_context *context = source->failed ? NULL : pcre2_compile_context_create(NULL);
    *status = PCRE2_ERROR_HEAP_FAILED;
    if (!context)
        return NULL;
    PCRE2_SIZE offset;
    uint32_t lines = syntax == DIALECT_RUST ? PCRE2_DOLLAR_ENDONLY : PCRE2_MULTILINE;
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)buffer_string(source), source->size,
                                     PCRE2_UTF | PCRE2_UCP | lines, status, &offset, context);
    pcre2_compile_context_free(context);
    return code;
}

/* To PCRE2, a script's bare name also takes in characters that the script shares with others. */
static void translate_property(translator *t, char letter, buffer *out) {
    const char *negation = take(t, "^") ? "^" : "";
    slice name = take_any(t, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_- ", 64);
    if (!take(t, "}"))
        refuse(t, "this form of \\p");
    buffer as_script = {0};
    buffer_add_format(&as_script, "\\p{sc:%.*s}", (int)name.size, name.data);
    int status;
    pcre2_code *script = compile(&as_script, t->syntax, &status);
    out->failed |= as_script.failed;
    buffer_add_format(out, "\\%c{%s%s%.*s}", letter, negation, script ? "sc:" : "", (int)name.size,
                      name.data);
    pcre2_code_free(script);
    buffer_free(&as_script);
}

/* \uHHHH, \x{H...} or \xHH. */
static void translate_code(translator *t, char letter, buffer *out) {
    bool braced = letter == 'x' && take(t, "{");
    slice digits = take_any(t, "0123456789abcdefABCDEF", braced ? 8 : letter == 'u' ? 4 : 2);
    if (braced ? !take(t, "}")
               : t->syntax == DIALECT_ONIGURUMA && letter == 'x' && digits.size == 2 &&
                     digits.data[0] > '7')
        refuse(t, "this form of \\x");
    buffer_add_format(out, "\\x{%.*s}", (int)digits.size, digits.data);
}

/* What follows a backslash. */
static void translate_escape(translator *t, bool in_class, buffer *out) {
    char letter = peek(t, 0);
    bool is_letter = (letter | 0x20) >= 'a' && (letter | 0x20) <= 'z';
    bool is_edge = t->syntax == DIALECT_RUST && (letter == '<' || letter == '>'); /* of a word */
    if (!is_done(t) && !is_letter && !is_edge && (letter < '0' || letter > '9')) {
        buffer_add_byte(out, '\\');
        copy_character(t, out);
        return;
    }
    t->at += !is_done(t);
    const struct escape *escapes = dialect_escapes[t->syntax];
    for (size_t i = 0; i < COUNT_OF(*dialect_escapes); i++)
        if (escapes[i].letter == letter && (!in_class || escapes[i].in_class)) {
            buffer_add_string(out, in_class ? escapes[i].in_class : escapes[i].alone);
            return;
        }
    if ((letter == 'p' || letter == 'P') && take(t, "{"))
        translate_property(t, letter, out);
    else if (letter == 'u' || letter == 'x')
        translate_code(t, letter, out);
    else if (letter && strchr("aefnrtdDsSAzZR", letter))
        buffer_add_format(out, "\\%c", letter);
    else
        refuse(t, "a back reference or a rare escape");
}

static void translate_class(translator *t, buffer *out);

/* The members of a class, as far as its end or a &&: [plain] or (?:[plain]|nested|...). */
static void translate_members(translator *t, bool is_first, bool negated, buffer *out) {
    buffer plain = {0}, nested = {0};
    for (; !is_done(t) && (is_first || peek(t, 0) != ']'); is_first = false) {
        if (peek(t, 0) == '&' && peek(t, 1) == '&')
            break;
        if (take(t, "[:")) {
            refuse(t, "a POSIX class");
        } else if (t->syntax == DIALECT_RUST && (take(t, "--") || take(t, "~~"))) {
            refuse(t, "a difference of classes");
        } else if (take(t, "[")) {
            buffer_add_byte(&nested, '|');
            translate_class(t, &nested);
        } else if (take(t, "\\W")) {
            buffer_add_format(&nested, "|[^%s]", dialect_escapes[t->syntax][0].in_class);
        } else if (take(t, "\\")) {
            translate_escape(t, true, &plain);
        } else {
            if (peek(t, 0) && strchr("^]:.=", peek(t, 0))) /* these mean more at the start */
                buffer_add_byte(&plain, '\\');
            copy_character(t, &plain);
        }
    }
    bool is_plain = plain.size && !nested.size;
    buffer_add_string(out, is_plain ? "" : negated ? "(?:(?!" : "(?>");
    buffer_add_string(out, !plain.size ? "(?!" : is_plain && negated ? "[^" : "[");
    const char *closer = plain.size ? "]" : ")";
    append(out, &plain);
    buffer_add_string(out, closer);
    append(out, &nested);
    buffer_add_string(out, is_plain ? "" : negated ? ")(?s:.))" : ")");
}

/* What follows a '['. PCRE2 lacks nested classes and intersections, so they become groups. */
static void translate_class(translator *t, buffer *out) {
    if (++t->depth > MAX_DEPTH)
        refuse(t, "nesting more than 32 deep");
    bool negated = take(t, "^");
    size_t start = out->size;
    translate_members(t, true, negated, out);
    while (take(t, "&&")) { /* in both, or, negated, outside either */
        insert(out, start, negated ? "(?>" : "(?:(?=");
        buffer_add_string(out, negated ? "|" : ")");
        translate_members(t, false, negated, out);
        buffer_add_byte(out, ')');
    }
    if (!take(t, "]"))
        refuse(t, "a class that is not closed");
    t->depth--;
}

/* What follows a '{'. Returns false, reading nothing, if that is no count. */
static bool translate_count(translator *t, size_t atom, buffer *out) {
    size_t start = t->at;
    slice least = take_any(t, "0123456789", 9);
    bool is_range = take(t, ",");
    slice most = take_any(t, "0123456789", 9);
    if (!(least.size || most.size) || !take(t, "}")) {
        t->at = start;
        return false;
    }
    buffer_add_format(out, "{%s%.*s", least.size ? "" : "0", (int)(t->at - start), least.data);
    /* To Oniguruma, x{1,3}+ and x{2}? repeat the repetition; they are not possessive or lazy. */
    if (t->syntax == DIALECT_ONIGURUMA && (peek(t, 0) == '+' || (peek(t, 0) == '?' && !is_range))) {
        insert(out, atom, "(?:");
        buffer_add_byte(out, ')');
    }
    return true;
}

static void translate_sequence(translator *t, buffer *out);

/* What follows a '('. */
static void translate_group(translator *t, buffer *out) {
    if (++t->depth > MAX_DEPTH)
        refuse(t, "nesting more than 32 deep");
    static const char *const openers[] = {"?=", "?!", "?<=", "?<!", "?>"};
    size_t kind = 0;
    while (kind < COUNT_OF(openers) && !take(t, openers[kind]))
        kind++;
    bool has_own_end = true;
    if (kind < COUNT_OF(openers)) {
        buffer_add_format(out, "(%s", openers[kind]);
    } else if (t->syntax == DIALECT_RUST && take(t, "?")) { /* whose options are PCRE2's */
        slice options = take_any(t, "ims-", 5);
        has_own_end = !take(t, ")");
        buffer_add_format(out, "(?%.*s%c", (int)options.size, options.data,
                          has_own_end ? ':' : ')');
        if (!has_own_end) {
            t->depth--;
            return;
        }
        if (!take(t, ":"))
            refuse(t, "a named group or a rare option");
    } else if (take(t, "?")) {
        buffer_add_string(out, "(?");
        slice options = take_any(t, "im-", 4);
        for (size_t i = 0; i < options.size; i++) /* its m is PCRE2's s */
            buffer_add_byte(out, options.data[i] == 'm' ? 's' : options.data[i]);
        buffer_add_byte(out, ':');
        has_own_end = !take(t, ")"); /* (?i) opens a group that ends with the one around it */
        if (has_own_end && !take(t, ":"))
            refuse(t, "a named group or a rare option");
    } else {
        buffer_add_string(out, "(?:");
    }
    translate_sequence(t, out);
    if (has_own_end && !take(t, ")"))
        refuse(t, "a group that is not closed");
    buffer_add_byte(out, ')');
    t->depth--;
}

static void translate_sequence(translator *t, buffer *out) {
    for (size_t atom = out->size; !is_done(t) && peek(t, 0) != ')';) {
        size_t start = out->size;
        if (take(t, "{")) {
            if (translate_count(t, atom, out))
                continue;
            buffer_add_string(out, "\\{");
        } else if (peek(t, 0) && strchr("?*+", peek(t, 0))) {
            copy_character(t, out);
            continue;
        } else if (take(t, "\\")) {
            translate_escape(t, false, out);
        } else if (take(t, "[")) {
            translate_class(t, out);
        } else if (take(t, "(")) {
            translate_group(t, out);
        } else {
            copy_character(t, out);
        }
        atom = start;
    }
}

pcre2_code *regex_translate(slice expression, regex_dialect syntax, ingle_error *error) {
    if (expression.size > REGEX_TRANSLATE_MAX_BYTES) {
        error_write(error, INGLE_ERROR_LIMIT,
                    "a regular expression is longer than the limit of %d bytes",
                    REGEX_TRANSLATE_MAX_BYTES);
        return NULL;
    }
    translator t = {expression, syntax};
    buffer source = {0};
    translate_sequence(&t, &source);
    if (!is_done(&t))
        refuse(&t, "a ) that closes nothing");
    int status = 0;
    pcre2_code *code = t.refused ? NULL : compile(&source, syntax, &status);
    buffer_free(&source);
    char cause[128];
    if (t.refused)
        error_write(error, INGLE_ERROR_UNSUPPORTED,
                    "a regular expression has %s near byte %zu, which is not supported", t.refused,
                    t.at);
    else if (status == PCRE2_ERROR_HEAP_FAILED)
        (void)error_memory(error);
    else if (!code && pcre2_get_error_message(status, (PCRE2_UCHAR *)cause, sizeof cause))
        error_write(error, INGLE_ERROR_UNSUPPORTED, "a regular expression does not compile: %s",
                    cause);
    return code;
}
