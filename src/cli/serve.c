#include "base/memory.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_flags.h"
#include "cli/sampling_flags.h"
#include "server/log.h"
#include "server/server.h"

#include <math.h>
#include <signal.h>
#include <string.h>
#include <strings.h>

typedef struct serve_settings {
    model_settings model;
    server_options server;
    sampling_settings sampling;
    const char *served_name;
    uint64_t budget_bytes, disk_bytes;
    log_level log_level;
    log_format log_format;
} serve_settings;

static bool flag_level(const flag *self, const char *value, void *field, ingle_error *error) {
    static const char *const names[] = {
        [LOG_ERROR] = "error", [LOG_INFO] = "info", [LOG_DEBUG] = "debug"};
    (void)self;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(value, names[i]) == 0) {
            *(log_level *)field = (log_level)i;
            return true;
        }
    return error_set(error, INGLE_ERROR_ARGUMENT, "takes error, info or debug, not '%s'", value);
}

static bool flag_format(const flag *self, const char *value, void *field, ingle_error *error) {
    (void)self;
    bool is_json = strcasecmp(value, "json") == 0;
    *(log_format *)field = is_json ? LOG_JSON : LOG_TEXT;
    return is_json || strcasecmp(value, "text") == 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT, "takes text or json, not '%s'", value);
}

static bool flag_list(const flag *self, const char *value, void *field, ingle_error *error) {
    name_list *list = field;
    if (list->count == GATE_MAX_NAMES)
        return error_set(error, INGLE_ERROR_ARGUMENT, "may be given %d times at most",
                         GATE_MAX_NAMES);
    return flag_name(self, value, &list->items[list->count++], error);
}

static bool flag_origin(const flag *self, const char *value, void *field, ingle_error *error) {
    if (!gate_is_origin(value))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "takes * or an origin such as http://localhost:3000, not '%s'", value);
    return flag_list(self, value, field, error);
}

static bool flag_host(const flag *self, const char *value, void *field, ingle_error *error) {
    if (strchr(value, '/'))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "takes a name such as llm.example.org, not '%s'", value);
    return flag_list(self, value, field, error);
}

static bool flag_media_hosts(const flag *self, const char *value, void *field, ingle_error *error) {
    if (strchr(value, '*'))
        return error_set(error, INGLE_ERROR_ARGUMENT, "takes exact hosts, not '%s'", value);
    return flag_host(self, value, field, error);
}

/* A second key must not silently take the place of the first. */
static bool flag_once(const flag *self, const char *value, void *field, ingle_error *error) {
    if (*(const char **)field)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "may be given once; put several keys in one file");
    return flag_name(self, value, field, error);
}

#define SERVER(field) offsetof(serve_settings, server.field)

static const flag serve_flags[] = {
    {"model", "MODEL", flag_name, offsetof(serve_settings, model.name),
     "A folder, a GGUF file, a listed name or a Hugging Face id, to serve alone (default: all that "
     "`ingle list` shows)",
     .letter = 'm'},
    {"memory-budget", "SIZE", flag_bytes, offsetof(serve_settings, budget_bytes),
     "Without --model: unload idle models to stay within this (default: 60% of memory, or 90% of a "
     "GPU's)",
     1e6, 1e15},
    {"idle-unload", "SECONDS", flag_number, SERVER(unload_seconds),
     "Unload a model that has had no request for so long, until the next (default: never)", 0, 1e9},
    {"host", "ADDRESS", flag_name, SERVER(host), "Where to listen (default: 127.0.0.1)"},
    {"port", "N", flag_integer, SERVER(port), "Default: 8000; 0 takes any that is free", 0, 65535,
     'p'},
    {"served-model-name", "NAME", flag_name, offsetof(serve_settings, served_name),
     "What replies call the model (default: as it was given)"},
    {"log-level", "LEVEL", flag_level, offsetof(serve_settings, log_level),
     "error; info (the default), a line for each request; or debug, one for each step too"},
    {"log-format", "FORMAT", flag_format, offsetof(serve_settings, log_format),
     "text (the default), or json: an object on each line"},
    {0},
};

