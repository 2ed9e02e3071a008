#include "cli/markdown.h"

#include "base/memory.h"

#include <ctype.h>
#include <string.h>

/* So much is held back at most, for a partner or for the end of a line's opening marks. */
enum { MAX_SPAN_BYTES = 400, MAX_OPENING_BYTES = 100, FENCE_MARKS = 3, MAX_HEADING_MARKS = 6 };

/* The rest of a line, or as much of it as has come. */
typedef struct stretch {
    const char *text;
    size_t size;
    bool is_whole;
} stretch;

static char byte_at(stretch line, size_t at) {
    return at < line.size ? line.text[at] : '\0';
}

static size_t count_any(stretch line, size_t from, const char *bytes) {
    size_t at = from;
    while (byte_at(line, at) && strchr(bytes, line.text[at]))
        at++;
    return at - from;
}

static size_t count_run(stretch line, size_t from) {
    return count_any(line, from, (char[]){byte_at(line, from), '\0'});
}

static stretch skip(stretch line, size_t size) {
    return (stretch){line.text + size, line.size - size, line.is_whole};
}

static void show(markdown *self, console_style style, const char *text, size_t size) {
    wrap_add(&self->out, self->style | self->line_style | style, text, size);
}

/* ---- Within a line --------------------------------------------------------------------------- */

static bool is_blank(char byte) {
    return !byte || isspace((unsigned char)byte);
}

static bool is_word(char byte) {
    return byte > 0 && isalnum(byte);
}

/* The style that a run of marks would open, or none. Scripts that have no spaces put bold text
 * straight after a letter. */
static console_style opening_style(char before, char mark, size_t marks, char after) {
    if (mark == '`')
        return before == '\\' ? STYLE_PLAIN : STYLE_CODE;
    bool is_apart = is_blank(before) || strchr("([\"'|>", before) ||
                    (marks > 1 && ((unsigned char)before > 0x7F || strchr(":-", before)));
    if (!is_apart || is_blank(after) || (marks == 1 && strchr(".,/)", after)))
        return STYLE_PLAIN;
    if (mark == '~')
        return marks == 2 ? STYLE_STRUCK : STYLE_PLAIN;
    if (marks == 1)
        return STYLE_ITALIC;
    if (mark == '_' || marks > 3) /* __init__ is more often meant as it is */
        return STYLE_PLAIN;
    return marks == 2 ? STYLE_BOLD : STYLE_BOLD | STYLE_ITALIC;
}

/* Where the partner of the line's first `marks` bytes begins. 0 if none has come. */
static size_t find_partner(stretch line, size_t marks) {
    char mark = line.text[0];
    size_t code_marks = 0;
    for (size_t at = marks, run; at < MIN(line.size, MAX_SPAN_BYTES); at += run) {
        run = MAX(count_run(line, at), 1);
        char before = line.text[at - 1], here = line.text[at];
        if (at + run == line.size && !line.is_whole)
            break;
        if (here == '`' && mark == '`' && run == marks)
            return at;
        if (here == '`' && mark != '`' && (!code_marks || run == code_marks))
            code_marks = code_marks ? 0 : run;
        if (here == mark && mark != '`' && !code_marks && (run == marks || run == 3) &&
            !is_blank(before) && !strchr("\\^", before) && !is_word(byte_at(line, at + run)))
            return at + run - marks;
    }
    return 0;
}

/* Returns how much it has shown, which is all of a line that is whole. Each level of its recursion
 * takes marks off a span of bounded size. */
static size_t show_spans(markdown *self, stretch line, console_style style) {
    size_t at = 0;
    while (at < line.size) {
        stretch rest = skip(line, at);
        size_t size = 0;
        while (size < rest.size && !(rest.text[size] && strchr("*_`~", rest.text[size])))
            size++;
        console_style opened = STYLE_PLAIN;
        if (size == 0) {
            size = count_run(rest, 0);
            if (size == rest.size && !rest.is_whole && size < MAX_SPAN_BYTES)
                break;
            opened = opening_style(self->before, rest.text[0], size, byte_at(rest, size));
        }
        size_t partner = opened ? find_partner(rest, size) : 0;
        if (opened && !partner && !rest.is_whole && rest.size <= MAX_SPAN_BYTES + size)
            break;
        self->before = '\0';
        if (!partner)
            show(self, style, rest.text, size);
        else if (opened == STYLE_CODE)
            show(self, style | opened, rest.text + size, partner - size);
        else
            show_spans(self, (stretch){rest.text + size, partner - size, true}, style | opened);
        at += partner + size;
        self->before = partner ? ' ' : line.text[at - 1];
    }
    return at;
}

