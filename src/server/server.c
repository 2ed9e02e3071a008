#include "server/server.h"

#include "base/memory.h"
#include "server/calls.h"
#include "server/log.h"

#include <event2/thread.h>
#include <signal.h>
#include <string.h>
#include <time.h>

static const int stop_signals[] = {SIGTERM, SIGINT};

struct server {
    server_options options;
    gate entrance;
    listener sockets;
    /* While it runs. */
    served_model served;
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

static bool start(server *self, ingle_error *error) {
    const server_options *options = &self->options;
    self->served.store = store_new(options->store_bytes, self->entrance.keys.count);
    if (!self->served.store || !open_events(self))
        return error_set(error, INGLE_ERROR_MEMORY, "cannot set up the event loop");
    self->work = (calls){&self->entrance, &self->served, self->events, options->max_queue,
                         .keep_alive_seconds = MIN(options->idle_seconds / 4, 15)};
    httpd_options http = {options->max_body_bytes, options->idle_seconds, calls_on_request,
                          calls_on_refusal, &self->work};
    return calls_open(&self->work, error) &&
           (self->http = httpd_open(self->events, &self->sockets, &http, error)) != NULL;
}

static void stop(server *self) {
    httpd_close(self->http);
    calls_close(&self->work);
    store_free(self->served.store);
    for (size_t i = 0; i < COUNT_OF(self->signals); i++)
        if (self->signals[i])
            event_free(self->signals[i]);
    if (self->deadline)
        event_free(self->deadline);
    if (self->events)
        event_base_free(self->events);
}

static void announce(const server *self) {
    const ingle_model_info *info = ingle_model_describe(self->served.model);
    const char *host = self->options.host;
    bool is_six = strchr(host, ':') != NULL;
    log_line(LOG_INFO, "loaded %s: %s on %s, a window of %d tokens, a cache of up to %s",
             self->served.name, info->format, info->device, info->context,
             string_bytes(info->cache_bytes).text);
    log_line(LOG_INFO, "listening on http://%s%s%s:%d/v1 (%s)", is_six ? "[" : "", host,
             is_six ? "]" : "", self->sockets.port,
             self->entrance.keys.count    ? "a key is needed"
             : self->entrance.is_loopback ? "for this machine alone"
                                          : "open to anyone who can reach it");
}

bool server_run(server *self, ingle_model *model, const char *model_name, ingle_error *error) {
    self->served = (served_model){model, model_name, time(NULL)};
    bool ok = start(self, error);
    if (ok) {
        announce(self);
        ok = event_base_dispatch(self->events) >= 0 ||
             error_set(error, INGLE_ERROR_IO, "the event loop has failed");
    }
    stop(self);
    return ok;
}