static const flag parser_flags[] = {
    {"tool-parser", "NAME", flag_name, offsetof(serve_settings, model.options.tool_parser),
     "How the model writes calls, such as hermes, or none (default: as its template shows)"},
    {"reasoning-parser", "NAME", flag_name,
     offsetof(serve_settings, model.options.reasoning_parser),
     "How it marks its reasoning, such as think, or none (default: likewise)"},
    {0},
};

static const flag access_flags[] = {
    {"keys", NULL, flag_switch, SERVER(uses_database),
     "Ask for a key that `ingle keys` has made, keep it to its limits, and record its usage"},
    {"api-key", "KEY", flag_once, SERVER(api_key),
     "Ask for this key on every route but health and the chat page (default: $INGLE_API_KEY)"},
    {"api-key-file", "FILE", flag_once, SERVER(api_key_file),
     "Accept the keys in this file: on each line a name, a space and a key of 16 or more "
     "characters. SIGHUP rereads it"},
    {"no-auth", NULL, flag_switch, SERVER(no_auth), "Listen beyond loopback without a key"},
    {"allow-origin", "ORIGIN", flag_origin, SERVER(origins),
     "Let web pages from there use the server, or * for any; may be repeated"},
    {"allow-host", "NAME", flag_host, SERVER(hosts),
     "Answer to this name too, as behind a proxy; may be repeated"},
    {"allowed-media-domains", "HOSTS", flag_media_hosts, SERVER(media_hosts),
     "Fetch images and audio from exactly these, each HOST or HOST:PORT, between commas; may be "
     "repeated "
     "(default: take only inline ones)"},
    {0},
};

static const flag disk_flags[] = {
    {"disk-cache", "DIR", flag_name, SERVER(disk_cache),
     "Keep cached prefixes and stored responses there, across restarts. They hold what people "
     "typed (default: off)"},
    {"disk-cache-size", "SIZE", flag_bytes, offsetof(serve_settings, disk_bytes),
     "The most that it holds (default: 10GB)", 1e5, 1e15},
    {0},
};

static const flag limit_flags[] = {
    {"max-body-size", "SIZE", flag_bytes, SERVER(max_body_bytes), "Default: 128MB", 1e3, 1e9},
    {"max-queue", "N", flag_integer, SERVER(max_queue),
     "Answer 429 while this many requests wait (default: 1024)", 1, 1e6},
    {"response-store-size", "SIZE", flag_bytes, SERVER(store_bytes),
     "Memory for the responses that previous_response_id can name (default: 256MB)", 0, 1e11},
    {"idle-timeout", "SECONDS", flag_number, SERVER(idle_seconds),
     "Close a connection that sends no request, or reads nothing, for so long (default: 120)", 0.1,
     86400},
    {"drain-timeout", "SECONDS", flag_number, SERVER(drain_seconds),
     "How long requests under way may go on after SIGTERM (default: 60)", 0, 86400},
    {0},
};

/* Flags that describe one model mean the default model, if none is named. */
static bool serves_one(const serve_settings *settings) {
    const ingle_model_options *options = &settings->model.options;
    return settings->model.name || settings->served_name || options->tokenizer ||
           options->chat_template || options->draft_model || options->lora_count;
}

static bool serve_one(server *self, const serve_settings *settings, ingle_error *error) {
    ingle_model *model = model_load(&settings->model, error);
    return model && server_run(self, model, settings->served_name, &settings->model.options, error);
}

static ingle_request_options request_defaults(const void *sampling, const ingle_model *model) {
    return sampling_options(sampling, model);
}

/* Stored responses get what they may have of memory, but no more than an eighth. */
static void divide_disk_cache(serve_settings *settings) {
    server_options *options = &settings->server;
    uint64_t bytes = settings->disk_bytes ? settings->disk_bytes : 10000000000;
    options->disk_store_bytes = MIN(options->store_bytes, bytes / 8);
    settings->model.options.disk_cache = options->disk_cache;
    settings->model.options.disk_cache_bytes = bytes - options->disk_store_bytes;
}

static void log_note(const char *text) {
    log_line(LOG_INFO, "%s", text);
}

