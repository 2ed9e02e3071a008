/* A file is the header's size in eight little-endian bytes, the header in JSON, and the data. */
#include "checkpoint/safetensors.h"

#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

#define DOWNLOAD_AGAIN "delete it and download it again"

/* 0 for a type that ingle never reads. */
static size_t item_bytes(const char *type) {
    if (strcmp(type, "F32") == 0 || strcmp(type, "U32") == 0 || strcmp(type, "I32") == 0)
        return 4;
    if (strcmp(type, "U8") == 0 || strcmp(type, "I8") == 0 || strncmp(type, "F8_", 3) == 0)
        return 1;
    return strcmp(type, "F16") == 0 || strcmp(type, "BF16") == 0 ? 2 : 0;
}

/* Reads an array of at most `room` counts, and returns its length, or -1. */
static int32_t read_counts(const json_object *array, size_t room, uint64_t *counts) {
    if (!json_object_is_type(array, json_type_array) || json_length(array) > room)
        return -1;
    for (size_t i = 0; i < json_length(array); i++) {
        const json_object *item = json_object_array_get_idx(array, i);
        if (!json_object_is_type(item, json_type_int) || json_object_get_int64(item) < 0)
            return -1;
        counts[i] = json_object_get_uint64(item);
    }
    return (int32_t)json_length(array);
}

static bool shape_fills_span(const tensor *entry) {
    uint64_t bytes = item_bytes(entry->type);
    for (int32_t i = 0; i < entry->rank; i++)
        if (__builtin_mul_overflow(bytes, entry->shape[i], &bytes))
            return false;
    return bytes == entry->bytes || !item_bytes(entry->type);
}

/* The file's data begin at `body`. */
static bool read_entry(const json_object *fields, ranged_file *file, uint64_t body, tensor *entry,
                       ingle_error *error) {
    uint64_t span[2];
    entry->type = json_get_string(fields, "dtype");
    entry->rank = read_counts(json_get(fields, "shape"), TENSOR_MAX_RANK, entry->shape);
    if (!entry->type || entry->rank < 0 ||
        read_counts(json_get(fields, "data_offsets"), 2, span) != 2 || span[0] > span[1])
        return error_set(error, INGLE_ERROR_FORMAT,
                         "tensor %.200s has an invalid dtype, shape or data_offsets, so the file "
                         "is damaged; " DOWNLOAD_AGAIN,
                         entry->name);
    if (span[1] > file->size - body)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "tensor %.200s ends at byte %" PRIu64 " of the data, but there are only "
                         "%" PRIu64 ", so the file is truncated or damaged; " DOWNLOAD_AGAIN,
                         entry->name, span[1], file->size - body);
    entry->offset = body + span[0];
    entry->bytes = span[1] - span[0];
    if (!(entry->data = ranges_place(file, entry->offset)))
        return error_memory(error);
    return shape_fills_span(entry) ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "the shape of tensor %.200s does not match its %" PRIu64
                     " bytes, so the file is "
                     "damaged; " DOWNLOAD_AGAIN,
                     entry->name, entry->bytes);
}

static bool read_entries(tensor_set *set, json_object *header, ranged_file *file, uint64_t body,
                         ingle_error *error) {
    if (!json_object_is_type(header, json_type_object))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "the header is not a JSON object; " DOWNLOAD_AGAIN);
    struct json_object_iter member;
    json_object_object_foreachC(header, member) {
        if (strcmp(member.key, "__metadata__") == 0) {
            const char *format = json_get_string(member.val, "format");
            set->is_mlx |= format && strcmp(format, "mlx") == 0;
            continue;
        }
        tensor entry = {.name = member.key};
        if (!read_entry(member.val, file, body, &entry, error))
            return false;
        entry.name = arena_string(&set->strings, entry.name, strlen(entry.name));
        entry.type = arena_string(&set->strings, entry.type, strlen(entry.type));
        if (!entry.name || !entry.type || !MEM_GROW(set->tensors, set->capacity, set->count + 1))
            return error_memory(error);
        set->tensors[set->count++] = entry;
    }
    return true;
}

static int compare_spans(const void *left, const void *right) {
    const tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static bool refuse_overlaps(tensor_set *set, size_t first, ingle_error *error) {
    if (set->count == first)
        return true;
    qsort(set->tensors + first, set->count - first, sizeof *set->tensors, compare_spans);
    for (const tensor *at = set->tensors + first; at + 1 < set->tensors + set->count; at++)
        if (at->offset + at->bytes > at[1].offset)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "tensors %.200s and %.200s overlap, so the file is "
                             "damaged; " DOWNLOAD_AGAIN,
                             at->name, at[1].name);
    return true;
}

static bool starts_with(file_map map, const char *magic) {
    return map.size >= strlen(magic) && memcmp(map.data, magic, strlen(magic)) == 0;
}

