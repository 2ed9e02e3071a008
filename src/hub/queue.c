#include "hub/queue.h"

#include "base/memory.h"

#include <sys/stat.h>
#include <sys/statvfs.h>

/* The snapshot's file is mostly a link to the blob, but either may be there without the other. */
static bool verify(const fetch *job, hub_file *file, bool *is_cached, ingle_error *error) {
    hub_path path = repository_file(job->repository, file->name);
    hub_path blob_path = repository_blob(job->repository, file->hash);
    if (!download_verify(path.text, file, job->options, is_cached, error))
        return false;
    if (*is_cached)
        return true;
    struct stat own, blob;
    bool has_own = stat(path.text, &own) == 0, has_blob = stat(blob_path.text, &blob) == 0;
    bool same = has_own && has_blob && own.st_dev == blob.st_dev && own.st_ino == blob.st_ino;
    bool sound = false;
    if (!same && !download_verify(blob_path.text, file, job->options, &sound, error))
        return false;
    file->is_damaged = has_blob && !sound;
    if (has_own || file->is_damaged)
        hub_notify(job->options, "The cache's %s is damaged, so it is downloaded again.",
                   file->name);
    return true;
}

bool queue_want(fetch *job, const char *name, int *found, ingle_error *error) {
    hub_repository *repository = job->repository;
    if (!job->options->refresh && repository_has(repository, name)) {
        ++*found;
        return true;
    }
    http_reply reply = {.status = 404};
    if ((!job->listing || listing_has(job, name)) &&
        !listing_ask(job, repository->commit, name, &reply, error))
        return false;
    if (reply.status == 404 && listing_has(job, name))
        return error_set(error, INGLE_ERROR_NETWORK,
                         "the hub lists %s but does not serve it; try again later", name);
    if (reply.status == 404) {
        if (job->listing || *reply.commit) /* a bare 404 is not worth believing for ever */
            repository_note_lack(repository, name);
        return true;
    }
    if (reply.size < 0 || !hub_is_blob_hash(reply.etag))
        return listing_refuse_server(hub_path_format("size and hash for %s", name).text, error);
    ++*found;
    hub_file file = download_describe(name, reply.etag, (uint64_t)reply.size);
    bool is_cached = false;
    if (job->options->refresh && !verify(job, &file, &is_cached, error))
        return false;
    if (is_cached)
        return true;
    if (!MEM_GROW(job->queue, job->queue_capacity, job->queue_count + 1))
        return error_memory(error);
    job->queue[job->queue_count++] = file;
    return true;
}

static bool check_disk(const fetch *job, ingle_error *error) {
    uint64_t needed = 0;
    for (size_t i = 0; i < job->queue_count; i++)
        needed += MIN(download_missing_bytes(job->repository, &job->queue[i]), UINT64_MAX - needed);
    hub_path blobs = repository_blob(job->repository, "");
    if (needed && !repository_make_parent(blobs.text, error))
        return false;
    struct statvfs disk;
    if (!needed || statvfs(blobs.text, &disk) != 0 || !disk.f_blocks) /* some do not know */
        return true;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return needed <= available ||
           error_set(error, INGLE_ERROR_IO,
                     "it needs %s, and the disk that holds %s has %s left; free some space, or set "
                     "HF_HOME to a folder on a larger disk",
                     string_bytes(needed).text, job->repository->folder.text,
                     string_bytes(available).text);
}

bool queue_download(fetch *job, ingle_error *error) {
    bool ok = check_disk(job, error);
    for (size_t i = 0; ok && i < job->queue_count; i++)
        ok = download_blob(job->client, job->repository, &job->queue[i], job->options, error);
    for (size_t i = 0; ok && i < job->queue_count; i++)
        ok = repository_link(job->repository, job->queue[i].name, job->queue[i].hash, error);
    job->queue_count = 0;
    return ok;
}
