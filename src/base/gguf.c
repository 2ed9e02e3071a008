/* A file is "GGUF", a version, the counts of tensors and of keys, each key with its value, each
 * tensor's name, shape, type and offset, and then, from a multiple of the alignment, the data. */
#include "base/gguf_cursor.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define MAGIC "GGUF"

enum { MAGIC_BYTES = 4, DEFAULT_ALIGNMENT = 32, LEAST_VALUE_BYTES = 13, LEAST_TENSOR_BYTES = 24 };

/* clang-format off */
static const gguf_type types[] = {
    [0] = {"F32", 1, 4},          [1] = {"F16", 1, 2},         [2] = {"Q4_0", 32, 18},
    [3] = {"Q4_1", 32, 20},       [6] = {"Q5_0", 32, 22},      [7] = {"Q5_1", 32, 24},
    [8] = {"Q8_0", 32, 34},       [9] = {"Q8_1", 32, 36},      [10] = {"Q2_K", 256, 84},
    [11] = {"Q3_K", 256, 110},    [12] = {"Q4_K", 256, 144},   [13] = {"Q5_K", 256, 176},
    [14] = {"Q6_K", 256, 210},    [15] = {"Q8_K", 256, 292},   [16] = {"IQ2_XXS", 256, 66},
    [17] = {"IQ2_XS", 256, 74},   [18] = {"IQ3_XXS", 256, 98}, [19] = {"IQ1_S", 256, 50},
    [20] = {"IQ4_NL", 32, 18},    [21] = {"IQ3_S", 256, 110},  [22] = {"IQ2_S", 256, 82},
    [23] = {"IQ4_XS", 256, 136},  [24] = {"I8", 1, 1},         [25] = {"I16", 1, 2},
    [26] = {"I32", 1, 4},         [27] = {"I64", 1, 8},        [28] = {"F64", 1, 8},
    [29] = {"IQ1_M", 256, 56},    [30] = {"BF16", 1, 2},       [31] = {"Q4_0_4_4", 32, 18},
    [32] = {"Q4_0_4_8", 32, 18},  [33] = {"Q4_0_8_8", 32, 18}, [34] = {"TQ1_0", 256, 54},
    [35] = {"TQ2_0", 256, 66},    [39] = {"MXFP4", 32, 17},    [40] = {"NVFP4", 64, 36},
    [41] = {"Q1_0", 128, 18},     [42] = {"Q2_0", 64, 18},     [43] = {"F8_E4M3", 1, 1},
    [GGUF_OLLAMA_MXFP4] = {"MXFP4", 32, 17},
};
/* clang-format on */

const gguf_type *gguf_type_of(uint32_t number) {
    return number < COUNT_OF(types) && types[number].name ? &types[number] : NULL;
}

bool gguf_is_file(const char *path) {
    char magic[MAGIC_BYTES];
    int file = file_open_regular(path, NULL);
    if (file < 0)
        return false;
    bool is_whole = pread(file, magic, MAGIC_BYTES, 0) == MAGIC_BYTES;
    close(file);
    return is_whole && memcmp(magic, MAGIC, MAGIC_BYTES) == 0;
}

/* Values and tensors both begin with their names. */
static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

const gguf_value *gguf_find(const gguf_file *file, const char *key) {
    return bsearch(&key, file->values, file->value_count, sizeof *file->values, compare_names);
}

const gguf_tensor *gguf_find_tensor(const gguf_file *file, const char *name) {
    return bsearch(&name, file->tensors, file->tensor_count, sizeof *file->tensors, compare_names);
}

static bool sort_by_name(void *items, size_t count, size_t item_bytes, const char *what,
                         ingle_error *error) {
    qsort(items, count, item_bytes, compare_names);
    for (size_t i = 1; i < count; i++) {
        const void *item = (char *)items + i * item_bytes;
        if (compare_names((const char *)item - item_bytes, item) == 0)
            return error_set(error, INGLE_ERROR_FORMAT, "%s %.200s occurs twice" GGUF_DAMAGED, what,
                             *(const char *const *)item);
    }
    return true;
}

