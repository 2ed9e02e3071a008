#include "api/purpose.h"

#include "api/metadata.h"
#include "api/modules.h"
#include "api/settings.h"
#include "base/json.h"
#include "base/memory.h"
#include "checkpoint/gguf/settings.h"
#include "models/model.h"

#include <string.h>
#include <strings.h>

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

/* Nothing in Qwen3-Reranker's first files tells it from a chat model. Of a path, the model's own
 * name counts: in the hub's cache that comes before "snapshots". */
static bool is_named_reranker(const char *family, const char *path) {
    static const char word[] = "rerank";
    const char *end = strstr(path, "/snapshots/");
    for (end = end ? end : path + strlen(path); end > path && end[-1] == '/';)
        end--;
    for (const char *at = end; strcmp(family, "qwen3") == 0 && at > path && at[-1] != '/';)
        if (strncasecmp(--at, word, strlen(word)) == 0)
            return true;
    return false;
}

static ingle_purpose read_gguf(const char *path) {
    gguf_file file;
    request_rules rules = {0};
    const char *architecture = "", *name = "";
    if (!gguf_open(path, &file, NULL))
        return INGLE_PURPOSE_GENERATE;
    metadata_read_pooling(&file, &rules, NULL);
    gguf_get_string(&file, "general.architecture", &architecture, NULL);
    gguf_get_string(&file, "general.name", &name, NULL);
    const gguf_tensor *labels = gguf_find_tensor(&file, "cls.output.weight");
    bool reranks = (labels && labels->shape[1] <= 2) || is_named_reranker(architecture, name) ||
                   is_named_reranker(architecture, path);
    for (const gguf_architecture *row = gguf_architectures; row->name; row++)
        rules.is_embedder |= row->is_encoder && strcmp(row->name, architecture) == 0;
    gguf_close(&file);
    return reranks             ? INGLE_PURPOSE_RERANK
           : rules.is_embedder ? INGLE_PURPOSE_EMBED
                               : INGLE_PURPOSE_GENERATE;
}

ingle_purpose api_read_purpose(const char *path) {
    if (!file_is_folder(path))
        return read_gguf(path);
    json_object *settings;
    json_read_object(path, "config.json", false, &settings, NULL);
    const char *family = json_get_string(settings, "model_type");
    bool embeds = false;
    family = family ? family : "";
    settings_read_is_embedder(path, &embeds, NULL);
    ingle_purpose purpose =
        embeds || model_is_encoder(settings) ? INGLE_PURPOSE_EMBED : INGLE_PURPOSE_GENERATE;
    if (strcmp(family, "whisper") == 0)
        purpose = INGLE_PURPOSE_TRANSCRIBE;
    else if (model_classifies(settings) || modules_rerank(path) ||
             (!embeds && is_named_reranker(family, path)))
        purpose = INGLE_PURPOSE_RERANK;
    json_object_put(settings);
    return purpose;
}
