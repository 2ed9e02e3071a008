/* libevent 2.1 tells a server nothing of a connection until a whole request has come, answers
 * malformed ones itself in HTML, and bounds neither their number nor what they buffer. So we give
 * each connection its bufferevent, and watch that. */
#include "server/connections.h"
#include "base/memory.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http_struct.h>
#include <event2/keyvalq_struct.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { LINGER_SECONDS = 5, SPARE_FILES = 64, SMALL_REQUEST_BYTES = 2 * HTTPD_MAX_HEADER_BYTES };

struct timeval httpd_timeval(double seconds) {
    int64_t microseconds = (int64_t)(seconds * 1e6);
    return (struct timeval){(time_t)(microseconds / 1000000), (int)(microseconds % 1000000)};
}

static void set_alarm(httpd_connection *self, double seconds) {
    struct timeval delay = httpd_timeval(seconds);
    event_add(self->alarm, &delay);
}

static void set_received(httpd_connection *self, size_t bytes) {
    self->server->received_bytes += bytes - self->received_bytes;
    self->received_bytes = bytes;
}

/* ---- Closing --------------------------------------------------------------------------------- */

static void destroy(httpd_connection *self) {
    httpd_server *server = self->server;
    if (self->discard) {
        int file = event_get_fd(self->discard);
        event_free(self->discard);
        close(file);
    }
    if (self->alarm)
        event_free(self->alarm);
    TAILQ_REMOVE(&server->connections, self, link);
    server->adopted_count -= self->inner != NULL;
    free(self);
    if (--server->connection_count == 0 && server->is_draining)
        event_base_loopbreak(server->events);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument);
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *argument);

static void on_inner_close(struct evhttp_connection *inner, void *argument) {
    (void)inner;
    httpd_connection *self = argument;
    evbuffer_remove_cb(bufferevent_get_input(self->channel), on_input, self);
    evbuffer_remove_cb(bufferevent_get_output(self->channel), on_output, self);
    if (self->watcher.on_close)
        self->watcher.on_close(self->watcher.user);
    if (self->request && !evhttp_request_get_connection(self->request)) /* it is left to us */
        evhttp_request_free(self->request);
    set_received(self, 0);
    if (self->state != CONNECTION_LINGERING)
        destroy(self);
}

static void close_now(httpd_connection *self) {
    if (self->state == CONNECTION_LINGERING)
        destroy(self);
    else
        evhttp_connection_free(self->inner);
}

static void close_soon(httpd_connection *self) {
    self->state = CONNECTION_CLOSING;
    event_active(self->alarm, EV_TIMEOUT, 0);
}

/* ---- Refusing -------------------------------------------------------------------------------- */

static void refuse_soon(httpd_connection *self, int status) {
    self->state = CONNECTION_REFUSING;
    self->refusal = status;
    event_active(self->alarm, EV_TIMEOUT, 0);
}

/* Returns the status's phrase. */
static const char *describe_refusal(const httpd_connection *self, failure *problem) {
    const httpd_server *server = self->server;
    switch (self->refusal) {
    case 408:
        (void)failure_set(problem, 408, "request_timeout", "the request took over %g s to arrive",
                          server->options.idle_seconds);
        return "Request Timeout";
    case 413:
        (void)failure_set(problem, 413, "request_too_large",
                          "the body is over the limit of %s, which --max-body-size sets, or its "
                          "chunks are malformed",
                          string_bytes(server->options.max_body_bytes).text);
        return "Content Too Large";
    case 429:
        (void)failure_set(problem, 429, "server_busy",
                          "too many large requests are under way; try again shortly");
        return "Too Many Requests";
    case 503:
        if (server->is_draining)
            (void)failure_set(problem, 503, "shutting_down", "the server is shutting down");
        else
            (void)failure_set(problem, 503, "too_many_connections",
                              "all %zu connections are busy; try again shortly",
                              server->max_connections);
        return "Service Unavailable";
    default:
        (void)failure_set(
            problem, 400, "invalid_http",
            "this is not an HTTP/1.1 request that we can read, or its headers are over "
            "the limit of %s",
            string_bytes(HTTPD_MAX_HEADER_BYTES).text);
        return "Bad Request";
    }
}

