/* Uses libedit's wide functions, as the narrow ones in macOS's release lose what is not ASCII. */
#include "cli/editor.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "cli/console.h"
#include "cli/history.h"
#include "cli/keyboard.h"
#include "cli/paste.h"

#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define FENCE "\"\"\""
enum { FENCE_SIZE = 3, PROMPT_COLUMNS = 4, CTRL_C = 3, WATCH_MS = 200 };

struct editor {
    EditLine *line;
    HistoryW *entries;
    paste_store pastes;
    FILE *screen;
    int columns; /* that the line was drawn for */
    bool in_block;
    bool given_up; /* by Ctrl-C */
};

static editor *editor_of(EditLine *line) {
    editor *self = NULL;
    el_wget(line, EL_CLIENTDATA, &self);
    return self;
}

/* The text as wide characters (free), or NULL. */
static wchar_t *widen(const buffer *text) {
    wchar_t *wide = mem_array(text->size + 1, sizeof *wide), *next = wide;
    uint32_t code;
    int length;
    for (size_t at = 0; wide && at < text->size; at += (size_t)length) {
        if ((length = utf8_decode(text->data + at, text->size - at, &code)) <= 0)
            break;
        *next++ = (wchar_t)code;
    }
    return wide;
}

/* ---- Waiting for a key ----------------------------------------------------------------------- */

static int screen_columns(const editor *self) {
    return console_columns(self->screen == stdout ? CONSOLE_OUT : CONSOLE_ERR);
}

/* How far below the prompt the cursor is, on a screen of this width. */
static int cursor_row(EditLine *line, int columns) {
    const LineInfoW *text = el_wline(line);
    int row = 0, column = PROMPT_COLUMNS;
    for (const wchar_t *at = text->buffer; at < text->cursor; at++) {
        column = console_advance(column, (uint32_t)*at);
        row += (*at == L'\n') + column / columns;
        column %= columns;
    }
    return row;
}

/* libedit would go on editing the line as it was laid out before. Terminals differ in whether they
 * lay it out anew, so this erases only the rows that are ours either way. */
static void follow_resize(editor *self) {
    int columns = screen_columns(self);
    if (columns && self->columns && columns != self->columns) {
        int rows = MIN(cursor_row(self->line, columns), cursor_row(self->line, self->columns));
        if (rows > 0)
            fprintf(self->screen, "\033[%dA", rows);
        fputs("\r\033[J", self->screen);
        el_resize(self->line);
        el_wset(self->line, EL_REFRESH);
    }
    self->columns = columns;
}

/* A SIGINT from elsewhere counts as Ctrl-C. */
static int next_key(EditLine *line, wchar_t *key) {
    uint32_t code = CTRL_C;
    bool ready = false;
    while (!ready && !console_take_interrupt()) {
        ready = keyboard_wait(WATCH_MS);
        follow_resize(editor_of(line));
    }
    if (ready && !keyboard_read(&code))
        return 0;
    *key = (wchar_t)code;
    return 1;
}

/* ---- Keys ------------------------------------------------------------------------------------ */

/* Types Ctrl-U, so that Ctrl-Y brings the line back; or Enter, to give up the whole entry. */
static unsigned char key_interrupt(EditLine *line, wint_t key) {
    (void)key;
    editor *self = editor_of(line);
    const LineInfoW *text = el_wline(line);
    self->given_up = self->in_block || text->lastchar == text->buffer;
    el_wpush(line, self->given_up ? L"\r" : L"\025");
    return CC_NORM;
}

static unsigned char key_suspend(EditLine *line, wint_t key) {
    (void)key;
    (void)line;
    kill(0, SIGTSTP);
    return CC_REDISPLAY;
}

static unsigned char key_new_line(EditLine *line, wint_t key) {
    (void)key;
    return el_winsertstr(line, L"\n") == 0 ? CC_REFRESH : CC_ERROR;
}

static unsigned char key_paste(EditLine *line, wint_t key) {
    (void)key;
    buffer shown = {0};
    wchar_t *wide = paste_read(&editor_of(line)->pastes, &shown) ? widen(&shown) : NULL;
    bool ok = wide && (!*wide || el_winsertstr(line, wide) == 0);
    free(wide);
    buffer_free(&shown);
    return ok ? CC_REFRESH : CC_ERROR;
}

static void bind_keys(EditLine *line) {
    static const struct {
        const wchar_t *keys, *name;
        unsigned char (*run)(EditLine *line, wint_t key); /* NULL for one of libedit's */
    } bindings[] = {
        {L"^C", L"ingle-interrupt", key_interrupt},
        {L"^Z", L"ingle-suspend", key_suspend},
        {L"\\e\\r", L"ingle-new-line", key_new_line},
        {L"\\e[200~", L"ingle-paste", key_paste},
        {L"^R", L"em-inc-search-prev"},
        {L"^U", L"em-kill-line"},
        {L"^W", L"ed-delete-prev-word"},
        {L"\\e[1~", L"ed-move-to-beg"},
        {L"\\e[3~", L"ed-delete-next-char"},
        {L"\\e[4~", L"ed-move-to-end"},
        {L"\\e[1;5C", L"em-next-word"},
        {L"\\e[1;5D", L"ed-prev-word"},
    };
    for (size_t i = 0; i < COUNT_OF(bindings); i++) {
        if (bindings[i].run)
            el_wset(line, EL_ADDFN, bindings[i].name, L"", bindings[i].run);
        el_wset(line, EL_BIND, bindings[i].keys, bindings[i].name, NULL);
    }
}

