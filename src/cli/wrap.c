#include "cli/wrap.h"

#include "base/utf8.h"

enum { LONGEST_WORD_COLUMNS = 24, FENCE_BACKTICKS = 3 };

static void follow_fences(wrapper *self, uint32_t code) {
    if (code == '\n')
        self->backticks = 0;
    else if (code == '`' && self->backticks >= 0)
        self->in_code ^= ++self->backticks == FENCE_BACKTICKS;
    else if (code != ' ' || self->backticks > 0)
        self->backticks = -1;
}

/* If what is held does not fit the line, its space becomes a newline. */
static void release(wrapper *self, int width, buffer *shown) {
    if (self->held.size == 0)
        return;
    if (self->column + self->held_columns <= width) {
        buffer_add(shown, self->held.data, self->held.size);
        self->column += self->held_columns;
    } else if (self->held.size > 1) {
        buffer_add_format(shown, "\n%s", self->held.data + 1);
        self->column = self->held_columns - 1;
    }
    buffer_truncate(&self->held, 0);
    self->held_columns = 0;
}

static void add_character(wrapper *self, const char *bytes, size_t size, uint32_t code, int width,
                          buffer *shown) {
    follow_fences(self, code);
    if (code <= ' ')
        release(self, width, shown);
    bool near_margin = self->column > 0 && self->column + LONGEST_WORD_COLUMNS >= width;
    if (self->held.size > 0 || (code == ' ' && near_margin && !self->in_code)) {
        buffer_add(&self->held, bytes, size);
        self->held_columns += console_advance(0, code);
        if (code != ' ' && self->column + self->held_columns > width)
            release(self, width, shown);
        return;
    }
    buffer_add(shown, bytes, size);
    int next = console_advance(self->column, code);
    self->column = next > width ? console_advance(0, code) : next;
}

static void show(const wrapper *self, buffer *shown) {
    console_relay(self->stream, self->style, shown->data, shown->size);
    buffer_free(shown);
}

void wrap_add(wrapper *self, const char *text, size_t size) {
    int width = self->verbatim ? 0 : console_columns(self->stream);
    if (width == 0) {
        console_relay(self->stream, self->style, text, size);
        return;
    }
    buffer shown = {0};
    uint32_t code;
    int length;
    for (size_t at = 0; at < size && (length = utf8_decode(text + at, size - at, &code)) > 0;
         at += (size_t)length)
        add_character(self, text + at, (size_t)length, code, width, &shown);
    show(self, &shown);
}

void wrap_finish(wrapper *self) {
    buffer shown = {0};
    release(self, console_columns(self->stream), &shown);
    show(self, &shown);
    buffer_free(&self->held);
    self->column = 0;
}
