#include "cli/keyboard.h"

#include "base/memory.h"
#include "base/utf8.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/select.h>
#include <termios.h>
#include <unistd.h>

static const int leaving_signals[] = {SIGHUP, SIGQUIT, SIGTERM, SIGTSTP};

static struct {
    int screen;
    struct termios found;
    struct sigaction actions[COUNT_OF(leaving_signals)];
} terminal;

static void apply(const struct termios *modes, bool mark_pastes) {
    tcsetattr(STDIN_FILENO, TCSANOW, modes);
    const char *escape = mark_pastes ? "\033[?2004h" : "\033[?2004l";
    if (terminal.screen >= 0)
        (void)!write(terminal.screen, escape, strlen(escape));
}

/* raise() returns only from a stop, once the program is continued. */
static void on_leaving(int signal_number) {
    int saved_errno = errno;
    struct termios modes = terminal.found;
    tcgetattr(STDIN_FILENO, &modes);
    apply(&terminal.found, false);
    struct sigaction ours;
    sigaction(signal_number, &(struct sigaction){.sa_handler = SIG_DFL}, &ours);
    raise(signal_number);
    sigaction(signal_number, &ours, NULL);
    apply(&modes, true);
    errno = saved_errno;
}

static struct termios chat_modes(bool editing) {
    struct termios modes = terminal.found;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO | IEXTEN | (editing ? ISIG : 0));
    modes.c_iflag &= ~(tcflag_t)(ICRNL | INLCR);
    modes.c_cc[VMIN] = 1;
    modes.c_cc[VTIME] = 0;
    return modes;
}

void keyboard_open(int screen) {
    terminal.screen = screen;
    tcgetattr(STDIN_FILENO, &terminal.found);
    struct sigaction ours = {.sa_handler = on_leaving, .sa_flags = SA_RESTART | SA_NODEFER};
    for (size_t i = 0; i < COUNT_OF(leaving_signals); i++) {
        sigaction(leaving_signals[i], NULL, &terminal.actions[i]);
        if (terminal.actions[i].sa_handler != SIG_IGN)
            sigaction(leaving_signals[i], &ours, NULL);
    }
    struct termios modes = chat_modes(false);
    apply(&modes, true);
}

void keyboard_close(void) {
    apply(&terminal.found, false);
    for (size_t i = 0; i < COUNT_OF(leaving_signals); i++)
        sigaction(leaving_signals[i], &terminal.actions[i], NULL);
}

void keyboard_set_editing(bool editing) {
    struct termios modes = chat_modes(editing);
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
}

bool keyboard_wait(int timeout_ms) {
    /* Not poll(), which macOS refuses for /dev/tty. */
    fd_set files;
    FD_ZERO(&files);
    FD_SET(STDIN_FILENO, &files);
    struct timeval timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000L};
    int ready = select(STDIN_FILENO + 1, &files, NULL, NULL, &timeout);
    return ready > 0 || (ready < 0 && errno != EINTR);
}

bool keyboard_read(uint32_t *code) {
    char bytes[4];
    size_t size = 0;
    while (read(STDIN_FILENO, &bytes[size++], 1) == 1) {
        int length = utf8_decode(bytes, size, code);
        if (length < 0 && size > 1) { /* the byte that spoiled one character may begin the next */
            bytes[0] = bytes[size - 1];
            size = 1;
            length = utf8_decode(bytes, size, code);
        }
        if (length > 0)
            return true;
        if (length < 0)
            size = 0;
    }
    return false;
}