/* ---- The start of a line --------------------------------------------------------------------- */

static bool follow_fence(markdown *self, stretch line) {
    char mark = byte_at(line, 0);
    size_t marks = count_run(line, 0);
    if ((mark != '`' && mark != '~') || marks < FENCE_MARKS)
        return false;
    if (self->fence ? mark != self->fence || marks < self->fence_size ||
                          marks + count_any(line, marks, " \t\r") < line.size
                    : memchr(line.text + marks, mark, line.size - marks) != NULL)
        return false;
    self->fence = self->fence ? '\0' : mark;
    self->fence_size = marks;
    return true;
}

/* Shows the marks of a heading, an item or a quotation, and returns their size. */
static size_t open_prose(markdown *self, stretch line, size_t indent, bool has_styles) {
    char mark = byte_at(line, indent);
    size_t digits = count_any(line, indent, "0123456789");
    size_t marks = digits ? digits + 1 : count_run(line, indent), end = indent + marks + 1;
    if (!mark || byte_at(line, end - 1) != ' ')
        return 0;
    if (mark == '#' && marks <= MAX_HEADING_MARKS && indent == 0 && has_styles) {
        self->line_style = marks <= 2 ? STYLE_BOLD | STYLE_UNDERLINED : STYLE_BOLD;
        return end;
    }
    if (digits ? !strchr(".)", line.text[end - 2]) : marks > 1 || !strchr("-*>", mark))
        return 0;
    self->out.indent = (int)end;
    bool is_rule = count_any(line, indent, (char[]){mark, ' ', '\0'}) > 2 &&
                   count_any(line, indent, (char[]){mark, ' ', '\0'}) == line.size - indent;
    if (digits || !has_styles || is_rule)
        return 0;
    const char *shown = mark == '>' ? "│ " : "• ";
    show(self, STYLE_PLAIN, line.text, indent);
    show(self, mark == '>' ? STYLE_DIM : STYLE_PLAIN, shown, strlen(shown));
    return end;
}

/* Whether enough of the line has come to tell its kind. */
static bool shows_kind(stretch line) {
    size_t indent = count_any(line, 0, " \t");
    bool may_be_fence = byte_at(line, indent) && strchr("`~", line.text[indent]) &&
                        count_run(line, indent) >= FENCE_MARKS;
    return line.is_whole || line.size > MAX_OPENING_BYTES ||
           (!may_be_fence && count_any(line, 0, " \t#>-*`~.)0123456789") < line.size);
}

static size_t open_line(markdown *self, stretch line, bool has_styles) {
    size_t indent = count_any(line, 0, " \t");
    bool is_fence = follow_fence(self, skip(line, indent));
    self->in_line = true;
    self->before = '\0';
    self->out.verbatim = self->is_code = is_fence || self->fence;
    self->out.indent = 0;
    self->line_style = is_fence ? STYLE_DIM : self->fence ? STYLE_CODE : STYLE_PLAIN;
    return self->is_code ? 0 : open_prose(self, line, indent, has_styles);
}

static void show_pending(markdown *self, bool is_all) {
    bool has_styles = console_has_styles(self->out.stream);
    size_t at = 0;
    while (at < self->pending.size) {
        const char *text = self->pending.data + at;
        const char *end = memchr(text, '\n', self->pending.size - at);
        stretch line = {text, end ? (size_t)(end - text) : self->pending.size - at, end || is_all};
        if (!self->in_line && !shows_kind(line))
            break;
        size_t opening = self->in_line ? 0 : open_line(self, line, has_styles);
        line = skip(line, opening);
        if (self->is_code || !has_styles)
            show(self, STYLE_PLAIN, line.text, line.size);
        else
            line.size = show_spans(self, line, STYLE_PLAIN);
        at += opening + line.size;
        if (!end)
            break;
        wrap_add(&self->out, STYLE_PLAIN, "\n", 1);
        self->in_line = false;
        at++;
    }
    buffer_drop_front(&self->pending, at);
}

void markdown_add(markdown *self, const char *text, size_t size) {
    bool is_shown_as_is = self->is_literal || !console_is_screen(self->out.stream);
    if (!is_shown_as_is)
        buffer_add(&self->pending, text, size);
    if (is_shown_as_is || self->pending.failed)
        console_relay(self->out.stream, self->style, text, size);
    else
        show_pending(self, false);
}

void markdown_finish(markdown *self) {
    show_pending(self, true);
    buffer_free(&self->pending);
    wrap_finish(&self->out);
    self->in_line = false;
}