/* ---- Opening --------------------------------------------------------------------------------- */

static void use_utf8(void) {
    static const char *const locales[] = {"", "C.UTF-8", "en_US.UTF-8", "UTF-8"};
    for (size_t i = 0; i < COUNT_OF(locales); i++)
        if (setlocale(LC_CTYPE, locales[i]) && strcmp(nl_langinfo(CODESET), "UTF-8") == 0)
            return;
}

static wchar_t *prompt_text(EditLine *line) {
    return editor_of(line)->in_block ? L"... " : L">>> ";
}

editor *editor_open(ingle_error *error) {
    editor *self = mem_array(1, sizeof *self);
    if (!self) {
        error_memory(error);
        return NULL;
    }
    use_utf8();
    self->screen = isatty(STDERR_FILENO)   ? stderr
                   : isatty(STDOUT_FILENO) ? stdout
                                           : fopen("/dev/tty", "we");
    self->entries = saved_history_load();
    self->line =
        self->screen && self->entries ? el_init("ingle", stdin, self->screen, stderr) : NULL;
    if (!self->line) {
        error_write(error, INGLE_ERROR_IO, "cannot use the terminal for a chat; give a prompt");
        editor_close(self);
        return NULL;
    }
    el_wset(self->line, EL_CLIENTDATA, self);
    el_wset(self->line, EL_PROMPT, prompt_text);
    el_wset(self->line, EL_EDITOR, L"emacs");
    el_wset(self->line, EL_HIST, history_w, self->entries);
    el_wset(self->line, EL_GETCFN, next_key);
    el_source(self->line, NULL);
    bind_keys(self->line);
    bool has_screen = console_is_screen(CONSOLE_OUT) || console_is_screen(CONSOLE_ERR);
    keyboard_open(has_screen ? fileno(self->screen) : -1);
    return self;
}

void editor_close(editor *self) {
    if (!self)
        return;
    if (self->line) {
        el_end(self->line);
        keyboard_close();
    }
    if (self->entries)
        history_wend(self->entries);
    if (self->screen && self->screen != stderr && self->screen != stdout)
        fclose(self->screen);
    paste_store_free(&self->pastes);
    free(self);
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* Appends a line without its newline. */
static bool read_line(editor *self, buffer *entry) {
    self->columns = screen_columns(self);
    el_wset(self->line, EL_PREP_TERM, 1); /* now, or libedit would later set its modes over ours */
    keyboard_set_editing(true);
    int count = 0;
    const wchar_t *wide = el_wgets(self->line, &count);
    keyboard_set_editing(false);
    fflush(self->screen);
    if (!wide || count <= 0) {
        fputs("\n", self->screen);
        fflush(self->screen);
        return self->given_up;
    }
    for (int i = 0; i < count - (wide[count - 1] == L'\n'); i++) {
        char bytes[4];
        if (wide[i] > 0 && wide[i] <= 0x10FFFF)
            buffer_add(entry, bytes, (size_t)utf8_encode((uint32_t)wide[i], bytes));
    }
    return true;
}

/* What follows the fence that opens a block: at the start, or after a command's name, as in
 * `/system """`. NULL if there is none. */
static char *block_body(const buffer *entry) {
    const char *text = buffer_string(entry);
    if (text[0] == '/') {
        text += strcspn(text, " ");
        text += strspn(text, " ");
    }
    return string_starts_with(text, FENCE) ? (char *)text + FENCE_SIZE : NULL;
}

/* Removes the fences of a closed block, and the newlines just inside them. */
static void unwrap_block(buffer *entry) {
    char *start = block_body(entry);
    if (!start || !string_ends_with(start, FENCE))
        return;
    char *opening = start - FENCE_SIZE, *end = entry->data + entry->size - FENCE_SIZE;
    start += *start == '\n';
    end -= end > start && end[-1] == '\n';
    memmove(opening, start, (size_t)(end - start));
    buffer_truncate(entry, (size_t)(opening - entry->data + (end - start)));
}

bool editor_read(editor *self, buffer *entry) {
    console_take_interrupt(); /* a late Ctrl-C was meant for the last answer */
    self->given_up = self->in_block = false;
    bool more = read_line(self, entry);
    const char *body = block_body(entry);
    self->in_block = body && !strstr(body, FENCE);
    while (self->in_block && more && !self->given_up && !entry->failed) {
        buffer_add_byte(entry, '\n');
        more = read_line(self, entry);
        self->in_block = !string_ends_with(buffer_string(entry), FENCE);
    }
    if (!more || self->given_up || entry->failed || entry->size == 0) {
        if (self->given_up && entry->size == 0)
            console_note(STYLE_DIM, "Ctrl-D or /exit leaves.");
        buffer_truncate(entry, 0);
        return more;
    }
    wchar_t *wide = widen(entry);
    unwrap_block(entry);
    bool has_labels = paste_expand(&self->pastes, entry); /* which mean nothing to a later chat */
    if (wide)
        history_w(self->entries, &(HistEventW){0}, H_ENTER, wide);
    if (wide && !has_labels)
        saved_history_add(wide);
    free(wide);
    return true;
}
