#include "quantize/stream.h"

#include "backend/backend.h"
#include "base/memory.h"

enum { PAGE_SIZE = 16, MAX_VIEWS = 4 };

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

/* ---- What an op names ------------------------------------------------------------------------ */

/* No cache is kept, so attention takes its keys and values from where they were written from. */
static const op *cache_writer(const program *code, const op *action) {
    for (const op *other = code->ops; action->kind == OP_ATTEND; other++)
        if (other->kind == OP_KV_WRITE && other->cache == action->attend.cache)
            return other;
    return NULL;
}

typedef struct view_list {
    view items[MAX_VIEWS]; /* the output first */
} view_list;

static view_list views_of(const program *code, const op *action) {
    const op *writer = cache_writer(code, action);
    return (view_list){
        {action->output, action->input, action->extra, writer ? writer->input : (view){0}}};
}

/* The first of some views that lies in the same buffer as view `index`. */
static size_t first_in_buffer(const view *views, size_t index) {
    size_t same = 0;
    while (!views[same].width || views[same].buffer != views[index].buffer)
        same++;
    return same;
}

static bool is_needed_after(const program *code, size_t index, int32_t buffer) {
    while (++index < code->op_count) {
        view_list named = views_of(code, &code->ops[index]);
        for (size_t i = 0; i < MAX_VIEWS; i++)
            if (named.items[i].width && named.items[i].buffer == buffer)
                return true;
    }
    return false;
}

size_t stream_token_bytes(const program *code) {
    size_t most = 0, live = 0;
    int32_t made = 0; /* buffers are numbered in the order of their first use */
    for (size_t index = 0, head = stream_head(code); index < head; index++) {
        view_list named = views_of(code, &code->ops[index]);
        for (; named.items[0].width && made <= named.items[0].buffer; made++)
            live += (size_t)code->buffers[made].width;
        most = MAX(most, live);
        for (size_t i = 0; i < MAX_VIEWS; i++)
            if (named.items[i].width && first_in_buffer(named.items, i) == i &&
                !is_needed_after(code, index, named.items[i].buffer))
                live -= (size_t)code->buffers[named.items[i].buffer].width;
    }
    return most * sizeof(float);
}

/* ---- One op as a program --------------------------------------------------------------------- */

/* The op's buffers lie side by side in one, so that all are alive from its start to its end. */
typedef struct stage {
    view_list outside, inside;
    size_t first_read; /* 1 if the output holds nothing yet, or is also the input */
    op ops[2];
    program_buffer buffer;
    program_kv_cache cache;
    program_state state;
    program code;
} stage;

static void place_views(stage *self, const program *code) {
    const view *outside = self->outside.items;
    for (size_t i = 0; i < MAX_VIEWS; i++) {
        if (!outside[i].width)
            continue;
        size_t same = first_in_buffer(outside, i);
        int32_t start =
            same < i ? self->inside.items[same].column - outside[same].column : self->buffer.width;
        if (same == i)
            self->buffer.width += ROUND_UP(code->buffers[outside[i].buffer].width, 16);
        self->inside.items[i] = (view){0, start + outside[i].column, outside[i].width};
    }
}

static void build_stage(stage *self, const program *code, const op *action) {
    *self = (stage){views_of(code, action), .buffer = {ROWS_TOKENS}};
    place_views(self, code);
    const view *inside = self->inside.items;
    self->code = (program){.ops = self->ops,
                           .buffers = &self->buffer,
                           .buffer_count = 1,
                           .caches = &self->cache,
                           .states = &self->state};
    op own = *action;
    own.output = inside[0];
    own.input = inside[1];
    own.extra = inside[2];
    if (own.kind == OP_ATTEND) {
        self->cache = code->caches[own.attend.cache];
        self->code.cache_count = 1;
        self->ops[self->code.op_count++] = (op){OP_KV_WRITE, inside[3]};
        own.attend.cache = 0;
    }
    if (own.kind == OP_DELTA_NET) {
        self->state = code->states[own.delta_net.state];
        self->code.state_count = 1;
        own.delta_net.state = 0;
    }
    self->ops[self->code.op_count++] = own;
}

static bool run_sequence(const stream *self, const stage *part, backend *device, size_t sequence,
                         ingle_error *error) {
    size_t start = corpus_start(self->text, sequence);
    int32_t count = (int32_t)corpus_length(self->text, sequence);
    int32_t pages[STREAM_CHUNK / PAGE_SIZE], saves[STREAM_CHUNK];
    for (int32_t row = 0; row < STREAM_CHUNK; row++) {
        pages[row / PAGE_SIZE] = row / PAGE_SIZE;
        saves[row] = -1;
    }
    const view *inside = part->inside.items, *outside = part->outside.items;
    for (size_t i = part->first_read; i < MAX_VIEWS; i++)
        for (int32_t row = 0; inside[i].width && row < count; row++)
            memcpy(device->type->row(device, inside[i], row),
                   stream_row(self, outside[i], start + (size_t)row),
                   (size_t)inside[i].width * sizeof(float));
    step batch = {count, self->text->tokens + start, 1, &(step_sequence){0, count, 0, pages},
                  .saves = saves};
    if (!backend_run(device, &batch, error))
        return false;
    for (int32_t row = 0; row < count; row++)
        memcpy(stream_row(self, outside[0], start + (size_t)row),
               device->type->row(device, inside[0], row), (size_t)inside[0].width * sizeof(float));
    return true;
}

static bool run_stage(const stream *self, const op *action, bool is_new, ingle_error *error) {
    stage part;
    build_stage(&part, self->code, action);
    part.first_read =
        is_new || (action->input.width && !memcmp(&action->input, &action->output, sizeof(view)));
    step_limits limits = {STREAM_CHUNK,    1, 1, STREAM_CHUNK, PAGE_SIZE, STREAM_CHUNK / PAGE_SIZE,
                          .state_slots = 1};
    backend *device = backend_open(backend_cpu.name, &(backend_options){self->threads}, error);
    bool ok = device && device->type->compile(device, &part.code, &limits, error);
    for (size_t i = 0; ok && i < self->text->count; i++)
        ok = report_again(self->progress, error) && run_sequence(self, &part, device, i, error);
    backend_close(device);
    return ok;
}

bool stream_run(stream *self, size_t index, const op *action, ingle_error *error) {
    view output = action->output;
    bool is_new = output.width && !is_live(self, (size_t)output.buffer);
    if (is_new && !add_buffer(self, (size_t)output.buffer, error))
        return false;
    if (action->kind == OP_GATHER) /* every row is wanted */
        for (size_t token = 0; token < self->text->token_count; token++)
            memcpy(stream_row(self, output, token), stream_row(self, action->input, token),
                   (size_t)output.width * sizeof(float));
    else if (action->kind != OP_KV_WRITE && action->kind != OP_EXPORT &&
             !run_stage(self, action, is_new, error))
        return false;
    view_list named = views_of(self->code, action);
    for (const view *part = named.items; part < named.items + MAX_VIEWS; part++)
        if (part->width && !is_needed_after(self->code, index, part->buffer))
            self->buffers[part->buffer].is_spare = true;
    return true;
}

bool stream_run_body(stream *self, size_t first, ingle_error *error) {
    bool ok = true;
    for (size_t i = first, head = stream_head(self->code); ok && i < head; i++)
        ok = stream_run(self, i, &self->code->ops[i], error);
    return ok;
}
