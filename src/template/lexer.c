/* Source to lexemes, with Jinja's trim_blocks and lstrip_blocks on. */
#include "base/utf8.h"
#include "template/syntax.h"

#include <errno.h>

typedef struct lexer {
    runtime *run;
    value source; /* NUL-terminated, and every line break is "\n" */
    size_t at;
    size_t counted; /* run->line is the line of this offset */
    lexeme *last;
} lexer;

static const char *here(const lexer *in) {
    return in->source.text + in->at;
}

static bool take(lexer *in, const char *text) {
    bool found = string_starts_with(here(in), text);
    in->at += found ? strlen(text) : 0;
    return found;
}

static void count_lines(lexer *in) {
    for (; in->counted < in->at; in->counted++)
        in->run->line += in->source.text[in->counted] == '\n';
}

static void emit(lexer *in, lexeme_kind kind, value content) {
    lexeme *added = runtime_allocate(in->run, 1, sizeof *added);
    *added = (lexeme){kind, in->run->line, content, added};
    in->last->next = added;
    in->last = added;
}

static void skip_spaces(lexer *in) {
    for (size_t next = in->at;
         next < in->source.size && text_is_space(text_next(in->source, &next));)
        in->at = next;
}

/* Takes the end of a tag, with the whitespace that it swallows. */
static bool take_close(lexer *in, const char *close, bool trims_newline) {
    size_t start = in->at;
    bool strips = take(in, "-");
    bool keeps = !strips && trims_newline && take(in, "+");
    if (!take(in, close)) {
        in->at = start;
        return false;
    }
    if (strips)
        skip_spaces(in);
    else if (trims_newline && !keeps)
        take(in, "\n");
    return true;
}

/* Emits the text before the tag at offset `tag`, less the whitespace that the tag swallows. */
static void emit_text(lexer *in, size_t start, size_t tag) {
    const char *source = in->source.text;
    value text = text_part(in->source, start, tag);
    size_t spaces = start + text_strip(in->run, text, (value){0}, TEXT_RIGHT).size, end = tag;
    if (tag < in->source.size && source[tag + 2] == '-') {
        end = spaces;
    } else if (tag < in->source.size && source[tag + 1] != '{' && source[tag + 2] != '+') {
        size_t line = tag;
        while (line > spaces && source[line - 1] != '\n')
            line--;
        end = line == 0 || source[line - 1] == '\n' ? line : tag;
    }
    if (end > start)
        emit(in, LEXEME_TEXT, text_part(in->source, start, end));
}

/* ---- Inside a tag ---------------------------------------------------------------------------- */

static int digit_value(char byte) {
    if (byte >= '0' && byte <= '9')
        return byte - '0';
    return (byte | 0x20) >= 'a' && (byte | 0x20) <= 'f' ? (byte | 0x20) - 'a' + 10 : 16;
}

static uint32_t take_code(lexer *in, int base, int fewest, int most) {
    uint32_t code = 0;
    int count = 0;
    for (; count < most && digit_value(*here(in)) < base; count++, in->at++)
        code = code * (uint32_t)base + (uint32_t)digit_value(*here(in));
    if (count < fewest)
        runtime_fail(in->run, "an escape in a string lacks digits");
    return code;
}

/* What follows a backslash. */
static void take_escape(lexer *in, value *string) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    const char *letter = *here(in) ? strchr(letters, *here(in)) : NULL;
    uint32_t code = '\\'; /* an unknown escape stays as it is */
    if (take(in, "\n"))
        return;
    if (letter) {
        code = (uint32_t)meanings[letter - letters];
        in->at++;
    } else if (digit_value(*here(in)) < 8) {
        code = take_code(in, 8, 1, 3);
    } else if (take(in, "x") || take(in, "u") || take(in, "U")) {
        int digits = here(in)[-1] == 'x' ? 2 : here(in)[-1] == 'u' ? 4 : 8;
        code = take_code(in, 16, digits, digits);
    }
    text_add_code(in->run, string, code, TEXT_TRUSTED);
}

/* Takes a string, and any that stand next to it. */
static value take_string(lexer *in) {
    value string = text_of("");
    for (; *here(in) == '"' || *here(in) == '\''; skip_spaces(in)) {
        char quote = in->source.text[in->at++];
        while (*here(in) != quote) {
            if (in->at == in->source.size)
                runtime_fail(in->run, "a string is not closed");
            if (take(in, "\\"))
                take_escape(in, &string);
            else
                text_add_bytes(in->run, &string, in->source.text + in->at++, 1, TEXT_TRUSTED);
        }
        in->at++;
    }
    /* Without its store, so that no render appends to it in place. */
    return text_view(string.text, string.size, TEXT_TRUSTED);
}

static void skip_digits(lexer *in, int base) {
    while (digit_value(here(in)[*here(in) == '_']) < base)
        in->at++;
}

static value take_number(lexer *in) {
    bool is_index = here(in)[-1] == '.'; /* as in `pairs.0.1` */
    int base = text_number_base(text_part(in->source, in->at, in->source.size));
    in->at += base == 10 ? 0 : 2;
    size_t start = in->at;
    skip_digits(in, base);
    size_t whole_end = in->at;
    if (base == 10 && !is_index) {
        in->at += *here(in) == '.' && digit_value(here(in)[1]) < 10;
        skip_digits(in, base);
        size_t mantissa_end = in->at;
        if ((take(in, "e") || take(in, "E")) && !take(in, "+"))
            take(in, "-");
        in->at = digit_value(*here(in)) < 10 ? in->at : mantissa_end;
        skip_digits(in, base);
    }
    value spelling = text_part(in->source, start, in->at);
    const char *digits =
        text_terminated(in->run, text_replace(in->run, spelling, text_of("_"), text_of(""), -1));
    if (in->at > whole_end)
        return value_float(strtod(digits, NULL));
    errno = 0;
    long long integer = strtoll(digits, NULL, base);
    if (errno == ERANGE)
        runtime_exceed(in->run, 64, "bits in an integer");
    return value_integer(integer);
}

