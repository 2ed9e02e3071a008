/* A checkpoint's matrices: binding them to tensors, rounding them and counting them. */
#include "checkpoint/checkpoint.h"

#include "base/memory.h"
#include "checkpoint/block_fp8.h"
#include "checkpoint/comparing.h"
#include "checkpoint/gguf/source.h"
#include "checkpoint/names.h"
#include "checkpoint/packed.h"
#include "checkpoint/quantization.h"
#include "checkpoint/quantizer.h"

#include <stdio.h>

/* The size of a random embedding that is not also the head. It outweighs what the layers add, which
 * is much the same for all tokens and would send them all to the same experts. */
#define EMBEDDING_SPREAD 16.0f

/* ---- Binding --------------------------------------------------------------------------------- */

/* Returns false if the config says that the module stays float. */
static bool read_quantization(checkpoint *source, const char *module, weight_format *format) {
    config settings = source->quantization;
    json_object *own = names_get_member(settings.object, module);
    if (json_object_is_type(own, json_type_object))
        settings.object = own;
    *format = quantization_read(settings);
    return !json_object_is_type(own, json_type_boolean) || json_object_get_boolean(own);
}

static tensor_shape with_columns(tensor_shape shape, int32_t columns) {
    shape.sizes[shape_rank(shape) - 1] = columns;
    return shape;
}

static bool fits_groups(checkpoint *source, const weight *matrix) {
    if (!matrix->format.group || matrix->columns % matrix->format.group)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "%s has scales, but groups of %d do not divide its %d columns", matrix->name,
                  matrix->format.group, matrix->columns);
    return matrix->format.group && checkpoint_ok(source);
}

static void bind_affine_scales(checkpoint *source, const char *module, tensor_shape shape,
                               weight *matrix) {
    float_type bias_type;
    matrix->data.scales =
        names_require_floats(source, module, ".scales", shape, &matrix->format.type);
    matrix->data.biases = names_require_floats(source, module, ".biases", shape, &bias_type);
    if (bias_type != matrix->format.type)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "its scales and biases differ in type; convert the model again with mlx-lm");
}

static void bind_quantized(checkpoint *source, const char *module, tensor_shape shape,
                           weight *matrix) {
    weight_format *format = &matrix->format;
    read_quantization(source, module, format);
    if (!source->quantization.object)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "%s is quantized, but config.json has no \"quantization\"; use the config.json "
                  "that came with these weights",
                  matrix->name);
    if (names_find(source, module, ".global_scale"))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "%s has a global_scale, which is not supported; convert the model without one",
                  matrix->name);
    if (!fits_groups(source, matrix))
        return;
    int32_t words = (int32_t)(weight_row_sizes(matrix).values / sizeof(uint32_t));
    matrix->data.values =
        names_require(source, module, ".weight", with_columns(shape, words), "U32");
    shape = with_columns(shape, matrix->columns / format->group);
    if (format_mode(*format) == MODE_AFFINE)
        bind_affine_scales(source, module, shape, matrix);
    else
        matrix->data.scales = names_require(source, module, ".scales", shape, "U8");
    if (!checkpoint_ok(source))
        error_write_prefix(&source->fault, "%s, as %s at %d bits in groups of %d", matrix->name,
                           quantization_mode_name(*format), format_bits(*format), format->group);
}

/* As gpt-oss is published: the same bytes as in MLX, with each group as a further axis. */
static void bind_blocks(checkpoint *source, const char *module, tensor_shape shape,
                        weight *matrix) {
    matrix->format = format_usual(FORMAT_MXFP4);
    if (!fits_groups(source, matrix))
        return;
    shape = with_columns(shape, matrix->columns / matrix->format.group);
    matrix->data.scales = names_require(source, module, "_scales", shape, "U8");
    shape.sizes[shape_rank(shape)] = matrix->format.group / 2;
    matrix->data.values = names_require(source, module, "_blocks", shape, "U8");
}

