#include "audio/codec.h"
#include "base/memory.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Leaves the rest of `bytes` as it is: FFmpeg keeps what it has read before there. */
static size_t read_at(audio_source *self, int64_t offset, void *bytes, size_t size) {
    int64_t left = self->end - self->start - offset;
    size_t wanted = left > 0 ? (size_t)MIN((uint64_t)left, size) : 0, done = 0;
    if (self->data && wanted)
        memcpy(bytes, self->data + self->start + offset, done = wanted);
    while (done < wanted && !self->failure) {
        ssize_t count = pread(self->descriptor, (char *)bytes + done, wanted - done,
                              self->start + offset + (int64_t)done);
        if (count > 0)
            done += (size_t)count;
        else if (!count || errno != EINTR)
            self->failure = count ? errno : EIO;
    }
    return done;
}

size_t audio_source_peek(audio_source *self, int64_t offset, void *bytes, size_t size) {
    return read_at(self, offset, memset(bytes, 0, size), size);
}

size_t audio_source_read(audio_source *self, void *bytes, size_t size) {
    size_t count = read_at(self, self->at, bytes, size);
    self->at += (int64_t)count;
    return count;
}

int64_t audio_source_seek(audio_source *self, int64_t offset, int whence) {
    int64_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? self->at : self->end - self->start;
    if (__builtin_add_overflow(base, offset, &offset) || offset < 0)
        return -1;
    return self->at = offset;
}
