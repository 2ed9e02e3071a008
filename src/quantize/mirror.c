#include "quantize/mirror.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/block_fp8.h"
#include "checkpoint/names.h"

#include <stdio.h>

#define WEIGHT ".weight"

/* Leaves it without values if the tensor is empty or is not floats, as only buffers are. */
static void mirror_tensor(checkpoint *source, const tensor *found, checkpoint_entry *entry) {
    float_type type;
    if (!found->bytes || !names_read_float_type(found, &type))
        return;
    uint64_t count = found->bytes / float_bytes(type);
    uint64_t columns = found->rank ? found->shape[found->rank - 1] : 1;
    if ((size_t)found->rank > COUNT_OF(entry->shape.sizes) ||
        MAX(columns, count / columns) > INT32_MAX)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %.200s has too many axes or rows to be copied", found->name);
    for (const char *letter = found->name; *letter; letter++) /* headers are written unescaped */
        if (*letter == '"' || *letter == '\\' || (unsigned char)*letter < ' ')
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "a tensor's name has a quote, a backslash or a control character");
    weight *values = checkpoint_allocate(source, 1, sizeof *values);
    if (!values)
        return;
    *values = (weight){found->name, (int32_t)(count / columns), (int32_t)columns,
                       {type},      .data = {found->data},      .mapped = true};
    *entry = (checkpoint_entry){found->name, .values = values, .format = values->format};
    for (int32_t i = 0; i < found->rank; i++)
        entry->shape.sizes[i] = (int32_t)found->shape[i];
}

/* Gives a format to the modules that a matrix is read from. Experts that are one tensor are no
 * module, and transformers would ignore their scales. */
static void mark(checkpoint *source, const weight *matrix, weight_format format,
                 checkpoint_entry *entries) {
    for (int32_t i = 0; i < matrix->piece_count; i++)
        mark(source, matrix->pieces[i].from, format, entries);
    if (matrix->source != WEIGHT_STORED)
        return;
    full_name name;
    snprintf(name.text, sizeof name.text, "%s" WEIGHT, matrix->name);
    const tensor *found = safetensors_find(&source->tensors, name.text);
    if (found)
        entries[found - source->tensors.tensors].format = format;
}

bool mirror_tensors(checkpoint *source, ingle_error *error) {
    size_t count = source->tensors.count, kept = 0;
    checkpoint_entry *entries = mem_array(count, sizeof *entries);
    if (!entries)
        return error_memory(error);
    for (size_t i = 0; i < count; i++)
        mirror_tensor(source, &source->tensors.tensors[i], &entries[i]);
    for (size_t i = 0; i < source->entry_count; i++)
        if (source->entries[i].format.id == FORMAT_FP8)
            mark(source, source->entries[i].values, source->entries[i].format, entries);
    for (size_t i = 0; checkpoint_ok(source) && i < count; i++) {
        if (entries[i].format.id == FORMAT_FP8)
            entries[i].values = block_fp8_round(source, entries[i].values, entries[i].format.group);
        if (entries[i].values)
            entries[kept++] = entries[i];
    }
    free(source->entries);
    source->entries = entries;
    source->entry_count = kept;
    source->entry_capacity = count;
    return error_pass(&source->fault, error);
}

/* transformers expects FP8 in every linear module that is not listed. It takes all of a layer's
 * experts as one. */
static bool list_floats(const checkpoint *source, json_object *modules) {
    bool ok = json_append(modules, json_object_new_string(HEAD));
    const char *last = HEAD;
    for (size_t i = 0; ok && i < source->entry_count; i++) {
        const checkpoint_entry *entry = &source->entries[i];
        const char *experts = strstr(entry->path, ".experts.");
        if (format_is_quantized(entry->format) || shape_rank(entry->shape) < 2 ||
            !(string_ends_with(entry->path, WEIGHT) || string_ends_with(entry->path, "_proj")))
            continue;
        const char *end = experts ? experts + strlen(".experts") : strrchr(entry->path, '.');
        size_t size = end ? (size_t)(end - entry->path) : 0;
        if (!size || (strlen(last) == size && strncmp(last, entry->path, size) == 0) ||
            strcmp(entry->path, HEAD WEIGHT) == 0)
            continue;
        json_object *name = json_object_new_string_len(entry->path, (int)size);
        if ((ok = json_append(modules, name)))
            last = json_object_get_string(name);
    }
    return ok;
}

bool mirror_put_settings(checkpoint *source) {
    int32_t side = block_fp8_side(source);
    json_object *settings = json_object_new_object();
    bool ok = json_put(source->json, "quantization_config", settings) &&
              json_put_string(settings, "quant_method", "fp8") &&
              json_put_string(settings, "fmt", "e4m3") &&
              json_put_string(settings, "activation_scheme", "dynamic") &&
              json_put(settings, "weight_block_size", json_object_new_array()) &&
              json_put(settings, "modules_to_not_convert", json_object_new_array());
    for (int i = 0; ok && i < 2; i++)
        ok = json_append(json_get(settings, "weight_block_size"), json_object_new_int(side));
    return ok && list_floats(source, json_get(settings, "modules_to_not_convert"));
}
