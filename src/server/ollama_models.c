#include "server/ollama_models.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "server/listing.h"
#include "server/ollama.h"
#include "server/writer.h"

#include <inttypes.h>
#include <string.h>

/* Apps tell by this which fields they may send. */
#define FOLLOWED_VERSION "0.24.0"
#define USUAL_PORT "11434"

static const double for_ever_seconds = 9.2e9; /* Go's longest duration */

void ollama_add_digest(buffer *out, const char *name, uint64_t version) {
    for (; *name; name++)
        version = hash_add(version, (uint8_t)*name);
    for (int i = 0; i < 4; i++)
        buffer_add_format(out, "%016" PRIx64, random_next(&version));
}

/* Most accept anything, as a script that wants the page does: then only the port tells. */
bool ollama_reply_to_probe(httpd_connection *connection) {
    const char *accept = httpd_header(connection, "Accept"),
               *host = httpd_header(connection, "Host");
    accept = accept ? accept : "";
    bool is_probe = strstr(accept, "application/json") || strstr(accept, "text/plain") ||
                    (host && string_ends_with(host, ":" USUAL_PORT));
    if (!is_probe || strstr(accept, "text/html") || strcmp(httpd_path(connection), "/") != 0)
        return false;
    buffer words = {0};
    buffer_add_string(&words, "Ollama is running");
    httpd_reply(connection, 200, "text/plain; charset=utf-8", &words);
    return true;
}

bool ollama_answer_version(const server_view *view, buffer *reply, failure *problem) {
    (void)view;
    (void)problem;
    buffer_add_format(reply, "{\"version\":\"" FOLLOWED_VERSION "\",\"ingle\":\"%s\"}",
                      ingle_version());
    return true;
}

/* ---- What all descriptions have -------------------------------------------------------------- */

static void write_details(buffer *out, const catalog_entry *entry) {
    const ingle_model_info *info = &entry->info;
    double count = (double)info->parameters;
    bool is_gguf = entry->has_manifest || string_ends_with(entry->folder, ".gguf");
    buffer_add_format(out, "\"details\":{\"parent_model\":\"\",\"format\":\"%s\",\"family\":",
                      is_gguf ? "gguf" : "safetensors");
    write_string(out, info->family);
    buffer_add_string(out, ",\"families\":[");
    write_string(out, info->family);
    buffer_add_format(out, "],\"parameter_size\":\"%.1f%c\",\"quantization_level\":",
                      count / (count >= 1e9 ? 1e9 : 1e6), count >= 1e9 ? 'B' : 'M');
    write_text(out, info->format, strcspn(info->format, ","));
    buffer_add_byte(out, '}');
}

/* A model whose template knows no tools is told of them in its prompt. */
static void write_capabilities(buffer *out, const ingle_model_info *info, bool can_insert) {
    static const char *const only[] = {[INGLE_PURPOSE_EMBED] = "embedding",
                                       [INGLE_PURPOSE_RERANK] = "rerank",
                                       [INGLE_PURPOSE_TRANSCRIBE] = "transcription"};
    buffer_add_format(out, ",\"purpose\":\"%s\"", ingle_purpose_name(info->purpose));
    if (info->purpose != INGLE_PURPOSE_GENERATE)
        buffer_add_format(out, ",\"capabilities\":[\"%s\"]", only[info->purpose]);
    else
        buffer_add_format(out, ",\"capabilities\":[\"completion\"%s%s%s%s%s]",
                          info->has_chat_template ? ",\"tools\"" : "",
                          info->can_think ? ",\"thinking\"" : "",
                          info->sees_images ? ",\"vision\"" : "",
                          info->hears_audio ? ",\"audio\"" : "", can_insert ? ",\"insert\"" : "");
}

/* Starts the next item of a list, and leaves it open. */
static void open_model(buffer *out, const managed_model *model, const char *name, uint64_t bytes) {
    buffer_add_string(out, out->size && out->data[out->size - 1] == '}' ? ",{" : "{");
    for (int i = 0; i < 2; i++) {
        buffer_add_string(out, i ? "\"model\":\"" : "\"name\":\"");
        write_escaped(out, name, strlen(name));
        buffer_add_string(out, strchr(name, ':') ? "\"," : ":latest\",");
    }
    buffer_add_string(out, "\"id\":");
    write_string(out, name);
    buffer_add_format(out, ",\"size\":%" PRIu64 ",\"digest\":\"", bytes);
    ollama_add_digest(out, name, model->latest->version);
    buffer_add_string(out, "\",");
    write_details(out, model->latest);
    write_capabilities(out, &model->latest->info, false);
}

/* ---- Lists ----------------------------------------------------------------------------------- */

