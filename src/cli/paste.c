#include "cli/paste.h"

#include "base/memory.h"
#include "cli/input.h"
#include "cli/keyboard.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SHOWN_LINES = 10, MAX_SHOWN_BYTES = 800, PATIENCE_MS = 2000 };

struct paste {
    char label[64];
    char *text;
};

/* A byte at a time, so as to leave later keys to libedit. Terminals send \r for a newline. */
static bool read_to_mark(buffer *bytes) {
    static const char mark[] = "\033[201~";
    size_t matched = 0;
    bool fits = true;
    for (char byte = 0, previous = 0; mark[matched]; previous = byte) {
        if (!keyboard_wait(PATIENCE_MS) || read(STDIN_FILENO, &byte, 1) != 1)
            break;
        matched = byte == mark[matched] ? matched + 1 : byte == mark[0];
        fits &= bytes->size < INPUT_MAX_PROMPT_BYTES + strlen(mark);
        if (fits && byte && !(previous == '\r' && byte == '\n'))
            buffer_add_byte(bytes, byte == '\r' ? '\n' : byte);
    }
    buffer_truncate(bytes, bytes->size - matched);
    return fits && !bytes->failed;
}

static bool add_or_set_aside(paste_store *store, buffer *text, buffer *shown) {
    size_t lines = 1;
    for (size_t at = 0; at + 1 < text->size; at++)
        lines += text->data[at] == '\n';
    if (lines <= MAX_SHOWN_LINES && text->size <= MAX_SHOWN_BYTES) {
        buffer_add(shown, text->data, text->size);
        return true;
    }
    if (!MEM_GROW(store->items, store->capacity, store->count + 1))
        return false;
    struct paste *item = &store->items[store->count++];
    snprintf(item->label, sizeof item->label, "[paste %zu: %zu line%s]", store->count, lines,
             lines == 1 ? "" : "s");
    item->text = buffer_take(text);
    buffer_add_string(shown, item->label);
    return true;
}

bool paste_read(paste_store *store, buffer *shown) {
    buffer bytes = {0}, text = {0};
    bool ok = read_to_mark(&bytes);
    if (ok)
        input_add_text(&text, bytes.data, bytes.size);
    ok = ok && !text.failed && add_or_set_aside(store, &text, shown) && !shown->failed;
    buffer_free(&bytes);
    buffer_free(&text);
    return ok;
}

static const struct paste *paste_at(const paste_store *store, const char *text) {
    for (size_t i = 0; *text == '[' && i < store->count; i++)
        if (string_starts_with(text, store->items[i].label))
            return &store->items[i];
    return NULL;
}

bool paste_expand(const paste_store *store, buffer *entry) {
    buffer whole = {.failed = entry->failed};
    bool found = false;
    for (const char *at = buffer_string(entry); *at;) {
        const struct paste *item = paste_at(store, at);
        buffer_add(&whole, item ? item->text : at, item ? strlen(item->text) : 1);
        at += item ? strlen(item->label) : 1;
        found |= item != NULL;
    }
    buffer_free(entry);
    *entry = whole;
    return found;
}

void paste_store_free(paste_store *store) {
    for (size_t i = 0; i < store->count; i++)
        free(store->items[i].text);
    free(store->items);
}
