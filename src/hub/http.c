#include "hub/http.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum {
    MAX_REDIRECTS = 10,
    MAX_ATTEMPTS = 6, /* in a row that bring no new byte */
    FIRST_PAUSE_MS = 250,
    MAX_PAUSE_SECONDS = 600, /* the hub counts requests in windows of five minutes */
    CONNECT_SECONDS = 10,
    HURRIED_SECONDS = 3,
    SILENCE_SECONDS = 30,
};

struct http_client {
    CURL *curl;
    const hub_options *options;
    hub_path endpoint;
    hub_path origin;                  /* of the endpoint: the one place that gets the token */
    struct curl_slist *authorization; /* NULL without a token */
    bool token_refused;
    bool hurried;
    bool reached; /* a server has answered, so a failure to connect may pass */
    char cause[CURL_ERROR_SIZE];
};

/* One attempt at a request. */
typedef struct exchange {
    http_client *client;
    const http_request *request;
    http_reply *reply;
    ingle_error *error;
    uint64_t offset; /* of the next byte of the body */
    hub_path origin; /* of the latest hop */
    bool linked_etag, linked_size;
    bool stopped;       /* a callback has failed and filled `error` */
    bool sent_token;    /* on the latest hop */
    long pause_seconds; /* that the server asks for */
} exchange;

hub_path http_escape(const char *text, const char *kept) {
    hub_path escaped = {""};
    for (size_t size = 0; *text && size + 4 <= sizeof escaped.text; text++) {
        uint8_t byte = (uint8_t)*text;
        bool plain = byte < 0x80 && (isalnum(byte) || strchr("-._~", byte) || strchr(kept, byte));
        size += (size_t)snprintf(escaped.text + size, 4, plain ? "%c" : "%%%02X", byte);
    }
    return escaped;
}