static bool take_version(gguf_cursor *cursor) {
    char magic[MAGIC_BYTES] = {0};
    size_t size = (size_t)MIN(cursor->file->size, MAGIC_BYTES);
    uint32_t version;
    if (!gguf_cursor_take(cursor, magic, size))
        return false;
    for (const char *old = "lmggfmggtjgg"; *old; old += MAGIC_BYTES)
        if (memcmp(magic, old, MAGIC_BYTES) == 0)
            return error_set(cursor->error, INGLE_ERROR_UNSUPPORTED,
                             "this is a GGML file, from before GGUF; use a GGUF file of the model");
    if (memcmp(magic, MAGIC, size) != 0)
        return error_set(cursor->error, INGLE_ERROR_FORMAT,
                         "it does not begin with \"GGUF\", so it is damaged or is not a GGUF file");
    if (!gguf_cursor_take(cursor, &version, sizeof version))
        return false;
    if (version && version % (1 << 24) == 0)
        return error_set(cursor->error, INGLE_ERROR_UNSUPPORTED,
                         "this is a big-endian GGUF file; use the little-endian one");
    return version == 2 || version == 3 ||
           error_set(cursor->error, INGLE_ERROR_UNSUPPORTED,
                     "GGUF version %" PRIu32 " is not supported, only versions 2 and 3", version);
}

static bool take_count(gguf_cursor *cursor, const char *what, int limit, size_t *count) {
    uint64_t stated;
    if (!gguf_cursor_take(cursor, &stated, sizeof stated))
        return false;
    *count = (size_t)stated;
    return stated <= (uint64_t)limit ||
           error_set(cursor->error, INGLE_ERROR_LIMIT,
                     "it has %" PRIu64 " %s, and the limit is %d; the file may be damaged", stated,
                     what, limit);
}

static bool take_name(gguf_cursor *cursor, arena *pool, const char **name) {
    size_t size;
    gguf_string taken;
    if (!gguf_cursor_size(cursor, &size))
        return false;
    if (size > GGUF_MAX_NAME_BYTES)
        return error_set(cursor->error, INGLE_ERROR_LIMIT,
                         "a name has %zu bytes, and the limit is %d; the file may be damaged", size,
                         GGUF_MAX_NAME_BYTES);
    if (!gguf_cursor_string(cursor, size, pool, &taken))
        return false;
    *name = taken.text;
    bool is_text = size > 0;
    for (size_t i = 0; i < size; i++)
        is_text &= (uint8_t)taken.text[i] >= ' ';
    return is_text ||
           error_set(cursor->error, INGLE_ERROR_FORMAT,
                     "the name before byte %" PRIu64 " is not text" GGUF_DAMAGED, cursor->at);
}

static bool take_values(gguf_cursor *cursor, gguf_file *file) {
    for (gguf_value *value = file->values; value < file->values + file->value_count; value++) {
        if (!take_name(cursor, &file->pool, &value->key))
            return false;
        if (!gguf_cursor_value(cursor, &file->pool, value))
            return error_prefix(cursor->error, "%.200s", value->key);
    }
    return sort_by_name(file->values, file->value_count, sizeof *file->values, "key",
                        cursor->error);
}

static bool measure(gguf_tensor *entry, ingle_error *error) {
    const gguf_type *type = gguf_type_of(entry->type);
    int64_t size = 8; /* the widest type's bytes, so that no product of any of these overflows */
    for (int32_t i = 0; i < GGUF_MAX_RANK; i++)
        if (__builtin_mul_overflow(size, MAX(entry->shape[i], 1), &size))
            return error_set(error, INGLE_ERROR_FORMAT, "its shape is impossible" GGUF_DAMAGED);
    if (!type)
        return true;
    entry->bytes = entry->shape[0] / type->block * type->block_bytes * entry->shape[1] *
                   entry->shape[2] * entry->shape[3];
    return entry->shape[0] % type->block == 0 ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "a row of %" PRIu64 " is not whole blocks of %s" GGUF_DAMAGED, entry->shape[0],
                     type->name);
}

static bool take_tensor(gguf_cursor *cursor, gguf_tensor *entry) {
    uint32_t rank;
    if (!gguf_cursor_take(cursor, &rank, sizeof rank))
        return false;
    if (rank > GGUF_MAX_RANK)
        return error_set(cursor->error, INGLE_ERROR_FORMAT,
                         "it has %" PRIu32 " dimensions" GGUF_DAMAGED, rank);
    entry->rank = (int32_t)rank;
    for (int32_t i = 0; i < GGUF_MAX_RANK; i++)
        entry->shape[i] = 1;
    return gguf_cursor_take(cursor, entry->shape, rank * sizeof *entry->shape) &&
           gguf_cursor_take(cursor, &entry->type, sizeof entry->type) &&
           gguf_cursor_take(cursor, &entry->offset, sizeof entry->offset) &&
           measure(entry, cursor->error);
}

