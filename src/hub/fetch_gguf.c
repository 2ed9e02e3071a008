#include "hub/fetch_gguf.h"

#include "base/gguf.h"
#include "base/gguf_projectors.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "base/system.h"
#include "hub/quantizations.h"
#include "hub/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    FIRST_RANGE_BYTES = 1 << 20,
    RANGE_BYTES = 4 << 20,  /* at least */
    SMALL_BYTES = 16000000, /* no more than a large header, so not worth judging by its own */
};

/* ---- Choosing -------------------------------------------------------------------------------- */

/* A mirror that only serves files can still be asked for one by name. */
static bool list_models(const fetch *job, file_list *models, ingle_error *error) {
    if (!job->listing && !gguf_name_read(job->tag, &(gguf_name){0}))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "the server does not list the repository's files; after the colon, give "
                         "the GGUF file's whole name");
    size_t count = MAX(json_length(job->listing), 1);
    if (!(models->names = mem_array(count, sizeof *models->names)))
        return error_memory(error);
    for (size_t i = 0; i < count; i++) {
        const char *name = job->listing ? listing_name(job, i) : job->tag;
        if (hub_is_file_name(name) &&
            !(models->names[models->count++] =
                  job->listing ? mem_string(name) : gguf_name_of_part(name, 1)))
            return error_memory(error);
    }
    gguf_names_keep_models(models);
    file_list_sort(models);
    return models->count ||
           error_set(
               error, INGLE_ERROR_NOT_FOUND, "the repository has no GGUF model; %s",
               *job->tag
                   ? "leave out the tag, or choose one that has, whose name mostly ends in -GGUF"
                   : "a projector or a drafter does not run alone");
}

static uint64_t file_bytes(fetch *job, const char *name) {
    for (size_t i = 0; i < json_length(job->listing); i++) {
        if (strcmp(listing_name(job, i), name) != 0)
            continue;
        json_object *size = json_get(json_object_array_get_idx(job->listing, i), "size");
        http_reply reply = {.size = json_object_get_int64(size)};
        bool is_known = size || (listing_ask(job, job->repository->commit, name, &reply, NULL) &&
                                 reply.status != 404);
        return is_known ? (uint64_t)MAX(reply.size, 0) : 0;
    }
    return 0;
}

static uint64_t model_bytes(void *job, const char *file) {
    uint64_t bytes = 0, more = 1;
    for (int part = 1; more && part <= quantizations_part_count(file); part++)
        bytes += more = file_bytes(job, quantizations_part(file, part).text);
    return more ? bytes : 0;
}

static bool choose(fetch *job, hub_path *file, ingle_error *error) {
    file_list models = {0};
    bool ok = list_models(job, &models, error);
    gguf_choice choice = ok ? gguf_names_choose(&models, job->tag) : (gguf_choice){0};
    ok = ok && (choice.match ||
                gguf_names_refuse(&models, job->tag, "the repository", model_bytes, job, error));
    if (ok)
        *file = hub_path_format("%s", models.names[choice.index]);
    file_list_close(&models);
    return ok;
}

static bool want_parts(fetch *job, const char *file, ingle_error *error) {
    for (int part = 1, found = 0; part <= quantizations_part_count(file); part++) {
        hub_path name = quantizations_part(file, part);
        if (!(*name.text ? queue_want(job, name.text, &found, error) : error_memory(error)))
            return false;
        if (found < part)
            return error_set(
                error, INGLE_ERROR_NOT_FOUND,
                "the repository lacks %s; its upload may be unfinished, so try later or "
                "choose another quantization",
                name.text);
    }
    return true;
}

/* The cache notes a lack, so that the hub is asked only once. */
static bool want_projector(fetch *job, const char *file, ingle_error *error) {
    file_list names = {mem_array(json_length(job->listing), sizeof *names.names)};
    if (!names.names)
        return error_memory(error);
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (hub_is_file_name(listing_name(job, i)))
            names.names[names.count++] = (char *)listing_name(job, i);
    const char *name = gguf_projector_guess(&names, file);
    free(names.names);
    if (!name && !listing_has(job, FETCH_ANY_PROJECTOR))
        repository_note_lack(job->repository, FETCH_ANY_PROJECTOR);
    return !name || queue_want(job, name, &(int){0}, error);
}

bool fetch_projector(hub_repository *repository, const char *file, const hub_options *options,
                     ingle_error *error) {
    hub_path commit = hub_path_format("%s", repository->commit);
    fetch job = {repository, "", options, http_open(options, true, error)};
    bool ok = job.client && listing_open(&job, error) &&
              (strcmp(commit.text, repository->commit) == 0 ||
               error_set(error, INGLE_ERROR_NOT_FOUND,
                         "the hub no longer has its revision; run `ingle pull`")) &&
              want_projector(&job, file, error) && queue_download(&job, error);
    fetch_close(&job);
    return ok;
}

/* ---- Headers --------------------------------------------------------------------------------- */

typedef struct header_download {
    hub_path draft;
    int descriptor;
    uint64_t size, end;
    bool has_enough; /* from a server that ignores ranges */
} header_download;

