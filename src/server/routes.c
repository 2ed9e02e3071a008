#include "server/routes.h"

#include "base/memory.h"
#include "server/admin.h"
#include "server/listing.h"
#include "server/messages.h"
#include "server/ollama.h"
#include "server/ollama_models.h"
#include "server/openai.h"
#include "server/responses.h"
#include "server/suggestions.h"
#include "server/transcriptions.h"

#include <stdio.h>
#include <string.h>

static bool answer_health(const server_view *view, buffer *reply, failure *problem) {
    EACH_MANAGED_MODEL(each, view->models) {
        if (!each->counts.stats.healthy)
            return failure_set(
                problem, 503, "engine_stopped", "the engine has stopped, as %s",
                each == model_manager_only(view->models) && !managed_model_is_usable(each)
                    ? "its weights were overwritten; they are loaded again once they are whole"
                    : "its device failed; restart the server");
    }
    buffer_add_string(reply, "{\"status\":\"ok\"}");
    return true;
}

/* A model that has been removed stays, if it has counted anything. */
static bool answer_metrics(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    const model_metrics *first = NULL, **end = &first;
    EACH_MANAGED_MODEL(each, view->models) {
        if ((!each->latest && !each->counts.loads) ||
            !caller_may_use(view->who, view->models, each->name, NULL))
            continue;
        *end = &each->counts;
        end = &each->counts.next;
    }
    *end = NULL;
    metrics_write(view->counts, first, model_manager_budget_bytes(view->models), reply);
    metrics_write_keys(accounts_metrics(view->books, view->who), reply);
    return true;
}

#define ADMIN(function) .answer = (function), .needs_admin = true, .is_slow = true

static const route routes[] = {
    {"POST", "/v1/chat/completions", &chat_protocol},
    {"POST", "/v1/completions", &completions_protocol},
    {"POST", "/v1/messages", &messages_protocol},
    {"POST", "/v1/messages/count_tokens", &messages_count_protocol, .is_free = true},
    {"POST", "/v1/responses", &responses_protocol},
    {"POST", "/v1/responses/input_tokens", &responses_count_protocol, .is_free = true},
    {"GET", "/v1/responses/{id}", .answer = responses_get},
    {"DELETE", "/v1/responses/{id}", .answer = responses_delete, .is_slow = true},
    {"POST", "/v1/embeddings", &embeddings_protocol},
    {"POST", "/v1/audio/transcriptions", &transcriptions_protocol},
    {"POST", "/v1/audio/translations", &translations_protocol},
    {"POST", "/v1/rerank", &rerank_protocol},
    {"POST", "/v2/rerank", &rerank_protocol},
    {"POST", "/rerank", &rerank_protocol},
    {"POST", "/tokenize", &tokenize_protocol, .is_free = true},
    {"POST", "/detokenize", &detokenize_protocol, .is_free = true},
    {"POST", "/apply-template", &template_protocol, .is_free = true},
    {"GET", "/v1/models", .answer = listing_answer_all, .lists_models = true},
    {"GET", "/v1/models/{id}", .answer = listing_answer_one, .lists_models = true},
    {"POST", "/api/chat", &ollama_chat_protocol},
    {"POST", "/api/generate", &ollama_generate_protocol},
    {"POST", "/api/embed", &ollama_embed_protocol},
    {"POST", "/api/embeddings", &ollama_embeddings_protocol},
    {"POST", "/api/show", &ollama_show_protocol},
    {"POST", "/api/pull", &ollama_pull_protocol, .needs_admin = true},
    {"DELETE", "/api/delete", &ollama_delete_protocol, .needs_admin = true},
    {"GET", "/api/tags", .answer = ollama_answer_tags, .lists_models = true},
    {"GET", "/api/ps", .answer = ollama_answer_ps},
    {"GET", "/api/version", .answer = ollama_answer_version},
    {"GET", "/api/suggestions", .answer = suggestions_answer, .lists_models = true,
     .needs_admin = true},
    {"GET", "/whoami", .answer = admin_whoami},
    {"GET", "/admin/keys", ADMIN(admin_list_keys)},
    {"POST", "/admin/keys", ADMIN(admin_create_key)},
    {"POST", "/admin/keys/{id}/rotate", ADMIN(admin_rotate_key)},
    {"GET", "/admin/keys/{id}", ADMIN(admin_show_key)},
    {"PATCH", "/admin/keys/{id}", ADMIN(admin_set_key)},
    {"DELETE", "/admin/keys/{id}", ADMIN(admin_revoke_key)},
    {"GET", "/admin/usage", ADMIN(admin_usage)},
    {"GET", "/admin/audit", ADMIN(admin_audit)},
    {"GET", "/health", .answer = answer_health, .needs_no_key = true},
    {"GET", "/healthz", .answer = answer_health, .needs_no_key = true},
    {"GET", "/metrics", NULL, answer_metrics, "text/plain; version=0.0.4; charset=utf-8"},
    {"GET", "/", .needs_no_key = true},
    {"GET", "/page/{id}", .needs_no_key = true},
};

