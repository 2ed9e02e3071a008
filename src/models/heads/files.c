/* Telling what kind of draft head some files hold, and opening them. */
#include "base/memory.h"
#include "base/model_files.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf/source.h"
#include "models/heads/head.h"

#include <strings.h>

static bool is_tensor_file(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, ".safetensors") == 0 && !file_is_folder(path);
}

/* The folder itself, or the one that holds the file (free). */
static char *folder_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return file_is_folder(path) ? mem_string(path)
           : slash              ? string_format("%.*s", (int)MAX(slash - path, 1), path)
                                : mem_string(".");
}

static head_kind kind_of_name(const char *name) {
    if (!name)
        return HEAD_NONE;
    if (string_starts_with(name, "gemma4") && string_ends_with(name, "assistant"))
        return HEAD_ASSISTANT;
    if (strcmp(name, "eagle3") == 0 || strstr(name, "Eagle3"))
        return HEAD_EAGLE3;
    if (strcmp(name, "dflash") == 0 || strstr(name, "DFlash") ||
        strcmp(name, "muse_glimmer_assistant") == 0)
        return HEAD_DFLASH;
    return string_ends_with(name, "_mtp") ? HEAD_MTP : HEAD_NONE;
}

/* Some of SGLang's EAGLE-3 heads call themselves a Llama. */
static head_kind kind_of_config(const json_object *settings) {
    json_object *classes = json_get(settings, "architectures");
    const char *names[] = {json_get_string(settings, "speculators_model_type"),
                           json_get_string(settings, "model_type"),
                           json_length(classes)
                               ? json_object_get_string(json_object_array_get_idx(classes, 0))
                               : NULL};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (kind_of_name(names[i]))
            return kind_of_name(names[i]);
    return json_get(settings, "dflash_config")      ? HEAD_DFLASH
           : json_get(settings, "draft_vocab_size") ? HEAD_EAGLE3
                                                    : HEAD_NONE;
}

static head_kind kind_of_gguf(const char *path, ingle_error *fault) {
    gguf_parts parts = {0};
    head_kind kind = HEAD_NONE;
    if (gguf_parts_open(path, &parts, fault)) {
        const gguf_value *architecture = gguf_find(parts.files, "general.architecture");
        kind = kind_of_name(architecture ? architecture->string.text : NULL);
        for (size_t i = 0; !kind && i < parts.entry_count; i++)
            if (string_ends_with(parts.entries[i].tensor->name, ".nextn.eh_proj.weight") &&
                !gguf_parts_find(&parts, 0, "attn_norm.weight"))
                kind = HEAD_MTP;
    }
    gguf_parts_close(&parts);
    return kind;
}

/* `fault` gets the reason for which the files could not be read. */
static head_kind find_kind(const char *path, bool *has_config, ingle_error *fault) {
    if (gguf_source_is_meant(path))
        return kind_of_gguf(path, fault);
    if (!file_is_folder(path) && !is_tensor_file(path))
        return HEAD_NONE;
    char *folder = folder_of(path);
    json_object *settings = NULL;
    if (folder || error_memory(fault))
        (void)json_read_object(folder, "config.json", false, &settings, fault);
    head_kind kind = kind_of_config(settings);
    if (!kind && (is_tensor_file(path) || (!settings && file_exists_in(path, MODEL_MTP_FILE))))
        kind = HEAD_MTP;
    *has_config = settings != NULL;
    json_object_put(settings);
    free(folder);
    return kind;
}

head_kind head_kind_at(const char *path) {
    return find_kind(path, &(bool){false}, NULL);
}

/* ---- Opening --------------------------------------------------------------------------------- */

/* Takes over `settings`. */
static bool start(head_builder *self, const builder *model, json_object *settings) {
    checkpoint *source = self->source = settings ? checkpoint_new(settings) : NULL;
    if (!source) {
        fault_set(&model->source->fault, INGLE_ERROR_MEMORY, "out of memory");
        return false;
    }
    source->only_plans = model->source->only_plans;
    source->only_sizes = model->source->only_sizes;
    source->threads = model->source->threads;
    source->random_matrices = UINT32_MAX; /* none is like one of the model's */
    return true;
}

