/* The input is a width, a size of pieces, and an answer. Marks and spaces may go from what is
 * shown, but nothing else may go, come or move. */
#include "cli/markdown.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <assert.h>
#include <string.h>

static buffer shown;
static int columns;

bool console_is_screen(console_stream stream) {
    return stream == CONSOLE_OUT;
}

bool console_has_styles(console_stream stream) {
    return console_is_screen(stream) && columns % 4;
}

int console_columns(console_stream stream) {
    return console_is_screen(stream) ? columns : 0;
}

int console_advance(int column, uint32_t code) {
    return code == '\n' ? 0 : column + 1;
}

void console_print(console_stream stream, const char *format, ...) {
    (void)stream, (void)format; /* a break, and its indent */
}

void console_relay(console_stream stream, console_style style, const char *text, size_t size) {
    (void)stream, (void)style;
    assert(utf8_valid_size(text, size) == size);
    buffer_add(&shown, text, size);
}

static buffer without_marks(const char *text, size_t size) {
    buffer kept = {0};
    for (size_t at = 0; at < size; at++)
        if (!strchr(" #>-*_`~•│", text[at]))
            buffer_add_byte(&kept, text[at]);
    return kept;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2)
        return 0;
    const char *text = (const char *)data + 2;
    size = utf8_valid_size(text, size - 2);
    columns = data[0];
    markdown answer = {{CONSOLE_OUT}};
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = utf8_valid_size(text + at, MIN(size - at, data[1] + (size_t)4));
        markdown_add(&answer, text + at, piece);
    }
    markdown_finish(&answer);
    buffer given = without_marks(text, size), taken = without_marks(shown.data, shown.size);
    assert(strcmp(buffer_string(&given), buffer_string(&taken)) == 0);
    buffer_free(&given);
    buffer_free(&taken);
    buffer_free(&shown);
    return 0;
}
