#include "server/server.h"

#include "base/file.h"
#include "base/memory.h"
#include "server/calls.h"
#include "server/key_file.h"
#include "server/log.h"
#include "server/private_folder.h"

#include <event2/thread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static const int stop_signals[] = {SIGTERM, SIGINT};

struct server {
    server_options options;
    gate entrance;
    listener sockets;
    response_store *store;
    accounts *books;
    struct event_base *events;
    struct event *reload;
    /* While it runs. */
    model_manager *models;
    calls work;
    httpd_server *http;
    struct event *signals[COUNT_OF(stop_signals)], *deadline;
    int stops; /* how many stages of stopping have begun */
};

static bool read_keys(const server_options *options, key_ring *ring, ingle_error *error) {
    return (!options->api_key || keys_add(ring, "default", options->api_key, error) ||
            error_prefix(error, "--api-key or INGLE_API_KEY")) &&
           (!options->api_key_file || key_file_read(ring, options->api_key_file, error));
}

/* To open a pipe again would hold up the event loop. */
static bool can_be_read_again(const char *path, ingle_error *error) {
    struct stat status;
    return stat(path, &status) != 0 || S_ISREG(status.st_mode) ||
           error_set(error, INGLE_ERROR_IO, "%s is not a regular file", path);
}

static void on_reload(evutil_socket_t number, short what, void *argument) {
    (void)number;
    (void)what;
    server *self = argument;
    const char *path = self->options.api_key_file;
    key_ring fresh = {0}, *keys = &self->entrance.keys;
    ingle_error error;
    if (!path) {
        log_line(LOG_INFO, "SIGHUP: there is no --api-key-file to read again");
    } else if (can_be_read_again(path, &error) && read_keys(&self->options, &fresh, &error)) {
        for (size_t i = 0; i < keys->count; i++)
            if (!keys_include(&fresh, &keys->keys[i]))
                store_forget(self->store, keys_scope(&keys->keys[i]));
        keys_free(keys);
        *keys = fresh;
        log_line(LOG_INFO, "SIGHUP: read %s again; keys in force: %zu", path, keys->count);
    } else {
        keys_free(&fresh);
        log_line(LOG_ERROR, "SIGHUP: the old keys stay in force: %s", error.message);
    }
}

static void on_library_message(int severity, const char *message) {
    log_line(severity == EVENT_LOG_ERR ? LOG_ERROR : LOG_DEBUG, "libevent: %s", message);
}

/* A SIGHUP that comes while the model loads is kept until the loop runs. */
static bool open_events(server *self) {
    event_set_log_callback(on_library_message);
    struct event_config *config = evthread_use_pthreads() == 0 ? event_config_new() : NULL;
    if (!config)
        return false;
    /* Otherwise calls that keep waking one another would keep the sockets from being polled. */
    event_config_set_max_dispatch_interval(config, &(struct timeval){.tv_usec = 2000}, -1, 0);
    event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER);
    self->events = event_base_new_with_config(config);
    event_config_free(config);
    return self->events && (self->reload = evsignal_new(self->events, SIGHUP, on_reload, self)) &&
           event_add(self->reload, NULL) == 0;
}

/* Makes the database if there is none, so that keys can be created while the server runs. */
static bool open_database(gate *entrance, const char *folder, ingle_error *error) {
    key_db *maker = key_db_new(folder, KEY_DB_CHANGE);
    bool ok =
        (maker && (entrance->database = key_db_new(folder, KEY_DB_READ))) || error_memory(error);
    if (ok) {
        key_db_begin(maker, false);
        ok = key_db_end(maker, true, error);
    }
    bool has_keys = false;
    if (ok) { /* while the maker is there, no other process can lock the reader out */
        key_db_begin(entrance->database, false);
        has_keys =
            key_db_run(entrance->database, "SELECT 1 FROM keys WHERE revoked_at IS NULL", "");
        ok = key_db_end(entrance->database, true, error);
    }
    key_db_free(maker);
    if (ok && !has_keys)
        log_line(LOG_INFO, "no keys yet in %s: `ingle keys create NAME` makes one", folder);
    return ok;
}

static bool open_keys(server *self, ingle_error *error) {
    char *folder = NULL;
    bool ok = read_keys(&self->options, &self->entrance.keys, error) &&
              (!self->options.uses_database || ((folder = key_db_folder(error)) &&
                                                open_database(&self->entrance, folder, error))) &&
              (self->books = accounts_new(folder, self->entrance.database, error));
    free(folder);
    return ok;
}

/* Nobody can read or delete their responses, which would keep a share of the store for ever. */
static bool forget_revoked(server *self, ingle_error *error) {
    key_db *db = self->entrance.database;
    key_db_begin(db, false);
    for (bool has_row = key_db_run(db, "SELECT scope FROM keys WHERE revoked_at IS NOT NULL", "");
         has_row; has_row = key_db_next(db))
        store_forget(self->store, (uint64_t)key_db_integer(db, 0));
    return key_db_end(db, true, error);
}

/* If only the inner folder cannot be made, as on a full disk, the server does without it. */
static bool open_disk_cache(server *self, ingle_error *error) {
    const server_options *options = &self->options;
    if (!private_folder_make(options->disk_cache, error))
        return error_prefix(error, "--disk-cache");
    char *folder = file_join(options->disk_cache, "responses");
    if (!folder)
        return error_memory(error);
    ingle_error fault;
    if (!store_persist(self->store, folder, options->disk_store_bytes, &fault))
        log_line(LOG_ERROR, "responses are kept only in memory: %s", fault.message);
    free(folder);
    return !self->entrance.database || forget_revoked(self, error);
}

