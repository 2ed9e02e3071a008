#include "hub/download.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"
#include "hub/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LOCK_POLL_MS = 50, REPORTS_PER_SECOND = 20, SLOW_TO_VERIFY_BYTES = 500000000 };

typedef struct download {
    const hub_file *file;
    const hub_options *options;
    hub_path blob;
    hub_path partial;
    int descriptor;     /* of `partial` */
    EVP_MD_CTX *digest; /* of the first `done_bytes` */
    uint64_t done_bytes;
    double reported_at;
    bool is_vetted;
} download;

hub_file download_describe(const char *name, const char *hash, uint64_t size) {
    hub_file file = {.size = size};
    memcpy(file.name, name, strlen(name) + 1);
    memcpy(file.hash, hash, strlen(hash) + 1);
    return file;
}

hub_path download_path(const hub_repository *repository, const char *revision, const char *name) {
    return hub_path_format("%s/resolve/%s/%s", repository->id, http_escape(revision, "").text,
                           http_escape(name, "/").text);
}

static hub_path partial_path(const hub_repository *repository, const hub_file *file) {
    return hub_path_format("%s.incomplete", repository_blob(repository, file->hash).text);
}

static bool has_size(const char *path, uint64_t size) {
    struct stat status;
    return stat(path, &status) == 0 && (uint64_t)status.st_size == size;
}

static bool has_blob(const char *path, const hub_file *file) {
    return !file->is_damaged && has_size(path, file->size);
}

static uint64_t partial_bytes(const char *path, const hub_file *file) {
    struct stat status;
    bool usable = stat(path, &status) == 0 && (uint64_t)status.st_size <= file->size;
    return usable ? (uint64_t)status.st_size : 0;
}

uint64_t download_missing_bytes(const hub_repository *repository, const hub_file *file) {
    if (has_blob(repository_blob(repository, file->hash).text, file))
        return 0;
    return file->size - partial_bytes(partial_path(repository, file).text, file);
}

static bool report(const download *job, uint64_t done_bytes) {
    const hub_options *options = job->options;
    return !options->progress ||
           options->progress(options->user, job->file->name, done_bytes, job->file->size);
}

/* The report that a file is whole comes once, after it has been verified. */
static bool tick(void *user) {
    download *job = user;
    double now = system_seconds();
    if (now - job->reported_at < 1.0 / REPORTS_PER_SECOND || job->done_bytes == job->file->size)
        return true;
    job->reported_at = now;
    return report(job, job->done_bytes);
}

static bool cancelled(ingle_error *error) {
    return error_set(error, INGLE_ERROR_CANCELLED, "the download was cancelled");
}

/* ---- Hashing, as the bytes arrive ------------------------------------------------------------ */

static bool start_digest(download *job, ingle_error *error) {
    job->done_bytes = 0;
    bool is_git_blob = strlen(job->file->hash) == HUB_SHA1_DIGITS;
    if (!job->digest || !EVP_DigestInit_ex(job->digest, is_git_blob ? EVP_sha1() : EVP_sha256(), 0))
        return error_set(error, INGLE_ERROR_UNSUPPORTED, "libcrypto cannot compute a hash");
    if (is_git_blob) {
        char header[32];
        int size = snprintf(header, sizeof header, "blob %" PRIu64, job->file->size);
        EVP_DigestUpdate(job->digest, header, (size_t)size + 1);
    }
    return true;
}

static void add_to_digest(download *job, const char *bytes, size_t size) {
    EVP_DigestUpdate(job->digest, bytes, size);
    job->done_bytes += size;
}

static bool digest_matches(download *job) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    EVP_DigestFinal_ex(job->digest, digest, &size);
    char hash[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < size; i++)
        snprintf(hash + 2 * i, 3, "%02x", digest[i]);
    return job->done_bytes == job->file->size && strcmp(hash, job->file->hash) == 0;
}

bool download_verify(const char *path, const hub_file *file, const hub_options *options,
                     bool *sound, ingle_error *error) {
    enum { BLOCK_BYTES = 65536, BLOCKS_A_REPORT = 1024 };
    *sound = false;
    int descriptor = has_size(path, file->size) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return true;
    if (file->size >= SLOW_TO_VERIFY_BYTES)
        hub_notify(options, "Verifying %s (%s)", file->name, string_bytes(file->size).text);
    download job = {file, options, .digest = EVP_MD_CTX_new()};
    bool ok = start_digest(&job, error);
    char block[BLOCK_BYTES];
    ssize_t count;
    for (size_t i = 1; ok && (count = read(descriptor, block, sizeof block)) > 0; i++) {
        add_to_digest(&job, block, (size_t)count);
        ok = i % BLOCKS_A_REPORT || hub_may_continue(options, file->name, file->size, error);
    }
    *sound = ok && digest_matches(&job);
    EVP_MD_CTX_free(job.digest);
    close(descriptor);
    return ok;
}

/* ---- The partial file ------------------------------------------------------------------------ */

static bool start_again(download *job, ingle_error *error) {
    if (ftruncate(job->descriptor, 0) != 0)
        return repository_write_error("write", job->partial.text, error);
    return start_digest(job, error);
}

static bool take_up_partial(download *job, ingle_error *error) {
    uint64_t size = partial_bytes(job->partial.text, job->file);
    if (!(size ? start_digest(job, error) : start_again(job, error)))
        return false;
    while (job->done_bytes < size) {
        char block[65536];
        ssize_t count = pread(job->descriptor, block, sizeof block, (off_t)job->done_bytes);
        if (count <= 0)
            return start_again(job, error);
        add_to_digest(job, block, (size_t)count);
        if (!tick(job))
            return cancelled(error);
    }
    return true;
}

