/* The grammar is that of RFC 9112. Whatever a proxy in front of us might take to end elsewhere is
 * refused. */
#include "server/arrival.h"

#include "base/memory.h"

#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define BLANKS " \t"

static bool malformed(arrival *self, const char *cause) {
    return failure_set(&self->problem, 400, "invalid_http",
                       "this is not an HTTP/1.1 request that we can read: %s", cause);
}

/* ---- The head -------------------------------------------------------------------------------- */

static void read_target(arrival *self, const char *target) {
    if (strncasecmp(target, "http://", 7) == 0 || strncasecmp(target, "https://", 8) == 0) {
        const char *authority = strchr(target, '/') + 2;
        target = authority + strcspn(authority, "/?#");
        buffer_add(&self->authority, authority, (size_t)(target - authority));
        if (*target != '/')
            buffer_add_byte(&self->path, '/');
    }
    size_t size = strcspn(target, "?#");
    buffer_add(&self->path, target, size);
    if (target[size] == '?')
        buffer_add(&self->query, target + size + 1, strcspn(target + size + 1, "#"));
}

static bool read_request_line(arrival *self, char *line) {
    static const char *const methods[] = {"GET",    "HEAD",    "POST",  "PUT",    "PATCH",
                                          "DELETE", "OPTIONS", "TRACE", "CONNECT"};
    char *rest;
    const char *method = strtok_r(line, BLANKS, &rest);
    if (!method)
        return true;
    const char *target = strtok_r(NULL, BLANKS, &rest), *version = strtok_r(NULL, BLANKS, &rest);
    if (!version || strtok_r(NULL, BLANKS, &rest) || !string_starts_with(version, "HTTP/1.") ||
        strspn(version + 7, DIGITS) != 1 || version[8])
        return malformed(self, "its first line is not a method, a target and HTTP/1.1");
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcmp(method, methods[i]) == 0)
            self->method = methods[i];
    self->is_old = version[7] == '0';
    self->stage = ARRIVAL_HEADERS;
    read_target(self, target);
    return self->method || malformed(self, "its method is unknown");
}

