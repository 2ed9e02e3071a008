/* A value is a type's number and the item. A string is a 64-bit size and the bytes. An array is its
 * items' type, a 64-bit count and the items. All are little-endian, and none is aligned. */
#include "base/gguf_cursor.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

enum { WINDOW_BYTES = 1 << 18 };

/* For a string, the bytes are those of its size; for an array, of its type and count. */
static const struct {
    gguf_kind kind;
    uint8_t bytes;
    bool is_signed;
} value_types[] = {
    {GGUF_INTEGER, 1}, {GGUF_INTEGER, 1, true}, {GGUF_INTEGER, 2}, {GGUF_INTEGER, 2, true},
    {GGUF_INTEGER, 4}, {GGUF_INTEGER, 4, true}, {GGUF_FLOAT, 4},   {GGUF_BOOL, 1},
    {GGUF_STRING, 8},  {GGUF_ARRAY, 12},        {GGUF_INTEGER, 8}, {GGUF_INTEGER, 8, true},
    {GGUF_FLOAT, 8},
};

bool gguf_cursor_open(gguf_cursor *cursor, const ranged_file *file, uint64_t at,
                      ingle_error *error) {
    *cursor = (gguf_cursor){.file = file, .at = at, .error = error};
    return !RANGES_ARE_COPIED || (cursor->room = mem_array(WINDOW_BYTES, 1)) || error_memory(error);
}

void gguf_cursor_close(gguf_cursor *cursor) {
    ranges_forget(cursor->file->start, 0, cursor->at);
    free(cursor->room);
}

bool gguf_cursor_has(gguf_cursor *cursor, uint64_t bytes) {
    bool is_beyond = bytes > cursor->file->size - cursor->at;
    cursor->is_cut = is_beyond && bytes <= GGUF_MAX_HEADER_BYTES - cursor->at;
    if (is_beyond)
        return error_set(cursor->error, INGLE_ERROR_FORMAT,
                         "the file ends within its header, so it is truncated or damaged; "
                         "download it again");
    return cursor->at + bytes <= GGUF_MAX_HEADER_BYTES ||
           error_set(cursor->error, INGLE_ERROR_LIMIT, "the header is larger than the limit of %s",
                     string_bytes(GGUF_MAX_HEADER_BYTES).text);
}

bool gguf_cursor_take(gguf_cursor *cursor, void *bytes, size_t size) {
    if (!gguf_cursor_has(cursor, size))
        return false;
    for (size_t done = 0; done < size;) {
        if (cursor->at >= cursor->window_end) {
            size_t span = (size_t)MIN(cursor->file->size - cursor->at, WINDOW_BYTES);
            cursor->window = ranges_read(cursor->file->start, cursor->at, span, cursor->room);
            cursor->window_start = cursor->at;
            cursor->window_end = cursor->at + span;
        }
        size_t part = (size_t)MIN(size - done, cursor->window_end - cursor->at);
        memcpy((char *)bytes + done, cursor->window + (cursor->at - cursor->window_start), part);
        cursor->at += part;
        done += part;
    }
    return true;
}

bool gguf_cursor_size(gguf_cursor *cursor, size_t *size) {
    uint64_t stated;
    if (!gguf_cursor_take(cursor, &stated, sizeof stated) || !gguf_cursor_has(cursor, stated))
        return false;
    *size = (size_t)stated;
    return true;
}

bool gguf_cursor_string(gguf_cursor *cursor, size_t size, arena *pool, gguf_string *string) {
    char *text = arena_array(pool, size + 1, 1);
    *string = (gguf_string){text, size};
    return text ? gguf_cursor_take(cursor, text, size) : error_memory(cursor->error);
}

static bool take_number(gguf_cursor *cursor, uint32_t type, int64_t *integer, double *number) {
    union {
        uint64_t bits;
        float narrow;
        double wide;
    } item = {0};
    size_t bytes = value_types[type].bytes;
    if (!gguf_cursor_take(cursor, &item, bytes))
        return false;
    uint64_t sign = (uint64_t)1 << (8 * bytes - 1);
    if (value_types[type].kind == GGUF_FLOAT) {
        *number = bytes == sizeof(float) ? (double)item.narrow : item.wide;
        return true;
    }
    *integer = value_types[type].kind == GGUF_BOOL ? item.bits != 0
               : value_types[type].is_signed       ? (int64_t)((item.bits ^ sign) - sign)
                                                   : (int64_t)MIN(item.bits, INT64_MAX);
    *number = (double)*integer;
    return true;
}