static bool take_tensors(gguf_cursor *cursor, gguf_file *file) {
    for (gguf_tensor *entry = file->tensors; entry < file->tensors + file->tensor_count; entry++) {
        if (!take_name(cursor, &file->pool, &entry->name))
            return false;
        if (!take_tensor(cursor, entry))
            return error_prefix(cursor->error, "tensor %.200s", entry->name);
    }
    return true;
}

static int compare_spans(const void *left, const void *right) {
    const gguf_tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* Makes the offsets count from the start of the file. */
static bool place_tensors(gguf_file *file, ingle_error *error) {
    const gguf_value *stated = gguf_find(file, "general.alignment");
    uint64_t alignment = stated ? (uint64_t)stated->integer : DEFAULT_ALIGNMENT;
    if (!alignment || alignment & (alignment - 1) || alignment > UINT32_MAX)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "general.alignment is not a power of two" GGUF_DAMAGED);
    uint64_t body = ROUND_UP(file->header_bytes, alignment), end = body;
    uint64_t size = file->lacks_data ? INT64_MAX : file->ranges.size;
    qsort(file->tensors, file->tensor_count, sizeof *file->tensors, compare_spans);
    for (gguf_tensor *entry = file->tensors; entry < file->tensors + file->tensor_count; entry++) {
        if (entry->offset % alignment)
            return error_set(error, INGLE_ERROR_FORMAT, "tensor %.200s is not aligned" GGUF_DAMAGED,
                             entry->name);
        if (body > size || entry->offset > size - body ||
            entry->bytes > size - body - entry->offset)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "the file has %" PRIu64 " bytes and ends before tensor %.200s does, "
                             "so it is truncated or damaged; download it again",
                             size, entry->name);
        entry->offset += body;
        if (entry->offset < end)
            return error_set(error, INGLE_ERROR_FORMAT,
                             "tensors %.200s and %.200s overlap" GGUF_DAMAGED, entry[-1].name,
                             entry->name);
        end = entry->offset + entry->bytes;
    }
    return sort_by_name(file->tensors, file->tensor_count, sizeof *file->tensors, "tensor", error);
}

static bool take_header(gguf_cursor *cursor, gguf_file *file) {
    if (!take_version(cursor) ||
        !take_count(cursor, "tensors", GGUF_MAX_TENSORS, &file->tensor_count) ||
        !take_count(cursor, "keys", GGUF_MAX_KEYS, &file->value_count) ||
        !gguf_cursor_has(cursor, file->value_count * LEAST_VALUE_BYTES +
                                     file->tensor_count * LEAST_TENSOR_BYTES))
        return false;
    if (!(file->values = arena_array(&file->pool, file->value_count, sizeof *file->values)) ||
        !(file->tensors = arena_array(&file->pool, file->tensor_count, sizeof *file->tensors)))
        return error_memory(cursor->error);
    if (!take_values(cursor, file) || !take_tensors(cursor, file))
        return false;
    file->header_bytes = cursor->at;
    return place_tensors(file, cursor->error);
}

bool gguf_open(const char *path, gguf_file *file, ingle_error *error) {
    *file = (gguf_file){0};
    ranged_file ranges;
    if (!ranges_open(path, &ranges, error))
        return false;
    file->ranges = ranges;
    file->lacks_data = string_ends_with(path, GGUF_HEADER_SUFFIX);
    gguf_cursor cursor = {0};
    bool ok =
        ((file->path = arena_string(&file->pool, path, strlen(path))) || error_memory(error)) &&
        gguf_cursor_open(&cursor, &file->ranges, 0, error);
    if (ok) {
        ok = take_header(&cursor, file) || error_prefix(error, "%s", path);
        gguf_cursor_close(&cursor);
    }
    if (ranges_check(&file->ranges, error) && ok)
        return true;
    gguf_close(file);
    file->is_cut = cursor.is_cut;
    return false;
}

void gguf_close(gguf_file *file) {
    if (file->ranges.start)
        ranges_close(&file->ranges);
    arena_free(&file->pool);
    *file = (gguf_file){0};
}
