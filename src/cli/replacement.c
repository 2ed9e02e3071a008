#include "cli/replacement.h"

#include "base/buffer.h"
#include "base/memory.h"

#include <sys/stat.h>
#include <unistd.h>

bool replacement_open(replacement *self, const char *path, ingle_error *error) {
    *self = (replacement){.target = realpath(path, NULL)};
    if (!self->target)
        self->target = mem_string(path);
    char *draft = self->target ? string_format("%s.XXXXXX", self->target) : NULL;
    if (!draft)
        return error_memory(error);
    int file = mkstemp(draft);
    if (file < 0) {
        (void)error_errno(error, "write", path);
        free(draft);
        return false;
    }
    self->draft = draft;
    struct stat old;
    if (stat(self->target, &old) == 0)
        fchmod(file, old.st_mode & 0777);
    if (!(self->file = fdopen(file, "w+")))
        close(file);
    return self->file || error_memory(error);
}

bool replacement_commit(replacement *self, ingle_error *error) {
    if (fflush(self->file) != 0 || ferror(self->file) || fsync(fileno(self->file)) != 0 ||
        rename(self->draft, self->target) != 0)
        return error_errno(error, "write", self->target);
    free(self->draft);
    self->draft = NULL;
    return true;
}

void replacement_close(replacement *self) {
    if (self->file)
        fclose(self->file);
    if (self->draft)
        unlink(self->draft);
    free(self->draft);
    free(self->target);
}