static bool serve(serve_settings *settings, ingle_error *error) {
    if (settings->log_format == LOG_JSON)
        console_divert_notes(log_note);
    settings->model.options.on_step = log_step;
    settings->server.defaults = (job_defaults){request_defaults, &settings->sampling};
    settings->server.model_source = model_name(&settings->model);
    settings->server.loras = settings->model.loras;
    settings->server.lora_count = settings->model.options.lora_count;
    if (settings->server.disk_cache)
        divide_disk_cache(settings);
    server *self = server_new(&settings->server, error);
    bool ok = self && (serves_one(settings) ? serve_one(self, settings, error)
                                            : server_run_cache(self, &settings->model.options,
                                                               settings->budget_bytes, error));
    server_free(self);
    if (!ok && settings->log_format == LOG_JSON)
        log_line(LOG_ERROR, "%s", error->message);
    log_close();
    return ok;
}

int command_serve(int argc, char **argv) {
    signal(SIGHUP, SIG_IGN); /* before the server listens for it, and after */
    serve_settings settings = {
        .model.picks_loras = true,
        .server = {.host = "127.0.0.1",
                   .port = 8000,
                   .max_body_bytes = 128000000,
                   .store_bytes = 256000000,
                   .max_queue = 1024,
                   .idle_seconds = 120,
                   .drain_seconds = 60,
                   .unload_seconds = INFINITY},
        .log_level = LOG_INFO,
    };
    command_line line = {
        .usage = "[MODEL] [FLAGS]",
        .about =
            "Serves models to many clients at once, through OpenAI's, Anthropic's and Ollama's "
            "APIs, "
            "and a chat page at http://127.0.0.1:8000. "
            "The base URL is http://127.0.0.1:8000/v1, or for the other two's clients the same "
            "without /v1.",
        .groups = (flag_group[]){{"Flags", serve_flags, &settings},
                                 {"Access", access_flags, &settings},
                                 {"Limits", limit_flags, &settings},
                                 {"Sampling, where a request does not say", sampling_flags,
                                  &settings.sampling},
                                 {"Loading", weight_flags, &settings.model},
                                 {NULL, tokenizer_flags, &settings.model},
                                 {NULL, template_flags, &settings.model},
                                 {NULL, parser_flags, &settings},
                                 {"Engine", engine_flags, &settings.model},
                                 {NULL, disk_flags, &settings},
                                 {0}},
    };
    if (!model_parse_command(&line, argc, argv, &settings.model))
        return line.exit_code;
    server_options *options = &settings.server;
    const char *variable = getenv("INGLE_API_KEY");
    if (!options->api_key && variable && *variable)
        options->api_key = variable;
    bool has_keys = options->api_key || options->api_key_file || options->uses_database;
    /* As from INGLE_API_KEY=$MISSPELT, by someone who believes the server to be closed. */
    if (variable && !has_keys && !options->no_auth)
        return flags_refuse(&line, "INGLE_API_KEY is empty; set it to a key, or unset it");
    if (options->no_auth && has_keys)
        return flags_refuse(&line, "--no-auth cannot go with a key, from a flag or INGLE_API_KEY");
    if (settings.disk_bytes && !options->disk_cache)
        return flags_refuse(&line, "--disk-cache-size needs --disk-cache DIR");
    if (settings.budget_bytes && serves_one(&settings))
        return flags_refuse(&line, "--memory-budget is for several models; size one with "
                                   "--memory-utilization or --kv-cache-size");
    if (serves_one(&settings) && !settings.served_name)
        settings.served_name = model_name(&settings.model);
    const char *name = settings.served_name;
    if (name && utf8_valid_size(name, strlen(name)) < strlen(name))
        return flags_refuse(&line, "the model's name is not UTF-8; give --served-model-name");
    for (size_t i = 0; name && i < settings.model.options.lora_count; i++)
        if (settings.model.loras[i].name && strcasecmp(settings.model.loras[i].name, name) == 0)
            return flags_refuse(&line, "an adapter has the model's own name; give it another");
    ingle_error error;
    if (!log_open(settings.log_level, settings.log_format, &error))
        return console_fail(&error);
    if (serve(&settings, &error))
        return EXIT_SUCCESS;
    if (settings.log_format == LOG_TEXT)
        return console_fail(&error);
    return error.status == INGLE_ERROR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
}
