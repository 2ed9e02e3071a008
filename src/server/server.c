#include "server/server.h"

#include "base/memory.h"
#include "server/calls.h"
#include "server/log.h"

#include <event2/thread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static const int stop_signals[] = {SIGTERM, SIGINT};

struct server {
    server_options options;
    gate entrance;
    listener sockets;
    /* While it runs. */
    response_store *store;
    shelf *models;
    struct event_base *events;
    calls work;
    httpd_server *http;
    struct event *signals[COUNT_OF(stop_signals)], *deadline;
    int stops; /* how many stages of stopping have begun */
};

static bool set_up(server *self, ingle_error *error) {
    const server_options *options = &self->options;
    gate *entrance = &self->entrance;
    *entrance = (gate){{0}, options->origins, options->hosts, options->host};
    if (options->api_key && !keys_add(&entrance->keys, "default", options->api_key, error))
        return false;
    if (options->api_key_file && !keys_read_file(&entrance->keys, options->api_key_file, error))
        return false;
    bool may_be_public = entrance->keys.count > 0 || options->no_auth;
    bool ok = listener_open(&self->sockets, options->host, options->port, may_be_public, error);
    entrance->is_loopback = self->sockets.is_loopback;
    return ok;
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

static void on_library_message(int severity, const char *message) {
    log_line(severity == EVENT_LOG_ERR ? LOG_ERROR : LOG_DEBUG, "libevent: %s", message);
}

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
    if (!self->events || !(self->deadline = evtimer_new(self->events, on_stop, self)))
        return false;
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        self->signals[i] = evsignal_new(self->events, stop_signals[i], on_stop, self);
        if (!self->signals[i] || event_add(self->signals[i], NULL) != 0)
            return false;
    }
    return true;
}

static bool prepare(server *self, ingle_error *error) {
    self->store = store_new(self->options.store_bytes, self->entrance.keys.count);
    return (self->store && open_events(self)) ||
           error_set(error, INGLE_ERROR_MEMORY, "cannot set up the event loop");
}

static bool start(server *self, ingle_error *error) {
    const server_options *options = &self->options;
    self->work = (calls){&self->entrance,
                         self->models,
                         self->store,
                         self->events,
                         options->max_queue,
                         .keep_alive_seconds = MIN(options->idle_seconds / 4, 15),
                         .defaults = options->defaults};
    httpd_options http = {options->max_body_bytes, options->idle_seconds, calls_on_request,
                          calls_on_refusal, &self->work};
    return calls_open(&self->work, error) &&
           (self->http = httpd_open(self->events, &self->sockets, &http, error)) != NULL;
}

/* The signals are let go before the models, so that another ends the wait for a load. */
static void stop(server *self) {
    httpd_close(self->http);
    calls_close(&self->work);
    store_free(self->store);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++)
        if (self->signals[i])
            event_free(self->signals[i]);
    shelf_free(self->models);
    if (self->deadline)
        event_free(self->deadline);
    if (self->events)
        event_base_free(self->events);
}

static void announce_models(const shelf *models) {
    const shelf_model *only = shelf_only(models);
    size_t count = 0;
    SHELF_EACH(each, models) {
        count++;
    }
    if (only)
        log_loaded(only->name, only->served.model);
    else if (count)
        log_line(LOG_INFO, "offering %zu model%s, loaded on demand within %s of memory", count,
                 count > 1 ? "s" : "", string_bytes(shelf_budget_bytes(models)).text);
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
             self->entrance.keys.count    ? "a key is needed"
             : self->entrance.is_loopback ? "for this machine alone"
                                          : "open to anyone who can reach it",
             address);
}

/* Also cleans up if the shelf could not be made. */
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

bool server_run(server *self, ingle_model *model, const char *model_name, ingle_error *error) {
    if (prepare(self, error))
        self->models = shelf_of_one(model, model_name, self->store, error);
    return run(self, error);
}

bool server_run_cache(server *self, const ingle_model_options *options, uint64_t budget_bytes,
                      ingle_error *error) {
    catalog_rules rules;
    if (catalog_make_rules(options, budget_bytes, &rules, error) && prepare(self, error))
        self->models = shelf_of_cache(&rules, self->events, self->store, error);
    return run(self, error);
}
