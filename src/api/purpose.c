#include "api/purpose.h"

#include "api/metadata.h"
#include "api/settings.h"
#include "base/json.h"
#include "base/memory.h"

#include <string.h>

static const struct {
    const char *name, *kind, *task;
} purposes[] = {
    [INGLE_PURPOSE_GENERATE] = {"generate", "a chat model", "generating text"},
    [INGLE_PURPOSE_EMBED] = {"embed", "an embedding model", "embedding"},
    [INGLE_PURPOSE_RERANK] = {"rerank", "a reranking model", "reranking"},
    [INGLE_PURPOSE_TRANSCRIBE] = {"transcribe", "a transcription model (Whisper)", "transcribing"},
};

const char *ingle_purpose_name(ingle_purpose purpose) {
    return (size_t)purpose < COUNT_OF(purposes) ? purposes[purpose].name : "unknown";
}

bool ingle_purpose_check(ingle_purpose purpose, ingle_purpose wanted, const char *name,
                         ingle_error *error) {
    if ((size_t)purpose >= COUNT_OF(purposes) || (size_t)wanted >= COUNT_OF(purposes))
        return error_set(error, INGLE_ERROR_ARGUMENT, "there is no such purpose");
    /* A chat model's last hidden state serves as an embedding. */
    return purpose == wanted ||
           (purpose == INGLE_PURPOSE_GENERATE && wanted == INGLE_PURPOSE_EMBED) ||
           error_set(error, INGLE_ERROR_UNSUPPORTED, "%s is %s, but %s needs %s",
                     name ? name : "this", purposes[purpose].kind, purposes[wanted].task,
                     purposes[wanted].kind);
}

static ingle_purpose read_gguf(const char *path) {
    gguf_file file;
    request_rules rules = {0};
    if (gguf_open(path, &file, NULL)) {
        metadata_read_pooling(&file, &rules, NULL);
        gguf_close(&file);
    }
    return rules.is_embedder ? INGLE_PURPOSE_EMBED : INGLE_PURPOSE_GENERATE;
}

ingle_purpose api_read_purpose(const char *path) {
    if (!file_is_folder(path))
        return read_gguf(path);
    json_object *settings;
    json_read_object(path, "config.json", false, &settings, NULL);
    const char *family = json_get_string(settings, "model_type");
    bool transcribes = family && strcmp(family, "whisper") == 0, embeds = false;
    json_object_put(settings);
    settings_read_is_embedder(path, &embeds, NULL);
    return transcribes ? INGLE_PURPOSE_TRANSCRIBE
           : embeds    ? INGLE_PURPOSE_EMBED
                       : INGLE_PURPOSE_GENERATE;
}
