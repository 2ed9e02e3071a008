/* A page can reach a local server in two ways. It can send a request from its own origin, which the
 * Origin header gives away; or it can point its own name at our address, and then Host does. */
#include "server/gate.h"

#include "server/listener.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

bool gate_is_origin(const char *text) {
    const char *mark = strstr(text, "://");
    if (!mark)
        return strcmp(text, "*") == 0 || strcmp(text, "null") == 0;
    const char *rest = mark + 3 + strcspn(mark + 3, "/?#* ");
    return mark > text && rest > mark + 3 && (!*rest || strcmp(rest, "/") == 0);
}

/* An item may end in a slash, as an address bar shows it. */
static bool is_listed(const name_list *list, const char *name) {
    size_t size = strlen(name);
    for (size_t i = 0; i < list->count; i++) {
        const char *item = list->items[i];
        if (strcmp(item, "*") == 0 ||
            (strncasecmp(item, name, size) == 0 && (!item[size] || strcmp(item + size, "/") == 0)))
            return true;
    }
    return false;
}

/* Takes the port, and an IPv6 address's brackets, from a Host header. */
static bool read_host(const char *header, char name[256]) {
    bool in_brackets = *header == '[';
    const char *start = header + in_brackets,
               *end = start + strcspn(start, in_brackets ? "]" : ":");
    const char *port = end + (in_brackets && *end);
    if (*port && (*port != ':' || port[1 + strspn(port + 1, "0123456789")]))
        return false;
    return snprintf(name, 256, "%.*s", (int)(end - start), start) < 256;
}

/* An address cannot be pointed elsewhere, as a name can. */
static bool is_own_address(const gate *self, const char *name) {
    struct sockaddr_in four = {.sin_family = AF_INET};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6};
    const void *address = inet_pton(AF_INET, name, &four.sin_addr) == 1    ? (void *)&four
                          : inet_pton(AF_INET6, name, &six.sin6_addr) == 1 ? (void *)&six
                                                                           : NULL;
    return address && (!self->is_loopback || listener_is_loopback(address));
}

static bool is_own_host(const gate *self, const char *header) {
    char name[256];
    return read_host(header, name) &&
           (strcasecmp(name, "localhost") == 0 || strcasecmp(name, self->own_host) == 0 ||
            is_own_address(self, name) || is_listed(&self->hosts, name) ||
            is_listed(&self->hosts, header));
}

bool gate_needs_key(const gate *self) {
    return self->keys.count > 0 || self->database;
}

static bool is_own_origin(const gate *self, const gate_request *request) {
    const char *mark = strstr(request->origin, "://");
    return mark && request->host && strcasecmp(mark + 3, request->host) == 0 &&
           (gate_needs_key(self) || is_own_host(self, request->host));
}

static bool refuse_key(failure *problem, const char *cause) {
    return failure_set(problem, 401, "invalid_api_key",
                       "the API key is %s; send it as \"Authorization: Bearer KEY\"", cause);
}

/* The name is taken even if the key is refused, for the log. */
static bool read_key(key_db *db, const char *digest, caller *who, failure *problem) {
    enum { NAME, REVOKED, EXPIRES, ID, SCOPE, ADMIN, MODELS, LIMITS };
    if (!key_db_run(db,
                    "SELECT name, revoked_at IS NOT NULL, expires_at, substr(id, 5), scope, admin,"
                    " models, requests_per_minute, tokens_per_minute, tokens_per_day,"
                    " tokens_per_month, max_concurrent FROM keys WHERE digest = ?",
                    "t", digest))
        return refuse_key(problem, "wrong");
    snprintf(who->name, sizeof who->name, "%s", key_db_text(db, NAME));
    int64_t expiry = key_db_integer(db, EXPIRES);
    if (key_db_integer(db, REVOKED))
        return failure_set(problem, 401, "invalid_api_key", "the API key has been revoked");
    if (expiry && expiry <= time(NULL))
        return failure_set(problem, 401, "invalid_api_key", "the API key expired at %s",
                           keys_format_time(expiry).text);
    who->id = strtoull(key_db_text(db, ID), NULL, 16);
    who->scope = (uint64_t)key_db_integer(db, SCOPE);
    who->is_in_database = true;
    who->is_admin = key_db_integer(db, ADMIN);
    snprintf(who->limits.models, sizeof who->limits.models, "%s", key_db_text(db, MODELS));
    for (int i = 0; i < LIMIT_COUNT; i++)
        who->limits.most[i] = key_db_integer(db, LIMITS + i);
    return true;
}

/* The time that a search by digest takes tells nothing of any secret. */
static bool identify(const gate *self, const char *secret, caller *who, failure *problem) {
    const api_key *key = keys_find(&self->keys, secret);
    if (key) {
        memcpy(who->name, key->name, sizeof who->name);
        who->id = keys_id(key);
        who->scope = keys_scope(key);
        return true;
    }
    char digest[KEYS_DIGEST_DIGITS + 1];
    if (!self->database)
        return refuse_key(problem, "wrong");
    if (!keys_digest(secret, digest))
        return failure_memory(problem);
    key_db_begin(self->database, false);
    bool ok = read_key(self->database, digest, who, problem);
    if (key_db_end(self->database, true, &problem->error))
        return ok;
    failure_write(problem, 503, "keys_unavailable", NULL);
    return false;
}

static bool check_key(const gate *self, const gate_request *request, caller *who,
                      failure *problem) {
    static const char scheme[] = "Bearer ";
    const char *bearer = request->authorization;
    if (bearer && strncasecmp(bearer, scheme, strlen(scheme)) == 0) {
        bearer += strlen(scheme);
        if (identify(self, bearer + strspn(bearer, " "), who, problem))
            return true;
        if (!request->api_key)
            return false;
    }
    return request->api_key ? identify(self, request->api_key, who, problem)
                            : refuse_key(problem, bearer ? "wrong" : "missing");
}

bool gate_admit(const gate *self, const gate_request *request, gate_pass *pass, failure *problem) {
    *pass = (gate_pass){0};
    /* Beyond loopback, we cannot know all the names by which others reach us. */
    bool checks_host = self->is_loopback || self->hosts.count > 0;
    if (checks_host && request->host && !is_own_host(self, request->host))
        return failure_set(problem, 403, "host_not_allowed",
                           "this server does not answer to the host '%.100s'; allow it with "
                           "--allow-host",
                           request->host);
    pass->shares_reply = request->origin && is_listed(&self->origins, request->origin);
    if (request->origin && !pass->shares_reply && !is_own_origin(self, request))
        return failure_set(problem, 403, "origin_not_allowed",
                           "pages from '%.100s' may not use this server; allow them with "
                           "--allow-origin",
                           request->origin);
    if (!gate_needs_key(self)) /* another name means a proxy, through which anyone is on loopback */
        pass->who.is_admin = self->is_loopback && self->hosts.count == 0 &&
                             (!request->origin || is_own_origin(self, request));
    else if (request->needs_key && !check_key(self, request, &pass->who, problem))
        return false;
    return !request->needs_admin || pass->who.is_admin ||
           failure_set(problem, 403, "admin_required",
                       "this takes an admin key, from `ingle keys create NAME --admin`, and a "
                       "server that was started with --keys");
}