static bool take_name(lexer *in) {
    size_t start = in->at;
    for (size_t next = start; next < in->source.size; in->at = next) {
        uint32_t code = text_next(in->source, &next);
        if (code != '_' && (code < '0' || code > '9') && !text_is_letter(code))
            break;
    }
    return in->at > start;
}

static bool take_symbol(lexer *in, int *brackets) {
    static const char *const pairs[] = {"**", "//", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (take(in, pairs[i]))
            return true;
    char byte = *here(in);
    if (!byte || !strchr("+-*/%~<>=.,:|()[]{}", byte))
        return false;
    *brackets += (strchr("([{", byte) != NULL) - (strchr(")]}", byte) != NULL);
    in->at++;
    return true;
}

static void lex_tag(lexer *in, const char *open, const char *close) {
    int brackets = 0, first_line = in->run->line;
    emit(in, LEXEME_SYMBOL, text_of(open));
    for (;;) {
        skip_spaces(in);
        count_lines(in);
        size_t start = in->at;
        if (brackets <= 0 && take_close(in, close, *close == '%'))
            break;
        if (start == in->source.size) {
            in->run->line = first_line;
            runtime_fail(in->run, "'%s' is not closed", open);
        }
        if (*here(in) == '"' || *here(in) == '\'')
            emit(in, LEXEME_CONSTANT, take_string(in));
        else if (digit_value(*here(in)) < 10)
            emit(in, LEXEME_CONSTANT, take_number(in));
        else if (take_name(in))
            emit(in, LEXEME_NAME, text_part(in->source, start, in->at));
        else if (take_symbol(in, &brackets))
            emit(in, LEXEME_SYMBOL, text_part(in->source, start, in->at));
        else
            runtime_fail(in->run, "unexpected character U+%04X",
                         (unsigned)text_next(in->source, &start));
    }
    emit(in, LEXEME_SYMBOL, text_of(close));
}

/* ---- Outside tags ---------------------------------------------------------------------------- */

/* Moves into the tag at offset `tag`. */
static void enter_tag(lexer *in, size_t tag) {
    in->at = tag + 2;
    if (!take(in, "-"))
        take(in, "+");
}

/* Takes the rest of a block tag if it is just this word. */
static bool take_lone_word(lexer *in, const char *word, bool trims_newline) {
    size_t start = in->at;
    skip_spaces(in);
    if (take(in, word)) {
        skip_spaces(in);
        if (take_close(in, "%}", trims_newline))
            return true;
    }
    in->at = start;
    return false;
}

static void lex_raw(lexer *in) {
    size_t start = in->at, tag;
    do {
        tag = text_find(in->run, in->source, text_of("{%"), in->at);
        if (tag == TEXT_NOT_FOUND)
            runtime_fail(in->run, "'raw' lacks its 'endraw'");
        enter_tag(in, tag);
    } while (!take_lone_word(in, "endraw", true));
    emit_text(in, start, tag);
}

static void skip_comment(lexer *in) {
    while (!take_close(in, "#}", true))
        if (in->at++ == in->source.size)
            runtime_fail(in->run, "a comment is not closed");
}

/* Makes every line break "\n", and drops one at the very end. */
static value normalize(runtime *run, const char *source, size_t size) {
    char *text = runtime_allocate(run, size + 1, 1);
    size_t length = 0;
    for (size_t at = 0; at < size; at++)
        if (source[at] != '\n' || at == 0 || source[at - 1] != '\r')
            text[length++] = (char)(source[at] == '\r' ? '\n' : source[at]);
    if (length && text[length - 1] == '\n')
        text[--length] = '\0';
    return text_view(text, length, TEXT_TRUSTED);
}

const lexeme *template_lex(runtime *run, const char *source, size_t size) {
    lexeme head = {0};
    lexer in = {.run = run, .source = normalize(run, source, size), .last = &head};
    const char *text = in.source.text;
    run->line = 1;
    size_t valid = utf8_valid_size(text, in.source.size);
    if (valid < in.source.size) {
        in.at = valid;
        count_lines(&in);
        runtime_fail(run, "the template is not UTF-8");
    }
    while (in.at < in.source.size) {
        size_t tag = in.at;
        while (tag < in.source.size &&
               !(text[tag] == '{' && text[tag + 1] && strchr("{%#", text[tag + 1])))
            tag++;
        count_lines(&in);
        emit_text(&in, in.at, tag);
        if (tag == in.source.size)
            break;
        enter_tag(&in, tag);
        count_lines(&in);
        if (text[tag + 1] == '#')
            skip_comment(&in);
        else if (text[tag + 1] == '{')
            lex_tag(&in, "{{", "}}");
        else if (take_lone_word(&in, "raw", false))
            lex_raw(&in);
        else
            lex_tag(&in, "{%", "%}");
    }
    emit(&in, LEXEME_END, text_of(""));
    return head.next;
}
