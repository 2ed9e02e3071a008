/* One request and its reply. */
#include "server/connections.h"

#include "base/memory.h"

#include <string.h>

const char *httpd_method(const httpd_connection *self) {
    return self->request.method ? self->request.method : "-";
}

const char *httpd_path(const httpd_connection *self) {
    return buffer_string(&self->request.path);
}

const char *httpd_query(const httpd_connection *self) {
    return buffer_string(&self->request.query);
}

const char *httpd_peer(const httpd_connection *self) {
    return self->peer;
}

const char *httpd_header(const httpd_connection *self, const char *name) {
    return arrival_header(&self->request, name);
}

const failure *httpd_refusal(const httpd_connection *self) {
    return self->request.problem.status ? &self->request.problem : NULL;
}

void httpd_take_body(httpd_connection *self, buffer *body) {
    *body = self->request.body;
    self->request.body = (buffer){0};
}

void httpd_watch(httpd_connection *self, httpd_watcher watcher) {
    self->watcher = watcher;
}

void httpd_add_header(httpd_connection *self, const char *name, const char *value) {
    buffer_add_format(&self->reply.headers, "%s: %s\r\n", name, value);
}

static const char *phrase_of(int status) {
    static const struct {
        int status;
        const char *phrase;
    } known[] = {{200, "OK"},
                 {304, "Not Modified"},
                 {400, "Bad Request"},
                 {401, "Unauthorized"},
                 {403, "Forbidden"},
                 {404, "Not Found"},
                 {405, "Method Not Allowed"},
                 {408, "Request Timeout"},
                 {409, "Conflict"},
                 {413, "Content Too Large"},
                 {429, "Too Many Requests"},
                 {500, "Internal Server Error"},
                 {503, "Service Unavailable"},
                 {507, "Insufficient Storage"}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (known[i].status == status)
            return known[i].phrase;
    return "Error";
}

/* What every reply starts with. */
static const char *opening(const httpd_connection *self) {
    return self->request.is_old ? "HTTP/1.0 " : "HTTP/1.1 ";
}

static void write_text(httpd_connection *self, const char *text, size_t size) {
    buffer copy = {0};
    buffer_add(&copy, text, size);
    connection_write(self, &copy);
}

/* A connection is not kept while others may be waiting for its place. */
static void write_head(httpd_connection *self, int status, const char *content_type) {
    const httpd_server *server = self->server;
    const arrival *request = &self->request;
    self->reply.is_last |= !request->keeps_alive || request->stage != ARRIVAL_WHOLE ||
                           request->problem.status || server->is_draining ||
                           server->connection_count >= server->max_connections;
    char date[32];
    evutil_date_rfc1123(date, sizeof date, NULL);
    httpd_add_header(self, "Date", date);
    if (content_type)
        httpd_add_header(self, "Content-Type", content_type);
    httpd_add_header(self, "X-Content-Type-Options", "nosniff");
    if (request->problem.status == 503)
        httpd_add_header(self, "Retry-After", "1");
    if (self->reply.is_last || request->is_old)
        httpd_add_header(self, "Connection", self->reply.is_last ? "close" : "keep-alive");
    buffer head = {.failed = self->reply.headers.failed};
    buffer_add_format(&head, "%s%d %s\r\n%s\r\n", opening(self) + self->reply.early_bytes, status,
                      phrase_of(status), buffer_string(&self->reply.headers));
    connection_write(self, &head);
}

static void let_go(httpd_connection *self) {
    self->state = CONNECTION_SENDING;
    self->watcher = (httpd_watcher){0};
}

void httpd_reply(httpd_connection *self, int status, const char *content_type, buffer *body) {
    buffer_add_format(&self->reply.headers, "Content-Length: %zu\r\n", body->size);
    write_head(self, status, content_type);
    if (strcmp(httpd_method(self), "HEAD") == 0)
        buffer_free(body);
    connection_write(self, body);
    let_go(self);
}

void httpd_start_stream(httpd_connection *self, const char *content_type) {
    self->reply.is_json_lines = content_type != NULL;
    self->reply.is_stream = true;
    self->reply.is_last = self->request.is_old; /* HTTP/1.0 can end a stream only by closing */
    if (!self->request.is_old)
        httpd_add_header(self, "Transfer-Encoding", "chunked");
    httpd_add_header(self, "Cache-Control", "no-cache");
    httpd_add_header(self, "X-Accel-Buffering", "no"); /* for nginx */
    write_head(self, 200, content_type ? content_type : "text/event-stream; charset=utf-8");
}

void httpd_send(httpd_connection *self, buffer *events) {
    if (events->size == 0 && !events->failed)
        return;
    if (!self->request.is_old) {
        buffer size = {0};
        buffer_add_format(&size, "%zx\r\n", events->size);
        connection_write(self, &size);
        buffer_add_string(events, "\r\n");
    }
    connection_write(self, events);
}

void httpd_end_stream(httpd_connection *self) {
    const char *end = self->request.is_old ? "" : "0\r\n\r\n";
    write_text(self, end, strlen(end));
    let_go(self);
}

size_t httpd_unsent_bytes(const httpd_connection *self) {
    return evbuffer_get_length(self->output);
}

/* Before the status is known, the next of the bytes that precede it. In a stream, a leading zero
 * for the size of the next chunk, or without chunks a comment or a space. */
void exchange_probe(httpd_connection *self) {
    if (self->reply.is_stream) {
        const char *filler = !self->request.is_old       ? "0"
                             : self->reply.is_json_lines ? " "
                                                         : ": keep-alive\n\n";
        write_text(self, filler, strlen(filler));
    } else if (opening(self)[self->reply.early_bytes]) {
        size_t size = self->reply.early_bytes ? 1 : strlen("HTTP");
        write_text(self, opening(self) + self->reply.early_bytes, size);
        self->reply.early_bytes += size;
    }
}