static bool take_type(gguf_cursor *cursor, uint32_t *type) {
    return gguf_cursor_take(cursor, type, sizeof *type) &&
           (*type < COUNT_OF(value_types) ||
            error_set(cursor->error, INGLE_ERROR_FORMAT,
                      "there is no value type %" PRIu32 GGUF_DAMAGED, *type));
}

/* Notes the items' type, count and offset. */
static bool skip_array(gguf_cursor *cursor, gguf_value *value, int depth) {
    uint64_t count;
    if (depth > GGUF_MAX_ARRAY_DEPTH)
        return error_set(cursor->error, INGLE_ERROR_LIMIT,
                         "arrays nest beyond the limit of %d; the file may be damaged",
                         GGUF_MAX_ARRAY_DEPTH);
    if (!take_type(cursor, &value->type) || !gguf_cursor_take(cursor, &count, sizeof count))
        return false;
    if (count > GGUF_MAX_ARRAY_ITEMS)
        return error_set(cursor->error, INGLE_ERROR_LIMIT,
                         "it has %" PRIu64 " items, and the limit is %d; the file may be damaged",
                         count, GGUF_MAX_ARRAY_ITEMS);
    value->count = (size_t)count;
    value->offset = cursor->at;
    gguf_kind kind = value_types[value->type].kind;
    uint64_t least = count * value_types[value->type].bytes;
    if (!gguf_cursor_has(cursor, least))
        return false;
    if (kind != GGUF_STRING && kind != GGUF_ARRAY) {
        cursor->at += least;
        return true;
    }
    for (size_t i = 0, size = 0; i < count; i++) {
        if (kind == GGUF_STRING ? !gguf_cursor_size(cursor, &size)
                                : !skip_array(cursor, &(gguf_value){0}, depth + 1))
            return false;
        cursor->at += size;
    }
    return true;
}

bool gguf_cursor_value(gguf_cursor *cursor, arena *pool, gguf_value *value) {
    if (!take_type(cursor, &value->type))
        return false;
    gguf_kind kind = value_types[value->type].kind;
    value->is_array = kind == GGUF_ARRAY;
    value->count = 1;
    value->string.text = "";
    value->offset = cursor->at;
    size_t size;
    bool ok = value->is_array ? skip_array(cursor, value, 1)
              : kind != GGUF_STRING
                  ? take_number(cursor, value->type, &value->integer, &value->number)
                  : gguf_cursor_size(cursor, &size) &&
                        gguf_cursor_string(cursor, size, pool, &value->string);
    if (ok)
        value->kind = value_types[value->type].kind;
    value->bytes = cursor->at - value->offset;
    return ok;
}

/* ---- Typed access ---------------------------------------------------------------------------- */

/* `kinds` has a bit for each that will do. An empty array is of every kind. */
static bool find(const gguf_file *file, const char *key, unsigned kinds, bool may_be_array,
                 const char *wanted, const gguf_value **found, ingle_error *error) {
    const gguf_value *value = *found = gguf_find(file, key);
    return !value ||
           ((kinds >> value->kind & 1 || !value->count) && (may_be_array || !value->is_array)) ||
           error_set(error, INGLE_ERROR_FORMAT, "%s: %s must be %s", file->path, key, wanted);
}

enum { NUMBERS = 1 << GGUF_INTEGER | 1 << GGUF_FLOAT };

bool gguf_get_integer(const gguf_file *file, const char *key, int64_t *integer,
                      ingle_error *error) {
    const gguf_value *value;
    bool ok = find(file, key, 1 << GGUF_INTEGER, false, "an integer", &value, error);
    if (ok && value)
        *integer = value->integer;
    return ok;
}

