#include "server/download.h"

#include "base/memory.h"
#include "server/ollama_models.h"
#include "server/writer.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <strings.h>

enum { MAX_UNREAD_BYTES = 64000 };

struct download {
    pthread_mutex_t lock;
    const atomic_bool *is_cancelled;
    void (*notify)(void *user);
    void *user;
    buffer lines;
};

static bool has_host(const char *name) {
    static const char *const starts[] = {"hf.co/", "huggingface.co/", "www.huggingface.co/",
                                         "hf://",  "https://",        "http://"};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (strncasecmp(name, starts[i], strlen(starts[i])) == 0)
            return true;
    return false;
}

bool download_check_name(const char *name, failure *problem) {
    if (strchr(name, '/') && !strchr("/.~", *name) && !strstr(name, ".."))
        return true;
    return failure_set(
        problem, 404, "model_not_found",
        "model '%s' not found: ingle downloads from Hugging Face, so give an id such "
        "as " INGLE_DEFAULT_MODEL " or hf.co/unsloth/Qwen3-4B-GGUF:Q4_K_M",
        name);
}

download *download_new(const atomic_bool *is_cancelled, void (*notify)(void *user), void *user) {
    download *self = mem_array(1, sizeof *self);
    if (self)
        *self = (download){PTHREAD_MUTEX_INITIALIZER, is_cancelled, notify, user};
    return self;
}

void download_free(download *self) {
    if (!self)
        return;
    pthread_mutex_destroy(&self->lock);
    buffer_free(&self->lines);
    free(self);
}

void download_take_lines(download *self, buffer *lines) {
    pthread_mutex_lock(&self->lock);
    *lines = self->lines;
    self->lines = (buffer){0};
    pthread_mutex_unlock(&self->lock);
}

/* A client that does not read misses lines, and the download goes on. */
static void add_line(download *self, buffer *line) {
    pthread_mutex_lock(&self->lock);
    if (self->lines.size < MAX_UNREAD_BYTES)
        write_moved(&self->lines, line);
    pthread_mutex_unlock(&self->lock);
    buffer_free(line);
    self->notify(self->user);
}

static void on_notice(void *self, const char *text) {
    buffer line = {0};
    buffer_add_string(&line, "{\"status\":");
    write_string(&line, text);
    buffer_add_string(&line, "}\n");
    add_line(self, &line);
}

/* Clients keep a bar for each digest, so the file's name will do for that. */
static bool on_progress(void *argument, const char *file, uint64_t done_bytes,
                        uint64_t total_bytes) {
    download *self = argument;
    if (total_bytes > 0) {
        buffer line = {0};
        buffer_add_string(&line, "{\"status\":\"pulling ");
        write_escaped(&line, file, strlen(file));
        buffer_add_string(&line, "\",\"digest\":\"sha256:");
        ollama_add_digest(&line, file, 0);
        buffer_add_format(&line, "\",\"total\":%" PRIu64 ",\"completed\":%" PRIu64 "}\n",
                          total_bytes, done_bytes);
        add_line(self, &line);
    }
    return !*self->is_cancelled;
}

/* With a host before it, a name cannot be taken for one of the server's own folders. */
bool download_run(download *self, const char *name, failure *problem) {
    on_notice(self, "pulling manifest");
    char *id = string_format("%s%s", has_host(name) ? "" : "hf.co/", name);
    if (!id)
        return failure_memory(problem);
    ingle_model_options options = {.progress = on_progress, .on_notice = on_notice, .user = self};
    char *folder = ingle_pull_with(id, &options, &problem->error);
    ingle_status status = problem->error.status;
    bool ok = folder != NULL;
    if (!ok && status == INGLE_ERROR_NOT_FOUND)
        failure_write(problem, 404, "model_not_found", "model");
    else if (!ok && (status == INGLE_ERROR_NETWORK || status == INGLE_ERROR_IO))
        failure_write(problem, 500, "not_downloaded", NULL);
    else if (!ok)
        failure_write_error(problem, "model");
    ingle_free(folder);
    free(id);
    return ok;
}
