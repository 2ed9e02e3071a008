#include "cli/batch_input.h"

#include "base/utf8.h"
#include "cli/input.h"

#include <openssl/sha.h>
#include <string.h>
#include <sys/stat.h>

uint64_t batch_digest(const void *bytes, size_t size) {
    unsigned char whole[SHA256_DIGEST_LENGTH] = {0};
    SHA256(bytes, size, whole);
    uint64_t digest = 0;
    for (size_t i = 0; i < sizeof digest; i++)
        digest = digest << 8 | whole[i];
    return digest;
}

static bool copy_aside(batch_input *self, ingle_error *error) {
    FILE *copy = tmpfile();
    char block[16384];
    bool ok = copy != NULL;
    for (size_t size; ok && (size = fread(block, 1, sizeof block, self->file));)
        ok = fwrite(block, 1, size, copy) == size;
    ok = (!ferror(self->file) || error_errno(error, "read", self->name)) &&
         ((ok && fflush(copy) == 0) || error_errno(error, "make a temporary copy of", self->name));
    batch_input_close(self);
    self->file = copy;
    return ok;
}

bool batch_input_open(batch_input *self, const char *path, ingle_error *error) {
    bool is_standard = strcmp(path, "-") == 0;
    *self = (batch_input){is_standard ? "standard input" : path,
                          is_standard ? stdin : fopen(path, "rbe")};
    struct stat status;
    if (!self->file || fstat(fileno(self->file), &status) != 0)
        return error_errno(error, "open", self->name);
    if (!S_ISREG(status.st_mode) && !copy_aside(self, error))
        return false;
    batch_input_rewind(self);
    return true;
}

void batch_input_rewind(batch_input *self) {
    char mark[2] = {0};
    bool has_two = fseek(self->file, 0, SEEK_SET) == 0 && fread(mark, 2, 1, self->file) == 1;
    self->is_big_endian = has_two && memcmp(mark, "\xFE\xFF", 2) == 0;
    self->is_utf16 = self->is_big_endian || (has_two && memcmp(mark, "\xFF\xFE", 2) == 0);
    self->number = self->place = 0;
    if (fseek(self->file, self->is_utf16 ? 2 : 0, SEEK_SET) != 0)
        (void)error_errno(&self->fault, "read", self->name);
}

/* Appends the bytes up to a newline, but no more than the limit and one. False at the end. */
static bool read_bytes(batch_input *self, buffer *bytes) {
    char block[4096];
    size_t size = 0, unit = self->is_utf16 ? 2 : 1;
    const char *newline = self->is_big_endian ? "\0\n" : "\n";
    int byte;
    while ((byte = getc_unlocked(self->file)) != EOF) {
        block[size++] = (char)byte;
        if (byte == newline[unit - 1] && size % unit == 0 && block[size - unit] == newline[0]) {
            size -= unit;
            break;
        }
        if (size == sizeof block) {
            buffer_add(bytes, block, bytes->size > BATCH_MAX_LINE_BYTES ? 0 : size);
            size = 0;
        }
    }
    buffer_add(bytes, block, size);
    return byte != EOF || bytes->size > 0;
}

static void decode(const batch_input *self, batch_line *line) {
    buffer *text = &line->text;
    bool is_valid = true;
    line->fault = text->size > BATCH_MAX_LINE_BYTES ? "it is over the limit of 256 MB" : NULL;
    if (self->is_utf16) {
        buffer marked = {0};
        buffer_add_string(&marked, self->is_big_endian ? "\xFE\xFF" : "\xFF\xFE");
        buffer_add(&marked, text->data, text->size);
        buffer_truncate(text, 0);
        is_valid = input_add_text(text, marked.data, marked.size) == 0;
        text->failed |= marked.failed;
        buffer_free(&marked);
    }
    /* Files that were joined have a mark in the middle. */
    buffer_drop_front(text, utf8_bom_size(buffer_string(text), text->size));
    buffer_truncate(text, text->size - (text->size && text->data[text->size - 1] == '\r'));
    if (!line->fault && (!is_valid || utf8_valid_size(text->data, text->size) < text->size))
        line->fault = "it is not valid Unicode; save the file as UTF-8";
    if (!line->fault && memchr(buffer_string(text), '\0', text->size))
        line->fault = "it holds NUL bytes, so it is not text";
}

bool batch_input_next(batch_input *self, batch_line *line) {
    while (!self->fault.status) {
        buffer_truncate(&line->text, 0);
        bool has_line = read_bytes(self, &line->text);
        if (ferror(self->file))
            return error_errno(&self->fault, "read", self->name);
        if (!has_line && !line->text.failed)
            return false;
        decode(self, line);
        if (line->text.failed)
            return error_memory(&self->fault);
        line->place = ++self->place;
        if (strspn(buffer_string(&line->text), " \t\r") < line->text.size) {
            line->number = ++self->number;
            line->digest = batch_digest(line->text.data, line->text.size);
            return true;
        }
    }
    return false;
}

void batch_input_close(batch_input *self) {
    if (self->file && self->file != stdin)
        fclose(self->file);
    self->file = NULL;
}
