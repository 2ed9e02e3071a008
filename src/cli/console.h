/* Standard output and standard error, Ctrl-C, and exit codes. For the main thread only.
 *
 * Models, checkpoints and servers choose much of what we print, so control characters are shown
 * as ^[ and the like, never sent. The one exception is console_relay to a pipe or a file. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

#include <stdlib.h>

enum { EXIT_USAGE = 2, EXIT_INTERRUPTED = 130 };

typedef enum console_stream { CONSOLE_OUT, CONSOLE_ERR } console_stream;

/* Any of these together. */
typedef unsigned console_style;
enum {
    STYLE_PLAIN = 0,
    STYLE_DIM = 1,
    STYLE_NOTICE = 2,
    STYLE_ERROR = 4,
    STYLE_BOLD = 8,
    STYLE_ITALIC = 16,
    STYLE_UNDERLINED = 32,
    STYLE_STRUCK = 64,
    STYLE_CODE = 128,
};

void console_open(void);
/* Returns `code`, unless standard output could not be written. */
int console_close(int code);

/* Whether the stream is a terminal that can redraw a line; and one that may show styles too. */
bool console_is_screen(console_stream stream);
bool console_has_styles(console_stream stream);
/* The width of a screen; 0 if it is unknown, or for anything else. */
int console_columns(console_stream stream);
/* The column that the cursor is in after showing a character, on a line of any length. */
int console_advance(int column, uint32_t code);
/* Whether standard output has stopped taking text: a closed pipe or a full disk. */
bool console_is_broken(void);

void console_print(console_stream stream, const char *format, ...) PRINTF_LIKE(2);
/* A model's own words. */
void console_relay(console_stream stream, console_style style, const char *text, size_t size);
/* Adds a newline unless the stream is at the start of a line. */
void console_end_line(console_stream stream);
bool console_print_json(json_object *value, ingle_error *error);

/* Whole lines on standard error. */
void console_note(console_style style, const char *format, ...) PRINTF_LIKE(2);
/* Gives later notes to a function, in place of standard error. */
void console_divert_notes(void (*take)(const char *text));
void console_error(const char *format, ...) PRINTF_LIKE(1);
/* Prints the error and returns its exit code. */
int console_fail(const ingle_error *error);

/* Shows a passing line on a screen, cut to its width, until anything else is printed. */
void console_status(const char *format, ...) PRINTF_LIKE(1);
void console_clear_status(void);

/* Ctrl-C ends the program at once with EXIT_INTERRUPTED, until this is called. */
void console_catch_interrupts(void);
/* Whether Ctrl-C has been caught since the last call. */
bool console_take_interrupt(void);
