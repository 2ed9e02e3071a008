#include "cli/history.h"

#include "base/file.h"
#include "cli/console.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_ENTRIES = 1000, MAX_ENTRY_CHARACTERS = 2000 };

/* "<folder><suffix>" (free); NULL if there is nowhere to keep it. */
static char *state_path(const char *suffix) {
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (state && state[0] == '/')
        return string_format("%s/ingle%s", state, suffix);
    return home && *home ? string_format("%s/.local/state/ingle%s", home, suffix) : NULL;
}

HistoryW *saved_history_load(void) {
    HistoryW *entries = history_winit();
    if (!entries)
        return NULL;
    HistEventW event;
    history_w(entries, &event, H_SETSIZE, MAX_ENTRIES);
    history_w(entries, &event, H_SETUNIQUE, 1);
    char *path = state_path("/history");
    if (path)
        history_w(entries, &event, H_LOAD, path);
    free(path);
    return entries;
}

/* Reads the file afresh, as other chats add to it too, and replaces it in one step. */
static bool save_entry(const char *folder, const wchar_t *entry, ingle_error *error) {
    HistoryW *entries = saved_history_load();
    char *path = file_join(folder, "history");
    char *draft = string_format("%s/history.%ld", folder, (long)getpid());
    mode_t mask = umask(077);
    HistEventW event;
    bool ok = (entries && path && draft && history_w(entries, &event, H_ENTER, entry) >= 0) ||
              error_memory(error);
    ok = ok && file_make_folders(folder, error);
    if (ok && (history_w(entries, &event, H_SAVE, draft) < 0 || rename(draft, path) != 0)) {
        ok = error_errno(error, "write", path);
        unlink(draft);
    }
    umask(mask);
    if (entries)
        history_wend(entries);
    free(path);
    free(draft);
    return ok;
}

void saved_history_add(const wchar_t *entry) {
    static bool gave_up;
    if (gave_up || entry[0] == L' ' || wcslen(entry) > MAX_ENTRY_CHARACTERS)
        return;
    char *folder = state_path("");
    ingle_error error;
    gave_up = folder && !save_entry(folder, entry, &error);
    if (gave_up)
        console_note(STYLE_NOTICE, "History will not be saved: %s.", error.message);
    free(folder);
}
