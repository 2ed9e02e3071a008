#include "program/step.h"

#include <assert.h>
#include <string.h>

void step_copy_port(const step *batch, const program *code, const op *source, float *rows,
                    size_t stride) {
    size_t at = 0;
    while (at < batch->port_count && strcmp(batch->ports[at].name, source->port.name) != 0)
        at++;
    assert(at < batch->port_count);
    view part = op_port_view(source);
    program_buffer shape = code->buffers[part.buffer];
    bool is_input = source->kind == OP_INPUT;
    for (int32_t row = 0; row < step_row_count(batch, shape.rows); row++) {
        float *inside = rows + (size_t)row * stride + part.column;
        float *outside = batch->ports[at].rows + (size_t)row * (size_t)shape.width + part.column;
        memcpy(is_input ? inside : outside, is_input ? outside : inside,
               (size_t)part.width * sizeof(float));
    }
}

void step_transfer_part(const step_transfer *copy, uint8_t **host, void *items, size_t number,
                        size_t item_bytes) {
    uint8_t *item = (uint8_t *)items + number * item_bytes;
    memcpy(copy->to_device ? item : *host, copy->to_device ? *host : item, item_bytes);
    *host += item_bytes;
}

bool step_list_loras(const step *batch, int32_t *adapters) {
    bool any = false;
    for (int32_t i = 0; i < batch->sequence_count; i++) {
        const step_sequence *sequence = &batch->sequences[i];
        any |= sequence->lora != 0;
        for (int32_t row = 0; row < sequence->row_count; row++)
            adapters[sequence->first_row + row] = sequence->lora;
    }
    for (int32_t i = 0; i < batch->output_count; i++)
        adapters[batch->token_count + i] = any ? adapters[batch->outputs[i].row] : 0;
    return any;
}
