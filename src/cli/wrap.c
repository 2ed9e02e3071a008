#include "cli/wrap.h"

#include "base/utf8.h"

#include <string.h>

enum { LONGEST_WORD_COLUMNS = 24 };

static void show_held(const wrapper *self, size_t from) {
    const char *styles = self->held_styles.data;
    for (size_t end = from; from < self->held.size && from < self->held_styles.size; from = end) {
        while (end < self->held.size && end < self->held_styles.size && styles[end] == styles[from])
            end++;
        console_relay(self->stream, (uint8_t)styles[from], self->held.data + from, end - from);
    }
}

/* If what is held does not fit the line, its space becomes a newline. */
static void release(wrapper *self, int width) {
    if (self->column + self->held_columns <= width) {
        show_held(self, 0);
        self->column += self->held_columns;
    } else if (self->held.size > 1) {
        int indent = self->indent < width / 2 ? self->indent : 0;
        console_print(self->stream, "\n%*s", indent, "");
        show_held(self, 1);
        self->column = indent + self->held_columns - 1;
    }
    buffer_truncate(&self->held, 0);
    buffer_truncate(&self->held_styles, 0);
    self->held_columns = 0;
}

/* Returns false if the caller is to show the character. */
static bool hold(wrapper *self, console_style style, const char *bytes, size_t size, uint32_t code,
                 int width) {
    if (code <= ' ')
        release(self, width);
    bool near_margin = self->column > self->indent && self->column + LONGEST_WORD_COLUMNS >= width;
    if (self->held.size == 0 && (code != ' ' || !near_margin || self->verbatim)) {
        int next = console_advance(self->column, code);
        self->column = next > width ? console_advance(0, code) : next;
        return false;
    }
    buffer_add(&self->held, bytes, size);
    for (size_t i = 0; i < size; i++)
        buffer_add_byte(&self->held_styles, (char)style);
    self->held_columns += console_advance(0, code);
    return true;
}

void wrap_add(wrapper *self, console_style style, const char *text, size_t size) {
    int width = console_columns(self->stream), length;
    size_t shown = 0;
    uint32_t code;
    for (size_t at = 0;
         width && at < size && (length = utf8_decode(text + at, size - at, &code)) > 0;
         at += (size_t)length) {
        if (!hold(self, style, text + at, (size_t)length, code, width))
            continue;
        console_relay(self->stream, style, text + shown, at - shown);
        shown = at + (size_t)length;
        if (code != ' ' && self->column + self->held_columns > width)
            release(self, width);
    }
    console_relay(self->stream, style, text + shown, size - shown);
}

void wrap_finish(wrapper *self) {
    release(self, console_columns(self->stream));
    buffer_free(&self->held);
    buffer_free(&self->held_styles);
    self->column = self->indent = 0;
}
