/* The terminal's input modes during a chat. Nothing is echoed, and pastes are marked, so what is
 * typed or pasted during an answer waits unharmed for the next entry. A signal that stops or ends
 * the program puts the terminal back first. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* `screen` takes the escapes that switch the marking of pastes; -1 for none. */
void keyboard_open(int screen);
void keyboard_close(void);

/* While editing, Ctrl-C and Ctrl-Z are keys. Otherwise they are signals. */
void keyboard_set_editing(bool editing);

/* Whether there is input, or its end, within the time. */
bool keyboard_wait(int timeout_ms);
/* Reads one character of UTF-8, passing over invalid bytes. Returns false at the end of input. */
bool keyboard_read(uint32_t *code);
