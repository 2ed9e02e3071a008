#include "backend/waves.h"

#include "base/memory.h"

bool waves_suit(const program *code) {
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        if ((source->output.width && code->buffers[source->output.buffer].rows != ROWS_TOKENS) ||
            (source->kind == OP_ATTEND && source->attend.mask == MASK_SEQUENCE) ||
            source->kind == OP_NEARBY)
            return false;
    return true;
}

static const step_sequence *sequence_of(const step *batch, int32_t row) {
    const step_sequence *run = batch->sequences;
    while (row >= run->first_row + run->row_count)
        run++;
    return run;
}

/* The slot that carries a sequence's states over to `row`: the next that it writes anyway. */
static int32_t carrier(const step *batch, const step_sequence *run, int32_t row) {
    for (int32_t at = row - 1; at < run->first_row + run->row_count; at++)
        if (batch->saves[at] >= 0)
            return batch->saves[at];
    return -1;
}

static bool can_begin(const step *batch, bool has_states, int32_t row) {
    const step_sequence *run = sequence_of(batch, row);
    return row == run->first_row ||
           (step_row_of(batch, run, row - 1).span_last < run->position + row - run->first_row &&
            (!has_states || carrier(batch, run, row) >= 0));
}

int32_t waves_plan(const step *batch, bool has_states, int32_t starts[MOST_WAVES + 1]) {
    int32_t most = MIN(batch->token_count / LEAST_WAVE_ROWS, MOST_WAVES), count = 1;
    starts[0] = 0;
    for (int32_t i = 1; i < most; i++) {
        int32_t row = batch->token_count / most * i;
        if (can_begin(batch, has_states, row))
            starts[count++] = row;
    }
    starts[count] = batch->token_count;
    return count;
}

step waves_cut(const step *batch, bool has_states, int32_t first, int32_t end,
               step_sequence *sequences, int32_t *saves) {
    step wave = *batch;
    wave.token_count = end - first;
    wave.tokens += first;
    wave.rows = batch->rows ? batch->rows + first : NULL;
    wave.sequences = sequences;
    wave.sequence_count = wave.output_count = wave.logits_count = 0;
    if (has_states)
        wave.saves = memcpy(saves, batch->saves + first, (size_t)(end - first) * sizeof *saves);
    const step_sequence *last = sequence_of(batch, end - 1);
    for (const step_sequence *run = sequence_of(batch, first); run <= last; run++) {
        step_sequence *own = &sequences[wave.sequence_count++];
        int32_t from = MAX(run->first_row, first), until = run->first_row + run->row_count;
        *own = *run;
        own->first_row = from - first;
        own->row_count = MIN(until, end) - from;
        own->position += from - run->first_row;
        if (has_states && from > run->first_row)
            own->state = carrier(batch, run, from);
        if (has_states && until > end)
            saves[end - 1 - first] = carrier(batch, run, end);
    }
    return wave;
}