bool gguf_get_number(const gguf_file *file, const char *key, double *number, ingle_error *error) {
    const gguf_value *value;
    bool ok = find(file, key, NUMBERS, false, "a number", &value, error);
    if (ok && value)
        *number = value->number;
    return ok;
}

bool gguf_get_bool(const gguf_file *file, const char *key, bool *truth, ingle_error *error) {
    const gguf_value *value;
    bool ok = find(file, key, 1 << GGUF_BOOL, false, "true or false", &value, error);
    if (ok && value)
        *truth = value->integer;
    return ok;
}

bool gguf_get_string(const gguf_file *file, const char *key, const char **text,
                     ingle_error *error) {
    const gguf_value *value;
    bool ok = find(file, key, 1 << GGUF_STRING, false, "a string", &value, error);
    if (ok && value)
        *text = value->string.text;
    return ok;
}

/* The sizes are read a second time, and the file may have changed since the first. */
static bool take_strings(gguf_cursor *cursor, const gguf_value *value, gguf_string *items) {
    char *text = (char *)(items + value->count);
    size_t room = (size_t)value->bytes;
    for (size_t i = 0, size; i < value->count; i++) {
        if (!gguf_cursor_size(cursor, &size))
            return false;
        if (size >= room)
            return error_set(cursor->error, INGLE_ERROR_IO, "it changed while it was being read");
        items[i] = (gguf_string){text, size};
        if (!gguf_cursor_take(cursor, text, size))
            return false;
        text += size + 1;
        room -= size + 1;
    }
    return true;
}

static bool take_items(gguf_cursor *cursor, const gguf_value *value, gguf_kind kind, void *items) {
    if (kind == GGUF_STRING)
        return take_strings(cursor, value, items);
    for (size_t i = 0; i < value->count; i++)
        if (!take_number(cursor, value->type,
                         kind == GGUF_INTEGER ? (int64_t *)items + i : &(int64_t){0},
                         kind == GGUF_FLOAT ? (double *)items + i : &(double){0}))
            return false;
    return true;
}

/* Gives the items as `kind`. */
static bool read_array(const gguf_file *file, const gguf_value *value, gguf_kind kind, void **items,
                       size_t *count, ingle_error *error) {
    if (!value)
        return true;
    size_t bytes = kind == GGUF_STRING ? value->count * sizeof(gguf_string) + (size_t)value->bytes
                                       : value->count * sizeof(int64_t);
    gguf_cursor cursor;
    if (!gguf_cursor_open(&cursor, &file->ranges, value->offset, error))
        return false;
    void *made = mem_array(bytes, 1);
    bool ok = made ? take_items(&cursor, value, kind, made) || error_prefix(error, "%s", file->path)
                   : error_memory(error);
    gguf_cursor_close(&cursor);
    if (!ranges_check(&file->ranges, error) || !ok) {
        free(made);
        return false;
    }
    *items = made;
    *count = value->count;
    return true;
}

bool gguf_read_integers(const gguf_file *file, const char *key, int64_t **items, size_t *count,
                        ingle_error *error) {
    const gguf_value *value;
    void *made = NULL;
    *count = 0;
    bool ok = find(file, key, 1 << GGUF_INTEGER | 1 << GGUF_BOOL, true, "an array of integers",
                   &value, error) &&
              read_array(file, value, GGUF_INTEGER, &made, count, error);
    *items = made;
    return ok;
}

bool gguf_read_numbers(const gguf_file *file, const char *key, double **items, size_t *count,
                       ingle_error *error) {
    const gguf_value *value;
    void *made = NULL;
    *count = 0;
    bool ok = find(file, key, NUMBERS, true, "an array of numbers", &value, error) &&
              read_array(file, value, GGUF_FLOAT, &made, count, error);
    *items = made;
    return ok;
}

bool gguf_read_strings(const gguf_file *file, const char *key, gguf_string **items, size_t *count,
                       ingle_error *error) {
    const gguf_value *value;
    void *made = NULL;
    *count = 0;
    bool ok = find(file, key, 1 << GGUF_STRING, true, "an array of strings", &value, error) &&
              read_array(file, value, GGUF_STRING, &made, count, error);
    *items = made;
    return ok;
}
