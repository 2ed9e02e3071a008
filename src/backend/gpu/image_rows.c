#include "backend/gpu/image_rows.h"

#include "base/memory.h"

bool gpu_is_encoder(const program *code) {
    bool encodes = false;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        op_kind kind = source->kind;
        bool is_causal = kind == OP_ATTEND && source->attend.mask != MASK_SPAN &&
                         source->attend.mask != MASK_SEQUENCE;
        if (is_causal || kind == OP_EMBED || kind == OP_SAMPLE || kind == OP_EXPERTS ||
            kind == OP_DELTA_NET || kind == OP_LORA || kind == OP_SUPPLY)
            return false;
        encodes |=
            kind == OP_ATTEND || kind == OP_LAYER_NORM || kind == OP_ACTIVATE || kind == OP_MERGE;
    }
    return encodes;
}

int32_t gpu_supplied_width(const program *code) {
    int32_t width = 0;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        if (source->kind == OP_SUPPLY)
            width = MAX(width, source->supply.column + source->output.width);
    return width;
}

int32_t gpu_supplied_write(const step *batch, int32_t *rows) {
    int32_t count = 0;
    for (int32_t row = 0; batch->rows && row < batch->token_count; row++)
        if (batch->rows[row].supplied)
            rows[count++] = row;
    return count;
}

int32_t gpu_supplied_run(const step *batch, int32_t row, int32_t width) {
    const step_row *rows = batch->rows + row;
    int32_t count = rows->supplied != NULL;
    while (count && row + count < batch->token_count &&
           rows[count].supplied == rows[count - 1].supplied + width)
        count++;
    return count;
}

bool gpu_reaches_write(const step *batch, const op_attend *attend, gpu_reach *reaches) {
    if (attend->mask == MASK_CAUSAL || (attend->mask < MASK_SPAN && !batch->rows))
        return false;
    bool differs = false;
    for (int32_t index = 0; index < batch->sequence_count; index++) {
        const step_sequence *run = &batch->sequences[index];
        for (int32_t i = 0; i < run->row_count; i++) {
            step_reach seen = step_reach_of(batch, attend, run, run->first_row + i);
            reaches[run->first_row + i] = (gpu_reach){(uint32_t)seen.first, (uint32_t)seen.last};
            differs |= seen.first != attend_start(attend, run->position + i) ||
                       seen.last != run->position + i;
        }
    }
    return differs;
}
