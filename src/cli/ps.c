#include "base/memory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/flags.h"

#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { MAX_REPLY_BYTES = 16000000, PATIENCE_SECONDS = 30, YEAR_SECONDS = 365 * 86400 };

typedef struct ps_settings {
    const char *host, *api_key;
    int32_t port;
    bool as_json;
} ps_settings;

static const flag ps_flags[] = {
    {"host", "ADDRESS", flag_name, offsetof(ps_settings, host),
     "Where the server listens, or its whole URL (default: 127.0.0.1)"},
    {"port", "N", flag_integer, offsetof(ps_settings, port), "Default: 8000", 1, 65535, 'p'},
    {"api-key", "KEY", flag_name, offsetof(ps_settings, api_key), "Default: $INGLE_API_KEY"},
    {"json", NULL, flag_switch, offsetof(ps_settings, as_json), "Print JSON, as /api/ps gives it"},
    {0},
};

static void add_base(buffer *url, const ps_settings *settings) {
    const char *host = settings->host, *colon = strchr(host, ':');
    if (strstr(host, "://"))
        buffer_add_string(url, host);
    else if (!colon || (*host == '[' && string_ends_with(host, "]")))
        buffer_add_format(url, "http://%s:%d", host, settings->port);
    else if (*host != '[' && strchr(colon + 1, ':'))
        buffer_add_format(url, "http://[%s]:%d", host, settings->port);
    else
        buffer_add_format(url, "http://%s", host);
    buffer_truncate(url, url->size - string_ends_with(buffer_string(url), "/"));
    buffer_truncate(url, url->size - strlen("/v1") * string_ends_with(buffer_string(url), "/v1"));
}

static size_t on_bytes(char *bytes, size_t size, size_t count, void *argument) {
    buffer *reply = argument;
    buffer_add(reply, bytes, size * count);
    return reply->failed || reply->size > MAX_REPLY_BYTES ? 0 : size * count;
}

static bool get(const char *url, const char *key, buffer *reply, ingle_error *error) {
    CURL *curl = curl_easy_init();
    if (!curl)
        return error_memory(error);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOPROXY, "localhost,127.0.0.1,::1");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)PATIENCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, reply);
    if (key && *key) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, key);
    }
    CURLcode result = curl_easy_perform(curl);
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);
    if (result != CURLE_OK)
        return error_set(
            error, INGLE_ERROR_NETWORK,
            "no answer from %.300s (%s); start `ingle serve`, or give --host and --port", url,
            curl_easy_strerror(result));
    return status != 401 ||
           error_set(error, INGLE_ERROR_ARGUMENT, "the server %s; give --api-key or INGLE_API_KEY",
                     key && *key ? "refuses that key" : "needs a key");
}

static bool ask(const ps_settings *settings, json_object **reply, ingle_error *error) {
    buffer url = {0}, text = {0};
    add_base(&url, settings);
    buffer_add_string(&url, "/api/ps");
    bool ok = get(buffer_string(&url), settings->api_key, &text, error);
    if (ok)
        json_parse(buffer_string(&text), text.size, JSON_STRICT, reply, NULL);
    const char *refusal = json_get_string(*reply, "error");
    ok = ok && (json_object_is_type(json_get(*reply, "models"), json_type_array) ||
                error_set(error, INGLE_ERROR_FORMAT, "%.300s gave no list of models: %.500s",
                          buffer_string(&url), refusal ? refusal : "is it ingle's?"));
    buffer_free(&url);
    buffer_free(&text);
    return ok;
}

static const char *text_of(const json_object *row, const char *key) {
    const char *text = json_get_string(row, key);
    return text ? text : "-";
}

static short_string word_expiry(const json_object *row) {
    struct tm date = {0};
    short_string words = {"never"};
    if (!strptime(text_of(row, "expires_at"), "%Y-%m-%dT%H:%M:%S", &date))
        return (short_string){"-"};
    int64_t seconds = MAX(timegm(&date) - time(NULL), 0);
    if (seconds < YEAR_SECONDS)
        snprintf(words.text, sizeof words.text, "in %d %s",
                 (int)(seconds < 120    ? seconds
                       : seconds < 7200 ? (seconds + 30) / 60
                                        : (seconds + 1800) / 3600),
                 seconds < 120    ? "s"
                 : seconds < 7200 ? "min"
                                  : "h");
    return words;
}

static void print_table(const json_object *models) {
    int width = (int)strlen("MODEL");
    for (size_t i = 0; i < json_length(models); i++)
        width = MAX(width, (int)strlen(text_of(json_object_array_get_idx(models, i), "id")));
    if (json_length(models))
        console_print(CONSOLE_OUT, "%-*s   MEMORY  CONTEXT  REQUESTS  UNLOADS     DEVICE\n", width,
                      "MODEL");
    else
        console_note(STYLE_PLAIN, "No model is loaded.");
    for (size_t i = 0; i < json_length(models); i++) {
        const json_object *row = json_object_array_get_idx(models, i);
        console_print(CONSOLE_OUT, "%-*s  %7s  %7d  %8d  %-10s  %s\n", width, text_of(row, "id"),
                      string_bytes(json_object_get_uint64(json_get(row, "size"))).text,
                      json_object_get_int(json_get(row, "context_length")),
                      json_object_get_int(json_get(row, "requests")), word_expiry(row).text,
                      text_of(row, "device"));
    }
}

int command_ps(int argc, char **argv) {
    ps_settings settings = {"127.0.0.1", getenv("INGLE_API_KEY"), 8000};
    command_line line = {
        .usage = "[FLAGS]",
        .about = "Lists the models that `ingle serve` has loaded, with about the memory that each "
                 "takes, and when it is unloaded if no request comes.",
        .groups = (flag_group[]){{"Flags", ps_flags, &settings}, {0}},
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    json_object *reply = NULL;
    ingle_error error;
    bool ok = ask(&settings, &reply, &error);
    if (ok && settings.as_json)
        ok = console_print_json(json_get(reply, "models"), &error);
    else if (ok)
        print_table(json_get(reply, "models"));
    json_object_put(reply);
    return ok ? EXIT_SUCCESS : console_fail(&error);
}