bool safetensors_refuse_foreign(file_map map, ingle_error *error) {
    if (starts_with(map, "GGUF"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED, SAFETENSORS_NOT_GGUF);
    if (starts_with(map, "PK\x03\x04") || starts_with(map, "\x80\x02\x8A") ||
        starts_with(map, "\x80\x04\x95") || starts_with(map, "\x80\x05\x95"))
        return error_set(error, INGLE_ERROR_UNSUPPORTED, SAFETENSORS_NOT_PICKLE);
    return true;
}

static bool parse_header(const ranged_file *file, size_t size, json_object **header,
                         ingle_error *error) {
    char *text = mem_array(size, 1); /* a copy, which cannot change under the parser */
    if (!text)
        return error_memory(error);
    memmove(text, ranges_read(file->start, sizeof(uint64_t), size, text), size);
    bool ok = json_parse(text, size, JSON_STRICT, header, error) ||
              error_prefix(error, "the header is damaged (" DOWNLOAD_AGAIN ")");
    free(text);
    return ok;
}

static bool read_file(tensor_set *set, ranged_file *file, ingle_error *error) {
    uint64_t size = UINT64_MAX, room;
    file_map map = {.size = (size_t)MIN(file->size, sizeof size)};
    map.data = (const char *)ranges_read(file->start, 0, map.size, &room);
    if (map.size >= sizeof size)
        memcpy(&size, map.data, sizeof size);
    if (map.size < sizeof size || size > file->size - sizeof size)
        return safetensors_refuse_foreign(map, error) &&
               error_set(error, INGLE_ERROR_FORMAT,
                         "the file ends within its header, so it is truncated or is not "
                         "safetensors; " DOWNLOAD_AGAIN);
    if (size > SAFETENSORS_MAX_HEADER_BYTES)
        return safetensors_refuse_foreign(map, error) &&
               error_set(error, INGLE_ERROR_LIMIT, "the header is larger than the limit of %s",
                         string_bytes(SAFETENSORS_MAX_HEADER_BYTES).text);
    json_object *header;
    if (!parse_header(file, (size_t)size, &header, error))
        return false;
    size_t first = set->count;
    bool ok = read_entries(set, header, file, sizeof size + size, error) &&
              refuse_overlaps(set, first, error);
    json_object_put(header);
    return ok;
}

static void drop_strays(tensor_set *set, size_t first, const char *shard,
                        const json_object *weight_map) {
    size_t kept = first;
    for (size_t i = first; i < set->count; i++) {
        const char *home = json_get_string(weight_map, set->tensors[i].name);
        if (!home || strcmp(home, shard) == 0)
            set->tensors[kept++] = set->tensors[i];
    }
    set->count = kept;
}

static bool add_path(tensor_set *set, const char *path, ingle_error *error) {
    if (!file_exists(path))
        return error_set(error, INGLE_ERROR_NOT_FOUND,
                         "%s is missing; finish the download, as with `ingle pull`", path);
    if (!MEM_GROW(set->files, set->file_capacity, set->file_count + 1))
        return error_memory(error);
    if (!ranges_open(path, &set->files[set->file_count], error))
        return false;
    return read_file(set, &set->files[set->file_count++], error) || error_prefix(error, "%s", path);
}

bool safetensors_add(tensor_set *set, const char *folder, const char *shard,
                     const json_object *weight_map, ingle_error *error) {
    size_t first = set->count;
    char *path = file_join(folder, shard);
    bool ok = path ? add_path(set, path, error) : error_memory(error);
    free(path);
    drop_strays(set, first, shard, weight_map);
    return ok;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const tensor *)left)->name, ((const tensor *)right)->name);
}

bool safetensors_finish(tensor_set *set, ingle_error *error) {
    if (set->count)
        qsort(set->tensors, set->count, sizeof *set->tensors, compare_names);
    for (size_t i = 1; i < set->count; i++)
        if (compare_names(&set->tensors[i - 1], &set->tensors[i]) == 0)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "tensor %.200s is in two files; remove the model*.safetensors files "
                             "that do not belong to this checkpoint",
                             set->tensors[i].name);
    return true;
}

const tensor *safetensors_find(const tensor_set *set, const char *name) {
    tensor wanted = {.name = name};
    return set->count ? bsearch(&wanted, set->tensors, set->count, sizeof wanted, compare_names)
                      : NULL;
}

bool safetensors_check(const tensor_set *set, ingle_error *error) {
    for (size_t i = 0; i < set->file_count; i++)
        if (!ranges_check(&set->files[i], error))
            return false;
    return true;
}

void safetensors_close(tensor_set *set) {
    for (size_t i = 0; i < set->file_count; i++)
        ranges_close(&set->files[i]);
    free(set->files);
    free(set->tensors);
    arena_free(&set->strings);
    *set = (tensor_set){0};
}
