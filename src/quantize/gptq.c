#include "quantize/gptq.h"

#include "base/memory.h"
#include "quantize/grid.h"

#include <stdatomic.h>

enum { DRIFT_TOKENS = 2048, TASK_ROWS = 120, STRIP = 64, LANES = 8, THREAD_TASKS = 4 };

/* The share of the drift that is followed. All of it would fit the sample's noise too. */
static const float DRIFT_SHARE = 0.5f;
/* Damping, as shares of the median column's energy: always, and with one token for each column. */
static const float LEAST_DAMPING = 0.01f, SPARSE_DAMPING = 0.25f;
/* Each column's own energy is raised a little, which keeps the factor within float32's reach. */
static const float OWN_DAMPING = 0.002f;

/* ---- Inputs ---------------------------------------------------------------------------------- */

static bool add_drift(const algebra *tools, input_sample inputs, float *sums) {
    size_t size = inputs.width;
    float *gaps = mem_array(DRIFT_TOKENS * size, sizeof *gaps);
    for (size_t first = 0; gaps && first < inputs.count; first += DRIFT_TOKENS) {
        size_t count = MIN(inputs.count - first, DRIFT_TOKENS), at = first * inputs.stride;
        for (size_t t = 0; t < count; t++, at += inputs.stride)
            for (size_t i = 0; i < size; i++)
                gaps[t * size + i] = inputs.truth[at + i] - inputs.values[at + i];
        algebra_add(tools, (gemm){sums, size, transposed(gaps, size),
                                  by_rows(inputs.values + first * inputs.stride, inputs.stride),
                                  size, size, count, DRIFT_SHARE});
    }
    bool ok = gaps != NULL;
    free(gaps);
    return ok;
}

typedef struct ranked {
    float energy;
    int32_t column;
} ranked;

static int compare_ranks(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->energy != b->energy ? (a->energy < b->energy ? -1 : 1) : a->column - b->column;
}

/* Damping grows as the sample shrinks, so that with few tokens this comes near to plain rounding.
 * It goes by the median, as a first token's huge inputs rule the mean. */
static void arrange(feedback *self, const float *sums, const ranked *ranks, input_sample inputs) {
    size_t size = self->size;
    float share = LEAST_DAMPING + SPARSE_DAMPING * (float)size / (float)MAX(inputs.count, 1);
    double total = 0;
    for (size_t i = 0; i < size; i++) {
        self->order[i] = ranks[i].column;
        total += ranks[i].energy;
    }
    float floor =
        share * ranks[size / 2].energy + (float)(total / (double)size) * (inputs.damping + 1e-7f);
    for (size_t i = 0; i < size; i++) {
        float *row = self->factor + i * size;
        size_t own = (size_t)self->order[i];
        for (size_t j = 0; j < i; j++) {
            size_t other = (size_t)self->order[j];
            row[j] = sums[MAX(own, other) * size + MIN(own, other)];
        }
        row[i] = ranks[i].energy * (1 + OWN_DAMPING) + (floor > 1e-30f ? floor : 1);
        for (size_t j = 0; self->has_drift && j < size; j++)
            row[size * size + j] = sums[(size + i) * size + (size_t)self->order[j]];
    }
}

static bool rank_columns(const float *sums, size_t size, ranked *ranks, ingle_error *error) {
    for (size_t i = 0; i < size; i++) {
        ranks[i] = (ranked){sums[i * size + i], (int32_t)i};
        if (!isfinite(ranks[i].energy))
            return error_set(error, INGLE_ERROR_FORMAT,
                             "its inputs are not finite, so the checkpoint may be damaged");
    }
    qsort(ranks, size, sizeof *ranks, compare_ranks);
    return true;
}

bool feedback_measure(feedback *self, const algebra *tools, input_sample inputs,
                      ingle_error *error) {
    size_t size = inputs.width, rows = inputs.truth ? 2 * size : size;
    *self = (feedback){size, mem_array(size, sizeof *self->order),
                       mem_array(rows * size, sizeof(float)), mem_array(size, sizeof(float)),
                       inputs.truth != NULL};
    float *sums = mem_array(rows * size, sizeof *sums);
    ranked *ranks = mem_array(size, sizeof *ranks);
    bool ok = (self->order && self->factor && self->importance && sums && ranks &&
               (!inputs.truth || add_drift(tools, inputs, sums + size * size))) ||
              error_memory(error);
    if (ok)
        algebra_add(tools, (gemm){sums, size, transposed(inputs.values, inputs.stride),
                                  by_rows(inputs.values, inputs.stride), size, size, inputs.count,
                                  1, true});
    ok = ok && rank_columns(sums, size, ranks, error);
    if (ok) {
        arrange(self, sums, ranks, inputs);
        algebra_factor(tools, self->factor, rows, size);
        for (size_t i = 0; i < size; i++) {
            float pivot = self->factor[i * size + i];
            self->importance[self->order[i]] = pivot * pivot;
        }
    }
    free(sums);
    free(ranks);
    return ok;
}

void feedback_free(feedback *self) {
    free(self->order);
    free(self->factor);
    free(self->importance);
    *self = (feedback){0};
}

