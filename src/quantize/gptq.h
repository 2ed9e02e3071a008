/* Rounding with error feedback. For a row w, inputs X in the float model, and the inputs Z that the
 * quantized layers before it really give, it seeks the codes q with the least |X w - Z q|.
 *
 * With Z'Z = L L' and the drift M = (X - Z)' Z / L', that is |L'(w - q) + M'w| and a constant. L is
 * triangular, so each column in turn can be rounded to cancel what the ones before it left. */
#pragma once

#include "quantize/algebra.h"

/* Rows of inputs. */
typedef struct input_sample {
    const float *values;
    const float *truth; /* the float model's, laid out alike; or NULL */
    size_t stride, count, width;
    float damping; /* a share of the mean input energy that is added to every column's */
} input_sample;

typedef struct feedback {
    size_t size;
    int32_t *order;    /* of the columns: the busiest is last, and is rounded first */
    float *factor;     /* L, and below it any M */
    float *importance; /* of each column's rounding error, in the matrix's own order */
    bool has_drift;
} feedback;

/* Free it even if this fails. */
bool feedback_measure(feedback *self, const algebra *tools, input_sample inputs,
                      ingle_error *error);
void feedback_free(feedback *self);

/* Is called on any thread. */
typedef void row_sink(void *user, int32_t row, weight_row codes);

typedef struct rounding_job {
    const weight *floats;
    int32_t first_row, row_count;
    weight_format format;
    row_sink *take;
    void *user;
} rounding_job;

bool gptq_round(const algebra *tools, const feedback *inputs, rounding_job rows,
                ingle_error *error);
