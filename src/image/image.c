#include "image/image.h"

#include "base/memory.h"
#include "image/codec.h"

#include <pthread.h>
#include <string.h>

enum { SCANS_IN_A_DECODING = 16 };

typedef struct stored {
    media_item image; /* its width is 0 until it is known */
    bool is_raw;
    sha256 file_hash; /* of its scope too */
    size_t size;
    uint8_t bytes[];
} stored;

/* ---- Files that have been decoded ------------------------------------------------------------ */

static struct {
    struct known_file {
        sha256 hash;
        int32_t width, height;
        media_digest digest;
        uint64_t last_use; /* 0 if it is free */
    } files[IMAGE_REMEMBERED_FILES];
    uint64_t uses;
} known;
static pthread_mutex_t known_lock = PTHREAD_MUTEX_INITIALIZER;

/* Fills in the image if it is remembered, or else remembers it if it is filled in. */
static void share_knowledge(stored *self) {
    pthread_mutex_lock(&known_lock);
    struct known_file *found = NULL, *oldest = known.files;
    for (size_t i = 0; !found && oldest->last_use && i < COUNT_OF(known.files); i++) {
        if (memcmp(&known.files[i].hash, &self->file_hash, sizeof self->file_hash) == 0)
            found = &known.files[i];
        else if (known.files[i].last_use < oldest->last_use)
            oldest = &known.files[i];
    }
    if (found) {
        self->image = (media_item){found->width, found->height, found->digest, .references = 1};
        found->last_use = ++known.uses;
    } else if (self->image.width) {
        *oldest = (struct known_file){self->file_hash, self->image.width, self->image.height,
                                      self->image.digest, ++known.uses};
    }
    pthread_mutex_unlock(&known_lock);
}

/* ---- Opening --------------------------------------------------------------------------------- */

static bool check_rows(const ingle_image *given, ingle_error *error) {
    if (given->width <= 0 || given->height <= 0)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "an image's width and height must both be positive, or 0 for a file");
    uint64_t size = (uint64_t)given->width * given->height * 3;
    return codec_check_size(given->width, given->height, error) &&
           (given->size == size ||
            error_set(error, INGLE_ERROR_ARGUMENT,
                      "an image of %d by %d pixels has %zu bytes of red, green and blue, not %zu",
                      given->width, given->height, (size_t)size, given->size));
}

/* Adds to `pixels` what is left to do. */
static bool store(const ingle_image *given, uint64_t scope, media_item **picture, uint64_t *pixels,
                  ingle_error *error) {
    byte_run file = {given->data, given->size};
    bool is_raw = given->width || given->height;
    image_header header = {.width = given->width, .height = given->height};
    if (!file.data)
        return error_set(error, INGLE_ERROR_ARGUMENT, "the image is empty");
    if (!(is_raw ? check_rows(given, error) : codec_measure(file, &header, error)))
        return false;
    stored *self = mem_resize(NULL, 1, sizeof *self + file.size);
    if (!self)
        return error_memory(error);
    *self = (stored){{.references = 1}, .is_raw = is_raw, .size = file.size};
    memcpy(self->bytes, file.data, file.size);
    *picture = &self->image;
    if (!is_raw && !media_hash(&scope, sizeof scope, file.data, file.size, &self->file_hash, error))
        return false;
    if (!is_raw)
        share_knowledge(self);
    if (!self->image.width)
        *pixels += (uint64_t)header.width * header.height *
                   DIV_UP(MAX(header.scans, 1), SCANS_IN_A_DECODING);
    return *pixels <= IMAGE_MAX_NEW_PIXELS ||
           error_set(error, INGLE_ERROR_LIMIT,
                     "the new images have more than %d pixels together; send fewer at a time, or "
                     "scale them down",
                     IMAGE_MAX_NEW_PIXELS);
}

static bool describe(stored *self, const bitmap *whole, ingle_error *error) {
    int32_t size[] = {whole->width, whole->height};
    sha256 sum;
    if (!media_hash(size, sizeof size, whole->pixels, (size_t)whole->width * whole->height * 3,
                    &sum, error))
        return false;
    self->image =
        (media_item){whole->width, whole->height, {{sum.words[0], sum.words[1]}}, .references = 1};
    return true;
}

static bool identify(stored *self, const ingle_image *given, ingle_error *error) {
    if (self->is_raw)
        return describe(self, &(bitmap){given->width, given->height, self->bytes}, error);
    if (!self->image.width)
        share_knowledge(self); /* it may have come twice */
    if (self->image.width)
        return true;
    bitmap whole;
    bool ok = image_decode(&self->image, &whole, error) && describe(self, &whole, error);
    free(whole.pixels);
    if (ok)
        share_knowledge(self);
    return ok;
}

bool image_open_all(const ingle_image *given, size_t count, uint64_t scope, media_item **pictures,
                    size_t *fault, ingle_error *error) {
    uint64_t pixels = 0;
    bool ok = true;
    for (size_t i = 0; i < count; i++)
        pictures[i] = NULL;
    for (size_t i = 0; ok && i < count; i++) {
        *fault = i;
        ok = store(&given[i], scope, &pictures[i], &pixels, error);
    }
    for (size_t i = 0; ok && i < count; i++) {
        *fault = i;
        ok = identify((stored *)pictures[i], &given[i], error);
    }
    for (size_t i = 0; !ok && i < count; i++) {
        media_release(pictures[i]);
        pictures[i] = NULL;
    }
    return ok;
}

media_item *image_open(const ingle_image *given, ingle_error *error) {
    media_item *picture;
    size_t fault;
    return image_open_all(given, 1, 0, &picture, &fault, error) ? picture : NULL;
}

bool image_decode(const media_item *picture, bitmap *result, ingle_error *error) {
    const stored *self = (const stored *)picture;
    if (!self->is_raw)
        return codec_decode((byte_run){self->bytes, self->size}, result, error);
    *result = (bitmap){picture->width, picture->height, mem_copy(self->bytes, self->size, 1)};
    return result->pixels || error_memory(error);
}