/* ---- Rounding -------------------------------------------------------------------------------- */

typedef struct rounding {
    const algebra *tools;
    const feedback *inputs;
    rounding_job rows;
    atomic_bool failed;
} rounding;

/* One task's rows. */
typedef struct batch {
    size_t count, groups;
    float *values;  /* [row][column] */
    float *pending; /* [row][place in the order]: what is left for that column to cancel */
    float *errors;  /* [row][STRIP] */
    uint8_t *codes; /* [row][column] */
    grid *grids;    /* [row][group] */
    void *scratch;
} batch;

static void add_scaled(float *restrict sums, const float *restrict values, float factor,
                       size_t count) {
    for (size_t at = 0; at < count; at += LANES)
        for (size_t i = 0; i < LANES; i++)
            sums[at + i] += values[at + i] * factor;
}

/* Adding whole runs of LANES also spoils places that are done with, and no others. */
static void round_strip(const rounding *job, const batch *work, size_t row, size_t first,
                        size_t end) {
    const weight_format format = job->rows.format;
    const size_t size = job->inputs->size;
    const int group_shift = __builtin_ctz((unsigned)format.group);
    float *pending = work->pending + row * size;
    for (size_t place = end; place-- > first;) {
        const float *factors = job->inputs->factor + place * size;
        size_t column = (size_t)job->inputs->order[place];
        const grid *points = &work->grids[row * work->groups + (column >> group_shift)];
        float value = work->values[row * size + column];
        uint8_t code = grid_code(format, points, value + pending[place] / factors[place]);
        float error = value - grid_value(format, points, code);
        work->codes[row * size + column] = code;
        work->errors[row * STRIP + place - first] = error;
        add_scaled(pending + first, factors + first, error, place - first);
    }
}

static void round_batch(const rounding *job, const batch *work, int32_t first_row, int32_t thread) {
    const feedback *inputs = job->inputs;
    const weight_format format = job->rows.format;
    const size_t size = inputs->size, group = (size_t)format.group;
    for (size_t row = 0; row < work->count; row++) {
        float *values = work->values + row * size;
        weight_read_floats(job->rows.floats, first_row + (int32_t)row, work->scratch, values);
        for (size_t at = 0; at < size; at += group)
            work->grids[(row * size + at) / group] =
                grid_choose(format, values + at, inputs->importance + at);
    }
    if (inputs->has_drift)
        algebra_add_alone(job->tools,
                          (gemm){work->pending, size, by_rows(work->values, size),
                                 by_rows(inputs->factor + size * size, size), work->count, size,
                                 size, 1},
                          thread);
    for (size_t end = size, first; end > 0; end = first) {
        first = (end - 1) / STRIP * STRIP;
        for (size_t row = 0; row < work->count; row++)
            round_strip(job, work, row, first, end);
        algebra_add_alone(job->tools,
                          (gemm){work->pending, size, by_rows(work->errors, STRIP),
                                 by_rows(inputs->factor + first * size, size), work->count, first,
                                 end - first, 1},
                          thread);
    }
    for (size_t row = 0; row < work->count; row++) /* the floats are no longer needed */
        job->rows.take(job->rows.user, first_row + (int32_t)row,
                       grid_write_row(format, work->grids + row * work->groups,
                                      work->codes + row * size, size, (uint8_t *)work->values));
}

static void round_task(void *context, int32_t task, int32_t thread) {
    rounding *job = context;
    size_t size = job->inputs->size, groups = size / (size_t)job->rows.format.group;
    size_t count = (size_t)MIN(job->rows.row_count - task * TASK_ROWS, TASK_ROWS);
    batch work = {count,
                  groups,
                  mem_array(count * size, sizeof(float)),
                  mem_array(count * size, sizeof(float)),
                  mem_array(count * STRIP, sizeof(float)),
                  mem_array(count, size),
                  mem_array(count * groups, sizeof(grid)),
                  mem_array(weight_scratch_bytes(job->rows.floats), 1)};
    if (work.values && work.pending && work.errors && work.codes && work.grids && work.scratch)
        round_batch(job, &work, job->rows.first_row + task * TASK_ROWS, thread);
    else
        job->failed = true;
    free(work.values);
    free(work.pending);
    free(work.errors);
    free(work.codes);
    free(work.grids);
    free(work.scratch);
}

bool gptq_round(const algebra *tools, const feedback *inputs, rounding_job rows,
                ingle_error *error) {
    rounding job = {tools, inputs, rows};
    int32_t wave = thread_pool_size(tools->workers) * THREAD_TASKS * TASK_ROWS;
    for (int32_t done = 0; done < rows.row_count && !job.failed; done += job.rows.row_count) {
        if (!report_again(tools->progress, error))
            return false;
        job.rows.first_row = rows.first_row + done;
        job.rows.row_count = MIN(rows.row_count - done, wave);
        thread_pool_for(tools->workers, DIV_UP(job.rows.row_count, TASK_ROWS), round_task, &job);
    }
    return !job.failed || error_memory(error);
}
