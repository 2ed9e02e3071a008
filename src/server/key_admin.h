/* What `ingle keys` and the routes below /admin do. Each may wait for the disk, and for other
 * writers. A change and its entry in the audit log are stored together, or not at all. */
#pragma once

#include "server/failure.h"
#include "server/key_db.h"

enum { KEY_ADMIN_MAX_DAYS = 3660, KEY_ADMIN_MAX_ENTRIES = 10000 };

typedef enum key_action {
    KEY_CREATE,
    KEY_SET,
    KEY_ROTATE,
    KEY_REVOKE, /* the last that is a change */
    KEY_SHOW,
    KEY_LIST,
    KEY_USAGE,
    KEY_AUDIT,
} key_action;

typedef struct key_order {
    key_action action;
    const char *actor;     /* for the audit log */
    const char *key;       /* a name or an id; for KEY_USAGE, NULL means all */
    json_object *settings; /* an object, for KEY_CREATE and KEY_SET */
    int32_t count;         /* of days of usage, or of the audit log's entries */
} key_order;

/* Gives a key, or an object with a list in "data" (json_object_put); or NULL. A key that has just
 * been created or rotated has its secret in "key". */
json_object *key_admin_run(const char *folder, const key_order *order, failure *problem);
