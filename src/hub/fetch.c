#include "hub/fetch.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/download.h"
#include "hub/snapshot.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

typedef struct fetch {
    hub_repository *repository;
    const hub_options *options;
    http_client *client;
    json_object *description; /* of the commit; NULL from a mirror that only serves files */
    json_object *listing;     /* within it: [{"rfilename": ...}, ...] */
    hub_file *queue;          /* the files to download next */
    size_t queue_count;
    size_t queue_capacity;
} fetch;

/* ---- What the hub has ------------------------------------------------------------------------ */

/* Adds the remedy to the error of a request that the hub has refused. */
static bool explain_refusal(const fetch *job, const http_reply *reply, ingle_error *error) {
    const char *remedy = reply->token_refused
                             ? "check that your token has not expired, as the hub refused it; set "
                               "HF_TOKEN to another, or run `hf auth login`"
                         : reply->had_token ? "check that your token (HF_TOKEN) may read it"
                                            : "set HF_TOKEN to a token that may read it";
    if (strcmp(reply->error_code, "GatedRepo") == 0)
        return error_set(
            error, INGLE_ERROR_NETWORK,
            "the model is gated; accept its terms at https://huggingface.co/%s, and %s",
            job->repository->id, remedy);
    if (strcmp(reply->error_code, "RevisionNotFound") == 0)
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "the model has no revision %s; name one of its branches, tags or commits",
                         job->repository->revision);
    if (reply->status == 401 || reply->status == 404)
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "there is no such folder, and no such model was found on the hub (HTTP "
                         "%ld); check the spelling or, if the model is private, %s",
                         reply->status, remedy);
    return reply->status == 403 && error &&
           error_set(error, INGLE_ERROR_NETWORK, "%s; if the model is restricted, %s",
                     error->message, remedy);
}

static bool not_a_hub(const char *lacking, ingle_error *error) {
    return error_set(
        error, INGLE_ERROR_NETWORK,
        "the server's answer has no valid %s; check that HF_ENDPOINT is a Hugging Face "
        "hub or a mirror of one, and that no login page is in the way",
        lacking);
}

static bool receive_text(void *user, uint64_t offset, const char *bytes, size_t size,
                         ingle_error *error) {
    buffer *text = user;
    if (offset + size > JSON_MAX_FILE_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "the list of files is larger than %s",
                         string_bytes(JSON_MAX_FILE_BYTES).text);
    buffer_truncate(text, offset);
    buffer_add(text, bytes, size);
    return !text->failed || error_memory(error);
}

/* Succeeds with no description if the server lacks the route. */
static bool read_description(fetch *job, const char *revision, ingle_error *error) {
    buffer text = {0};
    hub_path path = hub_path_format("api/models/%s/revision/%s", job->repository->id,
                                    http_escape(revision, "").text);
    http_request request = {path.text, .receive = receive_text, .user = &text,
                            .file = "config.json"};
    http_reply reply;
    bool ok = http_send(job->client, &request, &reply, error);
    if (ok)
        json_parse(buffer_string(&text), text.size, JSON_PYTHON, &job->description, NULL);
    buffer_free(&text);
    bool no_route =
        reply.status == 400 || reply.status == 404 || reply.status == 405 || reply.status == 501;
    return ok || (no_route && !*reply.error_code) || explain_refusal(job, &reply, error);
}

/* Asks for a file's headers. That there is no such file is not a failure. */
static bool ask_about(fetch *job, const char *revision, const char *name, http_reply *reply,
                      ingle_error *error) {
    hub_path path = download_path(job->repository, revision, name);
    return http_send(job->client, &(http_request){path.text, .file = name}, reply, error) ||
           (reply->status == 404 && (*reply->commit || *job->repository->commit)) ||
           explain_refusal(job, reply, error);
}