static void on_discard(evutil_socket_t file, short what, void *self) {
    (void)what;
    char bytes[65536];
    ssize_t size = recv(file, bytes, sizeof bytes, 0);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR))
        destroy(self);
}

/* To close a socket with unread input would reset it, and the client might lose our reply. */
static void linger(httpd_connection *self) {
    int file = dup(bufferevent_getfd(self->channel));
    if (file >= 0)
        self->discard =
            event_new(self->server->events, file, EV_READ | EV_PERSIST, on_discard, self);
    if (self->discard) {
        self->state = CONNECTION_LINGERING;
        event_add(self->discard, NULL);
        set_alarm(self, LINGER_SECONDS);
    } else if (file >= 0) {
        close(file);
    }
    evhttp_connection_free(self->inner);
}

static void send_refusal(httpd_connection *self) {
    const httpd_options *options = &self->server->options;
    failure problem;
    buffer body = {0}, reply = {0};
    const char *phrase = describe_refusal(self, &problem);
    options->on_refusal(options->user, self->peer, &problem, &body);
    buffer_add_format(&reply,
                      "HTTP/1.1 %d %s\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                      "%sConnection: close\r\n\r\n%s",
                      problem.status, phrase, body.size,
                      problem.status >= 429 ? "Retry-After: 1\r\n" : "", buffer_string(&body));
    send(bufferevent_getfd(self->channel), buffer_string(&reply), reply.size, 0);
    buffer_free(&body);
    buffer_free(&reply);
    linger(self);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change,
                     void *argument) {
    (void)input;
    httpd_connection *self = argument;
    const httpd_server *server = self->server;
    if (change->n_added == 0)
        return;
    if (self->state == CONNECTION_WAITING && self->received_bytes == 0)
        set_alarm(self, server->options.idle_seconds);
    set_received(self, self->received_bytes + change->n_added);
    /* There is room for the framing of chunks, or for a second request behind this one. */
    size_t most = 2 * server->options.max_body_bytes + SMALL_REQUEST_BYTES;
    bool is_crowded = self->received_bytes > SMALL_REQUEST_BYTES &&
                      server->received_bytes > HTTPD_BODIES_HELD * server->options.max_body_bytes;
    if (self->received_bytes <= most && !is_crowded)
        return;
    if (self->state == CONNECTION_WAITING)
        refuse_soon(self, self->received_bytes > most ? 413 : 429);
    else if (self->state == CONNECTION_BUSY)
        close_soon(self);
}

/* What is written before a request has reached us is libevent's: "100 Continue", or an error. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *argument) {
    httpd_connection *self = argument;
    if (self->state != CONNECTION_WAITING || change->n_added == 0 ||
        evbuffer_search(output, " 100 ", 5, NULL).pos >= (ev_ssize_t)change->orig_size)
        return;
    refuse_soon(self, evbuffer_search(output, " 413 ", 5, NULL).pos >= 0 ? 413 : 400);
}

/* ---- Requests -------------------------------------------------------------------------------- */

static void await_request(httpd_connection *self) {
    httpd_server *server = self->server;
    self->state = CONNECTION_WAITING;
    set_received(self, evbuffer_get_length(bufferevent_get_input(self->channel)));
    set_alarm(self, server->options.idle_seconds);
    TAILQ_REMOVE(&server->connections, self, link);
    TAILQ_INSERT_TAIL(&server->connections, self, link);
    if (server->is_draining)
        close_soon(self);
}

static void on_reply_sent(struct evhttp_request *request, void *argument) {
    (void)request;
    httpd_connection *self = argument;
    if (self->state == CONNECTION_BUSY)
        await_request(self);
}

