#include "checkpoint/gguf/metadata.h"

#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct full_key {
    char text[128];
} full_key;

static full_key in_full(const metadata *self, const char *key) {
    full_key full;
    snprintf(full.text, sizeof full.text, "%s.%s", self->architecture, key);
    return full;
}

void metadata_fail(metadata *self, ingle_status status, const char *format, ...) {
    char message[sizeof self->fault.message];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    fault_set(&self->fault, status, "%s: %s", self->file->path, message);
}

/* Where a getter may put an error. */
static ingle_error *first_fault(metadata *self) {
    return self->fault.status == INGLE_OK ? &self->fault : NULL;
}

const gguf_value *metadata_find(metadata *self, const char *key) {
    const gguf_value *value = gguf_find(self->file, in_full(self, key).text);
    if (value)
        self->was_read[value - self->file->values] = true;
    return value;
}

void metadata_require(metadata *self, const char *key) {
    if (!metadata_find(self, key))
        metadata_fail(self, INGLE_ERROR_FORMAT, "%s is missing" GGUF_MISCONVERTED,
                      in_full(self, key).text);
}

double metadata_number(metadata *self, const char *key, double fallback) {
    const gguf_value *value = metadata_find(self, key);
    double number = 0;
    if (value)
        gguf_get_number(self->file, value->key, &number, first_fault(self));
    return number != 0 ? number : fallback;
}

bool metadata_bool(metadata *self, const char *key, bool fallback) {
    const gguf_value *value = metadata_find(self, key);
    if (value)
        gguf_get_bool(self->file, value->key, &fallback, first_fault(self));
    return fallback;
}

const char *metadata_string(metadata *self, const char *key, const char *fallback) {
    const gguf_value *value = metadata_find(self, key);
    if (value)
        gguf_get_string(self->file, value->key, &fallback, first_fault(self));
    return fallback;
}

bool metadata_layers(metadata *self, const char *key, int32_t values[GGUF_MAX_LAYERS]) {
    const gguf_value *value = metadata_find(self, key);
    size_t layers = (size_t)self->source->layers, count;
    int64_t *items = NULL;
    if (value && value->is_array && (value->count < layers || value->count > GGUF_MAX_LAYERS))
        metadata_fail(self, INGLE_ERROR_FORMAT, "%s has %zu items, but there are %zu layers",
                      value->key, value->count, layers);
    else if (value)
        gguf_read_integers(self->file, value->key, &items, &count, first_fault(self));
    for (size_t i = 0; i < layers; i++) {
        int64_t item = items ? items[value->is_array ? i : 0] : 0;
        if (item < 0 || item > INT32_MAX)
            metadata_fail(self, INGLE_ERROR_FORMAT, "%s must be from 0 to %d", value->key,
                          INT32_MAX);
        values[i] = item < 0 || item > INT32_MAX ? 0 : (int32_t)item;
    }
    free(items);
    return value != NULL;
}

int32_t metadata_size(metadata *self, const char *key, int32_t fallback) {
    int32_t values[GGUF_MAX_LAYERS] = {0}, size = 0;
    metadata_layers(self, key, values);
    for (int32_t i = 0; i < self->source->layers; i++) {
        if (size && values[i] && values[i] != size)
            metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                          "%s differs between layers, which is not supported",
                          in_full(self, key).text);
        size = size ? size : values[i];
    }
    return size ? size : fallback;
}

int32_t metadata_need(metadata *self, const char *key) {
    metadata_require(self, key);
    int32_t size = metadata_size(self, key, 0);
    if (!size)
        metadata_fail(self, INGLE_ERROR_FORMAT, "%s must not be 0", in_full(self, key).text);
    return MAX(size, 1);
}

const gguf_tensor *metadata_tensor(const metadata *self, const char *name) {
    for (int32_t layer = 0; layer < self->source->layers; layer++) {
        const gguf_entry *entry = gguf_parts_find(&self->source->parts, layer, name);
        if (entry)
            return entry->tensor;
    }
    return NULL;
}

int32_t metadata_tensor_size(const metadata *self, const char *name, int axis) {
    const gguf_tensor *found = metadata_tensor(self, name);
    return found ? (int32_t)MIN(found->shape[axis], INT32_MAX) : 0;
}

bool metadata_layer_has(const metadata *self, int32_t layer, const char *name) {
    return gguf_parts_find(&self->source->parts, layer, name) != NULL;
}

/* ---- Keys that must not go unread ------------------------------------------------------------ */

/* Each changes nothing if it is 0, or has the value beside it. */
static const struct {
    const char *key;
    double neutral;
} weighty_keys[] = {
    {"attention.clamp_kqv"},
    {"attention.max_alibi_bias"},
    {"attention.output_scale", 1},
    {"attention.qk_clip"},
    {"attention.rope_pattern"},
    {"attention.scale"},
    {"attention.shared_kv_layers"},
    {"attention.temperature_scale"},
    {"attention.value_scale", 1},
    {"attn_logit_softcapping"},
    {"embedding_scale", 1},
    {"expert_count"},
    {"expert_gating_func", 1},
    {"expert_group_count", 1},
    {"expert_weights_scale", 1},
    {"final_logit_sigmoid_capping"},
    {"final_logit_softcapping"},
    {"logit_scale", 1},
    {"loop.count", 1},
    {"num_loops", 1},
    {"realtime_delay_tokens"},
    {"residual_scale", 1},
    {"rope.scaling.alpha", 1},
    {"rope.scaling.attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
    {"router_logit_softcapping"},
    {"ssm.v_head_reordered"},
    {"swiglu_clamp"},
    {"swiglu_clamp_exp"},
    {"swiglu_clamp_shexp"},
    {"swin_norm"},
    {"use_parallel_residual"},
};

static void refuse_key(metadata *self, const char *key) {
    metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                  "%.200s changes the arithmetic in a way that ingle does not support for %s", key,
                  self->architecture);
}

static const gguf_value *find_unread(const metadata *self, const char *key) {
    const gguf_value *value = gguf_find(self->file, in_full(self, key).text);
    return value && !self->was_read[value - self->file->values] ? value : NULL;
}

void metadata_refuse_unread(metadata *self) {
    for (size_t i = 0; i < COUNT_OF(weighty_keys); i++) {
        const gguf_value *value = find_unread(self, weighty_keys[i].key);
        if (value && (value->is_array || value->kind == GGUF_STRING ||
                      (value->number != 0 && value->number != weighty_keys[i].neutral)))
            refuse_key(self, value->key);
    }
    const gguf_value *window = find_unread(self, "attention.sliding_window");
    int32_t context = metadata_size(self, "context_length", 0);
    if (window && metadata_size(self, "attention.sliding_window", context) < context)
        refuse_key(self, window->key);
    for (size_t i = 0; i < self->file->value_count; i++)
        if (string_starts_with(self->file->values[i].key, "prism.hadamard."))
            refuse_key(self, self->file->values[i].key);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static void check_memory(metadata *self, bool ok) {
    if (!ok)
        fault_set(&self->fault, INGLE_ERROR_MEMORY, "out of memory");
}

json_object *metadata_put(metadata *self, json_object *object, const char *key,
                          json_object *member) {
    bool ok = json_put(object, key, member);
    check_memory(self, ok);
    return ok ? member : NULL;
}

void metadata_append(metadata *self, json_object *array, json_object *item) {
    check_memory(self, json_append(array, item));
}

void metadata_put_null(metadata *self, const char *key) {
    check_memory(self, json_object_object_add(self->config, key, NULL) == 0);
}