/* --quantize rounds a head's floats, and leaves alone one that is quantized. */
static void open_weights(head_builder *self, const char *folder) {
    checkpoint *source = self->source;
    checkpoint_open_weights(source, folder,
                            config_has(source->root, "quantization") ? NULL : self->rounding);
}

static void map_file(head_builder *self, const char *folder, const char *name) {
    checkpoint *source = self->source;
    open_weights(self, NULL);
    source->has_files = !self->config_only;
    if (source->has_files && checkpoint_ok(source) &&
        safetensors_add(&source->tensors, folder, name, NULL, &source->fault))
        (void)safetensors_finish(&source->tensors, &source->fault);
}

/* No converter reorders the rows of an MTP layer, so it needs none of the file's metadata. */
static void open_gguf(head_builder *self) {
    checkpoint *source = self->source;
    if (self->kind != HEAD_MTP)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "of drafters in GGUF files, ingle runs MTP layers alone; use the drafter's "
                  "safetensors checkpoint");
    else if (!(source->gguf = mem_array(1, sizeof *source->gguf)))
        (void)error_memory(&source->fault);
    else if (gguf_parts_open(self->path, &source->gguf->parts, &source->fault))
        source->gguf->reads_data = !self->config_only && !source->gguf->parts.files->lacks_data;
    source->has_files = checkpoint_ok(source);
}

/* A file with no config.json beside it is quantized as the model is, if at all. */
static void open_given(head_builder *self, const builder *model) {
    const char *path = self->path, *slash = strrchr(path, '/');
    bool is_gguf = gguf_source_is_meant(path), is_folder = file_is_folder(path);
    char *folder = folder_of(path);
    bool has_config = false;
    json_object *settings = NULL;
    ingle_error fault = {0};
    self->kind = find_kind(path, &has_config, &fault);
    if (!folder || !has_config || !folder_read_config(folder, &settings, &fault))
        settings = is_gguf ? json_object_new_object() : json_object_get(model->source->json);
    if (start(self, model, settings) && (folder || error_memory(&self->source->fault)) &&
        error_pass(&fault, &self->source->fault)) {
        if (is_gguf)
            open_gguf(self);
        else if (is_folder && has_config)
            open_weights(self, self->config_only ? NULL : path);
        else
            map_file(self, folder, is_folder ? MODEL_MTP_FILE : slash ? slash + 1 : path);
    }
    free(folder);
}

/* With no files to go by: MLX's converter drops the layer, and keeps the setting. */
static bool declares_mtp(const head_builder *self, const builder *model) {
    const json_object *settings = model->config.object;
    return (self->is_shape || !model->source->quantization.object) &&
           (json_object_get_int(json_get(settings, "mtp_num_hidden_layers")) > 0 ||
            json_object_get_int(json_get(settings, "num_nextn_predict_layers")) > 0);
}

static void open_own(head_builder *self, const builder *model) {
    const checkpoint *own = model->source;
    if (!start(self, model, json_object_get(own->json)))
        return;
    checkpoint *source = self->source;
    self->is_borrowed = true;
    source->tensors = own->tensors;
    source->gguf = own->gguf;
    source->has_files = own->has_files;
    if (own->has_files ? mtp_find(self, source, model->sizes.layers) : declares_mtp(self, model)) {
        self->kind = HEAD_MTP;
        checkpoint_open_weights(source, NULL, self->rounding);
        source->has_files = own->has_files;
    } else if (own->has_files && !own->gguf && file_exists_in(self->folder, MODEL_MTP_FILE)) {
        self->kind = HEAD_MTP;
        self->is_borrowed = false;
        source->tensors = (tensor_set){0};
        map_file(self, self->folder, MODEL_MTP_FILE);
    } else {
        head_free_source(source, true);
        self->source = NULL;
    }
}

void head_open(head_builder *self, const builder *model) {
    if (self->path)
        open_given(self, model);
    else if (model->has_mtp)
        open_own(self, model);
}

void head_free_source(checkpoint *source, bool is_borrowed) {
    if (source && is_borrowed) {
        source->tensors = (tensor_set){0};
        source->gguf = NULL;
    }
    checkpoint_free(source);
}
