#include "server/visit.h"

#include "base/memory.h"
#include "base/system.h"
#include "server/log.h"
#include "server/messages.h"
#include "server/openai.h"
#include "server/writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

/* The longest that the official SDKs will wait. After that they would try again too soon. */
enum { SDK_PATIENCE_SECONDS = 60 };

/* ---- Arriving -------------------------------------------------------------------------------- */

static dialect dialect_of(const httpd_connection *connection) {
    const char *path = httpd_path(connection);
    if (string_starts_with(path, "/api/") && !strstr(path, "/v1/")) /* or a wrong base URL */
        return DIALECT_OLLAMA;
    return string_starts_with(path, "/v1/messages") || httpd_header(connection, "Anthropic-Version")
               ? DIALECT_ANTHROPIC
               : DIALECT_OPENAI;
}

void visit_begin(visit *self, httpd_connection *connection, uint64_t id) {
    *self = (visit){httpd_peer(connection), httpd_method(connection), "-", id,
                    system_seconds(),       dialect_of(connection)};
    char text[17];
    snprintf(text, sizeof text, "%016" PRIx64, id);
    httpd_add_header(connection, "X-Request-Id", text);
    if (self->dialect == DIALECT_ANTHROPIC)
        httpd_add_header(connection, "Request-Id", text);
}

bool visit_is_preflight(const httpd_connection *connection) {
    return strcmp(httpd_method(connection), "OPTIONS") == 0 && httpd_header(connection, "Origin");
}

void visit_answer_preflight(httpd_connection *connection, const route *found) {
    const char *headers = httpd_header(connection, "Access-Control-Request-Headers");
    if (headers)
        httpd_add_header(connection, "Access-Control-Allow-Headers", headers);
    httpd_add_header(connection, "Access-Control-Allow-Methods", route_methods(found).text);
    httpd_add_header(connection, "Access-Control-Allow-Private-Network", "true");
    httpd_add_header(connection, "Access-Control-Max-Age", "600");
    httpd_reply(connection, 200, NULL, &(buffer){0});
}

static gate_request credentials(const httpd_connection *connection, bool needs_key) {
    return (gate_request){
        .host = httpd_header(connection, "Host"),
        .origin = httpd_header(connection, "Origin"),
        .authorization = httpd_header(connection, "Authorization"),
        .api_key = httpd_header(connection, "X-Api-Key"),
        .needs_key = needs_key,
    };
}

/* No route that is open without a key reads a body. */
bool visit_is_welcome(const gate *entrance, const httpd_connection *connection, uint64_t *share) {
    gate_request request = credentials(connection, true);
    gate_pass pass;
    bool ok = gate_admit(entrance, &request, &pass, &(failure){0});
    *share = pass.who.scope;
    return ok;
}

