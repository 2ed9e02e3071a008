/* Usage: hub_driver list
 *        hub_driver NAME [refresh] [text] [tokenizer] [adapter] [modelfile] [cancel=BYTES]
 * [impatient] [starve] Prints the path, and Ollama's settings if asked. Progress, notices and
 * errors go to standard error. `impatient` cancels any wait for the hub, and `starve` first fails
 * each allocation in turn. */
#include "base/buffer.h"
#include "base/memory.h"
#include "hub/hub.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#define CANCEL_WAITS (UINT64_MAX - 1)

static void show_notice(void *user, const char *text) {
    (void)user;
    fprintf(stderr, "notice %s\n", text);
}

static bool show_progress(void *cancel_at, const char *file, uint64_t done, uint64_t total) {
    fprintf(stderr, "progress %s %" PRIu64 " %" PRIu64 "\n", file, done, total);
    if (!total && *(uint64_t *)cancel_at == CANCEL_WAITS)
        return false;
    return done < *(uint64_t *)cancel_at;
}

static void show_model(void *stream, const ingle_cached_model *model) {
    fprintf(stream, "%s\t%s\t%" PRIu64 "\t%s\t%s\n", model->id, model->family, model->bytes,
            model->complete ? "complete" : "partial", model->folder);
}

static int fail(const ingle_error *error) {
    fprintf(stderr, "error (%s): %s\n", ingle_status_text(error->status), error->message);
    return 1;
}

static bool starve(const char *name, const hub_options *options, ingle_error *error) {
    for (long count = 0;; count++) {
        mem_fail_after(count);
        char *folder = hub_resolve(name, options, error);
        bool starved = mem_fail_after(-1), ok = folder != NULL;
        free(folder);
        if (!starved || (!ok && error->status != INGLE_ERROR_MEMORY))
            return ok;
    }
}

int main(int count, char **words) {
    if (count < 2)
        return 2;
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files stands in for a full disk */
    ingle_error error = {0};
    if (strcmp(words[1], "list") == 0)
        return hub_list(show_model, stdout, &error) ? 0 : fail(&error);

    json_object *modelfile = NULL;
    uint64_t cancel_at = UINT64_MAX;
    hub_options options = {.progress = show_progress, .on_notice = show_notice, .user = &cancel_at};
    for (int i = 2; i < count; i++) {
        options.refresh |= strcmp(words[i], "refresh") == 0;
        options.text_only |= strcmp(words[i], "text") == 0;
        options.wants_tokenizer |= strcmp(words[i], "tokenizer") == 0;
        options.wants_adapter |= strcmp(words[i], "adapter") == 0;
        if (strcmp(words[i], "modelfile") == 0)
            options.modelfile = &modelfile;
        if (string_starts_with(words[i], "cancel="))
            cancel_at = strtoull(words[i] + strlen("cancel="), NULL, 10);
        if (strcmp(words[i], "impatient") == 0)
            cancel_at = CANCEL_WAITS;
        if (strcmp(words[i], "starve") == 0 && !starve(words[1], &options, &error))
            return fail(&error);
    }
    char *folder = hub_resolve(words[1], &options, &error);
    if (!folder)
        return fail(&error);
    puts(folder);
    if (modelfile)
        puts(json_object_to_json_string(modelfile));
    json_object_put(modelfile);
    free(folder);
    return 0;
}