/* Finds "scheme://host:port". Fails for any scheme but HTTP's. */
static bool read_origin(const char *text, hub_path *origin) {
    CURLU *url = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool ok = url && curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK &&
              curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
              curl_url_get(url, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
              curl_url_get(url, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
              (strcmp(scheme, "https") == 0 || strcmp(scheme, "http") == 0);
    if (ok)
        *origin = hub_path_format("%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(url);
    return ok;
}

/* ---- libcurl's callbacks --------------------------------------------------------------------- */

static void copy_etag(http_reply *reply, const char *value) {
    value += strspn(value, "W/\"");
    snprintf(reply->etag, sizeof reply->etag, "%.*s", (int)strcspn(value, "\""), value);
}

static void ask_pause(exchange *call, long seconds) {
    call->pause_seconds = MAX(call->pause_seconds, seconds);
}

/* A number of seconds, or a date. */
static void read_retry_after(exchange *call, const char *value) {
    ask_pause(call, isdigit((unsigned char)*value)
                        ? strtol(value, NULL, 10)
                        : (long)(curl_getdate(value, NULL) - time(NULL)));
}

/* A list such as `"api";r=0;t=55`: each quota has `r` requests left for the next `t` seconds. */
static void read_rate_limit(exchange *call, const char *value) {
    long left = 0, seconds = 0;
    while (*value) {
        value += strspn(value, ",; \t");
        if (string_starts_with(value, "r="))
            left = strtol(value + 2, NULL, 10);
        if (string_starts_with(value, "t="))
            seconds = strtol(value + 2, NULL, 10);
        value += strcspn(value, ",;");
        if (*value == ';')
            continue;
        if (!left && seconds > 0)
            ask_pause(call, MIN(seconds, INT32_MAX - 1) + 1); /* `t` is rounded down */
        left = seconds = 0;
    }
}

static void read_header(exchange *call, const char *name, const char *value) {
    http_reply *reply = call->reply;
    bool is_final = reply->status / 100 == 2;
    if (strcasecmp(name, "X-Repo-Commit") == 0) {
        snprintf(reply->commit, sizeof reply->commit, "%s", value);
    } else if (strcasecmp(name, "X-Error-Code") == 0) {
        snprintf(reply->error_code, sizeof reply->error_code, "%s", value);
    } else if (strcasecmp(name, "X-Error-Message") == 0) {
        snprintf(reply->explanation, sizeof reply->explanation, "%s", value);
    } else if (strcasecmp(name, "X-Linked-Etag") == 0) {
        copy_etag(reply, value);
        call->linked_etag = true;
    } else if (strcasecmp(name, "ETag") == 0 && is_final && !call->linked_etag) {
        copy_etag(reply, value);
    } else if (strcasecmp(name, "X-Linked-Size") == 0) {
        reply->size = strtoll(value, NULL, 10);
        call->linked_size = true;
    } else if (strcasecmp(name, "Content-Length") == 0 && is_final && !call->linked_size) {
        reply->size = strtoll(value, NULL, 10);
    } else if (strcasecmp(name, "Retry-After") == 0) {
        read_retry_after(call, value);
    } else if (strcasecmp(name, "RateLimit") == 0 && reply->status == 429) {
        read_rate_limit(call, value);
    }
}

static size_t on_header(char *bytes, size_t unit, size_t count, void *user) {
    exchange *call = user;
    curl_easy_getinfo(call->client->curl, CURLINFO_RESPONSE_CODE, &call->reply->status);
    call->client->reached = true;
    if (call->reply->status == 200) /* rather than 206: the whole body follows */
        call->offset = 0;
    char line[512];
    snprintf(line, sizeof line, "%.*s", (int)(unit * count), bytes);
    line[strcspn(line, "\r\n")] = '\0';
    char *value = strchr(line, ':');
    if (value) {
        *value++ = '\0';
        read_header(call, line, value + strspn(value, " \t"));
    }
    return unit * count;
}

/* A proxy or a mirror that refuses often says why in a line of plain text. */
static void read_explanation(http_reply *reply, const char *bytes, size_t size) {
    while (size && isspace((unsigned char)bytes[size - 1]))
        size--;
    if (!*reply->explanation && size < sizeof reply->explanation && !memchr(bytes, '<', size))
        snprintf(reply->explanation, sizeof reply->explanation, "%.*s", (int)size, bytes);
}

static size_t on_body(char *bytes, size_t unit, size_t count, void *user) {
    exchange *call = user;
    const http_request *request = call->request;
    size_t size = unit * count;
    if (call->reply->status >= 400) {
        read_explanation(call->reply, bytes, size);
        return 0; /* the rest is of no use, and need not end */
    }
    if (call->reply->status / 100 != 2)
        return size;
    call->stopped = !request->receive(request->user, call->offset, bytes, size, call->error);
    call->offset += size;
    return call->stopped ? 0 : size;
}

static bool may_continue(exchange *call) {
    if (!call->stopped && call->request->tick && !call->request->tick(call->request->user)) {
        error_write(call->error, INGLE_ERROR_CANCELLED, "the download was cancelled");
        call->stopped = true;
    }
    return !call->stopped;
}

static int on_progress(void *user, curl_off_t down_total, curl_off_t down, curl_off_t up_total,
                       curl_off_t up) {
    (void)down_total, (void)down, (void)up_total, (void)up;
    return !may_continue(user);
}

/* ---- Clients --------------------------------------------------------------------------------- */

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

/* libcurl reads the proxy variables itself, but leaves these to its callers. */
static void set_certificates(CURL *curl) {
    static const char *const names[] = {"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"};
    const char *bundle = NULL, *folder = hub_variable("SSL_CERT_DIR");
    for (size_t i = 0; !bundle && i < COUNT_OF(names); i++)
        bundle = hub_variable(names[i]);
    if (bundle) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
        curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, bundle);
    }
    if (folder) {
        curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
        curl_easy_setopt(curl, CURLOPT_PROXY_CAPATH, folder);
    }
}

static void set_options(http_client *client) {
    CURL *curl = client->curl;
    const char *timeout = hub_variable("HF_HUB_DOWNLOAD_TIMEOUT");
    long silence = timeout ? strtol(timeout, NULL, 10) : 0;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "ingle/" INGLE_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->cause);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                     silence > 0 ? MIN(silence, 86400) : SILENCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    set_certificates(curl);
}

static bool prepare(http_client *client, ingle_error *error) {
    client->endpoint = hub_endpoint();
    if (!read_origin(client->endpoint.text, &client->origin))
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "HF_ENDPOINT must be a URL that starts with https:// or http://");
    char token[HUB_MAX_TOKEN_BYTES], header[HUB_MAX_TOKEN_BYTES + 32];
    if (!hub_token(token, error))
        return false;
    snprintf(header, sizeof header, "Authorization: Bearer %s", token);
    client->authorization = *token ? curl_slist_append(NULL, header) : NULL;
    client->curl = curl_easy_init();
    if (!client->curl || (*token && !client->authorization))
        return error_memory(error);
    set_options(client);
    return true;
}

http_client *http_open(const hub_options *options, bool hurried, ingle_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    http_client *client = mem_array(1, sizeof *client);
    if (!(client ? prepare(client, error) : error_memory(error))) {
        http_close(client);
        return NULL;
    }
    client->options = options;
    client->hurried = hurried;
    return client;
}

void http_close(http_client *client) {
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->authorization);
    free(client);
}

/* ---- Requests -------------------------------------------------------------------------------- */