static float_type declared_type(const checkpoint *source) {
    static const char *const names[] = {
        [FLOAT_F32] = "float32", [FLOAT_F16] = "float16", [FLOAT_BF16] = "bfloat16"};
    const char *keys[] = {"dtype", "torch_dtype"};
    for (size_t key = 0; key < COUNT_OF(keys); key++) {
        const char *name =
            config_string(source->text, keys[key], config_string(source->root, keys[key], ""));
        for (size_t type = 0; type < COUNT_OF(names); type++)
            if (strcmp(name, names[type]) == 0)
                return (float_type)type;
    }
    return FLOAT_BF16;
}

static void bind_random(checkpoint *source, const char *module, tensor_shape shape,
                        weight *matrix) {
    weight_format format = {0};
    if (shape_rank(shape) > 2 && quantization_of_experts(source->root))
        format = format_usual(FORMAT_MXFP4);
    else if (source->quantization.object && !read_quantization(source, module, &format))
        format.id = FORMAT_FLOATS;
    if (format_is_quantized(format) && matrix->columns % format.group == 0)
        matrix->format = format;
    if (format_mode(matrix->format) == MODE_AFFINE)
        matrix->format.type = declared_type(source);
    if (source->quantizer)
        matrix->format = quantizer_guess(source, module, matrix);
    matrix->source = WEIGHT_RANDOM;
    matrix->seed = source->random_matrices++;
}

static weight *bind_matrix(checkpoint *source, const char *module, tensor_shape shape) {
    if (!shape_rank(shape)) { /* from the views of a program that has run out of memory */
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
        return NULL;
    }
    if (packed_find(source, module))
        return packed_bind(source, module, shape, false);
    full_name full = names_in_full(source, module);
    char *name = checkpoint_allocate(source, strlen(full.text) + 1, 1);
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (!name || !matrix)
        return NULL;
    memcpy(name, full.text, strlen(full.text) + 1);
    *matrix = (weight){name, (int32_t)shape_count(with_columns(shape, 1)),
                       shape.sizes[shape_rank(shape) - 1], .mapped = source->has_files};
    if (source->gguf)
        gguf_source_bind_matrix(source, module, shape, matrix);
    else if (!source->has_files)
        bind_random(source, module, shape, matrix);
    else if (names_find(source, module, ".scales"))
        bind_quantized(source, module, shape, matrix);
    else if (names_find(source, module, "_blocks"))
        bind_blocks(source, module, shape, matrix);
    else /* a stack of experts may be a tensor of its own, and no module */
        matrix->data.values =
            names_require_floats(source, module, checkpoint_has(source, module) ? "" : ".weight",
                                 shape, &matrix->format.type);
    return checkpoint_ok(source) ? matrix : NULL;
}

const weight *checkpoint_stored(checkpoint *source, const char *module, tensor_shape shape) {
    return checkpoint_amend(source, module, shape, bind_matrix(source, module, shape));
}

/* ---- Rounding and counting ------------------------------------------------------------------- */

/* As MLX does, it leaves a matrix as it is if the groups do not divide its rows. */
static weight_format fit_format(const checkpoint *source, const weight *matrix, tensor_shape shape,
                                weight_format format) {
    if (format.id == FORMAT_FP8 && !format_is_quantized(matrix->format)) {
        int32_t side = block_fp8_side(source);
        return block_fp8_fits(shape, side) ? block_fp8_format(side) : matrix->format;
    }
    if (!format_is_quantized(format) || format_is_quantized(matrix->format) ||
        matrix->columns % format.group)
        return matrix->format;
    format.type = matrix->format.type;
    return format;
}

static const weight *round_matrix(checkpoint *source, const weight *matrix, weight_format format) {
    if (format.id == matrix->format.id || source->only_plans)
        return matrix;
    if (format.id == FORMAT_FP8)
        return block_fp8_round(source, matrix, format.group);
    weight *rounded = checkpoint_allocate(source, 1, sizeof *rounded);
    if (rounded)
        *rounded = weight_rounded(matrix, format);
    return rounded;
}

