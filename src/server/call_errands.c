/* Calls that unload, show, download or delete a model. Each step sets the next, which is taken when
 * `prepared` is activated. */
#include "base/memory.h"
#include "server/call.h"
#include "server/download.h"
#include "server/log.h"
#include "server/ollama.h"
#include "server/ollama_models.h"

#include <string.h>

enum { MAX_DOWNLOADS = 4 };

static void refuse(call *self) {
    call_fail(self, &self->work.problem);
}

/* Goes on once the catalog is up to date. */
static void look(call *self, void (*next_step)(call *self)) {
    self->next_step = next_step;
    if (model_manager_only(self->owner->models))
        event_active(self->prepared, EV_TIMEOUT, 0);
    else
        call_enter_manager(self);
}

static const char *lora_of(const call *self) {
    const char *name = self->ticket.name;
    return job_find_lora(self->owner->loras, self->owner->lora_count, name, strlen(name));
}

static managed_model *find_model(call *self) {
    const model_manager *models = self->owner->models;
    failure *problem = &self->work.problem;
    managed_model *model = model_manager_find(models, self->ticket.name, problem);
    return caller_check_model(&self->about.who, models, model ? model->name : NULL, lora_of(self),
                              problem)
               ? model
               : NULL;
}

/* The catalog may be replaced while a worker is at it. */
static bool keep_subject(call *self, const catalog_entry *entry) {
    return (self->subject = mem_copy(entry, 1, sizeof *entry)) ||
           failure_memory(&self->work.problem);
}

static bool serves_cache(call *self) {
    return !model_manager_only(self->owner->models) ||
           failure_set(&self->work.problem, 409, "one_model",
                       "this server was started with one model, and so downloads and deletes none; "
                       "start it without --model");
}

/* ---- Unloading ------------------------------------------------------------------------------- */

static bool mark_to_unload(call *self) {
    if (!self->about.who.is_admin)
        return failure_set(&self->work.problem, 403, "admin_only",
                           "only an admin may unload a model; see `ingle keys create --admin`");
    managed_model *model = find_model(self);
    if (!model)
        return false;
    model_manager_set_stay(self->owner->models, model, 0);
    ollama_write_moved(&self->work, *self->ticket.name ? self->ticket.name : model->name, "unload");
    return true;
}

static void unload(call *self) {
    (mark_to_unload(self) ? call_succeed : refuse)(self);
}

/* ---- Showing --------------------------------------------------------------------------------- */

