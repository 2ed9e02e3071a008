/* The HTTP server. Open the log first. */
#pragma once

#include "server/gate.h"
#include "server/job.h"

typedef struct server_options {
    const char *host;
    int32_t port;             /* 0: any that is free */
    const char *api_key;      /* or NULL */
    const char *api_key_file; /* or NULL */
    bool uses_database;       /* of keys */
    bool no_auth;
    name_list origins, hosts;
    name_list media_hosts; /* that images may be fetched from */
    uint64_t max_body_bytes;
    uint64_t store_bytes;
    const char *disk_cache;    /* or NULL */
    uint64_t disk_store_bytes; /* of it, for stored responses */
    int32_t max_queue;
    double idle_seconds;
    double drain_seconds;
    double unload_seconds;    /* for which an idle model stays loaded; may be INFINITY */
    const char *model_source; /* what the model that server_run is to get was loaded from */
    job_defaults defaults;
    const ingle_lora *loras; /* of the model that server_run is to get */
    size_t lora_count;
} server_options;

typedef struct server server;

/* Reads the keys and takes the port, so that a mistake shows before a model has been loaded. The
 * options' strings must outlive the server. From now on, SIGHUP rereads the keys. */
server *server_new(const server_options *options, ingle_error *error);
/* Serves until SIGTERM or SIGINT has come and the requests under way have ended. Takes over
 * `model`, which was loaded with `options`. */
bool server_run(server *self, ingle_model *model, const char *model_name,
                const ingle_model_options *options, ingle_error *error);
/* The same with every model in the local cache, loaded on demand. A budget of 0 is the default. */
bool server_run_cache(server *self, const ingle_model_options *options, uint64_t budget_bytes,
                      ingle_error *error);
void server_free(server *self);
