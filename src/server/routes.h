/* What each path does. */
#pragma once

#include "server/accounts.h"
#include "server/job.h"
#include "server/model_manager.h"

/* The server as it is now. A slow route gets no models or counts, and no other gets a body. */
typedef struct server_view {
    response_store *store;
    const model_manager *models; /* just measured; `waiting` includes what no engine has yet */
    const metrics *counts;
    const char *id; /* what the path has from "{id}" on */
    const caller *who;
    const char *query;
    const ingle_lora *loras; /* of the only model */
    size_t lora_count;
    accounts *books;
    const buffer *body;
} server_view;

typedef struct route {
    const char *method; /* GET answers HEAD too */
    const char *path;   /* "{id}" stands for anything */
    /* It has a protocol, or it answers by itself. With neither, it is the page's. */
    const protocol *protocol;
    bool (*answer)(const server_view *view, buffer *reply, failure *problem);
    const char *content_type; /* NULL for JSON */
    bool needs_no_key;
    bool lists_models; /* and so waits for a look at the cache */
    bool needs_admin;
    bool is_free; /* it does not run the model, and so takes no quota */
    bool is_slow; /* and so answers on a worker's thread */
} route;

/* A route of that path: the one with that method, if there is one. NULL if the path has none. */
const route *route_find(const char *method, const char *path);
bool route_takes(const route *self, const char *method);
/* All that the route's path takes, such as "GET, DELETE". */
short_string route_methods(const route *self);
/* The 404 for a path that route_find does not know. */
bool route_refuse(const char *path, bool is_anthropic, failure *problem);
