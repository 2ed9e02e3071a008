#include "cli/batch_output.h"

#include "base/memory.h"
#include "cli/console.h"
#include "cli/replacement.h"
#include "server/openai.h"
#include "server/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define ANY_VERSION "{\"id\":\"batch_req_v"
#define OPENING ANY_VERSION "1_"
#define GOOD_ENDING ",\"error\":null}"

/* ---- Reading what is there ------------------------------------------------------------------- */

static bool take_number(const char **text, int base, size_t most_digits, char end,
                        uint64_t *value) {
    size_t digits = strspn(*text, base == 16 ? "0123456789abcdef" : "0123456789");
    if (digits == 0 || digits > most_digits || (*text)[digits] != end)
        return false;
    *value = strtoull(*text, NULL, base);
    *text += digits + 1;
    return true;
}

bool batch_output_parse(const char *line, size_t size, batch_entry *entry) {
    if (!string_starts_with(line, OPENING) || strlen(line) != size || line[size - 1] != '}')
        return false;
    const char *rest = line + strlen(OPENING);
    uint64_t model, settings;
    if (!take_number(&rest, 10, 18, '_', &entry->number) ||
        !take_number(&rest, 16, 8, '_', &model) || !take_number(&rest, 16, 8, '_', &settings) ||
        !take_number(&rest, 16, 16, '"', &entry->digest))
        return false;
    entry->model = (uint32_t)model;
    entry->settings = (uint32_t)settings;
    entry->failed = !string_ends_with(line, GOOD_ENDING);
    entry->size = size;
    /* A line that was cut may end in a brace too. */
    int64_t depth = 0;
    bool in_string = false;
    for (const char *at = line; at < line + size; at++) {
        in_string ^= *at == '"';
        depth += in_string ? 0 : (*at == '{') - (*at == '}');
        at += in_string && *at == '\\';
    }
    return entry->number > 0 && depth == 0 && !in_string;
}

static bool enter(batch_output *self, const batch_entry *entry) {
    if (!batch_ledger_add(self->ledger, entry))
        return false;
    self->is_sorted &= entry->number > self->last_number;
    self->last_number = entry->number;
    self->count++;
    self->failed += entry->failed;
    return true;
}

/* What a write that was cut short leaves. After a loss of power, that may end in NULs. */
static bool is_beginning(const char *line, bool is_first) {
    return strncmp(line, OPENING, MIN(strlen(line), strlen(OPENING))) == 0 &&
           (!is_first || line[0]);
}

static bool refuse_line(const batch_output *self, const char *line, uint64_t place,
                        ingle_error *error) {
    if (string_starts_with(line, ANY_VERSION) && !string_starts_with(line, OPENING))
        return error_set(
            error, INGLE_ERROR_UNSUPPORTED,
            "%s was written by a later version of ingle; upgrade, or name another file",
            self->path);
    if (self->count == 0)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s exists, and `ingle batch` did not write it; name another file, or "
                         "delete it",
                         self->path);
    return error_set(error, INGLE_ERROR_FORMAT,
                     "line %" PRIu64 " of %s is not as `ingle batch` wrote it, or repeats a "
                     "request; delete that line, and its request is run again",
                     place, self->path);
}

static bool read_lines(batch_output *self, FILE *file, ingle_error *error) {
    char *line = NULL;
    size_t capacity = 0;
    bool ok = true;
    ssize_t taken;
    for (uint64_t place = 1; ok && (taken = getline(&line, &capacity, file)) > 0; place++) {
        size_t size = (size_t)taken;
        bool is_ended = line[size - 1] == '\n';
        while (size && (line[size - 1] == '\n' || line[size - 1] == '\r'))
            line[--size] = '\0';
        batch_entry entry = {.offset = self->size};
        bool is_whole = size == 0 || batch_output_parse(line, size, &entry);
        if (!is_whole && !is_ended && is_beginning(line, place == 1))
            break;
        ok = (is_whole && (size == 0 || enter(self, &entry))) ||
             (batch_ledger_check(self->ledger, error) && refuse_line(self, line, place, error));
        self->size += (uint64_t)taken;
        self->lacks_newline = !is_ended;
    }
    free(line);
    return ok && (feof(file) || error_errno(error, "read", self->path));
}