static void write_tag(buffer *out, const managed_model *model, const char *name) {
    const catalog_entry *entry = model->latest;
    open_model(out, model, name, entry->disk_bytes);
    buffer_add_string(out, ",\"modified_at\":");
    ollama_write_time(out, (double)model->served.created);
    buffer_add_string(out, ",\"tool\":");
    write_string(out, *entry->tool ? entry->tool : NULL);
    buffer_add_string(out, entry->is_linked ? ",\"linked\":true}" : "}");
}

bool ollama_answer_tags(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    buffer_add_string(reply, "{\"models\":[");
    EACH_MANAGED_MODEL(each, view->models) {
        if (each->latest && caller_may_use(view->who, view->models, each->name, NULL))
            write_tag(reply, each, each->name);
    }
    for (size_t i = 0; i < view->lora_count; i++)
        if (view->loras[i].name && caller_may_use(view->who, view->models, "", view->loras[i].name))
            write_tag(reply, model_manager_only(view->models), view->loras[i].name);
    buffer_add_string(reply, "]}");
    return true;
}

static void write_loaded(buffer *out, const managed_model *model) {
    const ingle_model_info *info = ingle_model_describe(model->served.model);
    bool is_on_host =
        string_starts_with(info->device, "cpu") || string_starts_with(info->device, "reference");
    double idle_seconds = model->users ? 0 : system_seconds() - model->idle_since;
    const ingle_stats *stats = &model->counts.stats;
    uint64_t untouched_bytes =
        is_on_host
            ? info->cache_bytes / (uint64_t)MAX(stats->pages_total, 1) * (uint64_t)stats->pages_free
            : 0;
    open_model(out, model, model->name,
               info->total_bytes - MIN(untouched_bytes, info->total_bytes));
    buffer_add_format(
        out, ",\"size_vram\":%" PRIu64 ",\"context_length\":%d,\"requests\":%d,\"device\":",
        is_on_host ? 0 : info->total_bytes - info->host_bytes, info->context, model->users);
    write_string(out, info->device);
    buffer_add_string(out, ",\"expires_at\":");
    ollama_write_time(out,
                      ollama_now() + MIN(model->stay_seconds, for_ever_seconds) - idle_seconds);
    buffer_add_byte(out, '}');
}

bool ollama_answer_ps(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    buffer_add_string(reply, "{\"models\":[");
    EACH_MANAGED_MODEL(each, view->models) {
        if (each->state == MODEL_LOADED && each->latest &&
            caller_may_use(view->who, view->models, each->name, NULL))
            write_loaded(reply, each);
    }
    buffer_add_string(reply, "]}");
    return true;
}

/* ---- One model ------------------------------------------------------------------------------- */

static void write_sizes(buffer *out, const ingle_model_info *info, int32_t context) {
    const struct {
        const char *name;
        int32_t value;
    } sizes[] = {{"context_length", context},
                 {"embedding_length", info->hidden_size},
                 {"block_count", info->layers},
                 {"attention.head_count", info->heads},
                 {"attention.head_count_kv", info->kv_heads},
                 {"vocab_size", info->vocab_size}};
    buffer_add_string(out, ",\"model_info\":{\"general.architecture\":");
    write_string(out, info->family);
    buffer_add_format(out, ",\"general.parameter_count\":%" PRIu64, info->parameters);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        buffer_add_string(out, ",\"");
        write_escaped(out, info->family, strlen(info->family));
        buffer_add_format(out, ".%s\":%d", sizes[i].name, sizes[i].value);
    }
    buffer_add_byte(out, '}');
}

void ollama_write_show(buffer *reply, const catalog_entry *entry, const ingle_model *model,
                       job_defaults defaults) {
    ingle_request_options options = job_defaults_for(defaults, model);
    const ingle_sampling *sampling = &options.sampling;
    const ingle_model_info *info = ingle_model_describe(model);
    int32_t context = *info->device && !entry->budget_bytes ? info->context : entry->context;
    buffer_add_byte(reply, '{');
    write_details(reply, entry);
    write_capabilities(reply, &entry->info, ollama_can_insert(model));
    write_sizes(reply, &entry->info, context);
    buffer_add_format(reply,
                      ",\"parameters\":\"num_ctx %d\\ntemperature %g\\ntop_k %d\\ntop_p %g\\n"
                      "min_p %g\\nrepeat_penalty %g\",\"modified_at\":",
                      context, (double)sampling->temperature, sampling->top_k,
                      (double)sampling->top_p, (double)sampling->min_p,
                      (double)sampling->repetition_penalty);
    ollama_write_time(reply, (double)entry->created);
    buffer_add_format(reply, ",\"context_length\":%d,\"sampling\":", context);
    listing_write_sampling(reply, &options);
    buffer_add_byte(reply, '}');
}
