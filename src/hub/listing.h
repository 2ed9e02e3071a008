/* Asking the hub which commit a revision is at, and which files that has. */
#pragma once

#include "hub/download.h"

typedef struct fetch {
    hub_repository *repository;
    const char *tag; /* of a GGUF, or "" */
    const hub_options *options;
    http_client *client;
    json_object *description; /* of the commit; NULL from a mirror that only serves files */
    json_object *listing;     /* within it: [{"rfilename": ...}, ...] */
    hub_file *queue;          /* the files to download next */
    size_t queue_count;
    size_t queue_capacity;
} fetch;

void fetch_close(fetch *job);

/* Sets the description, the listing and the repository's commit. */
bool listing_open(fetch *job, ingle_error *error);
/* Never NULL. It has not been checked. */
const char *listing_name(const fetch *job, size_t index);
bool listing_has(const fetch *job, const char *name);

/* Asks for a file's headers. That there is no such file is not a failure. */
bool listing_ask(fetch *job, const char *revision, const char *name, http_reply *reply,
                 ingle_error *error);
/* For an answer that lacks what a hub's would have. */
bool listing_refuse_server(const char *lacking, ingle_error *error);
