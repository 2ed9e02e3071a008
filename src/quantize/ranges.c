/* ingle_measure_ranges: how large a model's activations and weights get. */
#include "base/memory.h"
#include "quantize/stream.h"
#include "quantize/subject.h"

#include <math.h>

enum { MAX_TOKENS = 2048 };

static const char sample[] =
    "The harbour froze in the winter of 1893, and for eleven weeks no ship could leave.\n\n"
    "\"Will it hold?\" she asked. Nobody knew; the ice was 0.4 m thick at most.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "If f(x) = 3x^2 + 7, then f'(2) = 12. {\"id\": 4096, \"tags\": [\"a\", \"b\"]}\n\n"
    "Die Br\xc3\xbc"
    "cke ist gesperrt. "
    "\xe4\xbb\x8a\xe5\xa4\xa9\xe5\xa4\xa9\xe6\xb0\x94\xe5\xbe\x88\xe5\xa5\xbd\xe3\x80\x82\n";

static float magnitude(float value) {
    return isnan(value) ? INFINITY : fabsf(value);
}

static bool add_matrix(const weight *matrix, ingle_layer_range *range) {
    float *values = mem_array((size_t)matrix->columns, sizeof *values);
    void *scratch = mem_array(weight_scratch_bytes(matrix), 1);
    bool ok = values && scratch;
    for (int32_t row = 0; ok && row < matrix->rows; row++) {
        weight_read_floats(matrix, row, scratch, values);
        for (int32_t i = 0; i < matrix->columns; i++) {
            float size = magnitude(values[i]);
            range->largest_weight = MAX(range->largest_weight, size);
            if (size > 0 && (size < range->least_weight || range->least_weight == 0))
                range->least_weight = size;
        }
    }
    weight_forget_rows(matrix, 0, matrix->rows);
    free(values);
    free(scratch);
    return ok;
}

/* Any op's result is named by a later one, so the stream still has it. */
static void add_result(const stream *run, view output, ingle_layer_range *range) {
    for (size_t token = 0; output.width && token < run->text->token_count; token++) {
        const float *values = stream_row(run, output, token);
        for (int32_t i = 0; i < output.width; i++)
            range->peak_activation = MAX(range->peak_activation, magnitude(values[i]));
    }
}

static bool measure(stream *run, ingle_layer_range *ranges, int32_t layers, ingle_error *error) {
    for (size_t index = 0, head = stream_head(run->code); index <= head; index++) {
        const op *action = &run->code->ops[index];
        ingle_layer_range *range = &ranges[action->layer ? action->layer - 1 : layers];
        const weight *matrices[MATMUL_MAX_PARTS];
        for (int32_t part = op_weights(action, matrices); part-- > 0;)
            if (!add_matrix(matrices[part], range))
                return error_memory(error);
        if (index == head)
            break;
        if (!stream_run(run, index, action, error))
            return false;
        add_result(run, action->output, range);
    }
    return true;
}

ingle_layer_range *ingle_measure_ranges(const char *name, const ingle_model_options *loading,
                                        ingle_corpus text, size_t *count, ingle_error *error) {
    ingle_model_options options = loading ? *loading : (ingle_model_options){0};
    subject model;
    corpus whole = {0}, part = {0};
    stream run = {0};
    ingle_layer_range *ranges = NULL;
    bool ok = subject_open(&model, name, &options, SUBJECT_TEXT, error);
    if (ok) {
        const ingle_model_info *info = &model.network->info;
        size_t chunk = (size_t)MIN(info->trained_context, STREAM_CHUNK);
        *count = (size_t)info->layers + 1;
        ok =
            corpus_read(&whole, model.text,
                        text.text ? text : (ingle_corpus){sample, sizeof sample - 1}, chunk,
                        error) &&
            corpus_sample(&part, &whole, 0, MAX_TOKENS, chunk, error) &&
            stream_open(&run, &model.network->code, &part, options.threads, (reporter){0}, error) &&
            ((ranges = mem_array(*count, sizeof *ranges)) || error_memory(error)) &&
            measure(&run, ranges, info->layers, error);
    }
    ok = subject_check_files(&model, error) && ok;
    stream_close(&run);
    corpus_free(&whole);
    corpus_free(&part);
    subject_close(&model);
    if (ok)
        return ranges;
    free(ranges);
    return NULL;
}
