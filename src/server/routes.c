#include "server/routes.h"

#include "base/memory.h"
#include "server/messages.h"
#include "server/openai.h"
#include "server/responses.h"
#include "server/writer.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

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
        if (!each->latest && !each->counts.loads)
            continue;
        *end = &each->counts;
        end = &each->counts.next;
    }
    *end = NULL;
    metrics_write(view->counts, first, model_manager_budget_bytes(view->models), reply);
    return true;
}

/* With OpenAI's fields and Anthropic's. */
static void write_model(const model_manager *models, const managed_model *model, buffer *reply) {
    static const char *const states[] = {[MODEL_UNLOADED] = "unloaded",
                                         [MODEL_LOADING] = "loading",
                                         [MODEL_LOADED] = "loaded",
                                         [MODEL_UNLOADING] = "unloaded"};
    /* An outdated version may still be answering, but a request would not get it. */
    bool is_outdated = model->latest->version != model->version;
    managed_state state = is_outdated ? MODEL_UNLOADED : model->state;
    int32_t context = state != MODEL_LOADED ? model->latest->context
                                            : ingle_model_describe(model->served.model)->context;
    buffer_add_string(reply, "{\"id\":");
    write_string(reply, model->name);
    buffer_add_format(reply,
                      ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"ingle\","
                      "\"context_length\":%d,\"max_model_len\":%d",
                      model->served.created, context, context);
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ",
             gmtime_r(&(time_t){model->served.created}, &(struct tm){0}));
    buffer_add_string(reply, ",\"type\":\"model\",\"display_name\":");
    write_string(reply, model->name);
    buffer_add_format(reply,
                      ",\"created_at\":\"%s\",\"lifecycle\":\"active\","
                      "\"max_input_tokens\":%d,\"max_tokens\":%d",
                      date, context, context);
    if (!model_manager_only(models))
        buffer_add_format(reply, ",\"status\":\"%s\"", states[state]);
    buffer_add_byte(reply, '}');
}

/* With one model, every id names it. */
static bool answer_model(const server_view *view, buffer *reply, failure *problem) {
    size_t size;
    char name[CATALOG_NAME_BYTES], *id = evhttp_uridecode(view->id, false, &size);
    if (!id)
        return failure_memory(problem);
    catalog_copy_name(name, id, size);
    free(id);
    const managed_model *model = model_manager_find(view->models, name, problem);
    if (model)
        write_model(view->models, model, reply);
    return model != NULL;
}

/* Anthropic's clients may ask for a part of the list. */
typedef struct list_page {
    const char *after, *before; /* names, or NULL */
    unsigned long limit;
    bool has_active; /* which every model is */
} list_page;

static bool read_page(const struct evkeyvalq *fields, list_page *page, failure *problem) {
    const char *limit = evhttp_find_header(fields, "limit");
    *page =
        (list_page){evhttp_find_header(fields, "after_id"), evhttp_find_header(fields, "before_id"),
                    limit ? strtoul(limit, NULL, 10) : ULONG_MAX};
    bool has_stages = false;
    const struct evkeyval *each;
    TAILQ_FOREACH(each, fields, next) {
        bool is_stage = string_starts_with(each->key, "lifecycle");
        has_stages |= is_stage;
        page->has_active |= is_stage && strstr(each->value, "active");
    }
    page->has_active |= !has_stages;
    return !limit || (page->limit > 0 && !limit[strspn(limit, "0123456789")]) ||
           failure_invalid(problem, "limit", "must be a whole number above 0");
}

static bool is_listed(const managed_model *model, const list_page *page) {
    return model->latest && page->has_active &&
           (!page->after || strcmp(model->name, page->after) > 0) &&
           (!page->before || strcmp(model->name, page->before) < 0);
}

static void write_page(const model_manager *models, const list_page *page, buffer *reply) {
    size_t count = 0, index = 0;
    EACH_MANAGED_MODEL(each, models) {
        count += is_listed(each, page);
    }
    size_t size = MIN(count, page->limit), start = page->before ? count - size : 0;
    const char *ends[2] = {NULL, NULL};
    buffer_add_string(reply, "{\"object\":\"list\",\"data\":[");
    EACH_MANAGED_MODEL(each, models) {
        if (!is_listed(each, page) || index++ < start || index > start + size)
            continue;
        if (ends[0])
            buffer_add_byte(reply, ',');
        else
            ends[0] = each->name;
        ends[1] = each->name;
        write_model(models, each, reply);
    }
    buffer_add_format(reply, "],\"has_more\":%s", size < count ? "true" : "false");
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        buffer_add_format(reply, ",\"%s_id\":%s", i ? "last" : "first", ends[i] ? "" : "null");
        if (ends[i])
            write_string(reply, ends[i]);
    }
    buffer_add_byte(reply, '}');
}

/* A query that is not names and values is taken as none. */
static bool answer_models(const server_view *view, buffer *reply, failure *problem) {
    struct evkeyvalq fields;
    evhttp_parse_query_str(view->query, &fields);
    list_page page;
    bool ok = read_page(&fields, &page, problem);
    if (ok)
        write_page(view->models, &page, reply);
    evhttp_clear_headers(&fields);
    return ok;
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", &chat_protocol},
    {"POST", "/v1/completions", &completions_protocol},
    {"POST", "/v1/messages", &messages_protocol},
    {"POST", "/v1/messages/count_tokens", &messages_count_protocol},
    {"POST", "/v1/responses", &responses_protocol},
    {"POST", "/v1/responses/input_tokens", &responses_count_protocol},
    {"GET", "/v1/responses/{id}", .answer = responses_get},
    {"DELETE", "/v1/responses/{id}", .answer = responses_delete},
    {"POST", "/v1/embeddings", &embeddings_protocol},
    {"POST", "/tokenize", &tokenize_protocol},
    {"POST", "/detokenize", &detokenize_protocol},
    {"POST", "/apply-template", &template_protocol},
    {"GET", "/v1/models", .answer = answer_models, .lists_models = true},
    {"GET", "/v1/models/{id}", .answer = answer_model, .lists_models = true},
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
    return self->path[size] ? path[size] : !path[size] || strcmp(path + size, "/") == 0;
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
