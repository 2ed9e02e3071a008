#include "api/disk_cache.h"

#include "base/mapping.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/source.h"
#include "engine/disk/folder.h"
#include "models/senses.h"

#include <string.h>
#include <sys/stat.h>

#if defined(__APPLE__)
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

#define DEFAULT_BYTES 10000000000u

enum { BUFFER_BYTES = 32 << 20 };

static void add_text(buffer *text, const char *part) {
    buffer_add(text, part ? part : "", (part ? strlen(part) : 0) + 1);
}

/* To read the weights would take as long as a cold prompt. No program can write to a file and keep
 * its time of change. */
static void add_status(buffer *text, struct stat status) {
    int64_t facts[] = {(int64_t)status.st_ino, status.st_size,        status.st_mtim.tv_sec,
                       status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
    buffer_add(text, facts, sizeof facts);
}

static void add_file(void *text, const char *path) {
    struct stat status = {0};
    (void)stat(path, &status);
    add_status(text, status);
}

static void add_open_file(buffer *text, const ranged_file *file) {
    struct stat status = {0};
    (void)fstat(mapping_file(file->map), &status);
    add_status(text, status);
}

/* Names do not tell them all: an index, a manifest or a projector's header may choose others. */
static void add_weights(buffer *text, const checkpoint *source) {
    for (size_t i = 0; i < source->tensors.file_count; i++)
        add_open_file(text, &source->tensors.files[i]);
    for (size_t i = 0; source->gguf && i < source->gguf->parts.file_count; i++)
        add_open_file(text, &source->gguf->parts.files[i].ranges);
}

/* `path` is an adapter's folder, or a file in it. */
static bool add_adapter(buffer *text, const char *path) {
    bool is_folder = file_is_folder(path);
    const char *slash = strrchr(path, '/');
    char *folder = is_folder ? mem_string(path)
                             : string_format("%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
    file_list files = {0};
    bool ok = folder && file_list_open(folder, &files, NULL);
    if (!is_folder)
        add_file(text, path);
    for (size_t i = 0; ok && i < files.count; i++) {
        const char *name = files.names[i];
        char *file = file_join(folder, name);
        if ((ok = file != NULL) &&
            (string_starts_with(name, "adapter") || (is_folder && model_file_holds_tensors(name))))
            add_file(text, file);
        free(file);
    }
    file_list_close(&files);
    free(folder);
    return ok;
}

/* Adds `text` and the files' present state to the key of the model under each adapter. */
static bool add_to_keys(model_disk *self, const char *path, const lora_list *loras, buffer *text,
                        ingle_error *error) {
    bool ok = !path || model_files_visit(path, MODEL_TEXT | MODEL_WEIGHTS, add_file, text);
    for (size_t i = 0; ok && i < loras->count; i++)
        ok = loras->items[i].name || add_adapter(text, loras->items[i].path);
    size_t common = text->size;
    for (size_t number = 0; ok && number <= loras->count; number++) {
        buffer_truncate(text, common);
        buffer_add(text, &self->models[number], sizeof *self->models);
        ok = (number == 0 || add_adapter(text, loras->items[number - 1].path)) && !text->failed &&
             entry_hash(text->data, text->size, &self->models[number]);
    }
    buffer_free(text);
    return ok ||
           error_set(error, INGLE_ERROR_IO, "cannot list the model's files for the disk cache");
}

bool disk_cache_begin(model_disk *self, const ingle_model_options *options, const char *path,
                      const lora_list *loras, ingle_error *error) {
    if (!*options->disk_cache)
        return error_set(error, INGLE_ERROR_ARGUMENT, "disk_cache must name a folder, or be NULL");
    return (self->folder = folder_prepare(options->disk_cache, error)) &&
           ((self->models = mem_array(loras->count + 1, sizeof *self->models)) ||
            error_memory(error)) &&
           add_to_keys(self, path, loras, &(buffer){0}, error);
}

/* The number of threads changes no bit. */
static void add_device(buffer *text, const backend *device) {
    const char *description = device->description;
    size_t end = device->type == &backend_reference ? 0
                 : device->type == &backend_cpu     ? strcspn(description, ",")
                                                    : strlen(description);
    buffer_add_format(text, "%s %.*s %s %d", device->type->name, (int)end, description,
                      device->identity, device->maps_experts);
}

/* The files are looked at again, so that any which was replaced during loading gives a key that
 * never comes back. */
bool disk_cache_describe(model_disk *self, disk_subject subject, disk_options *result,
                         ingle_error *error) {
    const ingle_model_options *options = subject.options;
    backend *device = subject.device;
    if (!device->type->transfer)
        return error_set(error, INGLE_ERROR_UNSUPPORTED, "%s has no disk cache",
                         device->type->name);
    uint64_t most_bytes = options->disk_cache_bytes;
    *result = (disk_options){self->folder, most_bytes ? most_bytes : DEFAULT_BYTES, self->models,
                             .buffer_bytes = BUFFER_BYTES, .runner = backend_runner(device)};
    buffer text = {0};
    for (pool_kind pool = 0; pool <= POOL_STATES; pool++) {
        result->entry_bytes[pool] =
            (size_t)backend_transfer_bytes(subject.needs, subject.limits, pool);
        buffer_add_format(&text, "%zu ", result->entry_bytes[pool]);
    }
    bool is_int8 = options->kv_cache_dtype && strcmp(options->kv_cache_dtype, "int8") == 0;
    buffer_add_format(&text, "%s %s %d %d %d ", INGLE_VERSION, ingle_build(),
                      subject.limits->page_size, is_int8, options->layers);
    add_device(&text, device);
    add_weights(&text, subject.network->source);
    add_text(&text, subject.network->head.name);
    if (subject.network->head_source)
        add_weights(&text, subject.network->head_source);
    if (subject.network->senses)
        add_weights(&text, senses_checkpoint(subject.network->senses));
    add_text(&text, subject.path ? NULL : subject.name);
    add_text(&text, options->quantize);
    for (size_t i = 0; i < options->quantize_rule_count; i++)
        add_text(&text, options->quantize_rules[i]);
    return add_to_keys(self, subject.path, subject.loras, &text, error);
}
