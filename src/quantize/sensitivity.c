#include "quantize/sensitivity.h"

#include "base/memory.h"

#include <math.h>

/* Divergence is taken over each place's likeliest tokens, which spares a pass through the head. */
enum { LIKELY = 32, HEAD_ROWS = 1024 };

typedef struct meter {
    const rounder *tool;
    size_t head;
    stream survey, probe;      /* the float model's, up to the op that is being measured */
    ingle_token_value *likely; /* [token][LIKELY]: the float model's logits, highest first */
    size_t likely_count;
    float *rows; /* [HEAD_ROWS][hidden] */
    void *scratch;
} meter;

static void offer(ingle_token_value *best, size_t count, ingle_token_value next) {
    for (; count && next.value > best[count - 1].value; count--)
        if (count < LIKELY)
            best[count] = best[count - 1];
    if (count < LIKELY)
        best[count] = next;
}

static bool find_likely(meter *self, ingle_error *error) {
    const op *head = &self->tool->code->ops[self->head];
    const weight *matrix = head->matmul.parts[0].matrix;
    size_t tokens = self->probe.text->token_count, width = (size_t)matrix->columns;
    float *logits = mem_array(tokens * HEAD_ROWS, sizeof *logits);
    stream end = {0};
    bool ok = (logits || error_memory(error)) && stream_copy(&end, &self->probe, error) &&
              stream_run_body(&end, 0, error);
    for (size_t first = 0, count; ok && first < (size_t)matrix->rows; first += count) {
        count = MIN((size_t)matrix->rows - first, HEAD_ROWS);
        for (size_t i = 0; i < count; i++)
            weight_read_floats(matrix, (int32_t)(first + i), self->scratch, self->rows + i * width);
        memset(logits, 0, tokens * count * sizeof *logits);
        algebra_add(&self->tool->tools,
                    (gemm){logits, count, by_rows(stream_row(&end, head->input, 0), width),
                           transposed(self->rows, width), tokens, count, width, 1});
        for (size_t token = 0; token < tokens; token++)
            for (size_t i = 0; i < count; i++)
                offer(self->likely + token * LIKELY, MIN(first + i, LIKELY),
                      (ingle_token_value){(int32_t)(first + i), logits[token * count + i]});
    }
    stream_close(&end);
    free(logits);
    return ok;
}

static double capped(const meter *self, double logit) {
    double cap = self->tool->code->ops[self->head + 1].soft_cap;
    return cap != 0 ? cap * tanh(logit / cap) : logit;
}

/* With p the float model's shares and d the changes of the logits: log E[exp d] - E[d]. */
static double divergence(const meter *self, const stream *end, const weight *head) {
    double total = 0;
    for (size_t token = 0; token < end->text->token_count; token++) {
        const ingle_token_value *likely = self->likely + token * LIKELY;
        const float *hidden = stream_row(end, end->code->ops[self->head].input, token);
        double mass = 0, mean = 0, moment = 0;
        for (size_t i = 0; i < self->likely_count; i++) {
            weight_read_floats(head, likely[i].token, self->scratch, self->rows);
            double before = capped(self, likely[i].value);
            double change =
                capped(self, algebra_dot(self->rows, hidden, (size_t)head->columns)) - before;
            double share = exp(before - capped(self, likely[0].value));
            mass += share;
            mean += share * change;
            moment += share * exp(MIN(change, 100));
        }
        total += log(moment / mass) - mean / mass;
    }
    return total / (double)end->text->token_count;
}

static bool measure_entry(meter *self, size_t index, const checkpoint_entry *entry, double *cost,
                          ingle_error *error) {
    const op *ops = self->tool->code->ops;
    rounded_op rounded;
    stream end = {0};
    bool ok = rounder_run(self->tool, &ops[index], (rounding_order){&self->survey, NULL, entry},
                          &rounded, error) &&
              stream_copy(&end, &self->probe, error) &&
              (index == self->head || (stream_run(&end, index, &rounded.action, error) &&
                                       stream_run_body(&end, index + 1, error)));
    const weight *head = ops[self->head].matmul.parts[0].matrix;
    if (ok)
        *cost = divergence(self, &end, entry->values == head ? &rounded.matrices[0] : head);
    rounded_op_free(&rounded);
    stream_close(&end);
    return ok && (isfinite(*cost) ||
                  error_set(error, INGLE_ERROR_FORMAT,
                            "the model's logits are not finite, so the checkpoint may be damaged"));
}

/* A part's first row and its last may be of two entries: the experts, and a shared one. */
static bool measure_op(meter *self, size_t index, double *costs, ingle_error *error) {
    const checkpoint *source = self->tool->source;
    const weight *matrices[MATMUL_MAX_PARTS];
    bool ok = true;
    for (int32_t i = 0, count = op_weights(&self->tool->code->ops[index], matrices);
         ok && i < 2 * count; i++) {
        const checkpoint_entry *entry =
            rounder_find_entry(source, matrices[i / 2], i % 2 * (matrices[i / 2]->rows - 1));
        double *cost = &costs[entry - source->entries];
        if (entry->is_free && format_is_quantized(entry->format) && isnan(*cost))
            ok = measure_entry(self, index, entry, cost, error);
    }
    return ok;
}

bool sensitivity_measure(const rounder *tool, const corpus *survey, const corpus *probe,
                         double *costs, ingle_error *error) {
    const program *code = tool->code;
    reporter progress = tool->tools.progress;
    meter self = {tool, stream_head(code)};
    const weight *head = code->ops[self.head].matmul.parts[0].matrix;
    self.likely = mem_array(probe->token_count * LIKELY, sizeof *self.likely);
    self.likely_count = (size_t)MIN(head->rows, LIKELY);
    self.rows = mem_array(HEAD_ROWS * (size_t)head->columns, sizeof *self.rows);
    self.scratch = mem_array(weight_scratch_bytes(head), 1);
    for (size_t i = 0; i < tool->source->entry_count; i++)
        costs[i] = NAN;
    bool ok = ((self.likely && self.rows && self.scratch) || error_memory(error)) &&
              stream_open(&self.survey, code, survey, tool->threads, progress, error) &&
              stream_open(&self.probe, code, probe, tool->threads, progress, error) &&
              find_likely(&self, error);
    for (size_t i = 0, end = self.head + 1; ok && i < end; i++) /* early ops take the longest */
        ok = report(progress, "Measuring sensitivity", i * (2 * end - i), end * end, error) &&
             measure_op(&self, i, costs, error) &&
             (i == self.head || (stream_run(&self.survey, i, &code->ops[i], error) &&
                                 stream_run(&self.probe, i, &code->ops[i], error)));
    stream_close(&self.survey);
    stream_close(&self.probe);
    free(self.likely);
    free(self.rows);
    free(self.scratch);
    return ok;
}
