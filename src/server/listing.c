#include "server/listing.h"

#include "base/memory.h"
#include "server/writer.h"

#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <limits.h>
#include <string.h>
#include <time.h>

/* A model, or one of its adapters. */
typedef struct offer {
    const char *name;
    const managed_model *model;
} offer;

void listing_write_sampling(buffer *reply, const ingle_request_options *defaults) {
    const ingle_sampling *sampling = &defaults->sampling;
    buffer_add_format(reply,
                      "{\"temperature\":%g,\"top_k\":%d,\"top_p\":%g,\"min_p\":%g,"
                      "\"repetition_penalty\":%g,\"presence_penalty\":%g,"
                      "\"frequency_penalty\":%g",
                      (double)sampling->temperature, sampling->top_k, (double)sampling->top_p,
                      (double)sampling->min_p, (double)sampling->repetition_penalty,
                      (double)sampling->presence_penalty, (double)sampling->frequency_penalty);
    if (defaults->max_tokens >= 0 && defaults->max_tokens < INT32_MAX)
        buffer_add_format(reply, ",\"max_tokens\":%d", defaults->max_tokens);
    else
        buffer_add_string(reply, ",\"max_tokens\":null");
    if (sampling->has_seed)
        buffer_add_format(reply, ",\"seed\":%" PRIu64 "}", sampling->seed);
    else
        buffer_add_string(reply, ",\"seed\":null}");
}

static void write_traits(const server_view *view, const managed_model *model, buffer *reply) {
    const ingle_model_info *info = &model->latest->info;
    buffer_add_format(reply,
                      ",\"purpose\":\"%s\",\"sees_images\":%s,\"hears_audio\":%s,\"can_think\":%s,"
                      "\"sampling\":",
                      ingle_purpose_name(info->purpose), info->sees_images ? "true" : "false",
                      info->hears_audio ? "true" : "false", info->can_think ? "true" : "false");
    if (model_manager_only(view->models) || managed_model_is_usable(model))
        listing_write_sampling(reply, &model->defaults);
    else
        buffer_add_string(reply, "null");
}

/* With OpenAI's fields and Anthropic's. */
static void write_offer(const server_view *view, offer shown, buffer *reply) {
    const managed_model *model = shown.model;
    static const char *const states[] = {[MODEL_UNLOADED] = "unloaded",
                                         [MODEL_LOADING] = "loading",
                                         [MODEL_LOADED] = "loaded",
                                         [MODEL_UNLOADING] = "unloaded"};
    /* An outdated version may still be answering, but a request would not get it. */
    bool is_outdated = model->latest->version != model->version;
    managed_state state = is_outdated ? MODEL_UNLOADED : model->state;
    int32_t context =
        state != MODEL_LOADED ? model->latest->context : served_model_context(&model->served);
    buffer_add_string(reply, "{\"id\":");
    write_string(reply, shown.name);
    buffer_add_format(reply,
                      ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"ingle\","
                      "\"context_length\":%d,\"max_model_len\":%d",
                      model->served.created, context, context);
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ",
             gmtime_r(&(time_t){model->served.created}, &(struct tm){0}));
    buffer_add_string(reply, ",\"type\":\"model\",\"display_name\":");
    write_string(reply, shown.name);
    buffer_add_format(reply,
                      ",\"created_at\":\"%s\",\"lifecycle\":\"active\","
                      "\"max_input_tokens\":%d,\"max_tokens\":%d",
                      date, context, context);
    if (shown.name != model->name) {
        buffer_add_string(reply, ",\"parent\":");
        write_string(reply, model->name);
    }
    write_traits(view, model, reply);
    if (!model_manager_only(view->models))
        buffer_add_format(reply, ",\"status\":\"%s\"", states[state]);
    buffer_add_byte(reply, '}');
}

/* With one model, every id but its adapters' names it. */
bool listing_answer_one(const server_view *view, buffer *reply, failure *problem) {
    size_t size;
    char name[CATALOG_NAME_BYTES], *id = evhttp_uridecode(view->id, false, &size);
    if (!id)
        return failure_memory(problem);
    catalog_copy_name(name, id, size);
    const char *lora = job_find_lora(view->loras, view->lora_count, id, size);
    free(id);
    const managed_model *model = model_manager_find(view->models, name, problem);
    if (!caller_check_model(view->who, view->models, model ? model->name : NULL, lora, problem))
        return false;
    if (model)
        write_offer(view, (offer){lora ? lora : model->name, model}, reply);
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

/* The list is in order of name, but a model comes before its adapters. */
static int compare_places(const server_view *view, const char *name, const char *other) {
    const char *first = view->lora_count ? model_manager_only(view->models)->name : NULL;
    int ranks = first ? (strcmp(other, first) == 0) - (strcmp(name, first) == 0) : 0;
    return ranks ? ranks : strcmp(name, other);
}

static bool is_listed(const server_view *view, const char *name, const list_page *page) {
    return page->has_active && (!page->after || compare_places(view, name, page->after) > 0) &&
           (!page->before || compare_places(view, name, page->before) < 0);
}

static int compare_offers(const void *left, const void *right) {
    return strcmp(((const offer *)left)->name, ((const offer *)right)->name);
}

/* Returns those between the page's ends (free), or NULL. */
static offer *find_offers(const server_view *view, const list_page *page, size_t *count) {
    size_t most = view->lora_count;
    EACH_MANAGED_MODEL(each, view->models) {
        most++;
    }
    offer *offers = mem_array(most, sizeof *offers);
    if (!offers)
        return NULL;
    EACH_MANAGED_MODEL(each, view->models) {
        if (each->latest && is_listed(view, each->name, page) &&
            caller_may_use(view->who, view->models, each->name, NULL))
            offers[(*count)++] = (offer){each->name, each};
    }
    size_t models = *count;
    for (size_t i = 0; i < view->lora_count; i++)
        if (view->loras[i].name && is_listed(view, view->loras[i].name, page) &&
            caller_may_use(view->who, view->models, "", view->loras[i].name))
            offers[(*count)++] = (offer){view->loras[i].name, model_manager_only(view->models)};
    qsort(offers + models, *count - models, sizeof *offers, compare_offers);
    return offers;
}

static bool write_page(const server_view *view, const list_page *page, buffer *reply) {
    size_t count = 0;
    offer *offers = find_offers(view, page, &count);
    if (!offers)
        return false;
    size_t size = MIN(count, page->limit), start = page->before ? count - size : 0;
    const char *ends[2] = {size ? offers[start].name : NULL,
                           size ? offers[start + size - 1].name : NULL};
    buffer_add_string(reply, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < size; i++) {
        buffer_add_string(reply, i ? "," : "");
        write_offer(view, offers[start + i], reply);
    }
    free(offers);
    buffer_add_format(reply, "],\"has_more\":%s", size < count ? "true" : "false");
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        buffer_add_format(reply, ",\"%s_id\":%s", i ? "last" : "first", ends[i] ? "" : "null");
        if (ends[i])
            write_string(reply, ends[i]);
    }
    buffer_add_byte(reply, '}');
    return true;
}

/* A query that is not names and values is taken as none. */
bool listing_answer_all(const server_view *view, buffer *reply, failure *problem) {
    struct evkeyvalq fields;
    evhttp_parse_query_str(view->query, &fields);
    list_page page;
    bool ok = read_page(&fields, &page, problem) &&
              (write_page(view, &page, reply) || failure_memory(problem));
    evhttp_clear_headers(&fields);
    return ok;
}
