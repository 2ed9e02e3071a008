/* HTTP/1.1. For the event loop's thread alone. */
#pragma once

#include "base/buffer.h"
#include "server/failure.h"
#include "server/listener.h"

#include <event2/event.h>

enum {
    HTTPD_MAX_CONNECTIONS = 4096,
    HTTPD_GRACE_SECONDS = 1, /* a connection that has been idle for less keeps its place */
    /* All bodies together may hold the largest one times the first; but if that is more than the
     * second, only that, or the largest times the third. Past that, and up to twice as much, each
     * share has room for one largest body. */
    HTTPD_BODIES_HELD = 32,
    HTTPD_HELD_BYTES = 1024000000,
    HTTPD_FEWEST_BODIES_HELD = 8,
};

typedef struct httpd_server httpd_server;
/* It carries one request at a time. */
typedef struct httpd_connection httpd_connection;

typedef struct httpd_options {
    size_t max_body_bytes;
    double idle_seconds;
    /* Asked once the head has come. If not, on_request is called at once and gets no body, and the
     * connection may be closed for another's sake. Connections and bodies are divided by share. */
    bool (*is_welcome)(void *user, const httpd_connection *connection, uint64_t *share);
    void (*on_request)(void *user, httpd_connection *connection);
    void *user;
} httpd_options;

/* Listens, and takes the sockets over. */
httpd_server *httpd_open(struct event_base *events, listener *sockets, const httpd_options *options,
                         ingle_error *error);
/* Stops listening and closes each connection when it has no request. Ends the event loop after the
 * last one. */
void httpd_drain(httpd_server *self);
void httpd_close(httpd_server *self);

/* ---- A request: from on_request until its reply has been given, or on_close is called -------- */

/* Why it must be refused, or NULL. Any part of such a request may be missing. */
const failure *httpd_refusal(const httpd_connection *self);
const char *httpd_method(const httpd_connection *self);
/* As it was sent, less the query. */
const char *httpd_path(const httpd_connection *self);
const char *httpd_query(const httpd_connection *self);
const char *httpd_peer(const httpd_connection *self);
/* NULL if there is none. */
const char *httpd_header(const httpd_connection *self, const char *name);
/* Into an empty buffer. */
void httpd_take_body(httpd_connection *self, buffer *body);

typedef struct httpd_watcher {
    void (*on_sent)(void *user);  /* all of a stream so far has gone out */
    void (*on_close)(void *user); /* the client has left, or has not read for too long */
    void *user;
} httpd_watcher;

void httpd_watch(httpd_connection *self, httpd_watcher watcher);
void httpd_add_header(httpd_connection *self, const char *name, const char *value);

/* These empty the buffer that they are given. */
void httpd_reply(httpd_connection *self, int status, const char *content_type, buffer *body);
/* Of JSON lines of that type, or with NULL of server-sent events. */
void httpd_start_stream(httpd_connection *self, const char *content_type);
void httpd_send(httpd_connection *self, buffer *events);
void httpd_end_stream(httpd_connection *self);
size_t httpd_unsent_bytes(const httpd_connection *self);

struct timeval httpd_timeval(double seconds);
