#include "server/routes.h"

#include "base/memory.h"
#include "server/messages.h"
#include "server/openai.h"
#include "server/responses.h"
#include "server/writer.h"

#include <event2/http.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static bool answer_health(const server_view *view, buffer *reply, failure *problem) {
    SHELF_EACH(each, view->models) {
        if (!each->counts.stats.healthy)
            return failure_set(problem, 503, "engine_stopped",
                               "the engine has stopped after a device error; restart the server");
    }
    buffer_add_string(reply, "{\"status\":\"ok\"}");
    return true;
}

/* A model that has been removed stays, if it has counted anything. */
static bool answer_metrics(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    const model_metrics *first = NULL, **end = &first;
    SHELF_EACH(each, view->models) {
        if (!each->latest && !each->counts.loads)
            continue;
        *end = &each->counts;
        end = &each->counts.next;
    }
    *end = NULL;
    metrics_write(view->counts, first, shelf_budget_bytes(view->models), reply);
    return true;
}

static void write_model(const shelf_model *model, buffer *reply) {
    static const char *const states[] = {[SHELF_UNLOADED] = "unloaded",
                                         [SHELF_LOADING] = "loading",
                                         [SHELF_LOADED] = "loaded",
                                         [SHELF_UNLOADING] = "unloaded"};
    /* An outdated version may still be answering, but a request would not get it. */
    bool is_outdated = model->latest && model->latest->version != model->version;
    shelf_state state = is_outdated ? SHELF_UNLOADED : model->state;
    int32_t window = model->latest && state != SHELF_LOADED
                         ? model->latest->window
                         : ingle_model_describe(model->served.model)->context;
    buffer_add_string(reply, "{\"id\":");
    write_string(reply, model->name);
    buffer_add_format(reply,
                      ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"ingle\","
                      "\"context_length\":%d,\"max_model_len\":%d",
                      model->served.created, window, window);
    if (model->latest)
        buffer_add_format(reply, ",\"status\":\"%s\"", states[state]);
    buffer_add_byte(reply, '}');
}

/* With one model, every id names it. */
static bool answer_model(const server_view *view, buffer *reply, failure *problem) {
    size_t size;
    char name[OFFER_NAME_BYTES], *id = evhttp_uridecode(view->id, false, &size);
    if (!id)
        return failure_memory(problem);
    offer_copy_name(name, id, size);
    free(id);
    const shelf_model *model = shelf_find(view->models, name, problem);
    if (model)
        write_model(model, reply);
    return model != NULL;
}

static bool answer_models(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    buffer items = {0};
    SHELF_EACH(each, view->models) {
        if (!each->latest && each != shelf_only(view->models))
            continue;
        write_comma(&items);
        write_model(each, &items);
    }
    buffer_add_string(reply, "{\"object\":\"list\",\"data\":[");
    write_moved(reply, &items);
    buffer_add_string(reply, "]}");
    return true;
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", &chat_dialect},
    {"POST", "/v1/completions", &completions_dialect},
    {"POST", "/v1/messages", &messages_dialect},
    {"POST", "/v1/messages/count_tokens", &messages_count_dialect},
    {"POST", "/v1/responses", &responses_dialect},
    {"POST", "/v1/responses/input_tokens", &responses_count_dialect},
    {"GET", "/v1/responses/{id}", .answer = responses_get},
    {"DELETE", "/v1/responses/{id}", .answer = responses_delete},
    {"POST", "/v1/embeddings", &embeddings_dialect},
    {"POST", "/tokenize", &tokenize_dialect},
    {"POST", "/detokenize", &detokenize_dialect},
    {"POST", "/apply-template", &template_dialect},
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

bool route_refuse(const char *path, bool is_anthropic, failure *problem) {
    return failure_set(problem, 404, "not_found", "there is no route %.200s; %s", path,
                       is_anthropic ? "Anthropic's clients need a base URL without /v1"
                                    : "OpenAI clients need a base URL that ends in /v1");
}
