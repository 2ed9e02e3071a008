/* NEARBY. It is a thousandth of a Conformer's work, so it has no kernels for each processor. */
#include "backend/cpu/cpu.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

enum { TASK_ROWS = 8, LANES = 8 };

typedef struct nearby_job {
    const cpu *device;
    const op *source;
} nearby_job;

static void filter(const nearby_job *job, int32_t row, int32_t reach, float *restrict output) {
    int32_t width = job->source->output.width;
    for (int32_t back = 0; back < reach; back++) {
        const float *input = cpu_row(job->device, job->source->input, row - back);
        const float *taps = job->source->nearby.terms + (size_t)back * (size_t)width;
        for (int32_t i = 0; i < width; i++)
            output[i] += taps[i] * input[i];
    }
}

static float score_of(const float *query, const float *key, const float *term, int32_t size) {
    float sums[LANES] = {0}, score = 0;
    int32_t i = 0;
    for (; i + LANES <= size; i += LANES)
        for (int32_t lane = 0; lane < LANES; lane++)
            sums[lane] += query[i + lane] * (key[i + lane] + term[i + lane]);
    for (; i < size; i++)
        score += query[i] * (key[i] + term[i]);
    for (int32_t lane = 0; lane < LANES; lane++)
        score += sums[lane];
    return score;
}

static void attend(const nearby_job *job, int32_t row, int32_t reach, int32_t first,
                   float *restrict output) {
    op_nearby settings = job->source->nearby;
    size_t width = (size_t)job->source->output.width;
    view head = view_slice(job->source->input, first, settings.head_size);
    float shares[NEARBY_MAX_ROWS], most = -INFINITY, total = 0;
    for (int32_t back = 0; back < reach; back++) {
        float score = score_of(cpu_row(job->device, head, row),
                               cpu_row(job->device, head, row - back) + width,
                               settings.terms + (size_t)back * width + first, head.width);
        shares[back] = settings.soft_cap * tanhf(score / settings.soft_cap);
        most = MAX(most, shares[back]);
    }
    for (int32_t back = 0; back < reach; back++)
        total += shares[back] = expf(shares[back] - most);
    for (int32_t back = 0; back < reach; back++) {
        const float *value = cpu_row(job->device, head, row - back) + 2 * width;
        float share = shares[back] / total;
        for (int32_t i = 0; i < head.width; i++)
            output[first + i] += share * value[i];
    }
}

static void run_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const nearby_job *job = context;
    const cpu *device = job->device;
    op_nearby settings = job->source->nearby;
    int32_t width = job->source->output.width;
    int32_t end = MIN((task + 1) * TASK_ROWS, device->batch->token_count);
    for (int32_t row = task * TASK_ROWS; row < end; row++) {
        int32_t first_row = device->batch->sequences[device->row_sequences[row]].first_row;
        int32_t reach = MIN(row - first_row + 1, settings.rows);
        float *output = cpu_row(device, job->source->output, row);
        memset(output, 0, (size_t)width * sizeof *output);
        if (!settings.head_size)
            filter(job, row, reach, output);
        for (int32_t first = 0; settings.head_size && first < width; first += settings.head_size)
            attend(job, row, reach, first, output);
    }
}

void cpu_nearby_run(cpu *device, const op *source) {
    cpu_share_out(device, DIV_UP(device->batch->token_count, TASK_ROWS), run_task,
                  &(nearby_job){device, source});
}
