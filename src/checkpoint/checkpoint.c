#include "checkpoint/checkpoint.h"

#include "base/memory.h"
#include "checkpoint/folder.h"
#include "checkpoint/quantization.h"

#include <inttypes.h>
#include <stdio.h>

#define EMBEDDING "embed_tokens"
#define HEAD "lm_head"

/* What comes before the names of the body's tensors, and before the head's. */
typedef struct name_layout {
    const char *body, *head;
} name_layout;

static const name_layout layouts[] = {
    {"model.", ""},
    {"", ""},                                     /* a bare body, as embedding models are saved */
    {"language_model.model.", "language_model."}, /* multimodal, in MLX and older transformers */
    {"model.language_model.", ""},                /* multimodal */
};

static const struct {
    const char *in_file, *in_config, *shown;
} type_names[] = {
    [FLOAT_F32] = {"F32", "float32", "f32"},
    [FLOAT_F16] = {"F16", "float16", "f16"},
    [FLOAT_BF16] = {"BF16", "bfloat16", "bf16"},
};

checkpoint *checkpoint_new(json_object *json) {
    checkpoint *source = mem_array(1, sizeof *source);
    if (!source) {
        json_object_put(json);
        return NULL;
    }
    source->json = json;
    source->layout = layouts;
    source->root = (config){json, &source->fault};
    source->text = config_section(source->root, "text_config");
    if (!source->text.object)
        source->text = source->root;
    return source;
}

void checkpoint_free(checkpoint *source) {
    if (!source)
        return;
    safetensors_close(&source->tensors);
    arena_free(&source->memory);
    json_object_put(source->json);
    free(source);
}

static void *allocate(checkpoint *source, size_t count, size_t item_bytes) {
    void *memory = checkpoint_ok(source) ? arena_array(&source->memory, count, item_bytes) : NULL;
    if (!memory)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    return memory;
}

/* ---- Tensors by name ------------------------------------------------------------------------- */

typedef struct full_name {
    char text[CHECKPOINT_NAME_BYTES + 32];
} full_name;

static full_name name_in(const name_layout *layout, const char *name, const char *suffix) {
    full_name full;
    snprintf(full.text, sizeof full.text, "%s%s%s",
             strcmp(name, HEAD) == 0 ? layout->head : layout->body, name, suffix);
    return full;
}

static const tensor *find(const checkpoint *source, const char *name, const char *suffix) {
    return safetensors_find(&source->tensors, name_in(source->layout, name, suffix).text);
}

static const tensor *require(checkpoint *source, const char *name, const char *suffix) {
    const tensor *found = find(source, name, suffix);
    if (!found)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor %s is missing, so a shard is absent or config.json is another model's; "
                  "download the checkpoint again",
                  name_in(source->layout, name, suffix).text);
    return found;
}

/* `rows` is 0 for a vector. */
static void check_shape(checkpoint *source, const tensor *found, int32_t rows, int32_t columns) {
    if (found->rank == (rows ? 2 : 1) && found->shape[found->rank - 1] == (uint64_t)columns &&
        (!rows || found->shape[0] == (uint64_t)rows))
        return;
    buffer shape = {0};
    for (int32_t i = 0; i < found->rank; i++)
        buffer_add_format(&shape, "%s%" PRIu64, i ? ", " : "", found->shape[i]);
    buffer_add_string(&shape, "], but config.json implies [");
    if (rows)
        buffer_add_format(&shape, "%d, ", rows);
    fault_set(&source->fault, INGLE_ERROR_FORMAT,
              "tensor %s has the shape [%s%d]; use the config.json that came with these weights",
              found->name, buffer_string(&shape), columns);
    buffer_free(&shape);
}

/* Returns the data, or NULL. */
static const uint8_t *require_floats(checkpoint *source, const char *name, const char *suffix,
                                     int32_t rows, int32_t columns, float_type *type) {
    const tensor *found = require(source, name, suffix);
    if (!found)
        return NULL;
    size_t index = 0;
    while (index < COUNT_OF(type_names) && strcmp(found->type, type_names[index].in_file) != 0)
        index++;
    if (index < COUNT_OF(type_names))
        *type = (float_type)index;
    else
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %s has the type %.20s; use a checkpoint in F32, F16, BF16 or MLX affine",
                  found->name, found->type);
    check_shape(source, found, rows, columns);
    return checkpoint_ok(source) ? found->data : NULL;
}

static void choose_layout(checkpoint *source) {
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        source->layout = &layouts[i];
        if (find(source, EMBEDDING, ".weight") || find(source, "norm", ".weight"))
            return;
    }
    source->layout = layouts;
}

