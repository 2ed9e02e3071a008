#include "models/encoding.h"

#include "base/memory.h"
#include "checkpoint/names.h"

void encoding_rename(builder *build, const char *key, const char *usual_key) {
    if (config_has(build->config, key))
        build_assume(build, usual_key,
                     json_object_to_json_string(json_get(build->config.object, key)));
}

void encoding_read_sizes(builder *build, decoder_sizes defaults, const char *epsilon_key) {
    decoder_sizes *sizes = &build->sizes;
    defaults.any_activation = true;
    build_read_sizes(build, defaults);
    sizes->epsilon = config_number(build->config, epsilon_key, defaults.epsilon, 0, 1);
    if (sizes->heads * sizes->head_size != sizes->hidden || sizes->kv_heads != sizes->heads)
        fault_set(build->config.fault, INGLE_ERROR_FORMAT,
                  "config.json: this family's heads must divide \"hidden_size\" between them");
    if (config_bool(build->config, "is_decoder", false))
        config_refuse(build->config, "is_decoder", "ingle runs this family as an encoder");
}

void encoding_enter(builder *build, const char *const *roots, const char *sign) {
    const char *root = names_find_root(build->source, roots, sign);
    build->root_name = root ? root : *roots;
}

void encoding_leave(builder *build) {
    names_find_root(build->source, (const char *const[]){"", NULL}, "");
    build->root_name = NULL;
}

void encoding_embed(builder *build, const char *module) {
    decoder_sizes sizes = build->sizes;
    build->embedding =
        checkpoint_matrix(build->source, NAME("%s", module), SHAPE(sizes.vocab, sizes.hidden));
    build->rows = ROWS_TOKENS;
    build->residual = build_buffer(build, sizes.hidden);
    program_add(build->code,
                (op){OP_EMBED, .output = build->residual, .embed = {build->embedding}});
}

float *encoding_read_table(builder *build, const char *module, int32_t rows, int32_t columns) {
    checkpoint *source = build->source;
    const weight *table = checkpoint_stored(source, NAME("%s", module), SHAPE(rows, columns));
    size_t count = (size_t)rows * (size_t)columns;
    float *values = BUILD_ARRAY(build, count, float);
    readout_read_rows(source, table, 0, rows, values);
    source->parameters += count;
    source->weight_bytes += count * sizeof *values;
    return checkpoint_ok(source) ? values : NULL;
}

/* The first checkpoints have TensorFlow's names. */
view encoding_layer_norm(builder *build, view input, view output, const char *module, bool bias) {
    checkpoint *source = build->source;
    tensor_shape shape = SHAPE(input.width);
    bool is_old = checkpoint_has(source, NAME("%s.gamma", module));
    op_layer_norm norm = {.epsilon = (float)build->sizes.epsilon};
    norm.gain =
        checkpoint_gains(source, NAME("%s.%s", module, is_old ? "gamma" : "weight"), shape, 0, 1);
    norm.bias =
        bias ? checkpoint_floats(source, NAME("%s.%s", module, is_old ? "beta" : "bias"), shape)
             : BUILD_ARRAY(build, input.width, float);
    program_add(build->code, (op){OP_LAYER_NORM, input, output, .layer_norm = norm});
    return output;
}

void encoding_attend(builder *build, view input, op_matmul heads, op_rope rope, op_attend attend,
                     matmul_part output) {
    view all = build_buffer(build, 3 * build->sizes.hidden);
    program_add(build->code, (op){OP_MATMUL, input, all, .matmul = heads});
    attend.mask = MASK_SEQUENCE;
    view mixed = build_two_way_attention(build, all, rope, attend);
    build_add_matmul(build, build_end_mixing(build, mixed), output, NULL);
}

void encoding_export(builder *build) {
    if (build->rows == ROWS_TOKENS) {
        build->rows = ROWS_OUTPUTS;
        build->residual = build_current_rows(build, build->residual);
    }
    program_add(build->code, (op){OP_EXPORT, build->residual});
}

/* ---- Classifiers ----------------------------------------------------------------------------- */

static int32_t count_labels(const json_object *settings) {
    const json_object *names = json_get(settings, "id2label"),
                      *count = json_get(settings, "num_labels");
    if (json_object_is_type(names, json_type_object))
        return json_object_object_length(names);
    return count ? json_object_get_int(count) : 2;
}

bool encoding_classifies(const json_object *settings) {
    json_object *names = json_get(settings, "architectures");
    const char *name =
        json_length(names) ? json_object_get_string(json_object_array_get_idx(names, 0)) : NULL;
    int32_t labels = count_labels(settings);
    return name && string_ends_with(name, "ForSequenceClassification") &&
           (labels == 1 || labels == 2);
}

/* Of two labels, the second means that the document is relevant, unless the first is "yes". */
void encoding_add_labels(builder *build, const char *module, bool bias, classifier_input input) {
    checkpoint *source = build->source;
    readout *head = &build->reading->head;
    int32_t labels = count_labels(source->root.object);
    const char *first = json_get_string(json_get(source->root.object, "id2label"), "0");
    int32_t relevant = labels == 2 && !(first && strcmp(first, "yes") == 0);
    encoding_leave(build);
    const weight *matrix = checkpoint_stored(source, module, SHAPE(labels, head->size));
    const float *biases =
        bias ? checkpoint_floats(source, NAME("%s.bias", module), SHAPE(labels)) : NULL;
    readout_add_difference(head, source, matrix, biases, relevant, labels == 2 ? 1 - relevant : -1);
    build->reading->classifies = input;
}