static const char *stored_as(const weight *matrix) {
    while (matrix->source == WEIGHT_VIEW)
        matrix = matrix->pieces->from;
    return matrix->stored_as;
}

static void count_matrix(checkpoint *source, const weight *matrix) {
    uint64_t parameters = (uint64_t)matrix->rows * (uint64_t)matrix->columns;
    weight_format format = matrix->format;
    if (format_is_quantized(format))
        format.type = FLOAT_F32; /* the type of the scales is not shown */
    struct format_share *share = source->formats;
    while (share < source->formats + CHECKPOINT_MAX_FORMATS - 1 && share->parameters &&
           !formats_equal(share->format, format))
        share++;
    *share = (struct format_share){format, share->parameters + parameters, stored_as(matrix)};
    source->parameters += parameters;
    source->weight_bytes += weight_bytes(matrix);
}

/* A router has a format of its `own` in place of the usual one, and takes it even with no scheme.
 * If that is floats, no rule applies to it. */
static const weight *use_as(checkpoint *source, const weight *matrix, const char *module,
                            tensor_shape shape, const weight_format *own) {
    if (!checkpoint_ok(source))
        return NULL;
    scheme *rounding = source->rounding;
    const weight_format *ruled = rounding && (!own || format_is_quantized(*own))
                                     ? scheme_match(rounding, names_in_mlx(source, module).text)
                                     : NULL;
    weight_format usual = rounding ? rounding->usual : (weight_format){0};
    /* FP8 checkpoints keep their routers, their embeddings and their head in floats. */
    bool is_spared =
        usual.id == FORMAT_FP8 && (own || strstr(module, "embed") || strcmp(module, HEAD) == 0);
    if (is_spared)
        usual = (weight_format){0};
    if (own && (format_is_quantized(usual) || !rounding))
        usual = *own;
    if (source->quantizer && (!own || source->only_plans) &&
        !(matrix = quantizer_prepare(source, matrix, ruled ? *ruled : usual)))
        return NULL;
    weight_format format = fit_format(source, matrix, shape, ruled ? *ruled : usual);
    names_add_entry(source, module,
                    (checkpoint_entry){NULL, shape, matrix, format, .is_matrix = true,
                                       .is_free = !ruled && !own && !is_spared &&
                                                  !format_is_quantized(matrix->format)});
    if ((matrix = round_matrix(source, matrix, format)))
        count_matrix(source, matrix);
    return matrix;
}

const weight *checkpoint_use(checkpoint *source, const weight *matrix, const char *module,
                             tensor_shape shape) {
    return use_as(source, matrix, module, shape, NULL);
}

const weight *checkpoint_matrix(checkpoint *source, const char *module, tensor_shape shape) {
    return checkpoint_use(source, checkpoint_stored(source, module, shape), module, shape);
}

const weight *checkpoint_mapped_table(checkpoint *source, const char *module, tensor_shape shape) {
    const weight *table = checkpoint_matrix(source, module, shape);
    if (table)
        source->weight_bytes -= weight_bytes(table);
    return table;
}

const weight *checkpoint_router(checkpoint *source, const char *module, tensor_shape shape,
                                bool is_rounded) {
    weight *matrix = bind_matrix(source, module, shape);
    bool rounds = source->rounding;
    if (matrix && matrix->source == WEIGHT_RANDOM && format_is_quantized(matrix->format)) {
        matrix->format = (weight_format){declared_type(source)};
        rounds = true;
    }
    weight_format rounding = format_usual(rounds && is_rounded ? FORMAT_AFFINE8 : FORMAT_FLOATS);
    return use_as(source, checkpoint_amend(source, module, shape, matrix), module, shape,
                  &rounding);
}

