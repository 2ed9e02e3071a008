#include "server/media.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/signatures.h"
#include "base/system.h"

#include <curl/curl.h>
#include <openssl/evp.h>
#include <string.h>
#include <strings.h>

/* The library tells the format from the bytes. */
#define DATA_PREFIX "data:*/*;base64,"

static atomic_size_t held_bytes;

/* ---- Parts ----------------------------------------------------------------------------------- */

static bool put_url(json_object *part, const char *key, json_object *url) {
    return json_put(part, key, json_object_new_object()) &&
           json_put(json_get(part, key), "url", json_object_get(url));
}

static json_object *make_part(const char *type, json_object *url) {
    json_object *part = json_object_new_object();
    if (json_put_string(part, "type", type) && put_url(part, type, url))
        return part;
    json_object_put(part);
    return NULL;
}

json_object *media_part_of_url(json_object *url) {
    return make_part("image_url", url);
}

static json_object *take_string(buffer *text) {
    json_object *string =
        text->failed ? NULL : json_object_new_string_len(text->data, (int)text->size);
    buffer_free(text);
    return string;
}

static bool is_inline(const char *url) {
    return strncasecmp(url + strspn(url, " \t\r\n"), "data:", strlen("data:")) == 0;
}

/* Some clients send a URL in place of its data, and base64 has no colon. */
static json_object *make_part_of_data(const char *type, json_object *data) {
    const char *given = json_object_get_string(data);
    if (is_inline(given) || (strcmp(type, "audio_url") == 0 && strchr(given, ':')))
        return make_part(type, data);
    buffer text = {0};
    buffer_add_string(&text, DATA_PREFIX);
    buffer_add(&text, json_object_get_string(data), (size_t)json_object_get_string_len(data));
    json_object *url = take_string(&text), *part = url ? make_part(type, url) : NULL;
    json_object_put(url);
    return part;
}

json_object *media_part_of_data(json_object *data) {
    return make_part_of_data("image_url", data);
}

json_object *media_part_of_audio(json_object *data) {
    return make_part_of_data("audio_url", data);
}

json_object *media_part_of_file(json_object *data) {
    enum { DIGITS = SIGNATURE_BYTES / 3 * 4 };
    const char *text = json_object_get_string(data);
    if (is_inline(text) && strchr(text, ','))
        text = strchr(text, ',') + 1;
    unsigned char start[SIGNATURE_BYTES];
    bool is_audio =
        strnlen(text, DIGITS) == DIGITS &&
        EVP_DecodeBlock(start, (const unsigned char *)text, DIGITS) == SIGNATURE_BYTES &&
        signature_of_audio(start, sizeof start);
    return is_audio ? media_part_of_audio(data) : media_part_of_data(data);
}

/* ---- Which URLs ------------------------------------------------------------------------------ */

static bool is_listed(const name_list *hosts, const char *name) {
    for (size_t i = 0; hosts && i < hosts->count; i++)
        for (const char *item = hosts->items[i]; *(item += strspn(item, ", "));) {
            size_t size = strcspn(item, ", ");
            if (size == strlen(name) && strncasecmp(item, name, size) == 0)
                return true;
            item += size;
        }
    return false;
}

/* A part of a URL, or "" if it has none. */
typedef struct url_part {
    char text[256];
} url_part;

static url_part part_of(CURLU *url, CURLUPart which) {
    url_part part = {""};
    char *text = NULL;
    if (curl_url_get(url, which, &text, CURLU_DEFAULT_PORT) == CURLUE_OK)
        snprintf(part.text, sizeof part.text, "%s", text);
    curl_free(text);
    return part;
}

/* Leaves in `url` the very thing that libcurl will be given. */
static bool check_url(const media *self, const char *text, CURLU *url, ingle_error *error) {
    if (strlen(text) > MEDIA_MAX_URL_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT,
                         "it is not a data: URL, and is over the limit of %s for any other",
                         string_bytes(MEDIA_MAX_URL_BYTES).text);
    bool is_read = /* a file's name may be as it was typed, with spaces and accents */
        curl_url_set(url, CURLUPART_URL, text, CURLU_ALLOW_SPACE | CURLU_URLENCODE) == CURLUE_OK;
    url_part scheme = part_of(url, CURLUPART_SCHEME), host = part_of(url, CURLUPART_HOST);
    if (!is_read || (strcmp(scheme.text, "http") != 0 && strcmp(scheme.text, "https") != 0))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "it is not a data:, http: or https: URL; the server reads no files, so "
                         "send the file itself, as in data:image/png;base64,...");
    char with_port[sizeof host.text + sizeof(url_part)];
    snprintf(with_port, sizeof with_port, "%s:%s", host.text, part_of(url, CURLUPART_PORT).text);
    if (!is_listed(self->hosts, host.text) && !is_listed(self->hosts, with_port))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "this server does not fetch from %s; send the file as a data: URL, or "
                         "start the server with --allowed-media-domains",
                         host.text);
    return !(*part_of(url, CURLUPART_USER).text || *part_of(url, CURLUPART_PASSWORD).text) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "it holds a user or a password, and the server sends no credentials");
}

