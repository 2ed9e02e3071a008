#include "cli/console.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

enum { MAX_STATUS_COLUMNS = 120, USUAL_COLUMNS = 80, TAB_COLUMNS = 8 };

static struct {
    int file;
    bool is_terminal;
    bool is_screen;
    bool in_line;
    int failure; /* errno of the first write that failed */
} streams[] = {{.file = STDOUT_FILENO}, {.file = STDERR_FILENO}};

static bool styles_wanted;
static void (*take_note)(const char *text);
static int status_columns; /* that the status line covers now */
static atomic_bool catching, interrupted;

static void on_interrupt(int signal_number) {
    (void)signal_number;
    if (catching) {
        interrupted = true;
        return;
    }
    /* There is nothing to save: downloads resume, and appear only when they are whole. */
    if (streams[CONSOLE_ERR].is_terminal)
        (void)!write(STDERR_FILENO, "\n", 1);
    _exit(EXIT_INTERRUPTED);
}

void console_open(void) {
    /* Otherwise a file that we open later would take the place of a closed stream. */
    for (int file = STDIN_FILENO; file <= STDERR_FILENO; file++)
        if (fcntl(file, F_GETFD) < 0)
            open("/dev/null", O_RDONLY);
    const char *terminal = getenv("TERM"), *no_color = getenv("NO_COLOR");
    styles_wanted = !no_color || !*no_color;
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        streams[i].is_terminal = isatty(streams[i].file);
        streams[i].is_screen = streams[i].is_terminal && !(terminal && !strcmp(terminal, "dumb"));
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              NULL);
}

int console_close(int code) {
    console_clear_status();
    int failure = streams[CONSOLE_OUT].failure;
    if (failure == 0 || failure == EPIPE) /* a reader such as `head` has had all that it wants */
        return code;
    console_error("cannot write to standard output: %s", strerror(failure));
    return EXIT_FAILURE;
}

bool console_is_screen(console_stream stream) {
    return streams[stream].is_screen;
}

bool console_has_styles(console_stream stream) {
    return styles_wanted && streams[stream].is_screen;
}

int console_columns(console_stream stream) {
    struct winsize window = {0};
    if (streams[stream].is_screen)
        ioctl(streams[stream].file, TIOCGWINSZ, &window);
    return window.ws_col;
}

int console_advance(int column, uint32_t code) {
    if (code == '\n')
        return 0;
    if (code == '\t')
        return ROUND_UP(column + 1, TAB_COLUMNS);
    return column + utf8proc_charwidth((utf8proc_int32_t)code);
}

bool console_is_broken(void) {
    return streams[CONSOLE_OUT].failure != 0;
}

void console_catch_interrupts(void) {
    catching = true;
}

bool console_take_interrupt(void) {
    return atomic_exchange(&interrupted, false);
}

static void send_bytes(console_stream stream, const char *bytes, size_t size) {
    while (size > 0 && !streams[stream].failure) {
        ssize_t sent = write(streams[stream].file, bytes, size);
        if (sent >= 0) {
            bytes += sent;
            size -= (size_t)sent;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = streams[stream].file, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            streams[stream].failure = errno;
        }
    }
}

static void add_harmless(buffer *shown, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        uint32_t code = 0;
        int length = utf8_decode(text + at, size - at, &code);
        if (length <= 0 || (code >= 0x80 && code < 0xA0))
            buffer_add_string(shown, UTF8_REPLACEMENT);
        else if ((code >= ' ' && code != 0x7F) || code == '\n' || code == '\t')
            buffer_add(shown, text + at, (size_t)length);
        else if (code != '\r')
            buffer_add_format(shown, "^%c", (int)code ^ 0x40);
        at += length ? (size_t)abs(length) : size;
    }
}

