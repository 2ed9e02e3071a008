#include "cli/attachment.h"

#include "base/file.h"
#include "base/memory.h"
#include "cli/input.h"
#include "cli/typed_path.h"

#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SIGNATURE_BYTES = 12 };

/* NULL for what the library does not read. It goes by the bytes, and names any other format. */
static const char *image_type(const char *bytes, size_t size) {
    if (size < SIGNATURE_BYTES)
        return NULL;
    return memcmp(bytes, "\x89PNG", 4) == 0                                     ? "png"
           : memcmp(bytes, "\xFF\xD8\xFF", 3) == 0                              ? "jpeg"
           : memcmp(bytes, "RIFF", 4) == 0 && memcmp(bytes + 8, "WEBP", 4) == 0 ? "webp"
                                                                                : NULL;
}

bool attachment_is_image(const char *path) {
    struct stat status; /* first, as to open a device may have effects */
    int file =
        stat(path, &status) == 0 && S_ISREG(status.st_mode) ? file_open_regular(path, NULL) : -1;
    if (file < 0)
        return false;
    char bytes[SIGNATURE_BYTES];
    bool is_signed =
        read(file, bytes, sizeof bytes) == sizeof bytes && image_type(bytes, sizeof bytes);
    close(file);
    return is_signed || typed_path_has_image_name(path);
}

static json_object *make_part(const buffer *bytes) {
    const char *type = image_type(bytes->data, bytes->size);
    buffer url = {0};
    buffer_add_format(&url, "data:image/%s;base64,", type ? type : "png");
    char *room = buffer_extend(&url, DIV_UP(bytes->size, 3) * 4);
    if (room)
        EVP_EncodeBlock((unsigned char *)room, (const unsigned char *)bytes->data,
                        (int)bytes->size);
    json_object *part = url.failed ? NULL : json_object_new_object();
    if (!json_put_string(part, "type", "image_url") ||
        !json_put(part, "image_url", json_object_new_object()) ||
        !json_put_string(json_get(part, "image_url"), "url", url.data)) {
        json_object_put(part);
        part = NULL;
    }
    buffer_free(&url);
    return part;
}

bool attachments_add_image(attachments *self, const char *path, ingle_error *error) {
    if (string_starts_with(path, "http://") || string_starts_with(path, "https://"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "ingle does not fetch %.300s; save the image, and give its file", path);
    if (!self->images)
        self->images = json_object_new_array();
    buffer bytes = {0};
    bool ok = file_read_text(path, INGLE_MAX_IMAGE_BYTES, &bytes, error) &&
              (bytes.size || error_set(error, INGLE_ERROR_FORMAT, "%s is empty", path)) &&
              (json_append(self->images, make_part(&bytes)) || error_memory(error));
    buffer_free(&bytes);
    self->count += ok;
    return ok;
}

bool attachments_add_text(attachments *self, const char *path, ingle_error *error) {
    buffer text = {0};
    bool ok = input_read_file(path, INPUT_MAX_PROMPT_BYTES - self->texts.size, &text, error);
    size_t marks = 3; /* more than the text has in a row */
    for (const char *at = buffer_string(&text); (at = strchr(at, '`')); at += strspn(at, "`"))
        marks = MAX(marks, strspn(at, "`") + 1);
    buffer fence = {0}, block = {0};
    while (marks--)
        buffer_add_byte(&fence, '`');
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    input_add_text(&block, name, strlen(name));
    buffer_add_format(&block, ":\n%s\n%s%s%s\n\n", buffer_string(&fence), buffer_string(&text),
                      string_ends_with(buffer_string(&text), "\n") ? "" : "\n",
                      buffer_string(&fence));
    ok = ok && (!(fence.failed || block.failed) || error_memory(error));
    if (ok)
        buffer_add(&self->texts, block.data, block.size);
    self->count += ok;
    buffer_free(&text);
    buffer_free(&fence);
    buffer_free(&block);
    return ok;
}

bool attachments_check_image(const attachments *self, size_t index, const char *path,
                             const ingle_model *model, ingle_error *error) {
    if (!ingle_model_describe(model)->sees_images)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this model reads only text, and cannot see images such as %.300s", path);
    const char *part = json_object_to_json_string_ext(
        json_object_array_get_idx(self->images, index), JSON_C_TO_STRING_NOSLASHESCAPE);
    char *messages = part ? string_format("[{\"role\":\"user\",\"content\":[%s,"
                                          "{\"type\":\"text\",\"text\":\"?\"}]}]",
                                          part)
                          : NULL;
    if (!messages)
        return error_memory(error);
    ingle_prompt *prompt =
        ingle_apply_template(model, &(ingle_conversation){.messages_json = messages}, error);
    bool ok = prompt || error_prefix(error, "%s", path);
    ingle_prompt_free(prompt);
    free(messages);
    return ok;
}

void attachments_trim_images(attachments *self, size_t count) {
    size_t extra = json_length(self->images) - count;
    if (extra)
        json_object_array_del_idx(self->images, count, extra);
    self->count -= extra;
}

static json_object *make_content(const attachments *self, const char *text) {
    if (!json_length(self->images))
        return json_object_new_string(text);
    json_object *parts = json_object_new_array();
    bool ok = true;
    for (size_t i = 0; i < json_length(self->images); i++)
        ok &= json_append(parts, json_object_get(json_object_array_get_idx(self->images, i)));
    json_object *last = ok ? json_object_new_object() : NULL;
    if (json_append(parts, last) && json_put_string(last, "type", "text") &&
        json_put_string(last, "text", text))
        return parts;
    json_object_put(parts);
    return NULL;
}

json_object *attachments_message(const attachments *self, const char *text) {
    char *whole = string_format("%s%s", buffer_string(&self->texts), text);
    json_object *message = whole && !self->texts.failed ? json_object_new_object() : NULL;
    if (!json_put_string(message, "role", "user") ||
        !json_put(message, "content", make_content(self, whole))) {
        json_object_put(message);
        message = NULL;
    }
    free(whole);
    return message;
}

void attachments_free(attachments *self) {
    json_object_put(self->images);
    buffer_free(&self->texts);
    *self = (attachments){0};
}