/* ---- Fetching -------------------------------------------------------------------------------- */

typedef struct fetcher {
    media *owner;
    CURL *curl;
    const atomic_bool *is_cancelled;
    double deadline;
    buffer body;
    bool is_too_large, lacks_room;
} fetcher;

static size_t on_bytes(char *bytes, size_t size, size_t count, void *argument) {
    fetcher *self = argument;
    size *= count;
    self->owner->bytes += size;
    self->lacks_room = atomic_fetch_add(&held_bytes, size) + size > MEDIA_MAX_HELD_BYTES;
    self->is_too_large =
        self->body.size + size > INGLE_MAX_IMAGE_BYTES || self->owner->bytes > MEDIA_MAX_BYTES;
    if (self->is_too_large || self->lacks_room)
        return 0;
    buffer_add(&self->body, bytes, size);
    return self->body.failed ? 0 : size;
}

static int on_progress(void *argument, curl_off_t down_total, curl_off_t down, curl_off_t up_total,
                       curl_off_t up) {
    (void)down_total, (void)down, (void)up_total, (void)up;
    return *((fetcher *)argument)->is_cancelled;
}

static bool refuse_size(ingle_error *error) {
    return error_set(error, INGLE_ERROR_LIMIT,
                     "it is over the limit of %s for a file, or of %s for all that a request "
                     "has fetched",
                     string_bytes(INGLE_MAX_IMAGE_BYTES).text, string_bytes(MEDIA_MAX_BYTES).text);
}

static bool get(fetcher *self, CURLU *url, ingle_error *error) {
    long milliseconds = (long)((self->deadline - system_seconds()) * 1000);
    buffer_truncate(&self->body, 0);
    self->is_too_large = false;
    curl_easy_setopt(self->curl, CURLOPT_CURLU, url);
    curl_easy_setopt(self->curl, CURLOPT_TIMEOUT_MS, milliseconds);
    CURLcode result = milliseconds > 0 ? curl_easy_perform(self->curl) : CURLE_OPERATION_TIMEDOUT;
    curl_easy_setopt(self->curl, CURLOPT_CURLU, NULL);
    if (self->is_too_large || result == CURLE_FILESIZE_EXCEEDED)
        return refuse_size(error);
    if (result == CURLE_OPERATION_TIMEDOUT)
        return error_set(error, INGLE_ERROR_LIMIT,
                         "it had not come within the limit of %d s for a request's images",
                         MEDIA_MAX_SECONDS);
    return result == CURLE_OK ||
           error_set(error, INGLE_ERROR_NETWORK, "%s", curl_easy_strerror(result));
}

/* Redirects are followed here, so that each is checked. */
static bool follow(fetcher *self, const char *address, ingle_error *error) {
    for (int redirects = 0; redirects <= MEDIA_MAX_REDIRECTS; redirects++) {
        CURLU *url = curl_url();
        bool ok = (url || error_memory(error)) &&
                  (check_url(self->owner, address, url, error) ||
                   (redirects && error_prefix(error, "after a redirect"))) &&
                  get(self, url, error);
        curl_url_cleanup(url);
        if (!ok)
            return false;
        long status = 0;
        curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &status);
        curl_easy_getinfo(self->curl, CURLINFO_REDIRECT_URL, &address);
        if (!address)
            return status == 200 ||
                   error_set(error, INGLE_ERROR_NETWORK, "its server answered %ld", status);
    }
    return error_set(error, INGLE_ERROR_LIMIT, "it is past the limit of %d redirects",
                     MEDIA_MAX_REDIRECTS);
}

static json_object *encode(const buffer *bytes) {
    buffer url = {.failed = bytes->failed};
    buffer_add_string(&url, DATA_PREFIX);
    char *room = buffer_extend(&url, DIV_UP(bytes->size, 3) * 4);
    if (room)
        EVP_EncodeBlock((unsigned char *)room, (const unsigned char *)bytes->data,
                        (int)bytes->size);
    return take_string(&url);
}

static void set_options(fetcher *self) {
    CURL *curl = self->curl;
    const char *bundle = getenv("SSL_CERT_FILE");
    if (bundle && *bundle)
        curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "ingle/" INGLE_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXFILESIZE, (long)INGLE_MAX_IMAGE_BYTES);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, self);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, self);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
}