/* A proxy in front of us might take such a body to end elsewhere. */
static bool has_doubtful_length(struct evhttp_request *request) {
    int lengths = 0;
    const struct evkeyval *header;
    TAILQ_FOREACH(header, evhttp_request_get_input_headers(request), next) {
        bool is_coding = evutil_ascii_strcasecmp(header->key, "Transfer-Encoding") == 0;
        if (is_coding && evutil_ascii_strcasecmp(header->value, "chunked") != 0)
            return true;
        if (is_coding || evutil_ascii_strcasecmp(header->key, "Content-Length") == 0)
            lengths += 1 + (request->type == EVHTTP_REQ_HEAD && strcmp(header->value, "0") != 0);
    }
    return lengths > 1;
}

/* libevent stops reading once it has a request, and would miss a hang-up until we reply. */
static void watch_for_hang_up(struct bufferevent *channel) {
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *inner;
    bufferevent_getcb(channel, NULL, &on_write, &on_event, &inner);
    bufferevent_setcb(channel, NULL, on_write, on_event, inner);
    bufferevent_enable(channel, EV_READ);
}

static void on_request(struct evhttp_request *request, void *argument) {
    httpd_server *server = argument;
    struct evhttp_connection *inner = evhttp_request_get_connection(request);
    httpd_connection *self = TAILQ_LAST(&server->connections, connection_list);
    while (self && (self->inner != inner || self->state == CONNECTION_LINGERING))
        self = TAILQ_PREV(self, connection_list, link);
    if (!self) { /* there was no memory for it */
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    self->request = request;
    watch_for_hang_up(self->channel);
    if (self->state == CONNECTION_WAITING && has_doubtful_length(request))
        refuse_soon(self, 400);
    if (self->state != CONNECTION_WAITING)
        return;
    self->state = CONNECTION_BUSY;
    event_del(self->alarm);
    evhttp_request_set_on_complete_cb(request, on_reply_sent, self);
    server->options.on_request(server->options.user, self);
}

/* ---- Accepting ------------------------------------------------------------------------------- */

/* Closes the connection that has gone longest without a request. */
static bool make_room(httpd_server *server) {
    httpd_connection *oldest;
    TAILQ_FOREACH(oldest, &server->connections, link) {
        if (oldest->state == CONNECTION_WAITING || oldest->state == CONNECTION_LINGERING) {
            close_now(oldest);
            return true;
        }
    }
    return false;
}

/* Runs before anything is read. The argument of the channel's callbacks is libevent's connection,
 * or NULL if that has failed. */
static void adopt(httpd_connection *self) {
    httpd_server *server = self->server;
    void *inner;
    bufferevent_getcb(self->channel, NULL, NULL, NULL, &inner);
    bufferevent_decref(self->channel);
    if (!inner) {
        destroy(self);
        return;
    }
    self->inner = inner;
    server->adopted_count++;
    evhttp_connection_set_closecb(inner, on_inner_close, self);
    const struct sockaddr *peer = evhttp_connection_get_addr(inner);
    if (peer)
        getnameinfo(peer,
                    peer->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                               : sizeof(struct sockaddr_in6),
                    self->peer, sizeof self->peer, NULL, 0, NI_NUMERICHOST);
    struct timeval idle = httpd_timeval(server->options.idle_seconds);
    bufferevent_set_timeouts(self->channel, NULL, &idle);
    setsockopt(bufferevent_getfd(self->channel), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    bool ok = evbuffer_add_cb(bufferevent_get_input(self->channel), on_input, self) &&
              evbuffer_add_cb(bufferevent_get_output(self->channel), on_output, self) &&
              (server->adopted_count <= server->max_connections || make_room(server));
    if (ok)
        await_request(self);
    else
        refuse_soon(self, 503);
}

static void on_alarm(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    httpd_connection *self = argument;
    if (self->state == CONNECTION_WAITING && self->received_bytes > 0)
        refuse_soon(self, 408);
    else if (self->state == CONNECTION_NEW)
        adopt(self);
    else if (self->state == CONNECTION_REFUSING)
        send_refusal(self);
    else
        close_now(self);
}

static struct bufferevent *on_accept(struct event_base *events, void *argument) {
    httpd_server *server = argument;
    httpd_connection *self = mem_array(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (httpd_connection){.server = server, .peer = "-"};
    TAILQ_INSERT_TAIL(&server->connections, self, link);
    server->connection_count++;
    self->alarm = evtimer_new(events, on_alarm, self);
    self->channel = self->alarm ? bufferevent_socket_new(events, -1, BEV_OPT_CLOSE_ON_FREE) : NULL;
    if (!self->channel) {
        destroy(self);
        return NULL;
    }
    bufferevent_incref(self->channel);
    event_active(self->alarm, EV_TIMEOUT, 0);
    return self->channel;
}

/* We are out of files until a connection closes, and the loop must not spin meanwhile. */
static void on_accept_error(struct evconnlistener *socket, void *argument) {
    (void)socket;
    (void)argument;
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

/* ---- The server ------------------------------------------------------------------------------ */

static size_t allow_connections(void) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    struct rlimit raised = {MIN(files.rlim_max, HTTPD_MAX_CONNECTIONS + SPARE_FILES),
                            files.rlim_max};
    if (raised.rlim_cur > files.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0)
        files = raised;
    return MIN(MAX(files.rlim_cur, SPARE_FILES + 1) - SPARE_FILES, HTTPD_MAX_CONNECTIONS);
}

static bool take_socket(httpd_server *self, listener *sockets, ingle_error *error) {
    int file = sockets->sockets[sockets->count - 1];
    if (listen(file, SOMAXCONN) != 0)
        return error_set(error, INGLE_ERROR_NETWORK, "cannot listen on port %d: %s", sockets->port,
                         strerror(errno));
    struct evhttp_bound_socket *bound = evhttp_accept_socket_with_handle(self->inner, file);
    if (!bound)
        return error_memory(error);
    evconnlistener_set_error_cb(evhttp_bound_socket_get_listener(bound), on_accept_error);
    self->sockets[self->socket_count++] = bound;
    sockets->count--;
    return true;
}

httpd_server *httpd_open(struct event_base *events, listener *sockets, const httpd_options *options,
                         ingle_error *error) {
    httpd_server *self = mem_array(1, sizeof *self);
    if (!self || !(self->inner = evhttp_new(events))) {
        free(self);
        (void)error_memory(error);
        return NULL;
    }
    self->options = *options;
    self->events = events;
    self->max_connections = allow_connections();
    TAILQ_INIT(&self->connections);
    evhttp_set_max_headers_size(self->inner, HTTPD_MAX_HEADER_BYTES);
    evhttp_set_max_body_size(self->inner, (ev_ssize_t)options->max_body_bytes);
    evhttp_set_allowed_methods(self->inner, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST |
                                                EVHTTP_REQ_PUT | EVHTTP_REQ_PATCH |
                                                EVHTTP_REQ_DELETE | EVHTTP_REQ_OPTIONS);
    evhttp_set_default_content_type(self->inner, NULL);
    evhttp_set_bevcb(self->inner, on_accept, self);
    evhttp_set_gencb(self->inner, on_request, self);
    while (sockets->count > 0)
        if (!take_socket(self, sockets, error)) {
            httpd_close(self);
            return NULL;
        }
    return self;
}

void httpd_drain(httpd_server *self) {
    self->is_draining = true;
    while (self->socket_count > 0)
        evhttp_del_accept_socket(self->inner, self->sockets[--self->socket_count]);
    httpd_connection *connection;
    TAILQ_FOREACH(connection, &self->connections, link) {
        if (connection->state == CONNECTION_WAITING && connection->received_bytes > 0)
            refuse_soon(connection, 503);
        else if (connection->state == CONNECTION_WAITING)
            close_soon(connection);
    }
    if (self->connection_count == 0)
        event_base_loopbreak(self->events);
}

void httpd_close(httpd_server *self) {
    if (!self)
        return;
    evhttp_free(self->inner);
    for (httpd_connection *rest = TAILQ_FIRST(&self->connections), *next; rest; rest = next) {
        next = TAILQ_NEXT(rest, link);
        if (rest->state == CONNECTION_NEW)
            bufferevent_decref(rest->channel);
        destroy(rest);
    }
    free(self);
}
