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