static CURLcode send_hop(exchange *call, const char *url) {
    http_client *client = call->client;
    CURL *curl = client->curl;
    if (!read_origin(url, &call->origin))
        return CURLE_UNSUPPORTED_PROTOCOL;
    bool is_hub = strcasecmp(call->origin.text, client->origin.text) == 0;
    call->reply->status = 0;
    call->sent_token = is_hub && client->authorization && !client->token_refused;
    call->reply->had_token |= call->sent_token;
    uint64_t end = call->request->end;
    char range[48];
    snprintf(range, sizeof range, end ? "%" PRIu64 "-%" PRIu64 : "%" PRIu64 "-", call->offset,
             end - 1);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, call->sent_token ? client->authorization : NULL);
    curl_easy_setopt(curl, call->request->receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, call->offset || end ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT,
                     client->hurried && !client->reached ? (long)HURRIED_SECONDS : 0L);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, call);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, call);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, call);
    CURLcode code = curl_easy_perform(curl);
    return call->reply->status >= 400 ? CURLE_HTTP_RETURNED_ERROR : code;
}

/* Redirects are followed here, because older releases of libcurl pass the token on to another port
 * or scheme of the same host. */
static CURLcode send_once(exchange *call) {
    *call->reply = (http_reply){.size = -1, .token_refused = call->client->token_refused};
    call->client->cause[0] = '\0';
    hub_path first = hub_path_format("%s/%s", call->client->endpoint.text, call->request->path);
    char *url = first.text;
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        CURLcode code = send_hop(call, url);
        if (code != CURLE_OK || call->reply->status / 100 == 2)
            return code;
        if (!call->request->receive && call->linked_etag && call->linked_size)
            return CURLE_OK; /* the hub has described the file; its storage would add nothing */
        url = NULL;
        curl_easy_getinfo(call->client->curl, CURLINFO_REDIRECT_URL, &url);
        if (!url)
            return CURLE_HTTP_RETURNED_ERROR;
    }
    return CURLE_TOO_MANY_REDIRECTS;
}

static bool is_transient(const exchange *call, CURLcode code) {
    long status = call->reply->status;
    switch (code) {
    case CURLE_HTTP_RETURNED_ERROR:
        return !call->client->hurried &&
               (status == 408 || status == 429 || (status >= 500 && status != 501));
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
        return call->client->reached || !call->client->hurried;
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_OPERATION_TIMEDOUT:
        return call->client->reached; /* somebody with no network should hear so at once */
    default:
        return false;
    }
}

static bool back_off(exchange *call, int failures) {
    double seconds = (FIRST_PAUSE_MS << (failures - 1)) / 1000.0;
    double end = system_seconds() + MAX(seconds, (double)call->pause_seconds);
    const hub_options *options = call->client->options;
    if (call->pause_seconds)
        hub_notify(options, "The hub %s, so ingle waits %ld s and tries again.",
                   call->reply->status == 429 ? "has reached its rate limit for you" : "is busy",
                   call->pause_seconds);
    while (system_seconds() < end) {
        if (!(call->request->tick ? may_continue(call)
                                  : hub_may_continue(options, call->request->file, 0, call->error)))
            return false;
        poll(NULL, 0, 50);
    }
    return true;
}

/* A token that has expired must not keep its owner from public models. */
static bool drop_token(const exchange *call) {
    if (call->reply->status != 401 || !call->sent_token)
        return false;
    call->client->token_refused = true;
    hub_notify(call->client->options,
               "The hub refused your token, which may have expired, so ingle goes on without it. "
               "Set HF_TOKEN to another, or run `hf auth login`.");
    return true;
}

static bool explain_failure(const exchange *call, CURLcode code) {
    const http_reply *reply = call->reply;
    if (code == CURLE_HTTP_RETURNED_ERROR)
        return error_set(call->error, INGLE_ERROR_NETWORK, "%s answered HTTP %ld%s%s%s%s",
                         call->origin.text, reply->status, *reply->explanation ? " (" : "",
                         reply->explanation, *reply->explanation ? ")" : "",
                         reply->status == 429 || reply->status >= 500 ? "; try again later" : "");
    bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    return error_set(call->error, INGLE_ERROR_NETWORK, "the request to %s failed (%s); %s",
                     call->origin.text,
                     *call->client->cause ? call->client->cause : curl_easy_strerror(code),
                     untrusted ? "set CURL_CA_BUNDLE to a file of the certificates that you trust"
                               : "check the network, HTTPS_PROXY and HF_ENDPOINT, and try again");
}

bool http_send(http_client *client, const http_request *request, http_reply *reply,
               ingle_error *error) {
    uint64_t offset = request->offset, furthest = offset;
    for (int failures = 1;; failures++) {
        exchange call = {client, request, reply, error, .offset = offset};
        CURLcode code = send_once(&call);
        if (call.stopped || code == CURLE_OK)
            return !call.stopped;
        offset = call.offset;
        if (offset > furthest) {
            furthest = offset;
            failures = 1;
        }
        if (drop_token(&call))
            continue;
        if (!is_transient(&call, code) || failures >= MAX_ATTEMPTS ||
            call.pause_seconds > MAX_PAUSE_SECONDS)
            return explain_failure(&call, code);
        if (!back_off(&call, failures))
            return false;
    }
}
