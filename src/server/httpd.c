/* One request and its reply. */
#include "server/connections.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http_struct.h>
#include <stdlib.h>

const char *httpd_method(const httpd_connection *self) {
    switch (evhttp_request_get_command(self->request)) {
    case EVHTTP_REQ_GET:
        return "GET";
    case EVHTTP_REQ_HEAD:
        return "HEAD";
    case EVHTTP_REQ_POST:
        return "POST";
    case EVHTTP_REQ_PUT:
        return "PUT";
    case EVHTTP_REQ_DELETE:
        return "DELETE";
    case EVHTTP_REQ_PATCH:
        return "PATCH";
    default: /* no other is let in */
        return "OPTIONS";
    }
}

const char *httpd_path(const httpd_connection *self) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(self->request));
    return path ? path : "";
}

const char *httpd_peer(const httpd_connection *self) {
    return self->peer;
}

const char *httpd_header(const httpd_connection *self, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(self->request), name);
}

void httpd_take_body(httpd_connection *self, buffer *body) {
    struct evbuffer *input = evhttp_request_get_input_buffer(self->request);
    size_t size = evbuffer_get_length(input);
    char *room = buffer_extend(body, size);
    if (room)
        evbuffer_remove(input, room, size);
}

void httpd_watch(httpd_connection *self, httpd_watcher watcher) {
    self->watcher = watcher;
}

void httpd_add_header(httpd_connection *self, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(self->request), name, value);
}

static void add_last_headers(httpd_connection *self, const char *content_type) {
    if (content_type)
        httpd_add_header(self, "Content-Type", content_type);
    httpd_add_header(self, "X-Content-Type-Options", "nosniff");
    if (self->server->is_draining)
        httpd_add_header(self, "Connection", "close");
}

static void free_sent(const void *bytes, size_t size, void *allocation) {
    (void)bytes;
    (void)size;
    free(allocation);
}

/* Without a copy. A reply that would lack a part is cut off instead. */
static struct evbuffer *hand_over(httpd_connection *self, buffer *bytes) {
    struct evbuffer *output = evhttp_request_get_output_buffer(self->request);
    if (bytes->failed || (bytes->size && evbuffer_add_reference(output, bytes->data, bytes->size,
                                                                free_sent, bytes->data) != 0))
        shutdown(bufferevent_getfd(self->channel), SHUT_RDWR);
    else if (bytes->size)
        *bytes = (buffer){0};
    buffer_free(bytes);
    return output;
}

/* The connection may close while libevent takes the end of the reply. */
static struct evhttp_request *let_go(httpd_connection *self) {
    struct evhttp_request *request = self->request;
    self->request = NULL;
    self->watcher = (httpd_watcher){0};
    return request;
}

void httpd_reply(httpd_connection *self, int status, const char *content_type, buffer *body) {
    add_last_headers(self, content_type);
    if (self->request->type == EVHTTP_REQ_HEAD) /* libevent would send the body */
        buffer_free(body);
    hand_over(self, body);
    evhttp_send_reply(let_go(self), status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

void httpd_start_stream(httpd_connection *self) {
    if (self->request->minor == 0) /* HTTP/1.0 can end a stream only by closing */
        evhttp_remove_header(evhttp_request_get_input_headers(self->request), "Connection");
    httpd_add_header(self, "Cache-Control", "no-cache");
    httpd_add_header(self, "X-Accel-Buffering", "no"); /* for nginx */
    add_last_headers(self, "text/event-stream; charset=utf-8");
    evhttp_send_reply_start(self->request, HTTP_OK, NULL);
}

static void on_sent(struct evhttp_connection *inner, void *argument) {
    (void)inner;
    const httpd_connection *self = argument;
    if (self->watcher.on_sent)
        self->watcher.on_sent(self->watcher.user);
}

void httpd_send(httpd_connection *self, buffer *events) {
    evhttp_send_reply_chunk_with_cb(self->request, hand_over(self, events), on_sent, self);
}

void httpd_end_stream(httpd_connection *self) {
    evhttp_send_reply_end(let_go(self));
}

size_t httpd_unsent_bytes(const httpd_connection *self) {
    return evbuffer_get_length(bufferevent_get_output(self->channel));
}
