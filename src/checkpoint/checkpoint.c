/* Opening a checkpoint, and its vectors. */
#include "checkpoint/checkpoint.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/names.h"
#include "checkpoint/quantization.h"
#include "checkpoint/tiles.h"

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
    tiles_free(source->tiles);
    arena_free(&source->memory);
    json_object_put(source->json);
    free(source);
}

void *checkpoint_allocate(checkpoint *source, size_t count, size_t item_bytes) {
    void *memory = checkpoint_ok(source) ? arena_array(&source->memory, count, item_bytes) : NULL;
    if (!memory)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    return memory;
}

static void choose_rounding(checkpoint *source, weight_format rounding) {
    source->quantization = quantization_open(source->root);
    if (!source->quantization.object) {
        source->rounding = rounding;
        return;
    }
    weight_format usual = quantization_read(source->quantization);
    if (rounding.bits && rounding.bits != usual.bits)
        fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                  "the checkpoint is already quantized to %d bits; leave out --quantize, or give "
                  "the model's float checkpoint to have %d",
                  usual.bits, rounding.bits);
}

void checkpoint_open_weights(checkpoint *source, const char *folder, weight_format rounding) {
    choose_rounding(source, rounding);
    source->has_files = folder != NULL;
    if (folder && checkpoint_ok(source) &&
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

/* NULL also if there are no files. */
static float *read_floats(checkpoint *source, const char *name, tensor_shape shape) {
    size_t count = shape_count(shape);
    source->parameters += count;
    source->weight_bytes += count * sizeof(float);
    if (!source->has_files)
        return NULL;
    float_type type;
    const uint8_t *data = names_require_floats(source, name, "", shape, &type);
    float *values = data ? checkpoint_allocate(source, count, sizeof *values) : NULL;
    if (values)
        weight_decode((weight_format){type}, (weight_row){data}, 0, count, values);
    return values;
}

const float *checkpoint_floats(checkpoint *source, const char *name, tensor_shape shape) {
    const float *values = read_floats(source, name, shape);
    return values ? values : share(source, &source->zeros, shape_count(shape), 0);
}

const float *checkpoint_gains(checkpoint *source, const char *name, tensor_shape shape,
                              float offset, float factor) {
    size_t count = shape_count(shape);
    float *values = read_floats(source, name, shape);
    for (size_t i = 0; values && i < count; i++)
        values[i] = (values[i] + offset) * factor;
    return values ? values : checkpoint_ones(source, count);
}
