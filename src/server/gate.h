/* Who may ask. Every request passes here before its route is called. */
#pragma once

#include "server/caller.h"
#include "server/key_db.h"

enum { GATE_MAX_NAMES = 64 };

typedef struct name_list {
    const char *items[GATE_MAX_NAMES];
    size_t count;
} name_list;

typedef struct gate {
    key_ring keys; /* of the flag and the file */
    name_list origins, hosts;
    const char *own_host; /* as it was given to listen on */
    bool is_loopback;
    key_db *database; /* of more keys, which is read for each request; or NULL */
} gate;

/* A request's headers; NULL where it has none. */
typedef struct gate_request {
    const char *host, *origin, *authorization, *api_key;
    bool needs_key, needs_admin;
} gate_request;

typedef struct gate_pass {
    caller who;
    bool shares_reply; /* with a page of another origin; set even if the key is refused */
} gate_pass;

bool gate_needs_key(const gate *self);
bool gate_admit(const gate *self, const gate_request *request, gate_pass *pass, failure *problem);

/* Whether the text is "*", or such as "https://example.org:8443", with no path. */
bool gate_is_origin(const char *text);
