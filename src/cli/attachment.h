/* The files that go with a message: images, and texts. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* Zeroed, it holds none. */
typedef struct attachments {
    json_object *images; /* NULL, or an array of OpenAI's image_url parts */
    buffer texts;
    size_t count; /* of both */
} attachments;

/* Whether it is a regular file with an image's name or first bytes, in any format. */
bool attachment_is_image(const char *path);

bool attachments_add_image(attachments *self, const char *path, ingle_error *error);
bool attachments_add_text(attachments *self, const char *path, ingle_error *error);
/* Has the library judge one of the images, which came from `path`, as it will in a prompt. */
bool attachments_check_image(const attachments *self, size_t index, const char *path,
                             const ingle_model *model, ingle_error *error);
/* Keeps only so many images. */
void attachments_trim_images(attachments *self, size_t count);

/* A user's message in OpenAI's format, with the files before the text. NULL if memory runs out. */
json_object *attachments_message(const attachments *self, const char *text);
void attachments_free(attachments *self);
