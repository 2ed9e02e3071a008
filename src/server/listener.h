/* The sockets that clients connect to: one for each address that the host's name has. */
#pragma once

#include "base/error.h"

#include <sys/socket.h>

enum { LISTENER_MAX_SOCKETS = 8 };

typedef struct listener {
    int sockets[LISTENER_MAX_SOCKETS];
    int count;
    int port;         /* the one that the system chose, if 0 was asked for */
    bool is_loopback; /* all of them are */
} listener;

/* Binds, but does not listen yet. Refuses addresses beyond loopback unless `may_be_public`. */
bool listener_open(listener *self, const char *host, int port, bool may_be_public,
                   ingle_error *error);
void listener_close(listener *self);

bool listener_is_loopback(const struct sockaddr *address);
