#include "cli/batch_identity.h"

#include "base/gguf.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/model_files.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* To read all the weights again would take too long. Training changes nearly every one of them. */
enum { SAMPLES = 256, SAMPLE_BYTES = 16384 };

static uint64_t add_text(uint64_t hash, const char *text) {
    return hash_add(hash, text ? batch_digest(text, strlen(text)) : 0);
}

static void add_file(void *user, const char *path) {
    uint64_t *hash = user;
    int file = file_open_regular(path, NULL);
    struct stat status;
    if (file >= 0 && fstat(file, &status) == 0) {
        char block[SAMPLE_BYTES];
        off_t stride = MAX(status.st_size / SAMPLES, SAMPLE_BYTES);
        ssize_t size;
        *hash = hash_add(*hash, (uint64_t)status.st_size);
        for (off_t at = 0; (size = pread(file, block, sizeof block, at)) > 0; at += stride)
            *hash = hash_add(*hash, batch_digest(block, (size_t)size));
    }
    if (file >= 0)
        close(file);
}

/* A file, a model's folder, or else a name. */
static uint64_t add_source(uint64_t hash, const char *path) {
    if (!path || !file_exists(path))
        return add_text(hash, path);
    if (file_is_folder(path) || gguf_is_file(path)) /* which may be split, or have a projector */
        model_files_visit(path, MODEL_TEXT | MODEL_WEIGHTS | MODEL_TENSORS, add_file, &hash);
    else
        add_file(&hash, path);
    return hash;
}

static uint64_t add_adapter(uint64_t hash, const ingle_lora *lora) {
    static const char *const names[] = {"adapter_config.json", "adapter_model.safetensors",
                                        "adapters.safetensors"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char *path = file_join(lora->path, names[i]);
        if (path)
            add_file(&hash, path);
        free(path);
    }
    return add_text(add_source(hash, lora->path), lora->name);
}

uint32_t batch_identify_model(const ingle_model *model, const model_settings *loading) {
    const ingle_model_info *info = ingle_model_describe(model);
    const ingle_model_options *options = &loading->options;
    uint64_t hash = add_source(info->parameters, info->folder ? info->folder : loading->name);
    hash = add_source(add_source(hash, options->tokenizer), options->chat_template);
    hash = add_text(hash, options->quantize);
    for (size_t i = 0; i < options->quantize_rule_count; i++)
        hash = add_text(hash, options->quantize_rules[i]);
    for (size_t i = 0; i < options->lora_count; i++)
        hash = add_adapter(hash, &options->loras[i]);
    return (uint32_t)hash;
}

uint32_t batch_identify_settings(const batch_rules *rules, const sampling_settings *sampling,
                                 const ingle_model *model) {
    ingle_request_options options = sampling_options(sampling, model);
    const ingle_sampling *own = &options.sampling;
    const double numbers[] = {options.max_tokens,
                              own->temperature,
                              own->top_k,
                              own->top_p,
                              own->min_p,
                              own->repetition_penalty,
                              own->presence_penalty,
                              own->frequency_penalty,
                              own->has_seed,
                              rules->is_raw,
                              rules->is_text,
                              rules->thinking};
    uint64_t hash = hash_add(batch_digest(numbers, sizeof numbers), own->seed);
    hash = hash_add(hash,
                    batch_digest(own->logit_bias, own->logit_bias_count * sizeof *own->logit_bias));
    for (size_t i = 0; i < options.stop_count; i++)
        hash = add_text(hash, options.stop[i]);
    return (uint32_t)add_text(add_text(hash, rules->system), rules->schema);
}
