/* Reading the small parts of tokenizer.json. */
#pragma once

#include "base/json.h"

#include <string.h>

enum { SETTINGS_MAX_STEPS = 16, SETTINGS_MAX_TEXT_BYTES = 256 };

/* Bytes that belong to someone else. */
typedef struct slice {
    const char *data;
    size_t size;
} slice;

static inline bool slice_equals(slice text, const char *string) {
    return text.size == strlen(string) && memcmp(text.data, string, text.size) == 0;
}

static inline bool slice_starts_with(slice text, slice start) {
    return text.size >= start.size && (!start.size || !memcmp(text.data, start.data, start.size));
}

/* The steps of a normalizer, pre-tokenizer, post-processor or decoder. Each has a "type". */
typedef struct settings_steps {
    const json_object *items[SETTINGS_MAX_STEPS];
    int count;
} settings_steps;

/* Appends `part`, which may be NULL; a Sequence gives the members of its `list_key` instead. */
bool settings_flatten(const json_object *part, const char *list_key, settings_steps *steps,
                      ingle_error *error);
bool settings_is(const json_object *step, const char *type);
/* Refuses the step by the name of its type. */
bool settings_refuse(const json_object *step, ingle_error *error);

/* These leave the value as it is if the member is absent or null. */
bool settings_flag(const json_object *object, const char *key, bool *flag, ingle_error *error);
bool settings_count(const json_object *object, const char *key, int32_t *count, ingle_error *error);
/* The text lives as long as the object. */
bool settings_text(const json_object *object, const char *key, slice *text, ingle_error *error);
/* The index of the member among `names`, which ends with NULL. */
bool settings_choice(const json_object *object, const char *key, const char *const *names,
                     int *choice, ingle_error *error);

/* A string of one character, which must be there. */
bool settings_character(const json_object *object, const char *key, slice *text,
                        ingle_error *error);

typedef enum prepend_scheme { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend_scheme;

/* What the Metaspace pre-tokenizer and decoder share. */
bool settings_metaspace(const json_object *step, slice *replacement, prepend_scheme *scheme,
                        ingle_error *error);
