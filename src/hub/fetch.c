#include "hub/fetch.h"

#include "base/gguf_names.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "hub/fetch_gguf.h"
#include "hub/queue.h"
#include "hub/snapshot.h"

#include <string.h>

/* ---- What the repository holds --------------------------------------------------------------- */

static bool lists_any(const fetch *job, bool (*is_meant)(const char *name)) {
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (is_meant(listing_name(job, i)))
            return true;
    return false;
}

static bool is_pickle(const char *name) {
    return string_ends_with(name, ".bin") || string_ends_with(name, ".pt") ||
           string_ends_with(name, ".pth");
}

static bool is_gguf(const char *name) {
    return gguf_name_read(name, &(gguf_name){0});
}

static bool lists_weights(const fetch *job) {
    return listing_has(job, SNAPSHOT_INDEX) || lists_any(job, snapshot_is_weights_file);
}

/* A repository that has both gives its checkpoint, unless a tag says otherwise. */
static bool means_gguf(const fetch *job) {
    bool has_checkpoint = listing_has(job, "config.json") && lists_weights(job) &&
                          lists_any(job, model_file_holds_tensors);
    return *job->tag || (lists_any(job, is_gguf) && !has_checkpoint &&
                         !(job->options->wants_tokenizer && listing_has(job, "tokenizer.json")));
}

static bool explain_no_weights(const fetch *job, ingle_error *error) {
    const char *holds = "has no model*.safetensors files";
    if (listing_has(job, SNAPSHOT_ADAPTER))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "the repository holds an adapter, and not a whole model; give it with "
                         "--lora, and its base with --model");
    if (!lists_any(job, model_file_holds_tensors) && lists_any(job, is_pickle))
        holds = "has only pickle weights, which can run code and which ingle does not read";
    return error_set(
        error, INGLE_ERROR_UNSUPPORTED,
        "the repository %s; choose a safetensors or GGUF version of the model, such as its "
        "publisher's or one from mlx-community",
        holds);
}

/* Refuses what cannot be a model before anything is downloaded. */
static bool check_listing(const fetch *job, ingle_error *error) {
    if (!job->listing || (job->options->text_only &&
                          (listing_has(job, "config.json") || listing_has(job, "tokenizer.json"))))
        return true;
    if (!lists_weights(job))
        return explain_no_weights(job, error);
    return listing_has(job, "config.json") ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "the repository has no config.json; choose a Hugging Face or MLX checkpoint");
}

/* ---- What a model needs ---------------------------------------------------------------------- */

static bool want_listed(fetch *job, bool (*is_wanted)(const char *name), int *found,
                        ingle_error *error) {
    for (size_t i = 0; i < json_length(job->listing); i++)
        if (is_wanted(listing_name(job, i)) && !queue_want(job, listing_name(job, i), found, error))
            return false;
    return true;
}

static bool want_text(fetch *job, ingle_error *error) {
    int found = 0;
    for (const model_file *file = model_files; file->pattern; file++)
        if (file->roles & MODEL_TEXT && !strpbrk(file->pattern, "*[") &&
            !listing_has(job, file->pattern) && !queue_want(job, file->pattern, &found, error))
            return false;
    return want_listed(job, snapshot_is_text_file, &found, error) &&
           (job->options->text_only || queue_want(job, SNAPSHOT_INDEX, &found, error)) &&
           (found || explain_no_weights(job, error));
}

/* An index that names none of the repository's files is left over from a conversion. */
static bool want_shards(fetch *job, json_object *shards, int *found, ingle_error *error) {
    const char *absent = NULL;
    json_object_iter shard;
    json_object_object_foreachC(shards, shard) {
        int before = *found;
        if (!queue_want(job, shard.key, found, error))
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

static bool is_usual_weights_file(const char *name) {
    return snapshot_is_weights_file(name) && !model_file_is_variant(name);
}

static bool want_weights(fetch *job, ingle_error *error) {
    json_object *shards;
    int found = 0;
    bool ok = snapshot_read_shards(repository_snapshot(job->repository).text, &shards, error) &&
              want_shards(job, shards, &found, error);
    bool is_indexed = ok && json_object_object_get_ex(shards, MODEL_MTP_FILE, NULL);
    json_object_put(shards);
    if (ok && !found)
        ok = job->listing
                 ? want_listed(job,
                               listing_has(job, SNAPSHOT_WEIGHTS) ? is_usual_weights_file
                                                                  : snapshot_is_weights_file,
                               &found, error)
                 : queue_want(job, SNAPSHOT_WEIGHTS, &found, error);
    if (found == 1 && job->queue_count == 1)
        job->queue->has_all_tensors = true;
    if (ok && found && !is_indexed && listing_has(job, MODEL_MTP_FILE))
        ok = queue_want(job, MODEL_MTP_FILE, &found, error);
    return ok && (found || explain_no_weights(job, error));
}

static bool vet(const fetch *job, ingle_error *error) {
    const hub_options *options = job->options;
    return !options->vet || !(job->queue_count || options->refresh) ||
           options->vet(options->vet_context, repository_snapshot(job->repository).text, error);
}

static bool fetch_checkpoint(fetch *job, ingle_error *error) {
    return check_listing(job, error) && want_text(job, error) && queue_download(job, error) &&
           (job->options->text_only ||
            (want_weights(job, error) && vet(job, error) && queue_download(job, error))) &&
           repository_write_ref(job->repository, error);
}

static bool fetch_adapter(fetch *job, ingle_error *error) {
    int found = 0;
    if (!queue_want(job, SNAPSHOT_ADAPTER, &found, error))
        return false;
    for (const char *const *name = snapshot_adapter_weights; found == 1 && *name; name++)
        if (!queue_want(job, *name, &found, error))
            return false;
    if (found < 2)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "the repository has no %s; choose a LoRA adapter that PEFT or mlx-lm has "
                         "saved as safetensors",
                         found ? snapshot_adapter_weights[0] : SNAPSHOT_ADAPTER);
    return queue_download(job, error) && repository_write_ref(job->repository, error);
}

static bool fetch_folder(fetch *job, hub_path *path, ingle_error *error) {
    *path = repository_snapshot(job->repository);
    return job->options->wants_adapter ? fetch_adapter(job, error) : fetch_checkpoint(job, error);
}

bool fetch_snapshot(hub_repository *repository, const char *tag, const hub_options *options,
                    bool hurried, hub_path *path, ingle_error *error) {
    fetch job = {repository, tag, options, http_open(options, hurried, error)};
    bool ok = job.client && listing_open(&job, error) &&
              (!options->wants_adapter && means_gguf(&job) ? fetch_gguf(&job, path, error)
                                                           : fetch_folder(&job, path, error));
    if (ok && options->refresh)
        repository_sweep(repository);
    fetch_close(&job);
    return ok;
}
