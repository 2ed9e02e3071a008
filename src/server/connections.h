/* Inside HTTP: connections.c keeps connections within their limits, and httpd.c uses them. */
#pragma once

#include "server/httpd.h"

#include <event2/http.h>
#include <netinet/in.h>
#include <sys/queue.h>

typedef enum connection_state {
    CONNECTION_NEW,       /* libevent is still setting it up */
    CONNECTION_WAITING,   /* for a whole request */
    CONNECTION_BUSY,      /* until the last byte of the reply has gone out */
    CONNECTION_REFUSING,  /* about to answer with `refusal` */
    CONNECTION_CLOSING,   /* about to close */
    CONNECTION_LINGERING, /* it has refused, and throws away what still comes */
} connection_state;

struct httpd_connection {
    httpd_server *server;
    connection_state state;
    struct evhttp_connection *inner;
    struct bufferevent *channel;
    struct evhttp_request *request; /* until it has been given its reply */
    struct event *alarm;            /* acts on the state, outside libevent's own callbacks */
    struct event *discard;          /* while it lingers */
    httpd_watcher watcher;
    size_t received_bytes; /* since the last reply */
    int refusal;           /* a status */
    char peer[INET6_ADDRSTRLEN];
    TAILQ_ENTRY(httpd_connection) link;
};

struct httpd_server {
    httpd_options options;
    struct event_base *events;
    struct evhttp *inner;
    struct evhttp_bound_socket *sockets[LISTENER_MAX_SOCKETS];
    int socket_count;
    /* Those that have waited longest come first. */
    TAILQ_HEAD(connection_list, httpd_connection) connections;
    size_t connection_count;
    size_t adopted_count, max_connections; /* of those that are no longer new */
    size_t received_bytes;
    bool is_draining;
};
