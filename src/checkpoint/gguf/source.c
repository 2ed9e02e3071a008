/* Opening a GGUF model, and what is refused before and after it is built. */
#include "checkpoint/gguf/source.h"

#include "base/memory.h"
#include "checkpoint/ggml.h"
#include "checkpoint/gguf/settings.h"

#include <strings.h>

bool gguf_source_is_meant(const char *path) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, ".gguf") == 0 ? !file_is_folder(path) : gguf_is_file(path);
}

static bool says(const gguf_file *file, const char *key, const char *text) {
    const gguf_value *value = gguf_find(file, key);
    return value && strcmp(value->string.text, text) == 0;
}

/* Files that people take for a model. */
static const char *explain_other(const gguf_parts *parts) {
    const gguf_file *file = parts->files;
    if (says(file, "general.type", "adapter") || gguf_find(file, "adapter.type"))
        return "this is a LoRA adapter, not a whole model; use its base model";
    if (says(file, "general.type", "imatrix"))
        return "this is an importance matrix, for quantizing, not a model; use the model's own "
               "GGUF file";
    if (says(file, "general.type", "mmproj") || says(file, "general.architecture", "clip"))
        return "this is a model's encoder of images or audio (mmproj), not its language model; "
               "use the GGUF file without \"mmproj\" in its name";
    if (!parts->entry_count)
        return gguf_find(file, "tokenizer.ggml.tokens")
                   ? "this file has only a vocabulary, and no weights; it serves `ingle tokenize`"
                   : "this file has no weights";
    return NULL;
}

static bool open_files(gguf_source *self, const char *path, gguf_need need, ingle_error *error) {
    if (!gguf_parts_open(path, &self->parts, error))
        return false;
    bool lacks_data = self->parts.files->lacks_data;
    const char *other = explain_other(&self->parts);
    if (!other && lacks_data && need == GGUF_NEEDS_DATA)
        other = "this is only the header of a GGUF file; download the model, as with `ingle pull`";
    self->reads_data = !lacks_data && need != GGUF_NEEDS_HEADERS;
    return !other || error_set(error, INGLE_ERROR_UNSUPPORTED, "%s: %s", path, other);
}

checkpoint *gguf_source_open(const char *path, gguf_need need, ingle_error *error) {
    gguf_source *self = mem_array(1, sizeof *self);
    json_object *settings = NULL;
    checkpoint *source = NULL;
    if ((self || error_memory(error)) && open_files(self, path, need, error) &&
        gguf_read_settings(self, &settings, error) &&
        ((source = checkpoint_new(settings)) || error_memory(error)))
        source->gguf = self;
    else
        gguf_source_free(self);
    return source;
}

void gguf_source_free(gguf_source *self) {
    if (self)
        gguf_parts_close(&self->parts);
    free(self);
}

/* The tensor's layer, or -1. `rest` is what follows the number. */
static int32_t layer_of(const char *name, const char **rest) {
    *rest = name;
    if (!string_starts_with(name, "blk."))
        return -1;
    char *end;
    long layer = strtol(name + strlen("blk."), &end, 10);
    *rest = end + (*end == '.');
    return (int32_t)MIN(MAX(layer, -1), INT32_MAX);
}

/* Encoders, and the layers that predict further tokens. */
static bool is_beside_text(const char *name) {
    static const char *const starts[] = {"v.", "a.", "mm.", "mtp.", "model.vision_tower."};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (string_starts_with(name, starts[i]))
            return true;
    return false;
}

/* The quantized type that most weights have, or NULL. */
static const char *find_quantized(const gguf_parts *parts) {
    uint64_t items[256] = {0};
    uint32_t most = 0;
    for (const gguf_entry *at = parts->entries; at < parts->entries + parts->entry_count; at++) {
        uint32_t type = at->tensor->type;
        const ggml_layout *layout = ggml_layout_find(type);
        if (type >= COUNT_OF(items) || !gguf_type_of(type) || is_beside_text(at->tensor->name) ||
            (layout && !format_is_quantized(layout->format)))
            continue;
        items[type] += gguf_entry_items(at);
        most = items[type] > items[most] ? type : most;
    }
    return items[most] ? gguf_type_of(most)->name : NULL;
}

void gguf_source_check_rounding(checkpoint *source, const scheme *rounding) {
    const char *type = find_quantized(&source->gguf->parts);
    if (source->only_plans)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "ingle quantizes safetensors checkpoints, not GGUF files; use the model's "
                  "original checkpoint%s",
                  type ? "" : ", or run this file with --quantize");
    if (type && rounding && (rounding->rule_count || format_is_quantized(rounding->usual)))
        fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                  "the file is already quantized to %s; use it as it is, or quantize the model's "
                  "float checkpoint",
                  type);
}

static bool may_go_unused(const gguf_source *self, const char *name, int32_t kept_layers) {
    const char *rest;
    int32_t layer = layer_of(name, &rest);
    bool is_for_cache = string_starts_with(rest, "attn_k") || string_starts_with(rest, "attn_v") ||
                        string_starts_with(rest, "attn_qkv");
    bool rounds_activations = string_ends_with(name, ".input_scale") ||
                              string_ends_with(name, ".k_scale") ||
                              string_ends_with(name, ".v_scale");
    bool classifies = gguf_parts_find(&self->parts, -1, "cls.output.weight");
    bool is_other_head = classifies ? strcmp(name, "output.weight") == 0
                                    : self->is_encoder && string_starts_with(name, "cls.");
    return is_beside_text(name) || rounds_activations || is_other_head ||
           (layer >= kept_layers && layer < self->stored_layers) ||
           (layer >= self->first_reusing && layer < self->layers && is_for_cache);
}

static void refuse_unused(checkpoint *source, int32_t kept_layers) {
    const gguf_source *self = source->gguf;
    const gguf_parts *parts = &self->parts;
    for (const gguf_entry *at = parts->entries; at < parts->entries + parts->entry_count; at++) {
        const char *name = at->tensor->name;
        if (at->taken == gguf_entry_items(at) || may_go_unused(self, name, kept_layers))
            continue;
        if (at->taken)
            fault_set(
                &source->fault, INGLE_ERROR_FORMAT,
                "tensor %.200s does not have the shape that the metadata imply" GGUF_MISCONVERTED,
                name);
        else
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "ingle has no use for tensor %.200s in this family, and without it would "
                      "not run the model exactly",
                      name);
    }
}

void gguf_source_finish(checkpoint *source, int32_t kept_layers) {
    refuse_unused(source, kept_layers);
    gguf_source_name_fault(source);
}

void gguf_source_name_fault(checkpoint *source) {
    static const char usual_file[] = "config.json: ";
    ingle_error *fault = &source->fault;
    if (!gguf_parts_check(&source->gguf->parts, fault) || checkpoint_ok(source) ||
        fault->status == INGLE_ERROR_MEMORY)
        return;
    bool is_of_config = string_starts_with(fault->message, usual_file);
    error_write(fault, fault->status, "%s: %s%s", source->gguf->parts.files->path,
                is_of_config ? "its metadata, in Hugging Face's words: " : "",
                fault->message + (is_of_config ? strlen(usual_file) : 0));
}