/* A style opens and closes within one write, so that no way of ending can leave it on. */
static void send_harmless(console_stream stream, console_style style, const char *text,
                          size_t size) {
    static const char *const codes[] = {"2", "33", "1;31", "1", "3", "4", "9", "36"}; /* by bit */
    bool styled = style != STYLE_PLAIN && console_has_styles(stream);
    buffer shown = {0};
    for (size_t bit = 0; styled && bit < COUNT_OF(codes); bit++)
        if (style >> bit & 1)
            buffer_add_format(&shown, "%s%s%s", shown.size ? ";" : "\033[", codes[bit],
                              style >> bit == 1 ? "m" : "");
    add_harmless(&shown, text, size);
    buffer_add_string(&shown, styled ? "\033[0m" : "");
    if (shown.failed)
        streams[stream].failure = ENOMEM;
    send_bytes(stream, shown.data, shown.size);
    buffer_free(&shown);
}

static void show(console_stream stream, console_style style, const char *text, size_t size,
                 bool verbatim) {
    console_clear_status();
    if (size == 0)
        return;
    if (verbatim)
        send_bytes(stream, text, size);
    else
        send_harmless(stream, style, text, size);
    streams[stream].in_line = text[size - 1] != '\n';
}

__attribute__((format(printf, 3, 0))) static void
show_format(console_stream stream, console_style style, const char *format, va_list arguments) {
    char *text;
    int size = vasprintf(&text, format, arguments);
    if (size < 0) {
        streams[stream].failure = ENOMEM;
        return;
    }
    show(stream, style, text, (size_t)size, false);
    free(text);
}

void console_print(console_stream stream, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    show_format(stream, STYLE_PLAIN, format, arguments);
    va_end(arguments);
}

void console_relay(console_stream stream, console_style style, const char *text, size_t size) {
    show(stream, style, text, size, !streams[stream].is_terminal);
}

void console_end_line(console_stream stream) {
    if (streams[stream].in_line)
        show(stream, STYLE_PLAIN, "\n", 1, true);
}

bool console_print_json(json_object *value, ingle_error *error) {
    int layout = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *text = json_object_to_json_string_ext(value, layout);
    if (!text)
        return error_memory(error);
    console_print(CONSOLE_OUT, "%s\n", text);
    return true;
}

void console_divert_notes(void (*take)(const char *text)) {
    take_note = take;
}

void console_note(console_style style, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (take_note) {
        char text[1024];
        vsnprintf(text, sizeof text, format, arguments);
        take_note(text);
    } else {
        console_end_line(CONSOLE_ERR);
        show_format(CONSOLE_ERR, style, format, arguments);
        console_end_line(CONSOLE_ERR);
    }
    va_end(arguments);
}

void console_error(const char *format, ...) {
    static const char label[] = "ingle: ";
    console_end_line(CONSOLE_ERR);
    show(CONSOLE_ERR, STYLE_ERROR, label, strlen(label), false);
    va_list arguments;
    va_start(arguments, format);
    show_format(CONSOLE_ERR, STYLE_PLAIN, format, arguments);
    va_end(arguments);
    console_end_line(CONSOLE_ERR);
}

int console_fail(const ingle_error *error) {
    console_error("%s", error->message);
    return error->status == INGLE_ERROR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
}

/* Writes over the last status line, with spaces where that was longer. */
static void draw_status(const char *text, int columns) {
    char line[MAX_STATUS_COLUMNS + 3];
    int size = snprintf(line, sizeof line, "\r%-*.*s%s", status_columns, columns, text,
                        columns ? "" : "\r");
    send_bytes(CONSOLE_ERR, line, (size_t)size);
    status_columns = columns;
}

void console_status(const char *format, ...) {
    if (!console_is_screen(CONSOLE_ERR))
        return;
    int columns = console_columns(CONSOLE_ERR);
    char text[MAX_STATUS_COLUMNS];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, MIN(sizeof text, (size_t)(columns ? columns : USUAL_COLUMNS)), format,
              arguments);
    va_end(arguments);
    for (char *byte = text; *byte; byte++) /* ASCII alone has a width that we can be sure of */
        if (*byte < ' ' || *byte > '~')
            *byte = '?';
    draw_status(text, (int)strlen(text));
}

void console_clear_status(void) {
    if (status_columns)
        draw_status("", 0);
}