static void show_unloaded(void *argument) {
    call *self = argument;
    job *work = &self->work;
    ingle_model *text = catalog_entry_load_text(
        self->subject, model_manager_rules(self->owner->models), &work->problem.error);
    if (text)
        ollama_write_show(&work->output, self->subject, text, work->defaults);
    else
        failure_write(&work->problem, 500, "model_not_loaded", NULL);
    catalog_entry_unload(text);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

static void show(call *self) {
    job *work = &self->work;
    const managed_model *model = find_model(self);
    if (model && managed_model_is_usable(model)) {
        ollama_write_show(&work->output, model->latest, model->served.model, work->defaults);
        call_succeed(self);
    } else if (model && keep_subject(self, model->latest)) {
        self->next_step = call_succeed;
        call_hand_over(self, self->owner->compilers, show_unloaded, true);
    } else {
        refuse(self);
    }
}

/* ---- Downloading ----------------------------------------------------------------------------- */

static void *run_download(void *argument) {
    call *self = argument;
    download_run(self->pull, self->ticket.name, &self->work.problem);
    event_active(self->prepared, EV_TIMEOUT, 0);
    return NULL;
}

static void send_lines(call *self) {
    buffer lines = {0};
    if (self->pull)
        download_take_lines(self->pull, &lines);
    if (self->work.stream)
        call_send(self, &lines);
    buffer_free(&lines);
}

void errands_send_progress(call *self) {
    if (httpd_unsent_bytes(self->connection) < CALL_MAX_UNSENT_BYTES)
        send_lines(self);
}

static void end_pull(call *self) {
    job *work = &self->work;
    if (self->pull)
        log_line(LOG_INFO, "downloaded %s", self->ticket.name);
    send_lines(self);
    buffer_add_string(&work->output, "{\"status\":\"success\"}\n");
    if (work->stream)
        call_send(self, &work->output);
    call_succeed(self);
}

/* Apps pull a model to be sure of it, also where there is nothing that we could download. */
static bool is_there(const call *self) {
    const char *name = self->ticket.name;
    const managed_model *only = model_manager_only(self->owner->models);
    if (only)
        return lora_of(self) || job_names_match(name, only->name);
    const catalog_entry *entry = model_manager_match(self->owner->models, name);
    return entry && !entry->fault.status && (*entry->tool || entry->is_linked);
}

static bool start_download(call *self) {
    job *work = &self->work;
    int count = 0;
    const call *each;
    TAILQ_FOREACH(each, &self->owner->all, link) {
        count += each->pull && each->connection;
    }
    if (count >= MAX_DOWNLOADS)
        return failure_set(&work->problem, 429, "server_busy",
                           "the limit of %d downloads are under way; try again when one has ended",
                           MAX_DOWNLOADS);
    self->next_step = end_pull;
    return download_check_name(self->ticket.name, &work->problem) &&
           ((self->pull = download_new(&work->is_cancelled, call_wake, self)) ||
            failure_memory(&work->problem)) &&
           call_start_thread(self, run_download);
}

static void pull(call *self) {
    if (is_there(self))
        end_pull(self);
    else if (!serves_cache(self) || !start_download(self))
        refuse(self);
}

/* ---- Deleting -------------------------------------------------------------------------------- */

/* A repository takes its quantizations with it. */
static bool goes_with(const catalog_entry *entry, const char *name) {
    size_t size = strlen(entry->name);
    return strncmp(name, entry->name, size) == 0 && (!name[size] || strchr(":@", name[size]));
}

static bool check_unused(call *self, const catalog_entry *entry) {
    const call *each;
    TAILQ_FOREACH(each, &self->owner->all, link) {
        const managed_model *used = each->ticket.model;
        bool is_pulled =
            each->pull && model_manager_match(self->owner->models, each->ticket.name) == entry;
        if (each->connection && (is_pulled || (used && goes_with(entry, used->name))))
            return failure_set(&self->work.problem, 409, "model_in_use",
                               "%s is %s; delete it when that has ended", entry->name,
                               is_pulled ? "being downloaded" : "answering");
    }
    return true;
}

static bool choose_to_delete(call *self) {
    failure *problem = &self->work.problem;
    const model_manager *models = self->owner->models;
    const catalog_entry *entry = model_manager_match(models, self->ticket.name);
    if (!caller_check_model(&self->about.who, models, entry ? entry->name : NULL, NULL, problem))
        return false;
    if (!entry)
        return failure_set(problem, 404, "model_not_found", "model '%s' not found",
                           self->ticket.name);
    if (*entry->tool)
        return failure_set(problem, 400, "invalid_value",
                           "%s belongs to %s, whose files ingle never changes; delete it there",
                           entry->name, entry->tool);
    return check_unused(self, entry) && keep_subject(self, entry);
}

static void remove_files(void *argument) {
    call *self = argument;
    failure *problem = &self->work.problem;
    if (ingle_remove(self->subject->name, NULL, &problem->error))
        log_line(LOG_INFO, "deleted %s", self->subject->name);
    else
        failure_write(problem, 409, "not_deleted", NULL);
    event_active(self->prepared, EV_TIMEOUT, 0);
}

/* The model manager unloads what it no longer finds. */
static void end_delete(call *self) {
    buffer_add_string(&self->work.output, "{}");
    look(self, call_succeed);
}

static void delete_model(call *self) {
    if (!serves_cache(self) || !choose_to_delete(self)) {
        refuse(self);
        return;
    }
    self->next_step = end_delete;
    call_hand_over(self, self->owner->clerks, remove_files, true);
}

/* ---- All of them ----------------------------------------------------------------------------- */

void errands_advance(call *self) {
    static void (*const first_steps[])(call *) = {[ERRAND_UNLOAD] = unload,
                                                  [ERRAND_SHOW] = show,
                                                  [ERRAND_PULL] = pull,
                                                  [ERRAND_DELETE] = delete_model};
    if (self->work.problem.status)
        refuse(self);
    else if (self->next_step)
        self->next_step(self);
    else
        look(self, first_steps[self->work.errand]);
}

void errands_free(call *self) {
    download_free(self->pull);
    free(self->subject);
}
