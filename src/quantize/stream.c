#include "quantize/stream.h"

#include "backend/backend.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "program/slice.h"

enum { PAGE_SIZE = 16 };

size_t stream_head(const program *code) {
    size_t index = code->op_count - 1;
    while (code->ops[index].kind != OP_MATMUL)
        index--;
    return index;
}

static size_t buffer_bytes(const stream *self, size_t index) {
    return self->text->token_count * (size_t)self->code->buffers[index].width * sizeof(float);
}

static void release(stream_buffer *part) {
    mem_release(part->rows, part->bytes);
    *part = (stream_buffer){0};
}

/* Takes over the smallest spare one that will do, since the system is slow to clear new pages. */
static bool add_buffer(stream *self, size_t index, ingle_error *error) {
    size_t bytes = buffer_bytes(self, index);
    stream_buffer *end = self->buffers + self->code->buffer_count, *best = NULL;
    for (stream_buffer *at = self->buffers; at < end; at++)
        if (at->is_spare && at->bytes >= bytes && (!best || at->bytes < best->bytes))
            best = at;
    for (stream_buffer *at = self->buffers; at < end; at++)
        if (at->is_spare && at != best && (!best || at == &self->buffers[index]))
            release(at);
    stream_buffer taken = {best ? best->rows : mem_reserve(bytes, true),
                           best ? best->bytes : bytes};
    if (best)
        *best = (stream_buffer){0};
    self->buffers[index] = taken;
    return taken.rows || error_memory(error);
}

static bool is_live(const stream *self, size_t index) {
    return self->buffers[index].rows && !self->buffers[index].is_spare;
}

bool stream_open(stream *self, const program *code, const corpus *text, int32_t threads,
                 reporter progress, ingle_error *error) {
    *self = (stream){code, text, threads, progress,
                     mem_array(code->buffer_count, sizeof *self->buffers)};
    return self->buffers || error_memory(error);
}

bool stream_copy(stream *self, const stream *from, ingle_error *error) {
    bool ok = stream_open(self, from->code, from->text, from->threads, from->progress, error);
    for (size_t i = 0; ok && i < from->code->buffer_count; i++)
        if (is_live(from, i) && (ok = add_buffer(self, i, error)))
            memcpy(self->buffers[i].rows, from->buffers[i].rows, buffer_bytes(from, i));
    return ok;
}

void stream_close(stream *self) {
    for (size_t i = 0; self->buffers && i < self->code->buffer_count; i++)
        release(&self->buffers[i]);
    free(self->buffers);
    *self = (stream){0};
}

/* Whether no earlier one of an op's views lies in the same buffer as view `index`. */
static bool is_first_in_buffer(const view *views, size_t index) {
    for (size_t i = 0; i < index; i++)
        if (views[i].width && views[i].buffer == views[index].buffer)
            return false;
    return views[index].width > 0;
}

size_t stream_token_bytes(const program *code) {
    size_t most = 0, live = 0;
    int32_t made = 0; /* buffers are numbered in the order of their first use */
    for (size_t index = 0, head = stream_head(code); index < head; index++) {
        op_views named = program_views(code, &code->ops[index]);
        for (; named.items[0].width && made <= named.items[0].buffer; made++)
            live += (size_t)code->buffers[made].width;
        most = MAX(most, live);
        for (size_t i = 0; i < OP_VIEWS; i++)
            if (is_first_in_buffer(named.items, i) &&
                !program_needs(code, index + 1, named.items[i].buffer))
                live -= (size_t)code->buffers[named.items[i].buffer].width;
    }
    return most * sizeof(float);
}

/* ---- One op as a program --------------------------------------------------------------------- */

static bool run_sequence(const stream *self, const program *slice, backend *device, size_t sequence,
                         ingle_error *error) {
    size_t start = corpus_start(self->text, sequence);
    int32_t count = (int32_t)corpus_length(self->text, sequence);
    int32_t pages[STREAM_CHUNK / PAGE_SIZE], saves[STREAM_CHUNK];
    for (int32_t row = 0; row < STREAM_CHUNK; row++) {
        pages[row / PAGE_SIZE] = row / PAGE_SIZE;
        saves[row] = -1;
    }
    step_port ports[OP_VIEWS + 1];
    step batch = {count,
                  self->text->tokens + start,
                  1,
                  &(step_sequence){0, count, 0, pages},
                  .output_count = count, /* no op that is run here asks which */
                  .saves = saves,
                  .ports = ports};
    for (const op *each = slice->ops; each < slice->ops + slice->op_count; each++)
        if (op_is_port(each))
            ports[batch.port_count++] = (step_port){
                each->port.name, stream_row(self, (view){op_port_view(each).buffer}, start)};
    return backend_run(device, &batch, error);
}

static bool run_slice(const stream *self, size_t index, const op *action, ingle_error *error) {
    const step_limits limits = {
        STREAM_CHUNK, 1, 1, STREAM_CHUNK, PAGE_SIZE, STREAM_CHUNK / PAGE_SIZE, .state_slots = 1};
    const weight *matrices[MATMUL_MAX_PARTS];
    program slice;
    bool ok = program_slice(self->code, index, index + 1, &slice, error);
    for (op *each = slice.ops; ok && each < slice.ops + slice.op_count; each++)
        if (op_weights(each, matrices))
            *each = *action;
    backend_options options = {thread_pool_size_for(self->threads)};
    backend *device = ok ? backend_cpu.open(&options, error) : NULL;
    ok = device && device->type->compile(device, &slice, &limits, error);
    for (size_t i = 0; ok && i < self->text->count; i++)
        ok = report_again(self->progress, error) && run_sequence(self, &slice, device, i, error);
    backend_close(device);
    program_free(&slice);
    return ok;
}

bool stream_run(stream *self, size_t index, const op *action, ingle_error *error) {
    view output = action->output;
    if (output.width && !is_live(self, (size_t)output.buffer) &&
        !add_buffer(self, (size_t)output.buffer, error))
        return false;
    if (action->kind == OP_GATHER) /* every row is wanted */
        for (size_t token = 0; token < self->text->token_count; token++)
            memcpy(stream_row(self, output, token), stream_row(self, action->input, token),
                   (size_t)output.width * sizeof(float));
    else if (output.width && !run_slice(self, index, action, error))
        return false;
    op_views named = program_views(self->code, &self->code->ops[index]);
    for (const view *part = named.items; part < named.items + OP_VIEWS; part++)
        if (part->width && !program_needs(self->code, index + 1, part->buffer))
            self->buffers[part->buffer].is_spare = true;
    return true;
}

bool stream_run_body(stream *self, size_t first, ingle_error *error) {
    bool ok = true;
    for (size_t i = first, head = stream_head(self->code); ok && i < head; i++)
        ok = stream_run(self, i, &self->code->ops[i], error);
    return ok;
}