static bool receive(void *user, uint64_t offset, const char *bytes, size_t size,
                    ingle_error *error) {
    header_download *self = user;
    while (size && offset < self->end) {
        ssize_t count =
            pwrite(self->descriptor, bytes, MIN(size, self->end - offset), (off_t)offset);
        if (count < 0 && errno == EINTR)
            continue;
        if (count < 0)
            return repository_write_error("write", self->draft.text, error);
        self->size = offset += (uint64_t)count;
        bytes += count;
        size -= (size_t)count;
    }
    return !(self->has_enough = size > 0);
}

/* Only reading a header shows where it ends. Each try reads it from its start, so the steps grow.
 */
static bool receive_header(const fetch *job, const char *name, uint64_t file_size,
                           header_download *self, ingle_error *error) {
    hub_path path = download_path(job->repository, job->repository->commit, name);
    for (;;) {
        uint64_t step = self->size ? MAX(RANGE_BYTES, self->size / 2) : FIRST_RANGE_BYTES;
        self->end = MIN(self->size + step, file_size);
        http_request request = {path.text,    self->size,
                                receive,      .user = self,
                                .file = name, .end = self->end < file_size ? self->end : 0};
        self->has_enough = false;
        if (!hub_may_continue(job->options, name, 0, error) ||
            (!http_send(job->client, &request, &(http_reply){0}, error) && !self->has_enough))
            return false;
        gguf_file file;
        if (gguf_open(self->draft.text, &file, error)) {
            gguf_close(&file);
            return true;
        }
        if (!file.is_cut || self->size < self->end || self->size == file_size)
            return false;
    }
}

static bool fetch_header(fetch *job, const char *name, ingle_error *error) {
    hub_path path = quantizations_header(job->repository, name);
    if (!job->options->refresh && file_exists(path.text))
        return true;
    uint64_t file_size = UINT64_MAX;
    for (size_t i = 0; i < job->queue_count; i++)
        if (strcmp(job->queue[i].name, name) == 0)
            file_size = job->queue[i].size;
    header_download self = {hub_path_format("%s/%016" PRIx64 GGUF_HEADER_SUFFIX,
                                            quantizations_folder(job->repository).text,
                                            system_random())};
    if (!repository_make_parent(path.text, error))
        return false;
    if ((self.descriptor = open(self.draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) <
        0)
        return repository_write_error("create", self.draft.text, error);
    bool ok = receive_header(job, name, file_size, &self, error) &&
              ((fsync(self.descriptor) == 0 && rename(self.draft.text, path.text) == 0) ||
               repository_write_error("write", path.text, error));
    close(self.descriptor);
    if (!ok)
        unlink(self.draft.text);
    return ok || error_prefix(error, "%s", name);
}

static bool fetch_headers(fetch *job, const char *file, ingle_error *error) {
    bool ok = true;
    for (int part = 1; ok && part <= quantizations_part_count(file); part++) {
        hub_path name = quantizations_part(file, part);
        ok = *name.text ? fetch_header(job, name.text, error) : error_memory(error);
    }
    return ok;
}

static void remove_headers(const fetch *job, const char *file) {
    for (int part = 1; part <= quantizations_part_count(file); part++)
        unlink(quantizations_header(job->repository, quantizations_part(file, part).text).text);
}

/* ---- The whole ------------------------------------------------------------------------------- */

static bool vet(const fetch *job, const char *path, ingle_error *error) {
    return !job->options->vet || job->options->vet(job->options->vet_context, path, error);
}

static bool is_worth_vetting(const fetch *job) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < job->queue_count; i++)
        bytes += MIN(download_missing_bytes(job->repository, &job->queue[i]), SMALL_BYTES);
    return job->options->vet && bytes >= SMALL_BYTES;
}

/* A checkpoint of the same repository is found only through the ref, which must not leave it. */
static bool move_ref(const fetch *job, ingle_error *error) {
    hub_repository old = *job->repository;
    return (repository_read_ref(&old) && model_files_are_in(repository_snapshot(&old).text)) ||
           repository_write_ref(job->repository, error);
}

bool fetch_gguf(fetch *job, hub_path *path, ingle_error *error) {
    const hub_repository *repository = job->repository;
    hub_path file;
    if (!choose(job, &file, error) || !want_parts(job, file.text, error))
        return false;
    bool is_whole = job->queue_count == 0, stops_short = job->options->text_only && !is_whole;
    bool vets_header = !job->options->text_only && is_worth_vetting(job);
    if (!job->options->text_only && (!is_whole || job->options->refresh) &&
        !want_projector(job, file.text, error))
        return false;
    hub_path header = quantizations_header(repository, file.text);
    *path = stops_short ? header : repository_file(repository, file.text);
    /* What is whole can be used from a cache that is read-only. */
    if (!quantizations_note(repository, job->tag, file.text, job->queue, job->queue_count, error) &&
        !is_whole)
        return false;
    if (stops_short)
        return fetch_headers(job, file.text, error);
    if ((vets_header && !(fetch_headers(job, file.text, error) && vet(job, header.text, error))) ||
        !queue_download(job, error))
        return false;
    remove_headers(job, file.text);
    if (job->options->refresh && !vets_header && !vet(job, path->text, error)) {
        if (!is_whole) /* so that an earlier revision stays in use */
            unlink(quantizations_note_path(repository, repository->revision, job->tag).text);
        return false;
    }
    return move_ref(job, error) || is_whole;
}
