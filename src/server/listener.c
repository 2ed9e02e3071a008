#include "server/listener.h"

#include <errno.h>
#include <event2/util.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

bool listener_is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == 127;
    const struct in6_addr *six = &((const struct sockaddr_in6 *)address)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(six) || (IN6_IS_ADDR_V4MAPPED(six) && six->s6_addr[12] == 127);
}

static in_port_t *port_of(struct sockaddr *address) {
    return address->sa_family == AF_INET ? &((struct sockaddr_in *)address)->sin_port
                                         : &((struct sockaddr_in6 *)address)->sin6_port;
}

/* Returns 0 or an errno. */
static int bind_one(listener *self, struct addrinfo *entry) {
    *port_of(entry->ai_addr) = htons((uint16_t)self->port);
    int file = socket(entry->ai_family, SOCK_STREAM, 0);
    if (file < 0)
        return errno;
    if (evutil_make_listen_socket_reuseable(file) != 0 ||
        evutil_make_socket_nonblocking(file) != 0 || evutil_make_socket_closeonexec(file) != 0 ||
        bind(file, entry->ai_addr, entry->ai_addrlen) != 0 ||
        getsockname(file, entry->ai_addr, &entry->ai_addrlen) != 0) {
        int failure = errno;
        close(file);
        return failure;
    }
    self->sockets[self->count++] = file;
    self->port = ntohs(*port_of(entry->ai_addr));
    return 0;
}

/* A hosts file may give one address twice. */
static bool is_repeat(const struct addrinfo *first, const struct addrinfo *entry, int port) {
    *port_of(entry->ai_addr) = htons((uint16_t)port);
    for (; first != entry; first = first->ai_next)
        if (first->ai_addrlen == entry->ai_addrlen &&
            memcmp(first->ai_addr, entry->ai_addr, entry->ai_addrlen) == 0)
            return true;
    return false;
}

static bool bind_all(listener *self, struct addrinfo *entries, const char *host,
                     ingle_error *error) {
    int failure = 0;
    for (struct addrinfo *entry = entries; entry && self->count < LISTENER_MAX_SOCKETS;
         entry = entry->ai_next) {
        failure = is_repeat(entries, entry, self->port) ? 0 : bind_one(self, entry);
        if (failure == EADDRINUSE)
            break;
    }
    /* One address is enough: a name often has an IPv6 address on a machine without IPv6. */
    return (self->count > 0 && failure != EADDRINUSE) ||
           error_set(error, INGLE_ERROR_NETWORK,
                     "cannot listen on %s, port %d: %s; choose another %s", host, self->port,
                     strerror(failure),
                     failure == EADDRINUSE || failure == EACCES ? "--port" : "--host");
}

bool listener_open(listener *self, const char *host, int port, bool may_be_public,
                   ingle_error *error) {
    *self = (listener){.port = port, .is_loopback = true};
    struct addrinfo *entries;
    int status = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &entries);
    if (status != 0)
        return error_set(error, INGLE_ERROR_NETWORK, "cannot listen on %s: %s", host,
                         gai_strerror(status));
    for (const struct addrinfo *entry = entries; entry; entry = entry->ai_next)
        self->is_loopback &= listener_is_loopback(entry->ai_addr);
    bool ok = self->is_loopback || may_be_public
                  ? bind_all(self, entries, host, error)
                  : error_set(error, INGLE_ERROR_ARGUMENT,
                              "other machines could reach %s; set a key with --api-key, "
                              "INGLE_API_KEY or --api-key-file, or let anyone in with --no-auth",
                              host);
    freeaddrinfo(entries);
    if (!ok)
        listener_close(self);
    return ok;
}

void listener_close(listener *self) {
    while (self->count > 0)
        close(self->sockets[--self->count]);
}
