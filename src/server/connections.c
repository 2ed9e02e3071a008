/* One connection, from each request's first byte to its reply's last. It is closed only from the
 * event loop, never under a call of httpd.h. */
#include "server/connections.h"

#include "base/memory.h"
#include "base/system.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

enum { LINGER_SECONDS = 5, READ_BYTES = 64000, MAX_INPUT_BYTES = 16000, SMALL_BODY_BYTES = 128000 };
static const double check_seconds = 0.025;

static void set_alarm(httpd_connection *self, double seconds) {
    struct timeval delay = httpd_timeval(seconds);
    event_add(self->alarm, &delay);
}

static void set_held(httpd_connection *self, bool is_admitted, size_t body_bytes) {
    self->server->admitted_count += (size_t)is_admitted - (size_t)self->is_admitted;
    self->server->body_bytes += body_bytes - self->body_bytes;
    self->is_admitted = is_admitted;
    self->body_bytes = body_bytes;
}

static void forget_request(httpd_connection *self) {
    set_held(self, false, 0);
    arrival_free(&self->request);
    buffer_free(&self->reply.headers);
    memset(&self->reply, 0, sizeof self->reply);
}

void connection_close(httpd_connection *self) {
    httpd_server *server = self->server;
    if (self->watcher.on_close)
        self->watcher.on_close(self->watcher.user);
    forget_request(self);
    struct event *events[] = {self->readable, self->writable, self->alarm};
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    if (self->output)
        evbuffer_free(self->output);
    buffer_free(&self->input);
    close(self->file);
    TAILQ_REMOVE(&server->connections, self, link);
    free(self);
    if (--server->connection_count == 0 && server->is_draining)
        event_base_loopbreak(server->events);
}

static bool must_wait(void) {
    return errno == EAGAIN || errno == EINTR;
}

/* ---- Requests -------------------------------------------------------------------------------- */

static void hand_on(httpd_connection *self) {
    const httpd_options *options = &self->server->options;
    if (self->request.problem.status) {
        buffer_free(&self->request.body);
        set_held(self, false, 0);
    }
    self->state = CONNECTION_BUSY;
    event_del(self->alarm);
    options->on_request(options->user, self);
}

#define REFUSE(self, ...) ((void)failure_set(&(self)->request.problem, __VA_ARGS__), hand_on(self))

static void refuse_for_room(httpd_connection *self) {
    REFUSE(self, 503, "too_many_connections", "all %zu connections are busy; try again shortly",
           self->server->max_connections);
}

static bool displace_stalled_upload(httpd_server *server) {
    double stalled_since = system_seconds() - HTTPD_GRACE_SECONDS;
    httpd_connection *each;
    TAILQ_FOREACH(each, &server->connections, link) {
        if (each->state == CONNECTION_RECEIVING && each->idle_since < stalled_since) {
            refuse_for_room(each);
            return true;
        }
    }
    return false;
}

/* One key's requests must not shut out another's. A reply that has begun can only be cut off. */
static bool displace_greediest(httpd_server *server, uint64_t share) {
    httpd_connection *loser = server->is_draining ? NULL : httpd_find_greediest(server, share);
    if (!loser)
        return false;
    if (loser->reply.is_stream || loser->state > CONNECTION_BUSY) {
        connection_close(loser);
        return true;
    }
    if (loser->watcher.on_close)
        loser->watcher.on_close(loser->watcher.user);
    loser->watcher = (httpd_watcher){0};
    buffer_free(&loser->reply.headers);
    refuse_for_room(loser);
    return true;
}

static void read_input(httpd_connection *self) {
    size_t taken = arrival_read(&self->request, buffer_string(&self->input), self->input.size,
                                self->server->options.max_body_bytes);
    if (taken == self->input.size)
        buffer_free(&self->input);
    else
        buffer_drop_front(&self->input, taken);
}

static void read_body(httpd_connection *self) {
    read_input(self);
    set_held(self, true, self->request.body.size);
    self->idle_since = system_seconds();
    if (self->body_bytes > SMALL_BODY_BYTES && httpd_holds_too_much(self->server, self->share))
        REFUSE(self, 429, "server_busy",
               "too many large requests are under way; try again shortly");
    else if (self->request.problem.status || self->request.stage == ARRIVAL_WHOLE)
        hand_on(self);
}