/* The newest come first, so that old ones cannot use up the time. */
bool media_fetch(media *self, const atomic_bool *is_cancelled, failure *problem) {
    fetcher work = {self, curl_easy_init(), is_cancelled, system_seconds() + MEDIA_MAX_SECONDS};
    bool ok = work.curl != NULL;
    if (ok)
        set_options(&work);
    self->is_wanted = false;
    for (struct lh_entry *each = json_object_get_object(self->images)->tail;
         ok && each && !work.lacks_room; each = each->prev) {
        ingle_error error = {.message = "the request was cancelled"};
        bool has_come = !*is_cancelled && follow(&work, lh_entry_k(each), &error);
        ok = json_put(self->images, lh_entry_k(each),
                      has_come ? encode(&work.body) : json_object_new_string(error.message));
    }
    curl_easy_cleanup(work.curl);
    buffer_free(&work.body);
    if (work.lacks_room)
        return failure_set(problem, 429, "server_busy",
                           "the fetched images of requests under way are at their limit of %s; try "
                           "again shortly",
                           string_bytes(MEDIA_MAX_HELD_BYTES).text);
    return ok || failure_memory(problem);
}

void media_free(media *self) {
    json_object_put(self->images);
    held_bytes -= self->bytes;
    *self = (media){self->hosts};
}

/* ---- In a conversation ----------------------------------------------------------------------- */

static bool wants_too_many(const media *self) {
    return self->images && json_object_object_length(self->images) > INGLE_MAX_IMAGES;
}

static bool want(media *self, const char *address, ingle_error *error) {
    CURLU *url = curl_url();
    bool ok = url ? check_url(self, address, url, error) : error_memory(error);
    curl_url_cleanup(url);
    if (!ok)
        return false;
    self->is_wanted = true;
    self->images = self->images ? self->images : json_object_new_object();
    if (!self->images || json_object_object_add(self->images, address, NULL) != 0)
        return error_memory(error);
    return !wants_too_many(self) ||
           error_set(error, INGLE_ERROR_LIMIT, "it is past the limit of %d images",
                     INGLE_MAX_IMAGES);
}

/* The key of its URL, if it is of a kind that the model takes. */
static const char *find_key(const ingle_model_info *info, json_object *part) {
    return info->sees_images && field_equals(part, "type", "image_url")   ? "image_url"
           : info->hears_audio && field_equals(part, "type", "audio_url") ? "audio_url"
                                                                          : NULL;
}

static bool resolve(media *self, json_object *part, const char *key, size_t *bytes,
                    ingle_error *error) {
    const char *address = json_get_string(json_get(part, key), "url");
    address = address ? address : json_get_string(part, key);
    if (!address || is_inline(address))
        return true;
    json_object *fetched = json_get(self->images, address);
    if (!fetched)
        return want(self, address, error);
    if (!is_inline(json_object_get_string(fetched)))
        return error_set(error, INGLE_ERROR_NETWORK, "%s", json_object_get_string(fetched));
    *bytes += ((size_t)json_object_get_string_len(fetched) - strlen(DATA_PREFIX)) / 4 * 3;
    return (*bytes <= MEDIA_MAX_BYTES || refuse_size(error)) &&
           (put_url(part, key, fetched) || error_memory(error));
}

static bool leave_note(json_object *part, const char *key, ingle_error *error) {
    json_object_object_del(part, key);
    return (json_put_string(part, "type", "text") &&
            json_put_string(part, "text",
                            *key == 'a' ? "[A recording is left out: it could not be fetched.]"
                                        : "[An image is left out: it could not be fetched.]")) ||
           error_memory(error);
}

/* A link that has expired since it was answered must not end the conversation for good. */
bool media_resolve(media *self, const ingle_model_info *info, json_object *messages,
                   failure *problem) {
    ingle_error *error = &problem->error;
    size_t bytes = 0, answered = 0;
    for (size_t i = 0; i + 1 < json_length(messages); i++)
        if (field_equals(json_object_array_get_idx(messages, i), "role", "assistant"))
            answered = i;
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *content = json_get(json_object_array_get_idx(messages, i), "content");
        for (size_t at = 0; at < json_length(content); at++) {
            json_object *part = json_object_array_get_idx(content, at);
            const char *key = find_key(info, part);
            if (!key || resolve(self, part, key, &bytes, error) ||
                (i < answered && bytes <= MEDIA_MAX_BYTES && !wants_too_many(self) &&
                 leave_note(part, key, error)))
                continue;
            self->is_wanted = false;
            error_write_prefix(error, "messages[%zu].content[%zu]: cannot fetch the %.5s", i, at,
                               key);
            return failure_from_error(problem, "messages");
        }
    }
    return !self->is_wanted;
}
