/* The files that go with a message: images, recordings and texts. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* Zeroed, it holds none. */
typedef struct attachments {
    json_object *media; /* NULL, or an array of OpenAI's image_url and input_audio parts */
    buffer texts;
    size_t count; /* of both */
} attachments;

/* Whether it is a regular file with the name or the first bytes of an image or a recording, in any
 * format. */
bool attachment_is_media(const char *path);

/* Its bytes tell which it is, or else its name, or else `is_audio`. */
bool attachments_add_media(attachments *self, const char *path, bool is_audio, ingle_error *error);
bool attachments_add_text(attachments *self, const char *path, ingle_error *error);
/* "image" or "recording". */
const char *attachments_kind(const attachments *self, size_t index);
/* Has the library judge one of the media, which came from `path`, as it will in a prompt. */
bool attachments_check_media(const attachments *self, size_t index, const char *path,
                             const ingle_model *model, ingle_error *error);
/* Keeps only so many media. */
void attachments_trim_media(attachments *self, size_t count);

/* A user's message in OpenAI's format, with audio after the text and other files before it. NULL if
 * memory runs out. */
json_object *attachments_message(const attachments *self, const char *text);
void attachments_free(attachments *self);