/* A safetensors file opens with the size of its header. One that makes no sense is left for the
 * loader to explain. */
static bool vet_header(download *job, ingle_error *error) {
    uint64_t size;
    if (job->is_vetted || !job->file->has_all_tensors || !job->options->vet_tensors ||
        pread(job->descriptor, &size, sizeof size, 0) != sizeof size ||
        size > job->done_bytes - sizeof size)
        return true;
    job->is_vetted = true;
    char *text = size <= JSON_MAX_FILE_BYTES ? mem_array(size + 1, 1) : NULL;
    json_object *header = NULL;
    if (text && pread(job->descriptor, text, size, sizeof size) == (ssize_t)size)
        json_parse(text, size, JSON_STRICT, &header, NULL);
    free(text);
    if (json_get(header, "__metadata__"))
        json_object_object_del(header, "__metadata__");
    bool ok = job->options->vet_tensors(header, error);
    json_object_put(header);
    if (!ok)
        start_again(job, NULL);
    return ok;
}

static bool receive(void *user, uint64_t offset, const char *bytes, size_t size,
                    ingle_error *error) {
    download *job = user;
    if (offset != job->done_bytes && !start_again(job, error))
        return false;
    if (size > job->file->size - job->done_bytes)
        return start_again(job, error) &&
               error_set(error, INGLE_ERROR_NETWORK,
                         "the server sent more than the %" PRIu64 " bytes that it announced; check "
                         "HF_ENDPOINT and any proxy",
                         job->file->size);
    while (size) {
        ssize_t count = pwrite(job->descriptor, bytes, size, (off_t)job->done_bytes);
        if (count < 0 && errno == EINTR)
            continue;
        if (count < 0)
            return repository_write_error("write", job->partial.text, error);
        add_to_digest(job, bytes, (size_t)count);
        bytes += count;
        size -= (size_t)count;
    }
    return vet_header(job, error);
}

static bool receive_rest(download *job, http_client *client, const char *path, ingle_error *error) {
    http_request request = {path, job->done_bytes, receive, tick, job};
    http_reply reply;
    return job->done_bytes == job->file->size || http_send(client, &request, &reply, error);
}

/* What an earlier attempt left may be damaged, so a mismatch earns one attempt from the start. */
static bool fill_partial(download *job, http_client *client, const char *path, ingle_error *error) {
    if (!take_up_partial(job, error))
        return false;
    for (int attempt = 0; attempt < 2; attempt++) {
        if (!receive_rest(job, client, path, error))
            return false;
        if (digest_matches(job))
            return true;
        if (!start_again(job, error))
            return false;
    }
    return error_set(error, INGLE_ERROR_NETWORK,
                     "what arrived did not have the size and the hash that the hub gives, and was "
                     "discarded; check HF_ENDPOINT and any proxy, and try again");
}

static bool write_blob(download *job, http_client *client, const char *path, ingle_error *error) {
    if (!repository_make_parent(job->partial.text, error))
        return false;
    job->descriptor = open(job->partial.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (job->descriptor < 0)
        return repository_write_error("create", job->partial.text, error);
    job->digest = EVP_MD_CTX_new();
    bool ok = fill_partial(job, client, path, error);
    /* A damaged file that repositories share is mended for them all, where that is permitted. */
    hub_path stored;
    bool is_shared = shared_find(job->blob.text, &stored);
    if (ok && (fsync(job->descriptor) != 0 ||
               (!(is_shared && rename(job->partial.text, stored.text) == 0) &&
                rename(job->partial.text, job->blob.text) != 0)))
        ok = repository_write_error("write", job->blob.text, error);
    EVP_MD_CTX_free(job->digest);
    close(job->descriptor);
    if (has_size(job->partial.text, 0))
        unlink(job->partial.text);
    return ok;
}

/* ---- Locking --------------------------------------------------------------------------------- */

/* Shows the other process's progress meanwhile. A file system without locks goes without. */
static bool wait_for_lock(download *job, int lock, ingle_error *error) {
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
        uint64_t done_bytes = partial_bytes(job->partial.text, job->file);
        if (done_bytes < job->file->size && !report(job, done_bytes))
            return cancelled(error);
        poll(NULL, 0, LOCK_POLL_MS);
    }
    return true;
}

bool download_blob(http_client *client, const hub_repository *repository, const hub_file *file,
                   const hub_options *options, ingle_error *error) {
    download job = {file, options, repository_blob(repository, file->hash),
                    partial_path(repository, file)};
    if (has_blob(job.blob.text, file))
        return true;
    hub_path lock_path = hub_path_format("%s/%s.lock", repository->locks.text, file->hash);
    if (!repository_make_parent(lock_path.text, error))
        return false;
    int lock = open(lock_path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664);
    if (lock < 0)
        return repository_write_error("create", lock_path.text, error);
    fchmod(lock, 0664); /* whatever the umask, so that a group can share a cache */
    hub_path path = download_path(repository, repository->commit, file->name);
    bool ok = wait_for_lock(&job, lock, error) &&
              (has_blob(job.blob.text, file) || write_blob(&job, client, path.text, error));
    close(lock);
    if (!ok)
        return error_prefix(error, "%s", file->name);
    return report(&job, file->size) || cancelled(error);
}