void checkpoint_describe_format(const checkpoint *source, char *text, size_t size) {
    const struct format_share *most = source->formats;
    for (size_t i = 1; i < CHECKPOINT_MAX_FORMATS; i++)
        if (source->formats[i].parameters > most->parameters)
            most = &source->formats[i];
    weight_format format = most->format;
    const char *mostly = source->formats[1].parameters ? "mostly " : "";
    if (source->quantizer && source->quantizer->is_used) {
        int length = snprintf(text, size, "%s, ", source->quantizer->name);
        text += length;
        size -= (size_t)length;
    }
    if (most->stored_as)
        snprintf(text, size, "%s%s", mostly, most->stored_as);
    else if (format_table[format.id].max_group > format_table[format.id].block)
        snprintf(text, size, "%s%s, groups of %d", mostly, format_name(format), format.group);
    else
        snprintf(text, size, "%s%s", mostly, format_name(format));
}

/* ---- The embedding and the head -------------------------------------------------------------- */

/* Some checkpoints store a tied head twice. Others say that it is tied though it was trained
 * apart, perhaps in a few rows, and transformers then takes the stored one. */
static bool head_differs(checkpoint *source, const tensor *head, const tensor *embedding) {
    return source->only_sizes ? tensors_seem_different(head, embedding)
                              : tensors_differ(head, embedding, source->threads, &source->fault);
}

static const tensor *find_values(const checkpoint *source, const char *module) {
    const tensor *codes = packed_find(source, module);
    return codes ? codes : names_find(source, module, ".weight");
}

static bool head_is_tied(checkpoint *source, bool usual) {
    const char *key = "tie_word_embeddings";
    const tensor *head = find_values(source, HEAD);
    const tensor *embedding = find_values(source, EMBEDDING);
    bool tied = config_has(source->text, key) || config_has(source->root, key)
                    ? config_bool(source->text, key, false) || config_bool(source->root, key, false)
                    : usual || (source->has_files && !head);
    if (head)
        return tied && (!embedding || !head_differs(source, head, embedding));
    config heeded = source->tied_by == TIED_BY_INNER ? source->text : source->root;
    if (!source->has_files && source->tied_by != TIED_BY_EITHER && config_has(heeded, key))
        return config_bool(heeded, key, false);
    return tied || !names_have_prefix(source); /* a bare body never has a head */
}

bool names_lack_head(const checkpoint *source, bool usual) {
    const char *key = "tie_word_embeddings";
    bool tied = config_bool(source->text, key, config_bool(source->root, key, usual)) ||
                config_bool(source->root, key, false);
    return !tied && !names_have_prefix(source) && !find_values(source, HEAD);
}

const weight *checkpoint_embedding(checkpoint *source, int32_t rows, int32_t columns, bool tied) {
    /* Of a tied pair, either one may be the one that was saved. */
    bool as_head =
        !find_values(source, EMBEDDING) && find_values(source, HEAD) && head_is_tied(source, tied);
    weight *table = bind_matrix(source, as_head ? HEAD : EMBEDDING, SHAPE(rows, columns));
    if (table && !source->has_files && !head_is_tied(source, tied))
        table->spread = EMBEDDING_SPREAD;
    return checkpoint_use(source, checkpoint_amend(source, EMBEDDING, SHAPE(rows, columns), table),
                          EMBEDDING, SHAPE(rows, columns));
}

const weight *checkpoint_head(checkpoint *source, const weight *embedding, bool tied) {
    if (!embedding)
        return NULL;
    tensor_shape shape = SHAPE(embedding->rows, embedding->columns);
    if (!head_is_tied(source, tied))
        return checkpoint_matrix(source, HEAD, shape);
    const weight *own = source->amend ? source->amend(source->amender, HEAD, shape, NULL) : NULL;
    return own ? checkpoint_use(source, own, HEAD, shape) : embedding;
}
