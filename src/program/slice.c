#include "program/slice.h"

#include "base/memory.h"

#include <stdio.h>

/* NULL unless the op is an ATTEND. The layers of an encoder write one KV cache in turn. */
static const op *cache_writer(const program *code, const op *source) {
    for (ptrdiff_t i = source - code->ops; source->kind == OP_ATTEND && i-- > 0;)
        if (code->ops[i].kind == OP_KV_WRITE && code->ops[i].cache == source->attend.cache)
            return &code->ops[i];
    return NULL;
}

op_views program_views(const program *code, const op *source) {
    const op *writer = cache_writer(code, source);
    return (op_views){
        {source->output, source->input, source->extra, writer ? writer->input : (view){0}}};
}

bool program_needs(const program *code, size_t first, int32_t buffer) {
    for (size_t index = first; index < code->op_count; index++) {
        op_views named = program_views(code, &code->ops[index]);
        for (size_t i = 0; i < OP_VIEWS; i++)
            if (named.items[i].width && named.items[i].buffer == buffer)
                return true;
    }
    return false;
}

/* The columns from the first to the last that a slice names, and that it writes. */
typedef struct buffer_use {
    view named, written;
    bool is_made; /* before the slice */
} buffer_use;

typedef struct slicer {
    const program *code;
    const op *first, *end;
    program *slice;
    buffer_use *uses;
    int32_t *caches; /* each one's number in the slice, or -1 */
} slicer;

static void widen(view *span, view part) {
    if (!part.width)
        return;
    view known = span->width ? *span : part;
    int32_t column = MIN(known.column, part.column);
    *span = (view){part.buffer, column,
                   MAX(known.column + known.width, part.column + part.width) - column};
}

static void choose_caches(const slicer *self) {
    memset(self->caches, -1, self->code->cache_count * sizeof *self->caches);
    for (const op *source = self->first; source < self->end; source++)
        if (source->kind == OP_ATTEND && self->caches[source->attend.cache] < 0)
            self->caches[source->attend.cache] =
                program_add_kv_cache(self->slice, self->code->caches[source->attend.cache]);
}

static bool takes(const slicer *self, const op *source) {
    if (source->kind != OP_KV_WRITE || self->caches[source->cache] < 0)
        return source->kind != OP_KV_WRITE && source >= self->first;
    for (const op *reader = self->first; source < self->first && reader < self->end; reader++)
        if (cache_writer(self->code, reader) == source)
            return true;
    return source >= self->first;
}

static bool find_uses(const slicer *self, ingle_error *error) {
    for (const op *source = self->code->ops; source < self->end; source++) {
        buffer_use *output = &self->uses[source->output.buffer];
        if (!takes(self, source)) {
            /* So far, only KV_WRITEs from before the slice have named anything. */
            if (source->output.width && views_overlap(source->output, output->named))
                return error_set(error, INGLE_ERROR_UNSUPPORTED,
                                 "cannot cut the program at op %td, as op %td overwrites keys or "
                                 "values that are attended to later",
                                 self->first - self->code->ops, source - self->code->ops);
            output->is_made |= source->output.width > 0;
            continue;
        }
        widen(&self->uses[source->input.buffer].named, source->input);
        widen(&self->uses[source->extra.buffer].named, source->extra);
        widen(&output->named, source->output);
        widen(&output->written, source->output);
    }
    return true;
}

static void add_port(program *slice, op port) {
    snprintf(port.port.name, sizeof port.port.name, "buffer %d", op_port_view(&port).buffer);
    program_add(slice, port);
}

static void add_op(const slicer *self, op own) {
    if (own.kind == OP_KV_WRITE)
        own.cache = self->caches[own.cache];
    if (own.kind == OP_ATTEND)
        own.attend.cache = self->caches[own.attend.cache];
    if (own.kind == OP_DELTA_NET)
        own.delta_net.state =
            program_add_state(self->slice, self->code->states[own.delta_net.state]);
    self->slice->layer = own.layer;
    self->slice->part = own.part;
    program_add(self->slice, own);
}

static bool cut(const slicer *self, ingle_error *error) {
    const program *code = self->code;
    choose_caches(self);
    if (!find_uses(self, error))
        return false;
    for (size_t i = 0; i < code->buffer_count; i++) {
        program_add_buffer(self->slice, code->buffers[i].rows, code->buffers[i].width);
        if (self->uses[i].is_made && self->uses[i].named.width)
            add_port(self->slice, (op){OP_INPUT, .output = self->uses[i].named});
    }
    for (const op *source = code->ops; source < self->end; source++)
        if (takes(self, source))
            add_op(self, *source);
    for (size_t i = 0; i < code->buffer_count; i++)
        if (self->uses[i].written.width &&
            program_needs(code, (size_t)(self->end - code->ops), (int32_t)i))
            add_port(self->slice, (op){OP_OUTPUT, self->uses[i].written});
    return program_check(self->slice, error);
}

bool program_slice(const program *code, size_t first, size_t end, program *slice,
                   ingle_error *error) {
    *slice =
        (program){.may_round_floats = code->may_round_floats, .reads_whole = code->reads_whole};
    slicer self = {code,
                   code->ops + first,
                   code->ops + end,
                   slice,
                   mem_array(code->buffer_count, sizeof *self.uses),
                   mem_array(code->cache_count, sizeof *self.caches)};
    bool ok = self.uses && self.caches ? cut(&self, error) : error_memory(error);
    free(self.uses);
    free(self.caches);
    return ok;
}

int32_t program_longest_window(const program *code) {
    int32_t sliding_window = 0;
    for (size_t i = 0; i < code->cache_count; i++)
        sliding_window = MAX(sliding_window, code->caches[i].sliding_window);
    return sliding_window;
}

step_limits program_limits(const program *code, step_limits limits) {
    if (program_longest_window(code) == 0)
        limits.swa_pages = 0;
    if (code->state_count == 0)
        limits.state_slots = 0;
    return limits;
}