/* A path may end in one slash too many. */
static bool has_path(const route *self, const char *path) {
    size_t size = strcspn(self->path, "{");
    if (strncmp(self->path, path, size) != 0)
        return false;
    if (self->path[size])
        return path[size] && string_ends_with(path + size + 1, self->path + size + strlen("{id}"));
    return !path[size] || strcmp(path + size, "/") == 0;
}

bool route_takes(const route *self, const char *method) {
    return strcmp(self->method, strcmp(method, "HEAD") == 0 ? "GET" : method) == 0;
}

short_string route_methods(const route *self) {
    short_string list = {""};
    for (size_t i = 0, size = 0; i < COUNT_OF(routes); i++, size = strlen(list.text))
        if (strcmp(routes[i].path, self->path) == 0)
            snprintf(list.text + size, sizeof list.text - size, "%s%s", size ? ", " : "",
                     routes[i].method);
    return list;
}

const route *route_find(const char *method, const char *path) {
    const route *found = NULL;
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (has_path(&routes[i], path) && (!found || route_takes(&routes[i], method)))
            found = &routes[i];
    return found;
}

/* The route that the path would reach from a right base URL, or NULL. Below /v1, a path such as
 * /v1/threads/ID/messages only happens to end like a route, unless it also begins with that one. */
static const route *misplaced_route(const char *path) {
    bool is_below_base = string_starts_with(path, "/v1/");
    for (const char *rest = strchr(path, '/'); rest; rest = strchr(rest + 1, '/'))
        for (size_t i = 0; i < COUNT_OF(routes); i++) {
            if (!string_starts_with(routes[i].path, "/v1/"))
                continue;
            route bare = {.path = routes[i].path + strlen("/v1")};
            bool may_be_bare = !is_below_base || string_starts_with(path, routes[i].path);
            if (has_path(&routes[i], rest) || (may_be_bare && has_path(&bare, rest)))
                return &routes[i];
        }
    return NULL;
}

bool route_refuse(const char *path, bool is_anthropic, failure *problem) {
    const route *meant = misplaced_route(path);
    if (meant)
        return failure_set(
            problem, 404, "not_found", "there is no route %.200s, but %s; %s", path, meant->path,
            is_anthropic ? "Anthropic's clients need a base URL with no path, so without /v1"
                         : "OpenAI clients need a base URL that ends in /v1, with no other path");
    bool is_at_top = string_starts_with(path, "/v1/") && route_find("GET", path + strlen("/v1")) &&
                     path[strlen("/v1/")];
    return failure_set(problem, 404, "not_found", "there is no route %.200s%s%.200s", path,
                       is_at_top ? ", but " : "", is_at_top ? path + strlen("/v1") : "");
}
