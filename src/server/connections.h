/* Inside HTTP: httpd.c accepts connections within their limit, connections.c moves the bytes of
 * each, and exchange.c gives a request's parts and frames its reply. */
#pragma once

#include "server/arrival.h"
#include "server/httpd.h"

#include <event2/buffer.h>
#include <netinet/in.h>
#include <sys/queue.h>

typedef enum connection_state {
    CONNECTION_WAITING,   /* for a request's head */
    CONNECTION_RECEIVING, /* the body of a request that has been admitted */
    CONNECTION_BUSY,      /* from on_request until the whole reply has been given */
    CONNECTION_SENDING,   /* the rest of the reply */
    CONNECTION_LINGERING, /* it has sent its last reply, and throws away what still comes */
} connection_state;

struct httpd_connection {
    httpd_server *server;
    connection_state state;
    int file;
    struct event *readable, *writable, *alarm;
    buffer input; /* what has come behind the request */
    struct evbuffer *output;
    double idle_since; /* its start, its last reply, or the last bytes of an admitted body */
    char peer[INET6_ADDRSTRLEN];
    TAILQ_ENTRY(httpd_connection) link;

    arrival request;
    uint64_t share;
    bool is_admitted;
    size_t body_bytes; /* that count as held, also once they have been taken */
    httpd_watcher watcher;
    struct {
        buffer headers;
        bool is_stream, is_json_lines, is_last;
        size_t early_bytes; /* of the status line, which have gone out as probes */
        uint64_t checks;    /* for a hang-up, since reading stopped */
    } reply;
};

struct httpd_server {
    httpd_options options;
    struct event_base *events;
    struct httpd_socket {
        int file;
        struct event *readable;
    } sockets[LISTENER_MAX_SOCKETS];
    int socket_count;
    struct event *resume; /* accepting */
    double connected_at;  /* of the latest, kept in order although the system's clock is coarse */
    TAILQ_HEAD(, httpd_connection) connections;
    size_t connection_count, admitted_count, max_connections;
    size_t body_bytes;
    bool is_draining;
};

/* Takes the socket over, and closes it if memory runs out. */
void connection_open(httpd_server *server, int file, const struct sockaddr *peer,
                     socklen_t peer_size, double idle_since);
/* Closes a connection that has no admitted request, unless one turns out to have come. Half a
 * request is refused first. */
void connection_evict(httpd_connection *self);
/* Answers what has begun to arrive, and closes a connection that is idle. */
void connection_drain(httpd_connection *self);
void connection_close(httpd_connection *self);

/* The latest connection of the share that has the most admitted requests, if that would still have
 * as many as the newcomer's. Otherwise NULL. */
httpd_connection *httpd_find_greediest(const httpd_server *self, uint64_t share);
/* Whether the bodies of the share take more memory than it may have now. */
bool httpd_holds_too_much(const httpd_server *self, uint64_t share);

/* Empties the buffer into the output. A reply that would lack a part is cut off instead. */
void connection_write(httpd_connection *self, buffer *bytes);
/* Writes something that leaves the reply's meaning as it is, if anything such is left. */
void exchange_probe(httpd_connection *self);