static void admit(httpd_connection *self) {
    httpd_server *server = self->server;
    bool is_welcome = server->options.is_welcome(server->options.user, self, &self->share);
    if (server->admitted_count >= server->max_connections &&
        !(is_welcome &&
          (displace_stalled_upload(server) || displace_greediest(server, self->share)))) {
        if (is_welcome) /* it has time to end its upload, and to read why */
            self->idle_since = system_seconds();
        read_input(self);
        refuse_for_room(self);
    } else if (is_welcome) {
        self->state = CONNECTION_RECEIVING;
        read_body(self);
    } else {
        read_input(self); /* if all of the body has come, the connection can go on */
        buffer_free(&self->request.body);
        hand_on(self);
    }
    if (self->state == CONNECTION_RECEIVING && self->request.awaits_continue) {
        buffer line = {0};
        buffer_add_string(&line, "HTTP/1.1 100 Continue\r\n\r\n");
        connection_write(self, &line);
    }
}

static void read_head(httpd_connection *self) {
    bool had_begun = self->request.line_bytes > 0;
    read_input(self);
    if (self->request.problem.status)
        hand_on(self);
    else if (self->request.stage > ARRIVAL_HEADERS)
        admit(self);
    if (!had_begun && self->state <= CONNECTION_RECEIVING)
        set_alarm(self, self->server->options.idle_seconds);
}

static bool is_half_read(const httpd_connection *self) {
    return self->state <= CONNECTION_RECEIVING && arrival_has_begun(&self->request);
}

/* ---- Hang-ups -------------------------------------------------------------------------------- */

/* The end of the input looks the same whether the client has left or only has no more to say. But
 * one that has left answers any byte with a reset. So we send probes, ever more rarely, and look.
 */

static void stop_reading(httpd_connection *self) {
    event_del(self->readable);
    if (self->state == CONNECTION_BUSY)
        set_alarm(self, check_seconds);
}

static bool is_reset(const httpd_connection *self) {
    int number = 0;
    getsockopt(self->file, SOL_SOCKET, SO_ERROR, &number, &(socklen_t){sizeof number});
    return number != 0;
}

static void check_client(httpd_connection *self) {
    uint64_t checks = ++self->reply.checks;
    while (checks % 4 == 0)
        checks /= 4;
    if (checks == 1)
        exchange_probe(self);
    set_alarm(self, check_seconds);
}

/* ---- Reading and writing --------------------------------------------------------------------- */

/* These two return false if the connection is to be closed. */

static bool receive(httpd_connection *self) {
    char bytes[READ_BYTES];
    bool is_body = self->state == CONNECTION_RECEIVING || self->state == CONNECTION_LINGERING;
    ssize_t size = self->input.size < MAX_INPUT_BYTES /* or else it is as if no more would come */
                       ? recv(self->file, bytes, is_body ? READ_BYTES : MAX_INPUT_BYTES, 0)
                       : 0;
    if (size < 0)
        return must_wait();
    if (self->state == CONNECTION_LINGERING) {
        if (system_seconds() < self->idle_since + self->server->options.idle_seconds)
            set_alarm(self, LINGER_SECONDS);
        return size > 0;
    }
    buffer_add(&self->input, bytes, (size_t)size);
    if (self->input.failed)
        return false;
    if (self->state >= CONNECTION_BUSY) {
        if (size == 0)
            stop_reading(self);
    } else if (size == 0) {
        if (!is_half_read(self))
            return false;
        REFUSE(self, 400, "invalid_http", "the client stopped sending in mid-request");
    } else if (self->state == CONNECTION_WAITING) {
        read_head(self);
    } else {
        read_body(self);
    }
    return true;
}

/* To close a socket with unread input would reset it, and the client might lose our reply. */
static bool end_reply(httpd_connection *self) {
    bool is_last = self->reply.is_last || self->server->is_draining;
    if (is_last && self->request.stage == ARRIVAL_WHOLE && self->input.size == 0 &&
        recv(self->file, &(char){0}, 1, MSG_PEEK) <= 0)
        return false;
    if (!is_last || self->is_admitted)
        self->idle_since = system_seconds();
    forget_request(self);
    self->state = is_last ? CONNECTION_LINGERING : CONNECTION_WAITING;
    set_alarm(self, is_last ? LINGER_SECONDS : self->server->options.idle_seconds);
    event_add(self->readable, NULL);
    if (is_last) {
        buffer_free(&self->input);
        shutdown(self->file, SHUT_WR);
    } else if (self->input.size > 0) {
        read_head(self);
    }
    return true;
}

