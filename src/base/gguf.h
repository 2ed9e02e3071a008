/* The header of one GGUF file: its metadata, and where its tensors lie. The file is not trusted.
 * Scalars and strings are copied when it is opened; arrays stay in the file until they are read.
 * Every error names the file. */
#pragma once

#include "base/ranges.h"

enum {
    GGUF_MAX_HEADER_BYTES = 256000000,
    GGUF_MAX_KEYS = 65536,
    GGUF_MAX_TENSORS = 262144,
    GGUF_MAX_NAME_BYTES = 1024, /* of a key or a tensor */
    GGUF_MAX_ARRAY_ITEMS = 16777216,
    GGUF_MAX_ARRAY_DEPTH = 8,
    GGUF_MAX_RANK = 4,
};

/* A file whose name ends so holds only the first bytes of a GGUF file. */
#define GGUF_HEADER_SUFFIX ".header"

/* Arrays of arrays are skipped, and cannot be read. */
typedef enum gguf_kind { GGUF_INTEGER, GGUF_FLOAT, GGUF_BOOL, GGUF_STRING, GGUF_ARRAY } gguf_kind;

/* A NUL follows it. It may hold NULs too, and need not be UTF-8. */
typedef struct gguf_string {
    const char *text;
    size_t size;
} gguf_string;

typedef struct gguf_value {
    const char *key;
    gguf_kind kind; /* of an array, its items' */
    bool is_array;
    size_t count;       /* of an array's items; otherwise 1 */
    int64_t integer;    /* or a bool's 0 or 1. An unsigned one stops at INT64_MAX */
    double number;      /* of a float or an integer */
    gguf_string string; /* empty for another kind, and for an array */
    uint32_t type;      /* the file's number for it */
    uint64_t offset, bytes;
} gguf_value;

/* One of ggml's tensor types. */
typedef struct gguf_type {
    const char *name; /* such as "Q4_K" */
    uint32_t block;   /* weights */
    uint32_t block_bytes;
} gguf_type;

enum { GGUF_OLLAMA_MXFP4 = 4 }; /* a number that ggml had given up */

typedef struct gguf_tensor {
    const char *name;
    uint32_t type; /* ggml's number */
    int32_t rank;
    uint64_t shape[GGUF_MAX_RANK]; /* innermost first, and 1 past the rank; the product fits */
    uint64_t offset;               /* in the file, which holds all the bytes unless it lacks_data */
    uint64_t bytes;                /* 0 if the type is unknown */
} gguf_tensor;

typedef struct gguf_file {
    const char *path;
    gguf_value *values;   /* sorted by key */
    gguf_tensor *tensors; /* sorted by name */
    size_t value_count, tensor_count;
    uint64_t header_bytes;
    bool lacks_data; /* its name ends with GGUF_HEADER_SUFFIX */
    bool is_cut;     /* opening failed only because the file ends within its header */
    ranged_file ranges;
    arena pool;
} gguf_file;

/* Whether the path is a regular file that begins as GGUF does. It reads four bytes. */
bool gguf_is_file(const char *path);

/* After a failure there is nothing to close, and only `is_cut` is set. */
bool gguf_open(const char *path, gguf_file *file, ingle_error *error);
/* Takes a zeroed file too, and leaves one. */
void gguf_close(gguf_file *file);

/* These give NULL if there is none. */
const gguf_value *gguf_find(const gguf_file *file, const char *key);
const gguf_tensor *gguf_find_tensor(const gguf_file *file, const char *name);
const gguf_type *gguf_type_of(uint32_t number);

/* If the key is absent, these succeed and leave the result as it was. They refuse a value of
 * another kind, but an integer serves as a number. Strings last until the file is closed. */
bool gguf_get_integer(const gguf_file *file, const char *key, int64_t *integer, ingle_error *error);
bool gguf_get_number(const gguf_file *file, const char *key, double *number, ingle_error *error);
bool gguf_get_bool(const gguf_file *file, const char *key, bool *truth, ingle_error *error);
bool gguf_get_string(const gguf_file *file, const char *key, const char **text, ingle_error *error);

/* Each copies an array into one allocation (free), strings' bytes included. An absent key gives
 * NULL and 0, and a lone value an array of one. Bools serve as integers, and integers as numbers.
 */
bool gguf_read_integers(const gguf_file *file, const char *key, int64_t **items, size_t *count,
                        ingle_error *error);
bool gguf_read_numbers(const gguf_file *file, const char *key, double **items, size_t *count,
                       ingle_error *error);
bool gguf_read_strings(const gguf_file *file, const char *key, gguf_string **items, size_t *count,
                       ingle_error *error);
