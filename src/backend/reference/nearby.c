/* NEARBY, in doubles. */
#include "backend/reference/reference.h"

#include "base/memory.h"

#include <math.h>

static void filter(const reference_job *work, int32_t row, int32_t reach) {
    const op *action = work->action;
    int32_t width = action->output.width;
    for (int32_t i = 0; i < width; i++) {
        double sum = 0;
        for (int32_t back = 0; back < reach; back++)
            sum += (double)action->nearby.terms[back * width + i] *
                   reference_row(work, action->input, row - back)[i];
        reference_row(work, action->output, row)[i] = (float)sum;
    }
}

static void attend(const reference_job *work, int32_t row, int32_t reach, int32_t first) {
    const op *action = work->action;
    op_nearby settings = action->nearby;
    int32_t width = action->output.width, end = first + settings.head_size;
    const float *query = reference_row(work, action->input, row);
    double shares[NEARBY_MAX_ROWS], total = 0;
    for (int32_t back = 0; back < reach; back++) {
        const float *key = reference_row(work, action->input, row - back) + width;
        double score = 0;
        for (int32_t i = first; i < end; i++)
            score += query[i] * ((double)key[i] + settings.terms[back * width + i]);
        total += shares[back] = exp(settings.soft_cap * tanh(score / settings.soft_cap));
    }
    for (int32_t i = first; i < end; i++) {
        double sum = 0;
        for (int32_t back = 0; back < reach; back++)
            sum += shares[back] * reference_row(work, action->input, row - back)[2 * width + i];
        reference_row(work, action->output, row)[i] = (float)(sum / total);
    }
}

void reference_nearby(const reference_job *work, const step_sequence *sequence) {
    op_nearby settings = work->action->nearby;
    for (int32_t at = 0; at < sequence->row_count; at++) {
        int32_t row = sequence->first_row + at, reach = MIN(at + 1, settings.rows);
        if (!settings.head_size)
            filter(work, row, reach);
        for (int32_t first = 0; settings.head_size && first < work->action->output.width;
             first += settings.head_size)
            attend(work, row, reach, first);
    }
}