static bool read_entries(batch_output *self, ingle_error *error) {
    char start[sizeof OPENING] = {0}; /* first, as a file of another kind may be one huge line */
    ssize_t size = pread(self->file, start, sizeof start - 1, 0);
    if (size > 0 && !is_beginning(start, true) && strspn(start, "\r\n") == 0)
        return refuse_line(self, start, 1, error);
    int copy = dup(self->file);
    FILE *file = copy < 0 ? NULL : fdopen(copy, "r");
    bool ok = file ? read_lines(self, file, error) : error_errno(error, "read", self->path);
    if (file)
        fclose(file);
    else if (copy >= 0)
        close(copy);
    return ok;
}

/* The run that held the lock may have put another file in this one's place. A file system that has
 * no locks is not refused for that. */
static bool open_locked(batch_output *self, ingle_error *error) {
    for (;;) {
        struct stat named, opened;
        bool exists = stat(self->path, &named) == 0;
        self->is_stream = exists && !S_ISREG(named.st_mode);
        self->file =
            open(self->path, (self->is_stream ? O_WRONLY : O_RDWR | O_CREAT) | O_CLOEXEC, 0666);
        if (self->file < 0)
            return error_errno(error, "open", self->path);
        if (self->is_stream)
            return true;
        if (flock(self->file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
            return error_set(
                error, INGLE_ERROR_IO,
                "another `ingle batch` is writing %s; wait for it, or name another file",
                self->path);
        if (fstat(self->file, &opened) != 0)
            return error_errno(error, "read", self->path);
        if (stat(self->path, &named) == 0 && named.st_ino == opened.st_ino) {
            self->is_new = !exists;
            return true;
        }
        close(self->file);
    }
}

bool batch_output_open(batch_output *self, const char *path, ingle_error *error) {
    *self = (batch_output){path, -1, .ledger = batch_ledger_new(error), .is_sorted = true};
    if (self->ledger && (strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0)) {
        self->path = "standard output";
        self->is_stream = true;
        return (self->file = dup(STDOUT_FILENO)) >= 0 || error_errno(error, "write", self->path);
    }
    return self->ledger && open_locked(self, error) &&
           (self->is_stream || read_entries(self, error));
}

/* ---- Writing --------------------------------------------------------------------------------- */

void batch_output_drop(batch_output *self, const batch_entry *entry) {
    batch_ledger_remove(self->ledger, entry->number);
    self->count--;
    self->failed -= entry->failed;
    self->has_dropped = true;
}

static bool copy_line(const batch_output *self, const batch_entry *entry, FILE *to) {
    char block[16384];
    for (uint64_t at = 0; at < entry->size;) {
        ssize_t size = pread(self->file, block, MIN(sizeof block, entry->size - at),
                             (off_t)(entry->offset + at));
        if (size <= 0 || fwrite(block, (size_t)size, 1, to) != 1)
            return false;
        at += (uint64_t)size;
    }
    return fputc('\n', to) != EOF;
}

/* Replaces the file with its entries in order. After a failure the file is as it was, but the
 * ledger is not. */
static bool rewrite(batch_output *self, ingle_error *error) {
    replacement draft;
    bool ok = replacement_open(&draft, self->path, error);
    uint64_t size = 0;
    for (batch_entry entry = {0};
         ok && batch_ledger_next(self->ledger, entry.number + 1, &entry);) {
        ok = copy_line(self, &entry, draft.file) || error_errno(error, "rewrite", self->path);
        entry.offset = size;
        size += entry.size + 1;
        self->last_number = entry.number;
        batch_ledger_remove(self->ledger, entry.number);
        batch_ledger_add(self->ledger, &entry);
    }
    int file = ok ? dup(fileno(draft.file)) : -1;
    if (file >= 0)
        flock(file, LOCK_EX | LOCK_NB);
    ok = ok && (file >= 0 || error_errno(error, "rewrite", self->path)) &&
         batch_ledger_check(self->ledger, error) && replacement_commit(&draft, error);
    replacement_close(&draft);
    if (file >= 0)
        close(ok ? self->file : file);
    if (ok) {
        self->file = file;
        self->size = size;
        self->is_sorted = true;
    }
    return ok;
}

static bool append(batch_output *self, const char *bytes, size_t size, ingle_error *error) {
    for (size_t at = 0; at < size;) {
        ssize_t sent = self->is_stream
                           ? write(self->file, bytes + at, size - at)
                           : pwrite(self->file, bytes + at, size - at, (off_t)(self->size + at));
        if (sent < 0 && errno != EINTR) {
            (void)error_errno(error, "write", self->path);
            if (!self->is_stream)
                (void)!ftruncate(self->file, (off_t)self->size);
            return false;
        }
        at += (size_t)MAX(sent, 0);
    }
    self->size += size;
    return true;
}

bool batch_output_begin(batch_output *self, ingle_error *error) {
    if (self->is_stream)
        return true;
    if (self->has_dropped)
        return rewrite(self, error);
    return (ftruncate(self->file, (off_t)self->size) == 0 ||
            error_errno(error, "write", self->path)) &&
           append(self, "\n", self->lacks_newline, error);
}

static void write_failure(buffer *out, const failure *problem, uint64_t place) {
    char message[sizeof problem->error.message + 32];
    snprintf(message, sizeof message, "line %" PRIu64 ": %s", place, problem->error.message);
    buffer_add_format(out, ",\"error\":{\"code\":\"%s\",\"message\":", problem->code);
    write_string(out, message);
    buffer_add_string(out, "}}");
}

bool batch_output_add(batch_output *self, batch_entry entry, const buffer *custom_id,
                      const buffer *reply, const failure *problem, uint64_t place,
                      ingle_error *error) {
    buffer line = {.failed = custom_id->failed};
    buffer_add_format(&line,
                      OPENING "%" PRIu64 "_%08" PRIx32 "_%08" PRIx32 "_%016" PRIx64
                              "\",\"custom_id\":%s,\"response\":",
                      entry.number, entry.model, entry.settings, entry.digest,
                      buffer_string(custom_id));
    if (reply)
        buffer_add_format(&line,
                          "{\"status_code\":%d,\"request_id\":\"req_%016" PRIx64 "\",\"body\":",
                          entry.failed ? problem->status : 200, entry.digest + entry.number);
    if (reply && entry.failed)
        openai_write_error(&line, problem, false);
    else if (reply)
        buffer_add(&line, reply->data, reply->size);
    buffer_add_string(&line, reply ? "}" : "null");
    if (entry.failed)
        write_failure(&line, problem, place);
    else
        buffer_add_string(&line, GOOD_ENDING);
    entry.offset = self->size;
    entry.size = line.size;
    buffer_add_byte(&line, '\n');
    bool ok = (!line.failed || error_memory(error)) && append(self, line.data, line.size, error);
    buffer_free(&line);
    if (ok)
        enter(self, &entry);
    return ok && batch_ledger_check(self->ledger, error);
}

bool batch_output_finish(batch_output *self, ingle_error *error) {
    if (self->is_stream)
        return true;
    if (fsync(self->file) != 0)
        return error_errno(error, "write", self->path);
    ingle_error fault;
    if (!self->is_sorted && !rewrite(self, &fault))
        console_note(STYLE_NOTICE, "Every result is there, but not in the input's order: %s",
                     fault.message);
    return true;
}

void batch_output_close(batch_output *self) {
    if (self->is_new && self->size == 0)
        unlink(self->path);
    if (self->file >= 0)
        close(self->file);
    batch_ledger_free(self->ledger);
}