static bool read_header(arrival *self, const char *line) {
    static const char token[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS "!#$%&'*+-.^_`|~";
    buffer *headers = &self->headers;
    size_t size = strspn(line, token);
    if (strspn(line, BLANKS) > 0 && headers->size > 0) { /* it continues the last value */
        headers->data[headers->size - 1] = ' ';
    } else if (size > 0 && line[size] == ':') {
        buffer_add(headers, line, size);
        buffer_add_byte(headers, '\0');
        line += size + 1;
    } else {
        return malformed(self, "a header is not a name, a colon and a value");
    }
    line += strspn(line, BLANKS);
    for (size = strlen(line); size > 0 && strchr(BLANKS, line[size - 1]);)
        size--;
    buffer_add(headers, line, size);
    buffer_add_byte(headers, '\0');
    return true;
}

/* The next value of that name, after the value `last` or from the start. */
static const char *next_value(const arrival *self, const char *name, const char *last) {
    const char *start = buffer_string(&self->headers);
    const char *end = start + (self->headers.failed ? 0 : self->headers.size);
    for (const char *each = last ? last + strlen(last) + 1 : start; each < end;) {
        const char *value = each + strlen(each) + 1;
        if (strcasecmp(each, name) == 0)
            return value;
        each = value + strlen(value) + 1;
    }
    return NULL;
}

const char *arrival_header(const arrival *self, const char *name) {
    return self->authority.size && strcasecmp(name, "Host") == 0 ? self->authority.data
                                                                 : next_value(self, name, NULL);
}

typedef struct list_count {
    int items, matches;
} list_count;

/* Of the list that all headers of that name make together. */
static list_count count_items(const arrival *self, const char *name, const char *wanted) {
    list_count count = {0};
    for (const char *value = NULL; (value = next_value(self, name, value));)
        for (const char *item = value; *(item += strspn(item, BLANKS ","));) {
            size_t size = strcspn(item, BLANKS ",");
            count.items++;
            count.matches += size == strlen(wanted) && strncasecmp(item, wanted, size) == 0;
            item += size;
        }
    return count;
}

/* A size that overflows becomes the largest, which is over any limit. */
static bool expect_data(arrival *self, const char *digits, int base, size_t max_body_bytes) {
    self->data_bytes = strtoull(digits, NULL, base);
    self->stage = self->data_bytes   ? ARRIVAL_DATA
                  : self->is_chunked ? ARRIVAL_TRAILERS
                                     : ARRIVAL_WHOLE;
    return self->data_bytes <= max_body_bytes - self->body.size ||
           failure_set(&self->problem, 413, "request_too_large",
                       "the body is over the limit of %s, which --max-body-size sets",
                       string_bytes(max_body_bytes).text);
}

static bool end_head(arrival *self, size_t max_body_bytes) {
    const char *length = next_value(self, "Content-Length", NULL);
    const char *host = next_value(self, "Host", NULL);
    self->line_bytes = 0;
    self->is_chunked = next_value(self, "Transfer-Encoding", NULL) != NULL;
    self->awaits_continue = !self->is_old && count_items(self, "Expect", "100-continue").matches;
    self->keeps_alive = !count_items(self, "Connection", "close").matches &&
                        (!self->is_old || count_items(self, "Connection", "keep-alive").matches);
    if (host && next_value(self, "Host", host))
        return malformed(self, "it has two Host headers");
    if (length && (self->is_chunked || next_value(self, "Content-Length", length)))
        return malformed(self, "it gives the length of its body twice");
    if (length && (!*length || length[strspn(length, DIGITS)]))
        return malformed(self, "its Content-Length is not a number");
    static const char *const compressions[] = {"gzip", "deflate", "br", "zstd"};
    for (size_t i = 0; i < COUNT_OF(compressions); i++)
        if (count_items(self, "Content-Encoding", compressions[i]).matches)
            return malformed(self, "its body is compressed; send it without Content-Encoding");
    if (!self->is_chunked)
        return expect_data(self, length ? length : "0", 10, max_body_bytes);
    list_count codings = count_items(self, "Transfer-Encoding", "chunked");
    self->stage = ARRIVAL_CHUNK_SIZE;
    return (codings.items == 1 && codings.matches == 1 && !self->is_old) ||
           malformed(self, "the only Transfer-Encoding is chunked, and HTTP/1.0 has none");
}

/* ---- Lines and data -------------------------------------------------------------------------- */

/* Chunk extensions and trailers are passed over. Only a line that frames a chunk must end in CR. */
static bool read_line(arrival *self, char *line, size_t size, size_t max_body_bytes) {
    bool has_return = size > 0 && line[size - 1] == '\r';
    size -= has_return;
    line[size] = '\0';
    if (strcspn(line, "\r") < size)
        return malformed(self, "a line holds a NUL or a lone CR");
    switch (self->stage) {
    case ARRIVAL_REQUEST_LINE:
        return read_request_line(self, line);
    case ARRIVAL_HEADERS:
        return size ? read_header(self, line) : end_head(self, max_body_bytes);
    case ARRIVAL_CHUNK_SIZE: {
        size_t digits = strspn(line, DIGITS "abcdefABCDEF");
        char next = line[digits + strspn(line + digits, BLANKS)];
        return has_return && digits > 0 && (!next || next == ';')
                   ? expect_data(self, line, 16, max_body_bytes)
                   : malformed(self, "a chunk does not start with its size and CRLF");
    }
    case ARRIVAL_CHUNK_END:
        self->stage = ARRIVAL_CHUNK_SIZE;
        return (has_return && size == 0) || malformed(self, "a chunk does not end where it should");
    default:
        self->stage = size ? ARRIVAL_TRAILERS : ARRIVAL_WHOLE;
        return true;
    }
}

static size_t take_line(arrival *self, const char *bytes, size_t size, size_t max_body_bytes) {
    const char *end = memchr(bytes, '\n', size);
    size = end ? (size_t)(end - bytes) + 1 : size;
    if ((self->line_bytes += size) > ARRIVAL_MAX_HEAD_BYTES) {
        (void)failure_set(&self->problem, 400, "invalid_http", "the %s are over the limit of %s",
                          self->stage <= ARRIVAL_HEADERS ? "headers"
                                                         : "chunk extensions or trailers",
                          string_bytes(ARRIVAL_MAX_HEAD_BYTES).text);
        return size;
    }
    buffer_add(&self->line, bytes, size);
    if (end && !self->line.failed) {
        read_line(self, self->line.data, self->line.size - 1, max_body_bytes);
        buffer_truncate(&self->line, 0);
    }
    return size;
}

static size_t take_data(arrival *self, const char *bytes, size_t size) {
    size = MIN(size, self->data_bytes);
    buffer_add(&self->body, bytes, size);
    self->line_bytes = 0;
    if ((self->data_bytes -= size) == 0)
        self->stage = self->is_chunked ? ARRIVAL_CHUNK_END : ARRIVAL_WHOLE;
    return size;
}

size_t arrival_read(arrival *self, const char *bytes, size_t size, size_t max_body_bytes) {
    arrival_stage last = self->stage <= ARRIVAL_HEADERS ? ARRIVAL_HEADERS : ARRIVAL_TRAILERS;
    size_t taken = 0;
    while (taken < size && self->stage <= last && !self->problem.status) {
        taken += self->stage == ARRIVAL_DATA
                     ? take_data(self, bytes + taken, size - taken)
                     : take_line(self, bytes + taken, size - taken, max_body_bytes);
        if (self->path.failed || self->query.failed || self->authority.failed ||
            self->headers.failed || self->body.failed || self->line.failed)
            (void)failure_memory(&self->problem);
    }
    return taken;
}

bool arrival_has_begun(const arrival *self) {
    return self->stage > ARRIVAL_REQUEST_LINE || self->line.size > 0;
}

void arrival_free(arrival *self) {
    buffer_free(&self->path);
    buffer_free(&self->query);
    buffer_free(&self->authority);
    buffer_free(&self->headers);
    buffer_free(&self->body);
    buffer_free(&self->line);
    *self = (arrival){0};
}