static bool find_commit(fetch *job, const char *revision, ingle_error *error) {
    job->repository->commit[0] = '\0';
    json_object_put(job->description);
    job->description = job->listing = NULL;
    if (!read_description(job, revision, error))
        return false;
    const char *described = json_get_string(job->description, "sha");
    if (described && !repository_set_commit(job->repository, described))
        return not_a_hub("commit", error);
    /* A mirror may describe one commit and serve another. What it serves counts. */
    http_reply reply;
    if (!ask_about(job, revision, "config.json", &reply, error))
        return false;
    if ((!described || *reply.commit) && !repository_set_commit(job->repository, reply.commit))
        return not_a_hub("commit", error);
    json_object *siblings = json_get(job->description, "siblings");
    bool agrees = !described || strcmp(described, job->repository->commit) == 0;
    job->listing = agrees && json_length(siblings) ? siblings : NULL;
    return !hub_is_hash(revision, HUB_SHA1_DIGITS) ||
           strcmp(revision, job->repository->commit) == 0 ||
           error_set(error, INGLE_ERROR_NOT_FOUND,
                     "the server offers the commit %s in place of %s; set HF_ENDPOINT to one that "
                     "keeps every revision",
                     job->repository->commit, revision);
}

/* A model that is partly cached is completed as it was, for as long as the hub has that commit. */
static bool choose_commit(fetch *job, ingle_error *error) {
    hub_path cached = hub_path_format("%s", job->repository->commit);
    if (*cached.text && !job->options->refresh) {
        ingle_error failure = {0};
        if (find_commit(job, cached.text, &failure))
            return true;
        if (failure.status != INGLE_ERROR_NOT_FOUND)
            return error_set(error, failure.status, "%s", failure.message);
    }
    return find_commit(job, job->repository->revision, error);
}

static const char *listed_name(const fetch *job, size_t index) {
    const char *name = json_get_string(json_object_array_get_idx(job->listing, index), "rfilename");
    return name ? name : "";
}

static bool lists(const fetch *job, const char *name) {
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (strcmp(listed_name(job, i), name) == 0)
            return true;
    return false;
}

static bool lists_suffix(const fetch *job, const char *suffix) {
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (string_ends_with(listed_name(job, i), suffix))
            return true;
    return false;
}

static bool explain_no_weights(const fetch *job, ingle_error *error) {
    const char *holds = "has no model*.safetensors files";
    if (!lists_suffix(job, ".safetensors") && lists_suffix(job, ".gguf"))
        holds = "has only GGUF weights, which ingle does not read";
    else if (!lists_suffix(job, ".safetensors") &&
             (lists_suffix(job, ".bin") || lists_suffix(job, ".pt") || lists_suffix(job, ".pth")))
        holds = "has only pickle weights, which can run code and which ingle does not read";
    return error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the repository %s; choose a safetensors version of the model, such as its "
                     "publisher's or one from mlx-community",
                     holds);
}

/* Refuses what cannot be a model before anything is downloaded. */
static bool check_listing(const fetch *job, ingle_error *error) {
    if (!job->listing ||
        (job->options->text_only && (lists(job, "config.json") || lists(job, "tokenizer.json"))))
        return true;
    bool has_weights = lists(job, SNAPSHOT_INDEX);
    for (size_t i = 0; i < json_length(job->listing); i++)
        has_weights |= snapshot_is_weights_file(listed_name(job, i));
    if (!has_weights)
        return explain_no_weights(job, error);
    return lists(job, "config.json") ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the repository has no config.json; choose a Hugging Face or MLX checkpoint");
}

/* ---- The queue ------------------------------------------------------------------------------- */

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

/* Queues a file unless the snapshot has it. Counts it in `found` unless the hub lacks it. A refresh
 * does not take cached files on trust, so it mends one that is damaged. */
