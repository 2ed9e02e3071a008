#include "checkpoint/gguf/parts.h"

#include "base/memory.h"
#include "checkpoint/ggml.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#define NUMBERS_FORMAT "-%05d-of-%05d"

/* What a file says of its place in a set. */
typedef struct split_keys {
    int64_t number, count, tensors;
} split_keys;

static bool read_keys(const gguf_file *file, split_keys *keys, ingle_error *error) {
    *keys = (split_keys){0, 1, -1};
    if (!gguf_get_integer(file, "split.no", &keys->number, error) ||
        !gguf_get_integer(file, "split.count", &keys->count, error) ||
        !gguf_get_integer(file, "split.tensors.count", &keys->tensors, error))
        return false;
    if (keys->count > GGUF_MAX_PARTS)
        return error_set(error, INGLE_ERROR_LIMIT, "%s: a split set is limited to %d parts",
                         file->path, GGUF_MAX_PARTS);
    keys->count = MAX(keys->count, 1); /* a merged file says 0 */
    return (keys->number >= 0 && keys->number < keys->count) ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "%s: split.no is outside split.count, so the file is damaged; download it "
                     "again",
                     file->path);
}

/* The path (free) of another part of the file's set, or NULL. */
static char *sibling(const char *path, split_keys keys, size_t part, ingle_error *error) {
    char own[32];
    size_t size =
        (size_t)snprintf(own, sizeof own, NUMBERS_FORMAT, (int)keys.number + 1, (int)keys.count);
    const char *slash = strrchr(path, '/'), *at = NULL;
    for (const char *next = slash ? slash : path; *next; next++)
        if (strncasecmp(next, own, size) == 0)
            at = next;
    if (!at) {
        error_write(error, INGLE_ERROR_FORMAT,
                    "%s is part %d of %d, so its name must end with %s.gguf for the others to be "
                    "found; give the parts their names back, and use the first",
                    path, (int)keys.number + 1, (int)keys.count, own);
        return NULL;
    }
    size_t digits = strlen("-00001");
    char *other = string_format("%.*s-%05d%s", (int)(at - path), path, (int)part + 1, at + digits);
    if (!other)
        (void)error_memory(error);
    return other;
}

static bool check_part(const gguf_file *file, split_keys first, size_t part, ingle_error *error) {
    split_keys own;
    if (!read_keys(file, &own, error))
        return false;
    if (own.count != first.count || own.tensors != first.tensors)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "%s is not of the same set as the first part; download it again",
                         file->path);
    return own.number == (int64_t)part ||
           error_set(error, INGLE_ERROR_FORMAT, "%s holds part %d, not part %d; download it again",
                     file->path, (int)own.number + 1, (int)part + 1);
}

static bool add_part(gguf_parts *parts, split_keys first, ingle_error *error) {
    size_t part = parts->file_count;
    char *path = sibling(parts->files[0].path, first, part, error);
    bool ok = path &&
              (file_exists(path) ||
               error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%s is missing; all %d parts of the set must be in one folder", path,
                         (int)first.count)) &&
              gguf_open(path, &parts->files[part], error);
    parts->file_count += ok;
    free(path);
    return ok && check_part(&parts->files[part], first, part, error);
}

static int compare_entries(const void *a, const void *b) {
    return strcmp(((const gguf_entry *)a)->tensor->name, ((const gguf_entry *)b)->tensor->name);
}

static bool list_tensors(gguf_parts *parts, split_keys keys, ingle_error *error) {
    size_t total = 0;
    for (size_t i = 0; i < parts->file_count; i++)
        total += parts->files[i].tensor_count;
    if (!(parts->entries = mem_array(total, sizeof *parts->entries)))
        return error_memory(error);
    for (gguf_file *file = parts->files; file < parts->files + parts->file_count; file++)
        for (size_t i = 0; i < file->tensor_count; i++)
            parts->entries[parts->entry_count++] = (gguf_entry){&file->tensors[i], file};
    qsort(parts->entries, total, sizeof *parts->entries, compare_entries);
    for (const gguf_entry *at = parts->entries + 1; at < parts->entries + total; at++)
        if (compare_entries(at - 1, at) == 0)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "tensor %.200s is in both %s and %s, so they are not of one set; "
                             "download them again",
                             at->tensor->name, at[-1].file->path, at->file->path);
    return keys.count == 1 || keys.tensors < 0 || (uint64_t)keys.tensors == total ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "%s: the set should have %" PRId64 " tensors, but has %zu, so a part is "
                     "another set's; download them again",
                     parts->files[0].path, keys.tensors, total);
}

static bool refuse_later(const char *path, split_keys keys, ingle_error *error) {
    char *first = sibling(path, keys, 0, error);
    if (first)
        error_write(error, INGLE_ERROR_ARGUMENT, "%s is part %d of %d; use the first, %s", path,
                    (int)keys.number + 1, (int)keys.count, first);
    free(first);
    return false;
}

bool gguf_parts_open(const char *first, gguf_parts *parts, ingle_error *error) {
    *parts = (gguf_parts){0};
    gguf_file file;
    split_keys keys;
    if (!gguf_open(first, &file, error))
        return false;
    if (!read_keys(&file, &keys, error) || (keys.number && !refuse_later(first, keys, error)) ||
        !((parts->files = mem_array((size_t)keys.count, sizeof file)) || error_memory(error))) {
        gguf_close(&file);
        return false;
    }
    parts->files[parts->file_count++] = file;
    while (parts->file_count < (size_t)keys.count)
        if (!add_part(parts, keys, error))
            return false;
    return list_tensors(parts, keys, error);
}

void gguf_parts_close(gguf_parts *parts) {
    for (size_t i = 0; i < parts->file_count; i++)
        gguf_close(&parts->files[i]);
    free(parts->files);
    free(parts->entries);
    *parts = (gguf_parts){0};
}

bool gguf_parts_check(const gguf_parts *parts, ingle_error *error) {
    for (size_t i = 0; i < parts->file_count; i++)
        if (!ranges_check(&parts->files[i].ranges, error))
            return false;
    return true;
}

gguf_entry *gguf_parts_find(const gguf_parts *parts, int32_t layer, const char *name) {
    char full[192];
    snprintf(full, sizeof full, "blk.%d.%s", layer, name);
    gguf_entry wanted = {&(gguf_tensor){layer < 0 ? name : full}};
    return bsearch(&wanted, parts->entries, parts->entry_count, sizeof wanted, compare_entries);
}

bool gguf_entry_read_floats(const gguf_entry *entry, size_t count, float *values) {
    const ggml_layout *layout = ggml_layout_find(entry->tensor->type);
    if (!layout || format_is_quantized(layout->format) || gguf_entry_items(entry) != count)
        return false;
    const uint8_t *stored = ranges_read(entry->file->ranges.start, entry->tensor->offset,
                                        (size_t)entry->tensor->bytes, values);
    while (count--) /* backwards, as they may lie in `values` */
        values[count] = float_load(layout->format.type, stored, count);
    return true;
}