bool visit_admit(visit *self, const gate *entrance, httpd_connection *connection,
                 const route *found, failure *problem) {
    bool is_open = (found && found->needs_no_key) || visit_is_preflight(connection);
    gate_request request = credentials(connection, !is_open);
    request.needs_admin = !is_open && found && found->needs_admin;
    gate_pass pass;
    bool ok = gate_admit(entrance, &request, &pass, problem);
    self->path = found ? found->path : "-";
    self->who = pass.who;
    self->is_free = found && found->is_free;
    httpd_add_header(connection, "Vary", "Origin");
    if (pass.shares_reply) {
        httpd_add_header(connection, "Access-Control-Allow-Origin", request.origin);
        httpd_add_header(connection, "Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
    }
    return ok;
}

/* ---- Limits ---------------------------------------------------------------------------------- */

/* OpenAI gives the time until a reset as Go writes a duration, and Anthropic gives its date. */
static short_string word_reset(dialect spoken, int64_t seconds) {
    short_string words;
    if (spoken == DIALECT_ANTHROPIC)
        return keys_format_time(time(NULL) + seconds);
    if (seconds >= 3600)
        snprintf(words.text, sizeof words.text, "%dh%dm%ds", (int)(seconds / 3600),
                 (int)(seconds / 60 % 60), (int)(seconds % 60));
    else if (seconds >= 60)
        snprintf(words.text, sizeof words.text, "%dm%ds", (int)(seconds / 60), (int)(seconds % 60));
    else
        snprintf(words.text, sizeof words.text, "%ds", (int)seconds);
    return words;
}

static void add_allowance(const visit *self, httpd_connection *connection, const char *unit,
                          const allowance *left) {
    static const char *const parts[] = {"limit", "remaining", "reset"};
    short_string values[] = {{""}, {""}, word_reset(self->dialect, left->reset_seconds)};
    snprintf(values[0].text, sizeof values->text, "%" PRId64, left->limit);
    snprintf(values[1].text, sizeof values->text, "%" PRId64, left->remaining);
    for (size_t i = 0; left->limit && i < COUNT_OF(parts); i++) {
        char name[64];
        if (self->dialect == DIALECT_ANTHROPIC)
            snprintf(name, sizeof name, "anthropic-ratelimit-%s-%s", unit, parts[i]);
        else
            snprintf(name, sizeof name, "x-ratelimit-%s-%s", parts[i], unit);
        httpd_add_header(connection, name, values[i].text);
        if (httpd_header(connection, "Origin"))
            httpd_add_header(connection, "Access-Control-Expose-Headers", name);
    }
}

bool visit_check_limits(visit *self, accounts *books, httpd_connection *connection,
                        failure *problem) {
    if (!self->who.id)
        return true;
    standing now = {0};
    self->account = accounts_admit(books, &self->who, self->is_free, &now, problem);
    self->retry_seconds = now.retry_seconds;
    add_allowance(self, connection, "requests", &now.requests);
    add_allowance(self, connection, "tokens", &now.tokens);
    return self->account != NULL;
}

void visit_charge(visit *self, const job_usage *usage) {
    key_usage *before = &self->charged;
    key_usage more = {0, usage->prompt_tokens - before->prompt_tokens,
                      usage->cached_tokens - before->cached_tokens,
                      usage->generated_tokens - before->generated_tokens};
    if (self->account && (more.prompt_tokens || more.cached_tokens || more.generated_tokens))
        account_charge(self->account, &more);
    key_usage_add(before, &more);
}

/* ---- Leaving --------------------------------------------------------------------------------- */

/* An error's message may quote the request, so only the server's own failures are spelt out. */
void visit_end(visit *self, metrics *counts, const failure *problem, const job_usage *usage) {
    int status = problem ? problem->status : 200;
    if (usage)
        visit_charge(self, usage);
    if (self->account)
        account_leave(self->account);
    self->account = NULL;
    metrics_count_reply(counts, self->path, status);
    char id[17];
    snprintf(id, sizeof id, "%016" PRIx64, self->id);
    const key_usage *used = &self->charged;
    log_field fields[] = {
        {"peer", self->peer, .style = LOG_BARE},
        {"method", self->method, .style = LOG_BARE},
        {"route", self->path, .style = LOG_BARE},
        {"status", .is_number = true, status, .style = LOG_BARE},
        {"id", id},
        {"ms", .is_number = true, (system_seconds() - self->arrived_at) * 1000, 1},
        {"key", *self->who.name ? self->who.name : NULL},
        {"model", self->model},
        {"lora", self->lora},
        {"prompt", .is_number = usage != NULL, (double)used->prompt_tokens},
        {"cached", .is_number = usage != NULL, (double)used->cached_tokens},
        {"generated", .is_number = usage != NULL, (double)used->generated_tokens},
        {"error", problem ? problem->code : NULL},
        {"cause", problem && status >= 500 ? problem->error.message : NULL, .style = LOG_ASIDE},
    };
    log_fields(status >= 500 ? LOG_ERROR : LOG_INFO, "request", fields, COUNT_OF(fields));
}

void visit_refuse(const visit *self, httpd_connection *connection, const failure *problem) {
    char seconds[24];
    snprintf(seconds, sizeof seconds, "%" PRId64, MAX(self->retry_seconds, 1));
    if (problem->status == 401)
        httpd_add_header(connection, "WWW-Authenticate", "Bearer");
    if (problem->status == 429 || strcmp(problem->code, "model_busy") == 0)
        httpd_add_header(connection, "Retry-After", seconds);
    if (self->retry_seconds > SDK_PATIENCE_SECONDS)
        httpd_add_header(connection, "x-should-retry", "false");
    buffer reply = {0};
    if (self->dialect == DIALECT_ANTHROPIC) {
        messages_write_error(&reply, problem, self->id);
    } else if (self->dialect == DIALECT_OLLAMA) {
        buffer_add_string(&reply, "{\"error\":");
        write_string(&reply, problem->error.message);
        buffer_add_byte(&reply, '}');
    } else {
        openai_write_error(&reply, problem, false);
    }
    httpd_reply(connection, problem->status, "application/json", &reply);
}
