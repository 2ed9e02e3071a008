#include "hub/listing.h"

#include "base/file.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

bool listing_refuse_server(const char *lacking, ingle_error *error) {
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
    hub_path path = hub_path_format("api/models/%s/revision/%s%s", job->repository->id,
                                    http_escape(revision, "").text, *job->tag ? "?blobs=true" : "");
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

bool listing_ask(fetch *job, const char *revision, const char *name, http_reply *reply,
                 ingle_error *error) {
    hub_path path = download_path(job->repository, revision, name);
    return http_send(job->client, &(http_request){path.text, .file = name}, reply, error) ||
           (reply->status == 404 && (*reply->commit || *job->repository->commit)) ||
           explain_refusal(job, reply, error);
}

/* So that the cache has one folder for a model, in whatever letter case it is asked for. */
static void respell(fetch *job) {
    hub_repository *own = job->repository, respelt;
    const char *id = json_get_string(job->description, "id"), *folder = own->folder.text;
    if (!id || strcasecmp(id, own->id) != 0 || file_exists(folder))
        return;
    hub_path cache = hub_path_format("%.*s", (int)(strrchr(folder, '/') - folder), folder);
    if (!repository_open(&respelt, cache.text, hub_path_format("%s@%s", id, own->revision).text))
        return;
    *own = respelt;
    own->commit[0] = '\0';
}

static bool find_commit(fetch *job, const char *revision, ingle_error *error) {
    job->repository->commit[0] = '\0';
    json_object_put(job->description);
    job->description = job->listing = NULL;
    if (!read_description(job, revision, error))
        return false;
    respell(job);
    const char *described = json_get_string(job->description, "sha");
    if (described && !repository_set_commit(job->repository, described))
        return listing_refuse_server("commit", error);
    /* A mirror may describe one commit and serve another. What it serves counts. */
    http_reply reply;
    if (!listing_ask(job, revision, "config.json", &reply, error))
        return false;
    if ((!described || *reply.commit) && !repository_set_commit(job->repository, reply.commit))
        return listing_refuse_server("commit", error);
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
bool listing_open(fetch *job, ingle_error *error) {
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

void fetch_close(fetch *job) {
    free(job->queue);
    json_object_put(job->description);
    http_close(job->client);
}

const char *listing_name(const fetch *job, size_t index) {
    const char *name = json_get_string(json_object_array_get_idx(job->listing, index), "rfilename");
    return name ? name : "";
}

bool listing_has(const fetch *job, const char *name) {
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (strcmp(listing_name(job, i), name) == 0)
            return true;
    return false;
}
