/* The routes for keys. All but the first are slow, and for admins. */
#pragma once

#include "server/routes.h"

typedef bool admin_answer(const server_view *view, buffer *reply, failure *problem);

admin_answer admin_whoami;
admin_answer admin_list_keys, admin_create_key;
admin_answer admin_show_key, admin_set_key, admin_rotate_key, admin_revoke_key;
admin_answer admin_usage, admin_audit;