static bool transmit(httpd_connection *self) {
    if (evbuffer_get_length(self->output) > 0 && evbuffer_write(self->output, self->file) < 0 &&
        !must_wait())
        return false;
    if (evbuffer_get_length(self->output) > 0) {
        struct timeval patience = httpd_timeval(self->server->options.idle_seconds);
        return event_add(self->writable, &patience) == 0;
    }
    event_del(self->writable);
    if (self->state == CONNECTION_SENDING)
        return end_reply(self);
    if (self->reply.is_stream && self->watcher.on_sent)
        self->watcher.on_sent(self->watcher.user);
    return self->reply.checks == 0 || !is_reset(self);
}

static void free_sent(const void *bytes, size_t size, void *allocation) {
    (void)bytes;
    (void)size;
    free(allocation);
}

void connection_write(httpd_connection *self, buffer *bytes) {
    bool ok = !bytes->failed;
    if (ok && bytes->size < READ_BYTES)
        ok = evbuffer_add(self->output, buffer_string(bytes), bytes->size) == 0;
    else if (ok && (ok = evbuffer_add_reference(self->output, bytes->data, bytes->size, free_sent,
                                                bytes->data) == 0))
        *bytes = (buffer){0};
    buffer_free(bytes);
    if (!ok)
        shutdown(self->file, SHUT_RDWR);
    if (!event_pending(self->writable, EV_WRITE, NULL))
        event_active(self->writable, EV_WRITE, 0);
}

static void on_socket(evutil_socket_t file, short what, void *self) {
    (void)file;
    if (!(what & EV_READ ? receive(self) : what & EV_WRITE && transmit(self)))
        connection_close(self);
}

static void on_alarm(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    httpd_connection *self = argument;
    if (is_half_read(self))
        REFUSE(self, 408, "request_timeout", "the request took over %g s to arrive",
               self->server->options.idle_seconds);
    else if (self->state == CONNECTION_BUSY && !is_reset(self))
        check_client(self);
    else if (self->state != CONNECTION_SENDING)
        connection_close(self);
}

/* ---- What the server asks -------------------------------------------------------------------- */

void connection_open(httpd_server *server, int file, const struct sockaddr *peer,
                     socklen_t peer_size, double idle_since) {
    httpd_connection *self = mem_array(1, sizeof *self);
    if (!self) {
        close(file);
        return;
    }
    *self = (httpd_connection){server, .file = file, .idle_since = idle_since, .peer = "-"};
    TAILQ_INSERT_TAIL(&server->connections, self, link);
    server->connection_count++;
    getnameinfo(peer, peer_size, self->peer, sizeof self->peer, NULL, 0, NI_NUMERICHOST);
    setsockopt(file, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    self->readable = event_new(server->events, file, EV_READ | EV_PERSIST, on_socket, self);
    self->writable = event_new(server->events, file, EV_WRITE, on_socket, self);
    self->alarm = evtimer_new(server->events, on_alarm, self);
    self->output = evbuffer_new();
    if (self->readable && self->writable && self->alarm && self->output &&
        evutil_make_socket_nonblocking(file) == 0 && evutil_make_socket_closeonexec(file) == 0 &&
        event_add(self->readable, NULL) == 0)
        set_alarm(self, server->options.idle_seconds);
    else
        connection_close(self);
}

void connection_evict(httpd_connection *self) {
    double idle_since = self->idle_since;
    bool is_open = receive(self);
    if (is_open && self->idle_since > idle_since)
        return;
    if (is_open && is_half_read(self))
        refuse_for_room(self);
    if (is_open)
        evbuffer_write(self->output, self->file);
    connection_close(self);
}

void connection_drain(httpd_connection *self) {
    bool is_open = self->state > CONNECTION_RECEIVING || receive(self);
    if (is_open && is_half_read(self))
        REFUSE(self, 503, "shutting_down", "the server is shutting down");
    else if (!is_open || self->state == CONNECTION_WAITING)
        connection_close(self);
}