static bool want(fetch *job, const char *name, int *found, ingle_error *error) {
    hub_repository *repository = job->repository;
    if (!job->options->refresh && repository_has(repository, name)) {
        ++*found;
        return true;
    }
    http_reply reply = {.status = 404};
    if ((!job->listing || lists(job, name)) &&
        !ask_about(job, repository->commit, name, &reply, error))
        return false;
    if (reply.status == 404 && lists(job, name))
        return error_set(error, INGLE_ERROR_NETWORK,
                         "the hub lists %s but does not serve it; try again later", name);
    if (reply.status == 404) {
        if (job->listing || *reply.commit) /* a bare 404 is not worth believing for ever */
            repository_note_lack(repository, name);
        return true;
    }
    if (reply.size < 0 || !hub_is_blob_hash(reply.etag))
        return not_a_hub(hub_path_format("size and hash for %s", name).text, error);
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

/* No file enters the snapshot until all have arrived, so that half a model never looks whole. */
static bool download_queue(fetch *job, ingle_error *error) {
    bool ok = check_disk(job, error);
    for (size_t i = 0; ok && i < job->queue_count; i++)
        ok = download_blob(job->client, job->repository, &job->queue[i], job->options, error);
    for (size_t i = 0; ok && i < job->queue_count; i++)
        ok = repository_link(job->repository, job->queue[i].name, job->queue[i].hash, error);
    job->queue_count = 0;
    return ok;
}

/* ---- What a model needs ---------------------------------------------------------------------- */

static bool want_listed(fetch *job, bool (*is_wanted)(const char *name), int *found,
                        ingle_error *error) {
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (is_wanted(listed_name(job, i)) && !want(job, listed_name(job, i), found, error))
            return false;
    return true;
}

static bool want_text(fetch *job, ingle_error *error) {
    int found = 0;
    for (const model_file *file = model_files; file->pattern; file++)
        if (file->roles & MODEL_TEXT && !strpbrk(file->pattern, "*[") &&
            !lists(job, file->pattern) && !want(job, file->pattern, &found, error))
            return false;
    return want_listed(job, snapshot_is_text_file, &found, error) &&
           (job->options->text_only || want(job, SNAPSHOT_INDEX, &found, error)) &&
           (found || explain_no_weights(job, error));
}

/* An index that names none of the repository's files is left over from a conversion. */
static bool want_shards(fetch *job, json_object *shards, int *found, ingle_error *error) {
    const char *absent = NULL;
    json_object_iter shard;
    json_object_object_foreachC(shards, shard) {
        int before = *found;
        if (!want(job, shard.key, found, error))
            return false;
        if (*found == before)
            absent = shard.key;
    }
    return !absent || !*found ||
           error_set(error, INGLE_ERROR_FORMAT,
                     SNAPSHOT_INDEX " names %s, which the repository lacks; its upload may be "
                                    "unfinished, so try later or choose another revision",
                     absent);
}

static bool want_weights(fetch *job, ingle_error *error) {
    json_object *shards;
    int found = 0;
    bool ok = snapshot_read_shards(job->repository, &shards, error) &&
              want_shards(job, shards, &found, error);
    json_object_put(shards);
    if (ok && !found)
        ok = job->listing ? want_listed(job, snapshot_is_weights_file, &found, error)
                          : want(job, SNAPSHOT_WEIGHTS, &found, error);
    if (found == 1 && job->queue_count == 1)
        job->queue->has_all_tensors = true;
    return ok && (found || explain_no_weights(job, error));
}

static bool vet(const fetch *job, ingle_error *error) {
    const hub_options *options = job->options;
    return !options->vet || !(job->queue_count || options->refresh) ||
           options->vet(options->vet_context, repository_snapshot(job->repository).text, error);
}

bool fetch_snapshot(hub_repository *repository, const hub_options *options, bool hurried,
                    ingle_error *error) {
    fetch job = {repository, options, http_open(options, hurried, error)};
    bool ok = job.client && choose_commit(&job, error) && check_listing(&job, error) &&
              want_text(&job, error) && download_queue(&job, error) &&
              (options->text_only ||
               (want_weights(&job, error) && vet(&job, error) && download_queue(&job, error))) &&
              repository_write_ref(repository, error);
    if (ok && options->refresh)
        repository_sweep(repository);
    free(job.queue);
    json_object_put(job.description);
    http_close(job.client);
    return ok;
}
