/* Requests to the hub, through libcurl: redirects, the token, and trying again. */
#pragma once

#include "hub/hub.h"
#include "hub/settings.h"

typedef struct http_client http_client;

enum { HTTP_VALUE_BYTES = 128 };

/* What the headers said, along all the redirects. Absent ones are empty, or -1. */
typedef struct http_reply {
    long status;        /* 0 if no server answered */
    bool had_token;     /* the request carried one */
    bool token_refused; /* now or earlier, so the request went without it */
    char commit[HTTP_VALUE_BYTES];
    char etag[HTTP_VALUE_BYTES]; /* of the file itself, without quotes */
    char error_code[HTTP_VALUE_BYTES];
    char explanation[256]; /* the server's own words on a refusal */
    int64_t size;          /* of the file itself */
} http_reply;

typedef struct http_request {
    const char *path; /* below the endpoint, and already escaped */
    uint64_t offset;  /* the first byte that is wanted */
    /* Takes the body's bytes from `offset` on. A server that cannot resume starts again at 0.
     * NULL asks for the headers alone. */
    bool (*receive)(void *user, uint64_t offset, const char *bytes, size_t size,
                    ingle_error *error);
    /* May be NULL. Called at least once a second; false cancels the request. */
    bool (*tick)(void *user);
    void *user;
    const char *file; /* without `tick`: the one that a wait is reported for */
    uint64_t end;     /* 0, or the first byte that is not wanted; a server may send it anyway */
} http_request;

/* A `hurried` client gives up on a hub that does not answer its first request at once. */
http_client *http_open(const hub_options *options, bool hurried, ingle_error *error);
void http_close(http_client *client);

/* Succeeds with a status of 2xx. Tries again after a transient failure, from where it stopped,
 * and without the token if the hub refuses that. */
bool http_send(http_client *client, const http_request *request, http_reply *reply,
               ingle_error *error);

/* Percent-encodes all but unreserved characters and those in `kept`. */
hub_path http_escape(const char *text, const char *kept);
