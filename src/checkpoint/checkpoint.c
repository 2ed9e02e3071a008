/* Opening a checkpoint, and its vectors. */
#include "checkpoint/checkpoint.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf/source.h"
#include "checkpoint/names.h"
#include "checkpoint/quantization.h"
#include "checkpoint/quantizer.h"
#include "checkpoint/tiles.h"
#include "checkpoint/views.h"

static config inner_section(config outer, const char *key) {
    config inner = config_section(outer, key);
    return inner.object ? inner : outer;
}

checkpoint *checkpoint_new(json_object *json) {
    checkpoint *source = mem_array(1, sizeof *source);
    if (!source) {
        json_object_put(json);
        return NULL;
    }
    source->json = json;
    source->root = (config){json, &source->fault};
    source->text = inner_section(inner_section(source->root, "thinker_config"), "text_config");
    names_choose_layout(source);
    return source;
}

void checkpoint_free(checkpoint *source) {
    if (!source)
        return;
    safetensors_close(&source->tensors);
    gguf_source_free(source->gguf);
    tiles_free(source->tiles);
    quantizer_close(source->quantizer);
    free(source->entries);
    arena_free(&source->memory);
    json_object_put(source->json);
    free(source);
}

bool checkpoint_check_files(const checkpoint *source, ingle_error *error) {
    return (!source->gguf || gguf_parts_check(&source->gguf->parts, error)) &&
           safetensors_check(&source->tensors, error);
}

void *checkpoint_allocate(checkpoint *source, size_t count, size_t item_bytes) {
    void *memory = checkpoint_ok(source) ? arena_array(&source->memory, count, item_bytes) : NULL;
    if (!memory)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    return memory;
}

/* Whoever asks for the usual groups does not mind others. */
static bool serves_for(weight_format stored, weight_format asked) {
    return !format_is_quantized(asked) ||
           (asked.id == stored.id &&
            (asked.group == stored.group || asked.group == format_usual(asked.id).group));
}

static void choose_rounding(checkpoint *source, scheme *rounding) {
    quantizer_open(source);
    if (!source->quantizer)
        source->quantization = quantization_open(source->root);
    if (!source->quantization.object || source->dequantizes) {
        source->rounding = rounding;
        return;
    }
    weight_format usual = quantization_read(source->quantization);
    if (rounding &&
        (rounding->rule_count || source->only_plans || !serves_for(usual, rounding->usual)))
        fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                  "the checkpoint is already quantized to %d bits; use it as it is, or quantize "
                  "the model's float checkpoint",
                  format_bits(usual));
}

void checkpoint_open_weights(checkpoint *source, const char *folder, scheme *rounding) {
    choose_rounding(source, rounding);
    source->has_files = folder || source->gguf;
    if (source->gguf)
        gguf_source_check_rounding(source, rounding);
    else if (folder && checkpoint_ok(source) &&
             folder_map_tensors(folder, &source->tensors, &source->fault))
        names_choose_layout(source);
}

/* ---- Vectors --------------------------------------------------------------------------------- */

static const float *share(checkpoint *source, shared_floats *all, size_t count, float value) {
    if (count > all->count) {
        *all = (shared_floats){checkpoint_allocate(source, count, sizeof *all->values), count};
        for (size_t i = 0; all->values && value != 0 && i < count; i++)
            all->values[i] = value;
    }
    return checkpoint_ok(source) ? all->values : NULL;
}

const float *checkpoint_ones(checkpoint *source, size_t count) {
    return share(source, &source->ones, count, 1);
}

/* NULL if there are no files. */
static const weight *bind_vector(checkpoint *source, const char *name, tensor_shape shape) {
    if (source->gguf)
        return checkpoint_amend(source, name, shape, gguf_source_vector(source, name, shape));
    weight *vector = source->has_files ? checkpoint_allocate(source, 1, sizeof *vector) : NULL;
    if (!vector)
        return NULL;
    *vector = (weight){"", (int32_t)shape_count(shape), 1, .mapped = true};
    vector->data.values = names_require_floats(source, name, "", shape, &vector->format.type);
    return vector->data.values ? checkpoint_amend(source, name, shape, vector) : NULL;
}

/* NULL if `vector` is. */
static float *use_vector(checkpoint *source, const weight *vector, const char *name,
                         tensor_shape shape, float offset) {
    size_t count = shape_count(shape);
    source->parameters += count;
    source->weight_bytes += count * sizeof(float);
    float *values = vector ? checkpoint_allocate(source, count, sizeof *values) : NULL;
    if (!values)
        return NULL;
    float room[4];
    for (int32_t i = 0; i < vector->rows; i++)
        values[i] = float_load(vector->format.type, weight_read_row(vector, i, room).values, 0);
    names_add_entry(
        source, name,
        (checkpoint_entry){NULL, shape, vector, vector->format, offset, .floats = values});
    return values;
}

const float *checkpoint_floats_as(checkpoint *source, const char *name, tensor_shape shape,
                                  row_pattern pattern, const char *mlx_name,
                                  tensor_shape mlx_shape) {
    const weight *stored = bind_vector(source, name, shape);
    const weight *picked = stored ? view_pick(source, stored, pattern) : NULL;
    const float *values = use_vector(source, picked, mlx_name, mlx_shape, 0);
    return values ? values : share(source, &source->zeros, shape_count(mlx_shape), 0);
}

const float *checkpoint_floats(checkpoint *source, const char *name, tensor_shape shape) {
    return checkpoint_floats_as(source, name, shape, EVERY_ROW, name, shape);
}

const float *checkpoint_gains(checkpoint *source, const char *name, tensor_shape shape,
                              float offset, float factor) {
    size_t count = shape_count(shape);
    if (source->gguf)
        offset = 0;
    float *values = use_vector(source, bind_vector(source, name, shape), name, shape,
                               source->mlx_adds_offsets ? offset : 0);
    if (values && checkpoint_ok(source))
        source->entries[source->entry_count - 1].unit_gain = 1 / factor - offset;
    for (size_t i = 0; values && i < count; i++)
        values[i] = (values[i] + offset) * factor;
    return values ? values : checkpoint_ones(source, count);
}
