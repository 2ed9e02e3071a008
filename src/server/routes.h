/* What each path does. */
#pragma once

#include "server/job.h"
#include "server/metrics.h"

/* The server as it is now. */
typedef struct server_view {
    const served_model *served;
    const metrics *counts;
    ingle_stats stats; /* `waiting` includes what has not reached the engine yet */
    const char *id;    /* what the path has in place of "{id}" */
    uint64_t scope;    /* of the request's key */
} server_view;

typedef struct route {
    const char *method; /* GET answers HEAD too */
    const char *path;   /* "{id}" at its end stands for anything */
    /* It has a dialect, or it is quick and answers at once. */
    const dialect *dialect;
    bool (*answer)(const server_view *view, buffer *reply, failure *problem);
    const char *content_type; /* NULL for JSON */
    bool needs_no_key;
} route;

/* A route of that path: the one with that method, if there is one. NULL if the path has none. */
const route *route_find(const char *method, const char *path);
bool route_takes(const route *self, const char *method);
/* All that the route's path takes, such as "GET, DELETE". */
short_string route_methods(const route *self);
