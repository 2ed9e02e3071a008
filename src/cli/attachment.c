#include "cli/attachment.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/signatures.h"
#include "cli/input.h"
#include "cli/typed_path.h"

#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* NULL for what the library does not read. It goes by the bytes, and names any other format. */
static const char *image_type(const char *bytes, size_t size) {
    if (size < SIGNATURE_BYTES)
        return NULL;
    return memcmp(bytes, "\x89PNG", 4) == 0                                     ? "png"
           : memcmp(bytes, "\xFF\xD8\xFF", 3) == 0                              ? "jpeg"
           : memcmp(bytes, "RIFF", 4) == 0 && memcmp(bytes + 8, "WEBP", 4) == 0 ? "webp"
                                                                                : NULL;
}

bool attachment_is_media(const char *path) {
    struct stat status; /* first, as to open a device may have effects */
    int file =
        stat(path, &status) == 0 && S_ISREG(status.st_mode) ? file_open_regular(path, NULL) : -1;
    if (file < 0)
        return false;
    char bytes[SIGNATURE_BYTES];
    bool is_signed = read(file, bytes, sizeof bytes) == sizeof bytes &&
                     (image_type(bytes, sizeof bytes) || signature_of_audio(bytes, sizeof bytes));
    close(file);
    return is_signed || typed_path_has_media_name(path);
}

static json_object *make_part(const buffer *bytes, bool is_audio) {
    const char *type = (is_audio ? signature_of_audio(bytes->data, bytes->size)
                                 : image_type(bytes->data, bytes->size));
    const char *key = is_audio ? "input_audio" : "image_url";
    buffer url = {0};
    if (!is_audio)
        buffer_add_format(&url, "data:image/%s;base64,", type ? type : "png");
    char *room = buffer_extend(&url, DIV_UP(bytes->size, 3) * 4);
    if (room)
        EVP_EncodeBlock((unsigned char *)room, (const unsigned char *)bytes->data,
                        (int)bytes->size);
    json_object *part = url.failed ? NULL : json_object_new_object();
    if (!json_put_string(part, "type", key) || !json_put(part, key, json_object_new_object()) ||
        !json_put_string(json_get(part, key), is_audio ? "data" : "url", url.data) ||
        (is_audio && !json_put_string(json_get(part, key), "format", type ? type : "wav"))) {
        json_object_put(part);
        part = NULL;
    }
    buffer_free(&url);
    return part;
}

bool attachments_add_media(attachments *self, const char *path, bool is_audio, ingle_error *error) {
    if (string_starts_with(path, "http://") || string_starts_with(path, "https://"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "ingle does not fetch %.300s; save it, and give its file", path);
    if (!self->media)
        self->media = json_object_new_array();
    buffer bytes = {0};
    is_audio |= typed_path_has_audio_name(path);
    bool ok = file_read_text(path, is_audio ? INGLE_MAX_CLIP_BYTES : INGLE_MAX_IMAGE_BYTES, &bytes,
                             error) &&
              (bytes.size || error_set(error, INGLE_ERROR_FORMAT, "%s is empty", path));
    is_audio = signature_of_audio(bytes.data, bytes.size) ||
               (is_audio && !image_type(bytes.data, bytes.size));
    ok = ok && (json_append(self->media, make_part(&bytes, is_audio)) || error_memory(error));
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

static bool is_audio_at(const attachments *self, size_t index) {
    return json_get(json_object_array_get_idx(self->media, index), "input_audio") != NULL;
}

const char *attachments_kind(const attachments *self, size_t index) {
    return is_audio_at(self, index) ? "recording" : "image";
}

bool attachments_check_media(const attachments *self, size_t index, const char *path,
                             const ingle_model *model, ingle_error *error) {
    const ingle_model_info *info = ingle_model_describe(model);
    if (is_audio_at(self, index) && !info->hears_audio)
        return error_set(
            error, INGLE_ERROR_UNSUPPORTED,
            "this model cannot hear audio such as %.300s; `ingle transcribe` turns it into text",
            path);
    if (!is_audio_at(self, index) && !info->sees_images && !info->hears_audio)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "this model reads only text, and cannot see images such as %.300s", path);
    const char *part = json_object_to_json_string_ext(json_object_array_get_idx(self->media, index),
                                                      JSON_C_TO_STRING_NOSLASHESCAPE);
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

void attachments_trim_media(attachments *self, size_t count) {
    size_t extra = json_length(self->media) - count;
    if (extra)
        json_object_array_del_idx(self->media, count, extra);
    self->count -= extra;
}

static bool append_media(const attachments *self, bool is_audio, json_object *parts) {
    bool ok = true;
    for (size_t i = 0; i < json_length(self->media); i++)
        if (is_audio_at(self, i) == is_audio)
            ok &= json_append(parts, json_object_get(json_object_array_get_idx(self->media, i)));
    return ok;
}

static json_object *make_content(const attachments *self, const char *text) {
    if (!json_length(self->media))
        return json_object_new_string(text);
    json_object *parts = json_object_new_array();
    json_object *words = append_media(self, false, parts) ? json_object_new_object() : NULL;
    if (json_append(parts, words) && json_put_string(words, "type", "text") &&
        json_put_string(words, "text", text) && append_media(self, true, parts))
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
    json_object_put(self->media);
    buffer_free(&self->texts);
    *self = (attachments){0};
}
