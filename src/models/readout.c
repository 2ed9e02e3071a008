#include "models/readout.h"

#include "base/memory.h"

#include <math.h>
#include <stdio.h>

readout readout_start(int32_t inputs) {
    return (readout){.inputs = inputs, .size = inputs, .widest = inputs};
}

/* ---- Reading --------------------------------------------------------------------------------- */

void readout_read_rows(checkpoint *source, const weight *matrix, int32_t first, int32_t count,
                       float *values) {
    if (!checkpoint_ok(source) || !source->has_files || source->only_sizes)
        return;
    void *scratch = mem_array(weight_scratch_bytes(matrix) + 1, 1);
    if (!scratch)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    if (matrix->input_order)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "%s has its columns reordered, which is not supported there", matrix->name);
    for (int32_t row = 0; scratch && row < count; row++)
        weight_read_floats(matrix, first + row, scratch,
                           values + (size_t)row * (size_t)matrix->columns);
    free(scratch);
}

/* NULL after any error. */
static float *allocate(readout *self, checkpoint *source, size_t count) {
    float *values =
        checkpoint_ok(source) ? arena_array(&self->memory, count, sizeof *values) : NULL;
    if (!values)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    return values;
}

static const float *copy_vector(readout *self, checkpoint *source, const char *module,
                                const char *kind, int32_t count) {
    char name[CHECKPOINT_NAME_BYTES];
    snprintf(name, sizeof name, "%s.%s", module, kind);
    const float *stored = checkpoint_floats(source, name, SHAPE(count));
    float *copy = allocate(self, source, (size_t)count);
    return copy ? memcpy(copy, stored, (size_t)count * sizeof *copy) : NULL;
}

void readout_add(readout *self, checkpoint *source, readout_step step) {
    if (self->count == READOUT_MAX_STEPS)
        fault_set(&source->fault, INGLE_ERROR_LIMIT,
                  "more than the limit of %d steps follow the pooling", READOUT_MAX_STEPS);
    if (!checkpoint_ok(source) || step.kind == READOUT_NOTHING)
        return;
    self->steps[self->count++] = step;
    self->size = step.outputs ? step.outputs : self->size;
    self->widest = MAX(self->widest, self->size);
}

void readout_add_linear(readout *self, checkpoint *source, const char *module, int32_t outputs,
                        bool bias) {
    const weight *matrix = checkpoint_stored(source, module, SHAPE(outputs, self->size));
    size_t count = (size_t)outputs * (size_t)self->size;
    float *weights = allocate(self, source, source->has_files && !source->only_sizes ? count : 1);
    readout_read_rows(source, matrix, 0, outputs, weights);
    source->parameters += count;
    source->weight_bytes += count * sizeof *weights;
    readout_add(self, source,
                (readout_step){READOUT_LINEAR, outputs, weights,
                               bias ? copy_vector(self, source, module, "bias", outputs) : NULL});
}

void readout_add_layer_norm(readout *self, checkpoint *source, const char *module, bool bias,
                            double epsilon) {
    readout_step step = {READOUT_LAYER_NORM, .epsilon = (float)epsilon};
    step.weights = copy_vector(self, source, module, "weight", self->size);
    step.bias = bias ? copy_vector(self, source, module, "bias", self->size) : NULL;
    readout_add(self, source, step);
}

void readout_add_difference(readout *self, checkpoint *source, const weight *matrix,
                            const float *bias, int32_t first, int32_t second) {
    size_t size = (size_t)self->size;
    float *values = allocate(self, source, 2 * size + 1);
    if (!values)
        return;
    readout_read_rows(source, matrix, first, 1, values);
    if (second >= 0)
        readout_read_rows(source, matrix, second, 1, values + size);
    for (size_t i = 0; i < size; i++)
        values[i] -= values[size + i];
    if (bias)
        values[2 * size] = bias[first] - (second >= 0 ? bias[second] : 0);
    readout_add(self, source, (readout_step){READOUT_LINEAR, 1, values, values + 2 * size});
}

/* ---- Running --------------------------------------------------------------------------------- */

/* In several sums, so that it is vectorized. */
static float dot(const float *first, const float *second, int32_t count) {
    enum { SUMS = 16 };
    float sums[SUMS] = {0}, total = 0;
    int32_t at = 0;
    for (; at + SUMS <= count; at += SUMS)
        for (int32_t i = 0; i < SUMS; i++)
            sums[i] += first[at + i] * second[at + i];
    for (; at < count; at++)
        total += first[at] * second[at];
    for (int32_t i = 0; i < SUMS; i++)
        total += sums[i];
    return total;
}

static float activate(readout_kind kind, float x) {
    if (kind == READOUT_TANH)
        return tanhf(x);
    if (kind == READOUT_RELU)
        return x < 0 ? 0 : x;
    if (kind == READOUT_GELU)
        return x * (1 + erff(x * (float)M_SQRT1_2)) / 2;
    return (kind == READOUT_SILU ? x : 1) / (1 + expf(-x));
}

static void normalize(const readout_step *step, float *values, int32_t size) {
    bool is_layer_norm = step->kind == READOUT_LAYER_NORM;
    double mean = 0, squares = 0;
    for (int32_t i = 0; is_layer_norm && i < size; i++)
        mean += (double)values[i] / size;
    for (int32_t i = 0; i < size; i++)
        squares += (values[i] - mean) * (values[i] - mean);
    double divisor =
        is_layer_norm ? sqrt(squares / size + step->epsilon) : fmax(sqrt(squares), 1e-12);
    for (int32_t i = 0; i < size; i++)
        values[i] = (float)((values[i] - mean) / divisor) * (is_layer_norm ? step->weights[i] : 1);
}

void readout_apply(const readout *self, float *values) {
    int32_t size = self->inputs;
    for (const readout_step *step = self->steps; step < self->steps + self->count; step++) {
        if (step->kind == READOUT_LINEAR) {
            const float *inputs =
                memcpy(values + self->widest, values, (size_t)size * sizeof *values);
            for (int32_t row = 0; row < step->outputs; row++)
                values[row] = dot(step->weights + (size_t)row * (size_t)size, inputs, size);
            size = step->outputs;
        } else if (step->kind > READOUT_LINEAR) {
            normalize(step, values, size);
        } else {
            for (int32_t i = 0; i < size; i++)
                values[i] = activate(step->kind, values[i]);
        }
        for (int32_t i = 0; step->bias && i < size; i++)
            values[i] += step->bias[i];
    }
}