static void choose_rounding(checkpoint *source, int32_t round_bits) {
    source->quantization = quantization_open(source->root);
    if (!source->quantization.object) {
        source->round_bits = round_bits;
        return;
    }
    weight_format usual = {0};
    quantization_read(source->quantization, &usual);
    if (round_bits && round_bits != usual.bits)
        fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                  "the checkpoint is already quantized to %d bits; leave out --quantize, or give "
                  "the model's float checkpoint to have %d",
                  usual.bits, round_bits);
}

void checkpoint_open_weights(checkpoint *source, const char *folder, int32_t round_bits) {
    choose_rounding(source, round_bits);
    source->has_files = folder != NULL;
    if (folder && checkpoint_ok(source) &&
        folder_map_tensors(folder, &source->tensors, &source->fault))
        choose_layout(source);
}

/* ---- Matrices -------------------------------------------------------------------------------- */

/* Sets the bits and the group, and returns false if the config says that the module stays float. */
static bool read_quantization(checkpoint *source, const char *module, weight_format *format) {
    config settings = source->quantization;
    json_object *own = NULL;
    for (size_t i = 0; !own && i < COUNT_OF(layouts); i++)
        own = json_get(settings.object, name_in(&layouts[i], module, "").text);
    if (json_object_is_type(own, json_type_object))
        settings.object = own;
    quantization_read(settings, format);
    return !json_object_is_type(own, json_type_boolean) || json_object_get_boolean(own);
}

static void bind_quantized(checkpoint *source, const char *module, weight *matrix) {
    weight_format *format = &matrix->format;
    read_quantization(source, module, format);
    const tensor *codes = require(source, module, ".weight");
    if (!source->quantization.object)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "%s is quantized, but config.json has no \"quantization\"; use the config.json "
                  "that came with these weights",
                  matrix->name);
    if (!codes || !checkpoint_ok(source))
        return;
    if (strcmp(codes->type, "U32") != 0 || matrix->columns % format->group) {
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "%s has scales, but is not MLX affine: that takes U32 codes, and groups of %d "
                  "that divide its %d columns",
                  matrix->name, format->group, matrix->columns);
        return;
    }
    int32_t groups = matrix->columns / format->group;
    float_type bias_type = FLOAT_F32;
    check_shape(source, codes, matrix->rows, matrix->columns / 32 * format->bits);
    matrix->data.values = codes->data;
    matrix->data.scales =
        require_floats(source, module, ".scales", matrix->rows, groups, &format->type);
    matrix->data.biases =
        require_floats(source, module, ".biases", matrix->rows, groups, &bias_type);
    if (bias_type != format->type)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "its scales and biases differ in type; convert the model again with mlx-lm");
    if (!checkpoint_ok(source))
        error_write_prefix(&source->fault, "%s, at %d bits in groups of %d", matrix->name,
                           format->bits, format->group);
}

static float_type declared_type(const checkpoint *source) {
    const char *keys[] = {"dtype", "torch_dtype"};
    for (size_t key = 0; key < COUNT_OF(keys); key++) {
        const char *name =
            config_string(source->text, keys[key], config_string(source->root, keys[key], ""));
        for (size_t type = 0; type < COUNT_OF(type_names); type++)
            if (strcmp(name, type_names[type].in_config) == 0)
                return (float_type)type;
    }
    return FLOAT_BF16;
}

static void bind_random(checkpoint *source, const char *module, weight *matrix) {
    weight_format format = matrix->format = (weight_format){.type = declared_type(source)};
    matrix->source = WEIGHT_RANDOM;
    matrix->seed = source->parameters;
    if (source->quantization.object && read_quantization(source, module, &format) &&
        matrix->columns % format.group == 0)
        matrix->format = format;
}

static weight *bind_matrix(checkpoint *source, const char *module, int32_t rows, int32_t columns) {
    full_name *name = allocate(source, 1, sizeof *name);
    weight *matrix = allocate(source, 1, sizeof *matrix);
    if (!name || !matrix)
        return NULL;
    *name = name_in(source->layout, module, "");
    *matrix = (weight){name->text, rows, columns, .mapped = source->has_files};
    if (!source->has_files)
        bind_random(source, module, matrix);
    else if (find(source, module, ".scales"))
        bind_quantized(source, module, matrix);
    else
        matrix->data.values =
            require_floats(source, module, ".weight", rows, columns, &matrix->format.type);
    return checkpoint_ok(source) ? matrix : NULL;
}