static bool set_up(server *self, ingle_error *error) {
    const server_options *options = &self->options;
    gate *entrance = &self->entrance;
    *entrance = (gate){{0}, options->origins, options->hosts, options->host};
    if (!(self->store = store_new(options->store_bytes)) || !open_events(self))
        return error_set(error, INGLE_ERROR_MEMORY, "cannot set up the event loop");
    if (!open_keys(self, error))
        return false;
    bool may_be_public = gate_needs_key(entrance) || options->no_auth;
    bool ok = listener_open(&self->sockets, options->host, options->port, may_be_public, error);
    entrance->is_loopback = self->sockets.is_loopback;
    return ok && (!options->disk_cache || open_disk_cache(self, error));
}

server *server_new(const server_options *options, ingle_error *error) {
    server *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    self->options = *options;
    if (set_up(self, error))
        return self;
    server_free(self);
    return NULL;
}

void server_free(server *self) {
    if (!self)
        return;
    listener_close(&self->sockets);
    keys_free(&self->entrance.keys);
    accounts_free(self->books);
    key_db_free(self->entrance.database);
    store_free(self->store);
    if (self->reload)
        event_free(self->reload);
    if (self->events)
        event_base_free(self->events);
    free(self);
}

/* Each signal or deadline goes one stage further: let replies end, end them, leave. */
static void on_stop(evutil_socket_t number, short what, void *argument) {
    (void)number;
    (void)what;
    server *self = argument;
    double seconds = self->stops == 0 ? self->options.drain_seconds : 1;
    struct timeval delay = httpd_timeval(seconds);
    event_add(self->deadline, &delay);
    if (self->stops == 0) {
        log_line(LOG_INFO, "stopping: requests under way have %g s to end", seconds);
        httpd_drain(self->http);
    } else if (self->stops == 1) {
        calls_abort(&self->work);
    } else {
        event_base_loopbreak(self->events);
    }
    self->stops++;
}

static bool prepare(server *self, ingle_error *error) {
    bool ok = (self->deadline = evtimer_new(self->events, on_stop, self)) != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(stop_signals); i++)
        ok = (self->signals[i] = evsignal_new(self->events, stop_signals[i], on_stop, self)) &&
             event_add(self->signals[i], NULL) == 0;
    return ok || error_set(error, INGLE_ERROR_MEMORY, "cannot set up the event loop");
}

static bool start(server *self, ingle_error *error) {
    const server_options *options = &self->options;
    self->work = (calls){&self->entrance,
                         self->models,
                         self->store,
                         self->events,
                         options->max_queue,
                         .keep_alive_seconds = MIN(options->idle_seconds / 4, 15),
                         .wait_seconds = options->idle_seconds,
                         .books = self->books,
                         .media_hosts = &options->media_hosts,
                         .defaults = options->defaults,
                         .loras = options->loras,
                         .lora_count = options->lora_count};
    model_manager_configure(self->models, options->unload_seconds, options->defaults);
    httpd_options http = {options->max_body_bytes, options->idle_seconds, calls_is_welcome,
                          calls_on_request, &self->work};
    return calls_open(&self->work, error) &&
           (self->http = httpd_open(self->events, &self->sockets, &http, error)) != NULL;
}

/* The signals are let go before the models, so that another ends the wait for a load. */
static void stop(server *self) {
    httpd_close(self->http);
    calls_close(&self->work);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++)
        if (self->signals[i])
            event_free(self->signals[i]);
    model_manager_free(self->models);
    if (self->deadline)
        event_free(self->deadline);
}

static void announce_models(const model_manager *models) {
    const managed_model *only = model_manager_only(models);
    size_t count = 0;
    EACH_MANAGED_MODEL(each, models) {
        count++;
    }
    if (only)
        log_loaded(only->name, only->served.model);
    else if (count)
        log_line(LOG_INFO, "offering %zu model%s, loaded on demand within %s of memory", count,
                 count > 1 ? "s" : "", string_bytes(model_manager_budget_bytes(models)).text);
    else
        log_line(LOG_INFO, "no models yet: `ingle pull` downloads " INGLE_DEFAULT_MODEL
                           ", and `ingle link FOLDER` offers your own");
}

static void announce(const server *self) {
    const char *host = self->options.host;
    bool is_six = strchr(host, ':') != NULL;
    char address[320];
    snprintf(address, sizeof address, "http://%s%s%s:%d", is_six ? "[" : "", host,
             is_six ? "]" : "", self->sockets.port);
    announce_models(self->models);
    log_line(LOG_INFO, "listening on %s/v1 (%s), with a chat page at %s/", address,
             gate_needs_key(&self->entrance) ? "a key is needed"
             : self->entrance.is_loopback    ? "for this machine alone"
                                             : "open to anyone who can reach it",
             address);
}

/* Also cleans up if the model manager could not be made. */
static bool run(server *self, ingle_error *error) {
    bool ok = self->models && start(self, error);
    if (ok) {
        announce(self);
        ok = event_base_dispatch(self->events) >= 0 ||
             error_set(error, INGLE_ERROR_IO, "the event loop has failed");
    }
    stop(self);
    return ok;
}

bool server_run(server *self, ingle_model *model, const char *model_name,
                const ingle_model_options *options, ingle_error *error) {
    if (prepare(self, error))
        self->models = model_manager_of_one(model, model_name, self->options.model_source, options,
                                            self->events, self->store, error);
    else
        ingle_model_free(model);
    return run(self, error);
}

bool server_run_cache(server *self, const ingle_model_options *options, uint64_t budget_bytes,
                      ingle_error *error) {
    catalog_rules rules;
    if (catalog_make_rules(options, budget_bytes, &rules, error) && prepare(self, error))
        self->models = model_manager_of_cache(&rules, self->events, self->store, error);
    return run(self, error);
}
