/* Reading the keys of a GGUF model's architecture, and writing the config that they stand for.
 * Errors are sticky, as in config.h. */
#pragma once

#include "checkpoint/gguf/source.h"

enum { GGUF_MAX_LAYERS = 2048 }; /* for arrays; the families have a lower limit */

typedef struct metadata {
    gguf_source *source;
    const gguf_file *file;
    const char *architecture; /* and a dot come before each key */
    bool *was_read;           /* [value] */
    json_object *config;
    ingle_error fault;
} metadata;

/* As fault_set, after the file's name. */
void metadata_fail(metadata *self, ingle_status status, const char *format, ...) PRINTF_LIKE(3);

/* NULL if it is absent. Either way, it counts as read. */
const gguf_value *metadata_find(metadata *self, const char *key);
void metadata_require(metadata *self, const char *key);

/* Converters write 0 for what they do not know, so that too gives the fallback. */
double metadata_number(metadata *self, const char *key, double fallback);
/* An array may give it for each layer, with 0 for those that have no use for it. */
int32_t metadata_size(metadata *self, const char *key, int32_t fallback);
/* One that is required, and is not 0. */
int32_t metadata_need(metadata *self, const char *key);
bool metadata_bool(metadata *self, const char *key, bool fallback);
const char *metadata_string(metadata *self, const char *key, const char *fallback);
/* Fills [layers] from an array, or from one value for all. False if the key is absent. */
bool metadata_layers(metadata *self, const char *key, int32_t values[GGUF_MAX_LAYERS]);

/* Of the first layer that has it; NULL if none does. */
const gguf_tensor *metadata_tensor(const metadata *self, const char *name);
/* One of that tensor's sizes, innermost first, or 0. */
int32_t metadata_tensor_size(const metadata *self, const char *name, int axis);
bool metadata_layer_has(const metadata *self, int32_t layer, const char *name);

/* Refuses the keys that change the arithmetic, unless they have been read or change nothing. */
void metadata_refuse_unread(metadata *self);

/* ---- Writing. A NULL object is one that memory did not suffice for --------------------------- */

/* Returns the member, or NULL. */
json_object *metadata_put(metadata *self, json_object *object, const char *key,
                          json_object *member);
void metadata_append(metadata *self, json_object *array, json_object *item);

#define PUT_NUMBER(object, key, value) \
    metadata_put(self, object, key, json_object_new_double(value))
#define PUT_SIZE(object, key, value) metadata_put(self, object, key, json_object_new_int64(value))
#define PUT_BOOL(object, key, value) metadata_put(self, object, key, json_object_new_boolean(value))
#define PUT_STRING(object, key, text) metadata_put(self, object, key, json_object_new_string(text))
#define PUT_OBJECT(object, key) metadata_put(self, object, key, json_object_new_object())
#define PUT_ARRAY(object, key) metadata_put(self, object, key, json_object_new_array())
void metadata_put_null(metadata *self, const char *key);
