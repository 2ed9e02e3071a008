/* Accepts connections. At their limit, one without an admitted request makes room, once it has had
 * time to send one; until then newcomers wait in the system's queue. If all have admitted requests,
 * a few more are accepted so that they can be refused. */
#include "server/connections.h"

#include "base/memory.h"
#include "base/system.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { SPARE_FILES = 64, EXTRA_CONNECTIONS = 16 };
static const double pause_seconds = 0.005;

struct timeval httpd_timeval(double seconds) {
    int64_t microseconds = (int64_t)(seconds * 1e6);
    return (struct timeval){(time_t)(microseconds / 1000000), (int)(microseconds % 1000000)};
}

/* ---- Accepting ------------------------------------------------------------------------------- */

static httpd_connection *longest_idle(const httpd_server *self) {
    double since = system_seconds() - HTTPD_GRACE_SECONDS;
    httpd_connection *each, *found = NULL;
    TAILQ_FOREACH(each, &self->connections, link) {
        if (!each->is_admitted && each->idle_since < since) {
            found = each;
            since = each->idle_since;
        }
    }
    return found;
}

static bool has_room(const httpd_server *self) {
    bool are_all_busy = self->admitted_count >= self->max_connections;
    return self->connection_count < self->max_connections + (are_all_busy ? EXTRA_CONNECTIONS : 0);
}

static bool make_room(httpd_server *self) {
    for (httpd_connection *idle; !has_room(self) && (idle = longest_idle(self));)
        connection_evict(idle);
    return has_room(self);
}

/* The wait in the system's queue counts, or a crowd of silent clients would each have their time in
 * turn. */
static double connected_at(int file) {
    double now = system_seconds();
#ifdef __linux__
    struct tcp_info info = {0};
    getsockopt(file, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    now -= info.tcpi_last_data_sent / 1000.0;
#endif
    (void)file;
    return now;
}

static void on_resume(evutil_socket_t file, short what, void *argument) {
    (void)file;
    (void)what;
    httpd_server *self = argument;
    for (int i = 0; i < self->socket_count; i++)
        event_add(self->sockets[i].readable, NULL);
}

static void pause_accepting(httpd_server *self) {
    for (int i = 0; i < self->socket_count; i++)
        event_del(self->sockets[i].readable);
    struct timeval pause = httpd_timeval(pause_seconds);
    event_add(self->resume, &pause);
}

/* Room is made only for the first, which is known to be there. */
static void on_connect(evutil_socket_t socket, short what, void *argument) {
    (void)what;
    httpd_server *self = argument;
    if (!make_room(self))
        pause_accepting(self);
    while (has_room(self)) {
        struct sockaddr_storage peer;
        socklen_t size = sizeof peer;
        int file = accept(socket, (struct sockaddr *)&peer, &size);
        if (file < 0) {
            if (errno != EAGAIN) /* we may be out of files, and the loop must not spin */
                pause_accepting(self);
            return;
        }
        double at = connected_at(file);
        self->connected_at = MAX(self->connected_at, at);
        connection_open(self, file, (struct sockaddr *)&peer, size, self->connected_at);
    }
}

/* ---- Shares ---------------------------------------------------------------------------------- */

static int compare_shares(const void *left, const void *right) {
    uint64_t one = *(const uint64_t *)left, other = *(const uint64_t *)right;
    return (one > other) - (one < other);
}

httpd_connection *httpd_find_greediest(const httpd_server *self, uint64_t share) {
    uint64_t *others = mem_array(self->admitted_count, sizeof *others), greediest = share;
    if (!others)
        return NULL;
    size_t count = 0;
    httpd_connection *each, *found = NULL;
    TAILQ_FOREACH(each, &self->connections, link) {
        if (each->is_admitted && each->share != share)
            others[count++] = each->share;
    }
    qsort(others, count, sizeof *others, compare_shares);
    size_t most = self->admitted_count - count + 1;
    for (size_t i = 0, run = 0; i < count; i++) {
        run = i > 0 && others[i] == others[i - 1] ? run + 1 : 1;
        greediest = run > most ? others[i] : greediest;
        most = MAX(most, run);
    }
    free(others);
    TAILQ_FOREACH(each, &self->connections, link) {
        if (greediest != share && each->is_admitted && each->share == greediest)
            found = each;
    }
    return found;
}

bool httpd_holds_too_much(const httpd_server *self, uint64_t share) {
    size_t largest = self->options.max_body_bytes, own = 0;
    size_t most =
        MAX(MIN(HTTPD_BODIES_HELD * largest, HTTPD_HELD_BYTES), HTTPD_FEWEST_BODIES_HELD * largest);
    if (self->body_bytes <= most)
        return false;
    const httpd_connection *each;
    TAILQ_FOREACH(each, &self->connections, link) {
        own += each->share == share ? each->body_bytes : 0;
    }
    return own > largest || self->body_bytes > 2 * most;
}

/* ---- The server ------------------------------------------------------------------------------ */

static size_t allow_connections(void) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    /* With room to spare if it can be had, as each shard of a loaded model stays open. */
    struct rlimit raised = {MIN(files.rlim_max, 2 * HTTPD_MAX_CONNECTIONS), files.rlim_max};
    if (raised.rlim_cur > files.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0)
        files = raised;
    return MIN(MAX(files.rlim_cur, SPARE_FILES + 1) - SPARE_FILES, HTTPD_MAX_CONNECTIONS);
}

static bool take_socket(httpd_server *self, listener *sockets, ingle_error *error) {
    int file = sockets->sockets[sockets->count - 1];
    if (listen(file, SOMAXCONN) != 0)
        return error_set(error, INGLE_ERROR_NETWORK, "cannot listen on port %d: %s", sockets->port,
                         strerror(errno));
    struct event *readable = event_new(self->events, file, EV_READ | EV_PERSIST, on_connect, self);
    if (!readable)
        return error_memory(error);
    self->sockets[self->socket_count++] = (struct httpd_socket){file, readable};
    sockets->count--;
    return event_add(readable, NULL) == 0 || error_memory(error);
}

httpd_server *httpd_open(struct event_base *events, listener *sockets, const httpd_options *options,
                         ingle_error *error) {
    httpd_server *self = mem_array(1, sizeof *self);
    if (!self || !(self->resume = evtimer_new(events, on_resume, self))) {
        free(self);
        (void)error_memory(error);
        return NULL;
    }
    self->options = *options;
    self->events = events;
    self->max_connections = allow_connections();
    TAILQ_INIT(&self->connections);
    while (sockets->count > 0)
        if (!take_socket(self, sockets, error)) {
            httpd_close(self);
            return NULL;
        }
    return self;
}

/* Stops listening, and then does that to each connection. */
static void wind_up(httpd_server *self, void (*end)(httpd_connection *connection)) {
    while (self->socket_count > 0) {
        const struct httpd_socket *last = &self->sockets[--self->socket_count];
        event_free(last->readable);
        close(last->file);
    }
    for (httpd_connection *each = TAILQ_FIRST(&self->connections), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        end(each);
    }
}

void httpd_drain(httpd_server *self) {
    for (int i = 0; i < self->socket_count; i++) /* those that wait would be reset */
        on_connect(self->sockets[i].file, EV_READ, self);
    self->is_draining = true;
    wind_up(self, connection_drain);
    if (self->connection_count == 0)
        event_base_loopbreak(self->events);
}

void httpd_close(httpd_server *self) {
    if (!self)
        return;
    wind_up(self, connection_close);
    event_free(self->resume);
    free(self);
}