const weight *checkpoint_matrix(checkpoint *source, const char *module, int32_t rows,
                                int32_t columns) {
    weight *matrix = bind_matrix(source, module, rows, columns);
    if (!matrix)
        return NULL;
    weight_format *format = &matrix->format;
    if (source->round_bits && columns % QUANTIZATION_DEFAULT_GROUP == 0) {
        *format = (weight_format){format->type, source->round_bits, QUANTIZATION_DEFAULT_GROUP};
        matrix->source = source->has_files ? WEIGHT_ROUNDED : WEIGHT_RANDOM;
    }
    uint64_t parameters = (uint64_t)rows * (uint64_t)columns;
    int32_t variant = format->bits ? format->group / 64 : (int32_t)format->type;
    source->format_parameters[format->bits][variant] += parameters;
    source->parameters += parameters;
    source->weight_bytes += weight_bytes(matrix);
    return matrix;
}

/* Some checkpoints store a tied head twice. Others say that it is tied though it was trained
 * apart, and transformers then takes the stored one. A few samples tell the two cases apart. */
static bool head_differs(const tensor *head, const tensor *embedding) {
    enum { SAMPLES = 8, SAMPLE_BYTES = 256 };
    if (strcmp(head->type, embedding->type) != 0 || head->bytes != embedding->bytes)
        return true;
    size_t size = MIN(head->bytes, SAMPLE_BYTES);
    bool differs = false;
    for (size_t i = 0; !differs && i <= SAMPLES; i++) {
        size_t at = (head->bytes - size) * i / SAMPLES;
        differs = memcmp(head->data + at, embedding->data + at, size) != 0;
    }
    file_map_forget(head->data, head->bytes);
    return differs;
}

static bool head_is_tied(checkpoint *source) {
    const char *key = "tie_word_embeddings";
    const tensor *head = find(source, HEAD, ".weight");
    const tensor *embedding = find(source, EMBEDDING, ".weight");
    config section = config_has(source->text, key) ? source->text : source->root;
    bool tied = config_bool(section, key, source->has_files && !head);
    if (head)
        return tied && (!embedding || !head_differs(head, embedding));
    return tied || !*source->layout->body; /* a bare body never has a head */
}

const weight *checkpoint_embedding(checkpoint *source, int32_t rows, int32_t columns) {
    /* Of a tied pair, either one may be the one that was saved. */
    bool as_head = !find(source, EMBEDDING, ".weight") && find(source, HEAD, ".weight") &&
                   head_is_tied(source);
    return checkpoint_matrix(source, as_head ? HEAD : EMBEDDING, rows, columns);
}

const weight *checkpoint_head(checkpoint *source, const weight *embedding) {
    if (!embedding || head_is_tied(source))
        return embedding;
    return checkpoint_matrix(source, HEAD, embedding->rows, embedding->columns);
}

void checkpoint_describe_format(const checkpoint *source, char *text, size_t size) {
    size_t bits = 0, variant = 0, format_count = 0;
    for (size_t i = 0; i < COUNT_OF(source->format_parameters); i++)
        for (size_t j = 0; j < COUNT_OF(*source->format_parameters); j++) {
            format_count += source->format_parameters[i][j] > 0;
            if (source->format_parameters[i][j] > source->format_parameters[bits][variant]) {
                bits = i;
                variant = j;
            }
        }
    const char *mostly = format_count > 1 ? "mostly " : "";
    if (bits)
        snprintf(text, size, "%s%zu-bit affine, groups of %d", mostly, bits, 32 << variant);
    else
        snprintf(text, size, "%s%s", mostly, type_names[variant].shown);
}

/* ---- Vectors --------------------------------------------------------------------------------- */

static const float *share_ones(checkpoint *source, int32_t count) {
    if (count > source->one_count) {
        source->one_count = count;
        source->ones = allocate(source, (size_t)count, sizeof *source->ones);
        for (int32_t i = 0; source->ones && i < count; i++)
            source->ones[i] = 1;
    }
    return checkpoint_ok(source) ? source->ones : NULL;
}

const float *checkpoint_vector(checkpoint *source, const char *name, int32_t count) {
    source->parameters += (uint64_t)count;
    source->weight_bytes += (uint64_t)count * sizeof(float);
    if (!source->has_files)
        return share_ones(source, count);
    float_type type = FLOAT_F32;
    const uint8_t *data = require_floats(source, name, "", 0, count, &type);
    float *values = data ? allocate(source, (size_t)count, sizeof *values) : NULL;
    for (size_t i = 0; values && i < (size_t)count; i++)
        values[i] = float_load(type, data, i);
    return values;
}
