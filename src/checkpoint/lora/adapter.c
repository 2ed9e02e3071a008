/* Finding an adapter's files, and what is in them by name. */
#include "checkpoint/lora/adapter.h"

#include "base/memory.h"
#include "checkpoint/lora/tensors.h"
#include "checkpoint/names.h"

#include <stdarg.h>
#include <stdio.h>

/* ---- Errors ---------------------------------------------------------------------------------- */

#define FORMAT_INTO(text, format)                      \
    do {                                               \
        va_list values;                                \
        va_start(values, format);                      \
        vsnprintf(text, sizeof(text), format, values); \
        va_end(values);                                \
    } while (0)

void adapter_fail(const lora_adapter *self, ingle_status status, const char *format, ...) {
    char text[sizeof self->source->fault.message];
    FORMAT_INTO(text, format);
    fault_set(&self->source->fault, status, "cannot use the adapter %.300s: %s", self->path, text);
}

void adapter_misfit(const lora_adapter *self, const char *format, ...) {
    char text[sizeof self->source->fault.message];
    FORMAT_INTO(text, format);
    const char *base =
        json_get_string(self->json, self->is_mlx ? "model" : "base_model_name_or_path");
    adapter_fail(self, INGLE_ERROR_FORMAT, "%s; use the model that it was trained on%s%.150s", text,
                 base && *base ? ", " : "", base ? base : "");
}

/* ---- Files ----------------------------------------------------------------------------------- */

static const char *find_weights(const char *folder, ingle_error *error) {
    static const char *const names[] = {"adapter_model.safetensors", "adapters.safetensors"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (file_exists_in(folder, names[i]))
            return names[i];
    if (file_exists_in(folder, "adapter_model.bin"))
        error_write(error, INGLE_ERROR_UNSUPPORTED,
                    "adapter_model.bin is a PyTorch pickle, which can run code and which ingle "
                    "does not read; save it again with PEFT's save_pretrained");
    else if (file_exists_in(folder, "config.json") && !file_exists_in(folder, ADAPTER_CONFIG))
        error_write(error, INGLE_ERROR_ARGUMENT, "it is a whole model; give it as the model");
    else
        error_write(error, INGLE_ERROR_NOT_FOUND, "it has no %s (PEFT) or %s (mlx-lm)", names[0],
                    names[1]);
    return NULL;
}

static bool open_files(lora_adapter *self, ingle_error *error) {
    const char *path = self->path, *slash = strrchr(path, '/'), *folder = path, *name = NULL;
    if (!file_is_folder(path)) {
        folder = slash ? arena_string(&self->memory, path, (size_t)(slash - path) + (slash == path))
                       : ".";
        name = slash ? slash + 1 : path;
    }
    if (!folder)
        return error_memory(error);
    if (name && string_ends_with(name, ".gguf"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "ingle does not read adapters in GGUF; use the PEFT adapter that it was "
                         "converted from, which also serves for a GGUF model");
    if ((!name || strcmp(name, ADAPTER_CONFIG) == 0) && !(name = find_weights(folder, error)))
        return false;
    return safetensors_add(&self->tensors, folder, name, NULL, error) &&
           safetensors_finish(&self->tensors, error) &&
           (file_exists_in(folder, ADAPTER_CONFIG) ||
            error_set(error, INGLE_ERROR_NOT_FOUND,
                      "there is no " ADAPTER_CONFIG " beside %.200s, and it holds the scale",
                      name)) &&
           json_read_object(folder, ADAPTER_CONFIG, true, &self->json, error);
}

void adapter_open(lora_adapter *self, checkpoint *source, const char *path, lora_use use) {
    *self = (lora_adapter){source, path, use == LORA_MERGE_ENCODER};
    ingle_error fault = {0};
    if (checkpoint_ok(source) && open_files(self, &fault)) {
        adapter_read_settings(self);
        adapter_read_tensors(self, use != LORA_RUN ? &source->memory : &self->memory);
        safetensors_check(&self->tensors, &fault);
    }
    if (fault.status != INGLE_OK)
        adapter_fail(self, fault.status, "%s", fault.message);
    if (!self->whole_count)
        safetensors_close(&self->tensors);
}

void adapter_close(lora_adapter *self) {
    safetensors_close(&self->tensors);
    json_object_put(self->json);
    arena_free(&self->memory);
}

/* ---- Names ----------------------------------------------------------------------------------- */

const char *adapter_short_name(const char *name) {
    static const char *const prefixes[] = {"base_model.", "model.", "language_model.",
                                           "text_model.", "thinker."};
    for (size_t i = 0; i < COUNT_OF(prefixes);)
        if (string_starts_with(name, prefixes[i])) {
            name += strlen(prefixes[i]);
            i = 0;
        } else {
            i++;
        }
    return name;
}

bool adapter_is_for_audio(const char *name) {
    return string_starts_with(name, "audio_tower.") || string_starts_with(name, "embed_audio.");
}

const char *adapter_encoder_name(const char *name) {
    static const char *const roots[] = {
        "visual.",       "vision_tower.",        "vision_model.",          "vision_embedder.",
        "embed_vision.", "multimodal_embedder.", "multi_modal_projector.", "connector."};
    const char *found = NULL;
    name = adapter_short_name(name);
    for (size_t i = 0; i < COUNT_OF(roots); i++)
        if (string_starts_with(name, roots[i]))
            found = name += strlen(roots[i]);
    return adapter_is_for_audio(name) ? name : found;
}

/* Both kinds of item begin with their names. */
static int compare_with_item(const void *name, const void *item) {
    return strcmp(name, *(const char *const *)item);
}

adapter_module *adapter_find(const lora_adapter *self, const char *module) {
    return self->module_count ? bsearch(module, self->modules, self->module_count,
                                        sizeof *self->modules, compare_with_item)
                              : NULL;
}

adapter_whole *adapter_find_whole(const lora_adapter *self, const char *name) {
    return self->whole_count ? bsearch(name, self->wholes, self->whole_count, sizeof *self->wholes,
                                       compare_with_item)
                             : NULL;
}

const adapter_module *adapter_use(const lora_adapter *self, const char *module,
                                  tensor_shape shape) {
    adapter_module *found = adapter_find(self, module);
    if (!found)
        return NULL;
    found->is_used = true;
    const int32_t *sizes = shape.sizes + shape_rank(shape) - 2;
    int32_t members = sizes > shape.sizes ? sizes[-1] : 1;
    if (found->members != members)
        adapter_misfit(self, "it adapts %d experts in %s, but the model has %d", found->members,
                       module, members);
    if (found->rows != sizes[0] || found->columns != sizes[1])
        adapter_misfit(self, "it is for a %s of the shape [%d, %d], but the model's is [%d, %d]",
                       module, found->rows, found->columns, sizes[0], sizes[1]);
    return checkpoint_ok(self->source) ? found : NULL;
}
