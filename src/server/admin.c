#include "server/admin.h"

#include "server/key_admin.h"
#include "server/writer.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool admin_whoami(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    const caller *who = view->who;
    buffer_add_string(reply, "{\"key\":");
    write_string(reply, who->id ? who->name : NULL);
    buffer_add_format(reply, ",\"admin\":%s,\"manages_keys\":%s}", who->is_admin ? "true" : "false",
                      who->is_admin && who->is_in_database ? "true" : "false");
    return true;
}

static bool is_open(const server_view *view, failure *problem) {
    return accounts_folder(view->books) ||
           failure_set(problem, 403, "keys_off",
                       "keys are managed only on a server that was started with --keys");
}

/* Usage is saved first, so that the answer has every request that has ended. */
static bool run(const server_view *view, key_order order, buffer *reply, failure *problem) {
    char actor[sizeof "key:" + KEYS_MAX_NAME_BYTES];
    snprintf(actor, sizeof actor, "key:%s", view->who->name);
    order.actor = actor;
    if (order.action > KEY_REVOKE)
        accounts_save(view->books);
    json_object *result = key_admin_run(accounts_folder(view->books), &order, problem);
    if (result)
        write_json(reply, field_json(result));
    json_object_put(result);
    return result != NULL;
}

static bool read_settings(const server_view *view, key_order *order, failure *problem) {
    return fields_parse(buffer_string(view->body), view->body->size, &order->settings, problem);
}

static bool run_on_key(const server_view *view, key_action action, buffer *reply,
                       failure *problem) {
    size_t size;
    char *key = evhttp_uridecode(view->id, false, &size);
    if (!key)
        return failure_memory(problem);
    key_order order = {action, .key = strlen(key) == size ? key : view->id};
    if (action == KEY_ROTATE && strrchr(key, '/'))
        *strrchr(key, '/') = '\0';
    bool ok = is_open(view, problem) &&
              (action != KEY_SET || read_settings(view, &order, problem)) &&
              run(view, order, reply, problem);
    json_object_put(order.settings);
    free(key);
    return ok;
}

/* `name` is the field of the query that may give the order's count. */
static bool run_query(const server_view *view, key_order order, const char *name, int32_t most,
                      buffer *reply, failure *problem) {
    if (!is_open(view, problem))
        return false;
    struct evkeyvalq fields;
    if (evhttp_parse_query_str(view->query, &fields) != 0)
        return failure_set(problem, 400, "invalid_value", "the query is not names and values");
    const char *digits = evhttp_find_header(&fields, name);
    long count = !digits                                ? order.count
                 : digits[strspn(digits, "0123456789")] ? 0
                                                        : strtol(digits, NULL, 10);
    order.count = (int32_t)count;
    order.key = evhttp_find_header(&fields, "key");
    bool ok = count >= 1 && count <= most
                  ? run(view, order, reply, problem)
                  : failure_invalid(problem, name, "must be a whole number from 1 to %d", most);
    evhttp_clear_headers(&fields);
    return ok;
}

bool admin_list_keys(const server_view *view, buffer *reply, failure *problem) {
    return is_open(view, problem) && run(view, (key_order){KEY_LIST}, reply, problem);
}

bool admin_create_key(const server_view *view, buffer *reply, failure *problem) {
    key_order order = {KEY_CREATE};
    json_object *name = NULL;
    bool ok = is_open(view, problem) && read_settings(view, &order, problem) &&
              field_text(order.settings, "name", &name, problem);
    if (ok) {
        order.key = json_object_get_string(json_object_get(name));
        json_object_object_del(order.settings, "name");
        ok = strlen(order.key) == (size_t)json_object_get_string_len(name)
                 ? run(view, order, reply, problem)
                 : failure_invalid(problem, "name", "must not hold a NUL");
        json_object_put(name);
    }
    json_object_put(order.settings);
    return ok;
}

bool admin_show_key(const server_view *view, buffer *reply, failure *problem) {
    return run_on_key(view, KEY_SHOW, reply, problem);
}

bool admin_set_key(const server_view *view, buffer *reply, failure *problem) {
    return run_on_key(view, KEY_SET, reply, problem);
}

bool admin_rotate_key(const server_view *view, buffer *reply, failure *problem) {
    return run_on_key(view, KEY_ROTATE, reply, problem);
}

bool admin_revoke_key(const server_view *view, buffer *reply, failure *problem) {
    return run_on_key(view, KEY_REVOKE, reply, problem);
}

bool admin_usage(const server_view *view, buffer *reply, failure *problem) {
    return run_query(view, (key_order){KEY_USAGE, .count = 30}, "days", KEY_ADMIN_MAX_DAYS, reply,
                     problem);
}

bool admin_audit(const server_view *view, buffer *reply, failure *problem) {
    return run_query(view, (key_order){KEY_AUDIT, .count = 100}, "limit", KEY_ADMIN_MAX_ENTRIES,
                     reply, problem);
}
